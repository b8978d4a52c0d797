//go:build linux && (amd64 || arm64)

package exec

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	osexec "os/exec"
	"slices"
	"strings"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/rdmacm"
	"github.com/goroce/roce/cmd/internal/exec/supervisor"
	"github.com/goroce/roce/cmd/internal/exec/uverbs"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/udp"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

// Check returns why Run cannot work here, and what to do about it.
func Check() error { return supervisor.Check() }

// IsLauncher reports whether [Run] has started this process, which must then call [Launch].
func IsLauncher() bool { return supervisor.IsLauncher() }

// Launch replaces this process with a program, whose name and arguments are args. It returns only if that
// fails.
func Launch(args []string) (Exit, error) {
	path, err := osexec.LookPath(args[0])
	if err != nil && !errors.Is(err, osexec.ErrDot) { // like a shell, accept a program that PATH finds in "."
		return Exit{Status: statusFor(err)}, err
	}
	err = supervisor.Launch(path, args)
	if _, notStarted := errors.AsType[supervisor.StartError](err); notStarted {
		return Exit{Status: statusFor(err)}, fmt.Errorf("%s: %w", path, err)
	}
	return Exit{Status: StatusOwnFailure}, err
}

// Run opens a device, and runs this command line again to have it call [Launch]. It returns when the program and
// all its descendants have ended. It takes over the process's signals and children, and so can be called only
// once.
func Run(cfg Config) (exit Exit, err error) {
	exit.Status = StatusOwnFailure
	dev, eng, err := open(cfg)
	if err != nil {
		// Inside another roce exec, which may hold the only address, freeing the port would not help.
		return exit, cmp.Or(Check(), err)
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	verbs := uverbs.New(dev, eng)
	tree, err := newTree(dev, verbs.GUID())
	if err != nil {
		return exit, fmt.Errorf("cannot write the device's sysfs files; set TMPDIR to a writable folder: %w", err)
	}
	defer tree.remove()
	status, err := supervisor.Run(supervisor.Config{
		Devices: []supervisor.Device{
			{Path: verbsPath, Major: verbsMajor, Minor: verbsMinor, Open: verbs.Open},
			{Path: cmPath, Major: cmMajor, Minor: cmMinor, Open: rdmacm.New(eng, verbs.GUID()).Open},
		},
		Prefixes: prefixes, Tree: tree.Root, Log: eng.Log, Warn: cfg.Warn,
	}, environment(dev.Addr().Addr()))
	switch {
	case err != nil:
		return exit, err
	case status.Signaled():
		const bySignal = 128
		return Exit{Status: bySignal + int(status.Signal()), Repeat: func() { supervisor.DieOf(status.Signal()) }}, nil
	}
	return Exit{Status: status.ExitStatus()}, nil
}

func statusFor(cannotRun error) int {
	if errors.Is(cannotRun, osexec.ErrNotFound) || errors.Is(cannotRun, fs.ErrNotExist) {
		return statusNotFound
	}
	return statusCannotRun
}

// environment returns this process's environment for the program. It adds the device's name and address, and
// removes SYSFS_PATH, which would lead libibverbs to another sysfs.
func environment(addr netip.Addr) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == "ROCE_DEVICE" || name == "ROCE_ADDR" || name == "SYSFS_PATH"
	})
	return append(env, "ROCE_DEVICE="+uverbs.Name, "ROCE_ADDR="+addr.String())
}

// open opens the device at the standard UDP port, since libibverbs has no way to name another port.
func open(cfg Config) (dev *transport.Device, eng *engine.Engine, err error) {
	var network link.Network = udp.Network{}
	if !cfg.Faults.IsClean() {
		network = faults.Wrap(network, cfg.Faults)
	}
	// The programs poll for completions and need the processors for that, so the device does not poll too.
	cfg.Device.Poll, cfg.Device.Queues = new(time.Duration(0)), 1
	at := func(ip netip.Addr) {
		device := cfg.Device
		device.Addr, device.Tap = netip.AddrPortFrom(ip, packet.Port).String(), onceEach(device.Tap, ip)
		dev, eng, err = transport.OpenOn(engine.Env{Network: network}, device)
	}
	if bind := cfg.Device.Addr; bind != "" {
		ip, bad := netip.ParseAddr(strings.Trim(bind, "[]"))
		if bad != nil || ip.IsUnspecified() {
			return nil, nil, fmt.Errorf("--bind %q is not one IP address of this host; the UDP port is always %d", bind, packet.Port)
		}
		if at(ip); errors.Is(err, transport.ErrPortTaken) {
			err = fmt.Errorf("UDP port %d of %v is taken, perhaps by the rdma_rxe module or another roce; bind another address", packet.Port, ip)
		}
		return dev, eng, err
	}
	const tries = 1 << 12
	for ip, n := netip.AddrFrom4([4]byte{127, 0, 0, 1}), 0; n < tries; ip, n = ip.Next(), n+1 {
		if at(ip); n > 0 && errors.Is(err, link.ErrNoSource) {
			break
		}
		if !errors.Is(err, transport.ErrPortTaken) {
			return dev, eng, err
		}
	}
	return nil, nil, fmt.Errorf("UDP port %d is taken at every loopback address, perhaps by the rdma_rxe module or a program that "+
		"serves them all; end that, or run this in a network namespace of its own", packet.Port)
}

// onceEach wraps a tap, the callback that captures packets, which may be nil. The tap then sees a packet that
// the device sends to itself only as it leaves. A reader of the capture would take a second copy for a
// resend.
func onceEach(tap func(packet.Datagram), own netip.Addr) func(packet.Datagram) {
	if tap == nil {
		return nil
	}
	return func(d packet.Datagram) {
		if d.Outbound || d.Src.Addr() != own {
			tap(d)
		}
	}
}
