package lab

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"embed"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
)

//go:embed rxe-lab init
var scripts embed.FS

// Options describe a lab. The zero value is one guest with one processor.
type Options struct {
	Kernel string // "6.12" or "6.1"; by default $ROCE_RXE_KERNEL, or else "6.12"
	Guests int    // 1 or 2
	CPUs   int    // per guest; two busy-polling programs in one guest need 2
}

func (o Options) kernel() string { return cmp.Or(o.Kernel, os.Getenv("ROCE_RXE_KERNEL"), "6.12") }

// A Lab is a running lab. It is safe for concurrent use.
type Lab struct {
	Host   *Node // the namespace, as root: 10.77.0.1 and fd77::1 on br0
	Nobody *Node // the same, as the user nobody
	Guest  *Node // 10.77.0.2 and fd77::2
	Guest2 *Node // 10.77.0.3 and fd77::3, if there are two guests

	Kernel string // the guests' kernel version, such as "6.12"
	Dir    string // a folder that root can write on both sides, and that the user nobody can read

	name  string
	stop  func() error
	mu    sync.Mutex
	built map[string]string
}

// Start boots a lab under a name of its own. Tests use [Main] or [New] instead.
func Start(opts Options) (*Lab, error) {
	temp, err := os.MkdirTemp("", "rxe-lab")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(temp)
	if err := os.CopyFS(temp, scripts); err != nil {
		return nil, err
	}
	name := "roce-" + strings.ToLower(rand.Text()[:8])
	dir, stop, err := hold(filepath.Join(temp, "rxe-lab"), name, opts)
	if err != nil {
		return nil, err
	}
	// The copy in the lab's own folder is removed with the lab.
	if err := os.CopyFS(dir, scripts); err != nil {
		return nil, errors.Join(err, stop())
	}
	l := attach(name, dir, opts)
	l.stop = sync.OnceValue(stop)
	return l, nil
}

// hold starts the script that keeps a lab up until the script's stdin closes, which also happens if this
// process dies. The script runs under setsid, so that a signal to our process group does not keep it from
// cleaning up.
func hold(script, name string, opts Options) (dir string, stop func() error, err error) {
	cmd := exec.Command("setsid", "bash", script, "hold", "--kernel", opts.kernel(),
		"--guests", strconv.Itoa(cmp.Or(opts.Guests, 1)), "--cpus", strconv.Itoa(cmp.Or(opts.CPUs, 1)))
	cmd.Env = append(os.Environ(), "RXE_LAB_NAME="+name)
	var log output
	cmd.Stderr = &log
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return "", nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return "", nil, err
	}
	if err := cmd.Start(); err != nil {
		return "", nil, fmt.Errorf("lab: %w", err)
	}
	stop = func() error {
		if err := errors.Join(stdin.Close(), cmd.Wait()); err != nil {
			return fmt.Errorf("lab: %w\n%s", err, &log)
		}
		return nil
	}
	dir, err = bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		return "", nil, cmp.Or(stop(), io.ErrUnexpectedEOF)
	}
	return strings.TrimSpace(dir), stop, nil
}

// attach describes a lab that is up.
func attach(name, dir string, opts Options) *Lab {
	l := &Lab{Kernel: opts.kernel(), Dir: dir, name: name, built: map[string]string{}}
	node := func(n byte, verb ...string) *Node {
		return &Node{
			IPv4: netip.AddrFrom4([4]byte{10, 77, 0, n}),
			IPv6: netip.AddrFrom16([16]byte{0xfd, 0x77, 15: n}),
			lab:  l, verb: verb,
		}
	}
	l.Host, l.Guest = node(1, "host"), node(2, "guest")
	l.Nobody = node(1, "host", "setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups", "--pdeathsig", "KILL")
	if opts.Guests == 2 {
		l.Guest2 = node(3, "guest2")
	}
	return l
}

// Stop takes down a lab that [Start] returned, and removes its folder.
func (l *Lab) Stop() error {
	if l.stop == nil {
		return errors.New("lab: the shared lab is stopped by Main")
	}
	return l.stop()
}

// A Node is a place to run commands.
type Node struct {
	IPv4, IPv6 netip.Addr

	lab  *Lab
	verb []string
}

// Command prepares a command to run on n. Killing it kills the program, in a
// guest too. A guest merges stderr into stdout.
func (n *Node) Command(ctx context.Context, argv ...string) *exec.Cmd {
	args := []string{"--pdeathsig", "KILL", "bash", filepath.Join(n.lab.Dir, "rxe-lab")}
	cmd := exec.CommandContext(ctx, "setpriv", append(append(args, n.verb...), argv...)...)
	cmd.Env = append(os.Environ(), "RXE_LAB_NAME="+n.lab.name)
	return cmd
}

// GIDIndex returns the index of a guest's IPv4 or IPv6 address, by addr's family, in its RDMA device's table
// of addresses (GIDs). The result is a string, for the command lines of tools such as ibv_rc_pingpong.
func GIDIndex(addr netip.Addr) string {
	if addr.Is4() {
		return "1"
	}
	return "2"
}
