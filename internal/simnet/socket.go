package simnet

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"

	"github.com/goroce/roce/internal/link"
)

const (
	defaultBuffer   = 4 << 20
	defaultHopLimit = 64
	firstFreePort   = 49152
)

var errNotJoined = errors.New("not a member of the group")

// A socket implements [link.Socket]. The network's lock guards it.
type socket struct {
	host   *Host
	info   link.Info
	wake   chan struct{}
	groups []netip.Addr

	queue           []*link.Batch
	queued          int // bytes of buffer
	closed, crashed bool
}

// Listen implements [link.Network].
func (h *Host) Listen(addr netip.AddrPort, opts link.Options) (link.Socket, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	bound, err := h.bind(addr.Addr().Unmap(), addr.Port())
	if err != nil {
		return nil, fmt.Errorf("listen on %v: %w", addr, err)
	}
	buffer, offload := cmp.Or(opts.Buffer, defaultBuffer), !opts.Portable
	s := &socket{
		host: h, wake: make(chan struct{}, 1),
		info: link.Info{Addr: bound, ReceiveBuffer: buffer, SendBuffer: buffer, GSO: offload && !opts.NoGSO, GRO: offload && !opts.NoGRO},
	}
	h.sockets = append(h.sockets, s)
	return s, nil
}

func (h *Host) bind(ip netip.Addr, port uint16) (netip.AddrPort, error) {
	switch {
	case h.down:
		return netip.AddrPort{}, errDown
	case !ip.IsUnspecified() && !h.has(ip):
		return netip.AddrPort{}, link.ErrNoSource
	}
	first, last := int(port), int(port)
	if port == 0 {
		first, last = firstFreePort, math.MaxUint16
	}
	for p := first; p <= last; p++ {
		addr := netip.AddrPortFrom(zoned(ip), uint16(p))
		if !slices.ContainsFunc(h.sockets, func(s *socket) bool { return s.overlaps(addr) }) {
			return addr, nil
		}
	}
	return netip.AddrPort{}, link.ErrAddrInUse
}

// overlaps reports whether s is bound to addr, or to any address that it stands for.
func (s *socket) overlaps(addr netip.AddrPort) bool {
	own, other := s.info.Addr.Addr().WithZone(""), addr.Addr().WithZone("")
	return s.info.Addr.Port() == addr.Port() && own.Is4() == other.Is4() &&
		(own == other || own.IsUnspecified() || other.IsUnspecified())
}

func (h *Host) socketFor(dst netip.AddrPort) *socket {
	ip := dst.Addr().WithZone("")
	for _, s := range h.sockets {
		if h.has(ip) && s.overlaps(dst) || s.info.Addr.Port() == dst.Port() && slices.Contains(s.groups, ip) {
			return s
		}
	}
	return nil
}

// fits reports whether the socket has room for b. Much as Linux does, it charges a batch for its
// whole buffer, against twice the size that was asked for.
func (s *socket) fits(b *link.Batch) bool {
	return s.queued == 0 || (s.queued+cap(b.Buf))/2 <= s.info.ReceiveBuffer
}

func (s *socket) enqueue(b *link.Batch) {
	b.Src = netip.AddrPortFrom(zoned(b.Src.Addr()), b.Src.Port())
	b.Dst = netip.AddrPortFrom(zoned(b.Dst.Addr()), b.Dst.Port())
	b.HopLimit = cmp.Or(b.HopLimit, defaultHopLimit)
	s.queue, s.queued = append(s.queue, b), s.queued+cap(b.Buf)
	s.nudge()
	s.host.clock.wake()
}

func (s *socket) nudge() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *socket) drain() {
	for _, b := range s.queue {
		b.Free()
	}
	s.queue, s.queued = nil, 0
}

func (s *socket) Receiver() link.Receiver { return s }

func (s *socket) Receive(batches *link.Batches) (int, error) {
	for {
		if n, err := s.Poll(batches); n > 0 || err != nil {
			return n, err
		}
		<-s.wake
	}
}

// Poll makes the socket a [link.Poller], so that it is read as a real one is.
func (s *socket) Poll(batches *link.Batches) (int, error) {
	batches.Free()
	s.host.net.mu.Lock()
	defer s.host.net.mu.Unlock()
	if s.closed {
		return 0, net.ErrClosed
	}
	n := copy(batches[:], s.queue)
	for _, b := range batches[:n] {
		s.queued -= cap(b.Buf)
	}
	clear(s.queue[:n])
	s.queue = s.queue[n:]
	return n, nil
}

func (s *socket) Watch(bool) {}
func (s *socket) Yield()     {}

func (s *socket) Wait() error {
	<-s.wake
	return nil
}

func (s *socket) Send(b *link.Batch) error {
	h, n := s.host, s.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case s.closed:
		return net.ErrClosed
	case s.crashed:
		return nil
	case !h.has(b.Src.Addr()):
		return fmt.Errorf("send from %v: %w", b.Src, link.ErrNoSource)
	case b.Src.Addr().BitLen() != b.Dst.Addr().BitLen():
		return fmt.Errorf("send to %v: %w", b.Dst, link.ErrNoRoute)
	case ipLength(b) > h.mtuTo(n.owners[b.Dst.Addr().WithZone("")]):
		return fmt.Errorf("send to %v: %w", b.Dst, link.ErrTooLarge)
	}
	n.send(h, b, b.Ident)
	return nil
}

func (s *socket) Join(group, local netip.Addr) (link.Receiver, error) {
	s.host.net.mu.Lock()
	defer s.host.net.mu.Unlock()
	switch {
	case !group.IsMulticast() || group.Is4() != s.info.Addr.Addr().Is4():
		return nil, fmt.Errorf("join %v: not a multicast group of the socket's family", group)
	case !s.host.has(local):
		return nil, fmt.Errorf("join %v at %v: %w", group, local, link.ErrNoSource)
	}
	s.groups = append(s.groups, group.WithZone(""))
	return nil, nil
}

func (s *socket) Leave(group, _ netip.Addr) error {
	s.host.net.mu.Lock()
	defer s.host.net.mu.Unlock()
	i := slices.Index(s.groups, group.WithZone(""))
	if i < 0 {
		return fmt.Errorf("leave %v: %w", group, errNotJoined)
	}
	s.groups = slices.Delete(s.groups, i, i+1)
	return nil
}

func (s *socket) Info() link.Info {
	s.host.net.mu.Lock()
	defer s.host.net.mu.Unlock()
	return s.info
}

func (s *socket) Close() error {
	h := s.host
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	s.closed = true
	s.drain()
	s.nudge()
	h.sockets = slices.DeleteFunc(h.sockets, func(other *socket) bool { return other == s })
	return nil
}
