package faults

import (
	"math/rand/v2"
	"net/netip"
	"sync/atomic"

	"github.com/goroce/roce/internal/link"
)

// A Port joins one device to a fabric. It is the device's [link.Network], and is safe for concurrent use.
type Port struct {
	link.Network
	fabric *Fabric
	cfg    PortConfig
	lost   atomic.Uint64
}

// A PortConfig describes a device to its port.
type PortConfig struct {
	Number  int  // tells its random choices from those of other devices
	HasICRC bool // its datagrams end in RoCE's checksum, and so are not encrypted

	// Inject takes over a packet that has arrived and met a rule. It does not wait.
	Inject func(*link.Batch) (ok bool)
}

// NewPort returns a port through which a device reaches a real network.
func (f *Fabric) NewPort(n link.Network, cfg PortConfig) *Port {
	return &Port{Network: n, fabric: f, cfg: cfg}
}

// Lost returns how many packets the rules have dropped here.
func (p *Port) Lost() uint64 { return p.lost.Load() }

// Listen opens the device's socket, whose address joins the fabric until it is closed.
func (p *Port) Listen(addr netip.AddrPort, opts link.Options) (link.Socket, error) {
	inner, err := p.Network.Listen(addr, opts)
	if err != nil {
		return nil, err
	}
	s := &socket{Socket: inner, port: p, own: addr.Addr().WithZone("")}
	source := func(direction int) rand.Source { return rand.NewPCG(p.fabric.seed, uint64(2*p.cfg.Number+direction)) }
	s.out, s.in = newQueue(source(0), &p.lost, s.sendLate), newQueue(source(1), &p.lost, s.receiveLate)
	p.fabric.setMember(s.own, true)
	return s, nil
}

type socket struct {
	link.Socket
	port    *Port
	own     netip.Addr
	out, in *queue
}

func (s *socket) Send(b *link.Batch) error {
	f := s.port.fabric.fateAt(s.own, b.Dst.Addr(), true)
	if f == nil {
		return s.Socket.Send(b)
	}
	s.out.take(b, f)
	return nil
}

// sendLate sends a packet alone, so its ICRC must no longer count on a place in a segmented send.
func (s *socket) sendLate(b *link.Batch) bool {
	defer b.Free()
	if s.port.fabric.fateAt(s.own, b.Dst.Addr(), true).blocks() {
		return false
	}
	if s.port.cfg.HasICRC {
		b.SetICRC(false)
	}
	return s.Socket.Send(b) == nil
}

func (s *socket) receiveLate(b *link.Batch) bool {
	if s.port.fabric.fateAt(s.own, b.Src.Addr(), false).blocks() {
		b.Free()
		return false
	}
	return s.port.cfg.Inject(b)
}

// Close first sends the packets that are still delayed, so that the device's last packets reach its peers.
func (s *socket) Close() error {
	s.out.drain()
	s.in.drain()
	s.port.fabric.setMember(s.own, false)
	s.port.fabric.Undo(ScopeOf(s.own), func(r *Rule) { *r = Rule{} })
	return s.Socket.Close()
}

func (s *socket) Receiver() link.Receiver { return s.impair(s.Socket.Receiver()) }

func (s *socket) Join(group, local netip.Addr) (link.Receiver, error) {
	r, err := s.Socket.Join(group, local)
	if r != nil {
		r = s.impair(r)
	}
	return r, err
}

func (s *socket) impair(from link.Receiver) link.Receiver {
	if p, polls := from.(link.Poller); polls {
		return poller{p, s}
	}
	return receiver{from, s}
}

// divert takes the batches that meet a rule out of the first n, and returns how many are left.
func (s *socket) divert(batches *link.Batches, n int) (left int) {
	for i, b := range batches[:n] {
		if f := s.port.fabric.fateAt(s.own, b.Src.Addr(), false); f != nil {
			s.in.take(b, f)
			continue
		}
		batches[left], batches[i] = b, batches[left]
		left++
	}
	return left
}

type receiver struct {
	link.Receiver
	socket *socket
}

func (r receiver) Receive(batches *link.Batches) (int, error) {
	for {
		n, err := r.Receiver.Receive(batches)
		if n = r.socket.divert(batches, n); n > 0 || err != nil {
			return n, err
		}
	}
}

type poller struct {
	link.Poller
	socket *socket
}

func (p poller) Receive(batches *link.Batches) (int, error) {
	return receiver{p.Poller, p.socket}.Receive(batches)
}

func (p poller) Poll(batches *link.Batches) (int, error) {
	for {
		n, err := p.Poller.Poll(batches)
		if left := p.socket.divert(batches, n); left > 0 || n == 0 {
			return left, err
		}
	}
}
