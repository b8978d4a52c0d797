//go:build linux && (amd64 || arm64)

package exec

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/loopback"
	"github.com/goroce/roce/cmd/internal/exec/rdmacm"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/cmd/internal/exec/uverbs"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/udp"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

// timeSlice is about how long a program that polls keeps a processor from its device.
const timeSlice = 3 * time.Millisecond

// A device is one of a job's RDMA devices.
type device struct {
	*uverbs.Device
	identity status.Device
	host     *host
	cable    *faults.Port
	port     *rdmacm.Port
}

// openDevice opens a device at an address, or with "" at a free one on loopback. It has the standard UDP port, since
// libibverbs has no way to name another.
func (j *job) openDevice(h *host, index int, bind string) (*device, error) {
	name, loop, cfg := fmt.Sprint("rxe", index), loopback.New(), j.cfg.Device
	cable := j.fabric.NewPort(loop.Wrap(udp.Network{}), faults.PortConfig{Number: index, HasICRC: cfg.Key == nil, Inject: loop.Put})
	// The programs poll for completions and need the processors for that, so the device does not poll too.
	cfg.Poll, cfg.Queues, cfg.Tap, cfg.Logger = new(time.Duration(0)), 1, j.tap(), j.log.With(zap.String("device", name))
	verbs := uverbs.Config{Name: name, Loop: loop, Calls: &j.calls, Checker: j.checker}
	err := chooseAddress(bind, func(ip netip.Addr) (err error) {
		cfg.Addr = netip.AddrPortFrom(ip, packet.Port).String()
		verbs.Transport, verbs.Engine, err = transport.OpenOn(engine.Env{Network: cable, HostPause: timeSlice}, cfg)
		return err
	})
	if err != nil {
		return nil, err
	}
	loop.Start(verbs.Engine.NewIngress(nil).Deliver)
	d := &device{Device: uverbs.New(verbs), host: h, cable: cable}
	d.identity = status.Device{Name: name, Index: index, Host: h.number, Addr: verbs.Transport.Addr().Addr(), Interface: "lo", InterfaceIndex: 1}
	for _, entry := range verbs.Transport.GIDs() {
		if in, err := net.InterfaceByIndex(entry.Interface); err == nil {
			d.identity.Interface, d.identity.InterfaceIndex = in.Name, in.Index
		}
	}
	d.port = &rdmacm.Port{Engine: verbs.Engine, Addr: d.identity.Addr, GUID: d.GUID(), State: d.State}
	return d, nil
}

func chooseAddress(bind string, open func(netip.Addr) error) error {
	if bind != "" {
		ip, err := netip.ParseAddr(strings.Trim(bind, "[]"))
		if err != nil || ip.IsUnspecified() {
			return fmt.Errorf("--bind %q is not one IP address of this host; the UDP port is always %d", bind, packet.Port)
		}
		if err = open(ip); errors.Is(err, transport.ErrPortTaken) {
			return fmt.Errorf("UDP port %d of %v is taken, perhaps by the rdma_rxe module or another roce; bind another address", packet.Port, ip)
		}
		return err
	}
	const tries = 1 << 12
	for ip, n := netip.AddrFrom4([4]byte{127, 0, 0, 1}), 0; n < tries; ip, n = ip.Next(), n+1 {
		err := open(ip)
		if n > 0 && errors.Is(err, link.ErrNoSource) {
			break
		}
		if !errors.Is(err, transport.ErrPortTaken) {
			return err
		}
	}
	return fmt.Errorf("UDP port %d is taken at every loopback address, perhaps by the rdma_rxe module or a program that "+
		"serves them all; end that, or run this in a network namespace of its own", packet.Port)
}

// tap returns what captures a device's packets, or nil. It sees a packet within the job only as that leaves. A reader
// of the capture would take a second copy for a resend.
func (j *job) tap() func(packet.Datagram) {
	record := j.cfg.Device.Tap
	if record == nil {
		return nil
	}
	return func(d packet.Datagram) {
		if d.Outbound || !j.fabric.Has(d.Src.Addr()) {
			record(d)
		}
	}
}

func (d *device) describe(withResources bool) status.Device {
	s, n := d.identity, d.Engine.Counters()
	s.Counters = status.Counters{
		status.SentPackets: n.PacketsSent, status.SentBytes: n.BytesSent, status.ReceivedPackets: n.PacketsReceived, status.ReceivedBytes: n.BytesReceived,
		status.Duplicates: n.Drops[packet.DropDuplicate], status.OutOfSequence: n.Drops[packet.DropOutOfSequence],
		status.ReceivedRNRNAKs: n.RNRWaits, status.SentRNRNAKs: n.RNRNAKsSent, status.ReceivedNAKs: n.NAKsReceived,
		status.Timeouts: n.Timeouts, status.SendErrors: n.Drops[packet.DropSendFailed],
		status.ResentPackets: n.Retransmitted, status.LostToFaults: d.cable.Lost(),
	}
	if d.Describe(&s, withResources); withResources {
		s.IDs = d.host.cm.IDs(d.port)
	}
	return s
}

func (d *device) scope() faults.Scope { return faults.ScopeOf(d.identity.Addr) }
