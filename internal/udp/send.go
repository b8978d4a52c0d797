package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/goroce/roce/internal/link"
)

// sendPatience is how long a send waits for buffer space. After that the batch
// counts as lost, and its queue pair gets on with its timers.
const sendPatience = 40 * time.Millisecond

// lastChance is how long a datagram on the portable path may still wait after that.
const lastChance = 5 * time.Millisecond

func (s *socket) Send(b *link.Batch) error {
	if err := s.send(b); err != nil {
		return fmt.Errorf("send from %v to %v: %w", b.Src, b.Dst, err)
	}
	return nil
}

func (s *socket) send(b *link.Batch) error {
	if err := s.check(b); err != nil || len(b.Buf) == 0 {
		return err
	}
	ifindex, err := s.exit(b.Src.Addr(), b.Dst.Addr())
	if err != nil {
		return err
	}
	if s.granted.Batched {
		err = s.sendBatched(b, ifindex)
	} else {
		err = s.sendSingly(b, ifindex)
	}
	if err != nil {
		return pathCause(err, b.Src.Addr())
	}
	return nil
}

// check refuses what the kernel would send with other addresses than b is
// sealed for.
func (s *socket) check(b *link.Batch) error {
	src, dst := b.Src.Addr(), b.Dst.Addr()
	switch {
	case s.closed.Load():
		return net.ErrClosed
	case b.Counted && (!s.granted.GSO || b.Len() > link.MaxSegments || len(b.Buf) > link.MaxBytes):
		return link.ErrNoGSO
	case !s.carries(dst) || b.Dst.Port() == 0:
		return link.ErrNoRoute
	case b.Src == s.addr && !s.wildcard():
		return nil
	case !s.carries(src) || b.Src.Port() != s.addr.Port(),
		!s.wildcard() && src.WithZone("") != s.addr.Addr().WithZone(""):
		return link.ErrNoSource
	}
	return nil
}

func (s *socket) carries(ip netip.Addr) bool {
	return ip.IsValid() && ip.Is4() == s.is4() && !ip.Is4In6() && !ip.IsUnspecified()
}

// exit returns the interface that a datagram must leave by, or 0 to leave that
// to the routing table.
func (s *socket) exit(src, dst netip.Addr) (ifindex int, err error) {
	switch {
	case dst.IsMulticast(), src.Is6() && src.IsLinkLocalUnicast():
		owner, err := s.addresses.owner(src)
		return owner.Index, err
	case dst.Zone() != "":
		ifindex = s.addresses.index(dst.Zone())
		if ifindex == 0 {
			return 0, link.ErrNoRoute
		}
	}
	return ifindex, nil
}

// sendSingly is the portable send.
func (s *socket) sendSingly(b *link.Batch, ifindex int) error {
	deadline := time.Now().Add(sendPatience)
	s.writer.Lock()
	defer s.writer.Unlock()
	control, err := s.mark(b.Envelope, ifindex)
	if err != nil {
		return err
	}
	dst := netip.AddrPortFrom(inZoneOf(b.Dst.Addr(), b.Src.Addr()), b.Dst.Port())
	return s.writeAll(deadline, b, control, dst)
}

// writeAll writes each datagram of b. The caller holds s.writer.
func (s *socket) writeAll(deadline time.Time, b *link.Batch, control []byte, dst netip.AddrPort) error {
	err := s.conn.SetWriteDeadline(deadline)
	for sent, lateAt := 0, -1; sent < len(b.Buf) && err == nil; {
		datagram := b.Buf[sent:min(sent+b.Size(), len(b.Buf))]
		_, _, err = s.conn.WriteMsgUDPAddrPort(datagram, control, dst)
		switch {
		case err == nil:
			sent += len(datagram)
		case errors.Is(err, errNoBuffers): // no poller reports the end of that
			time.Sleep(errorPause)
			err = nil
		case errors.Is(err, os.ErrDeadlineExceeded) && lateAt != sent:
			// The time may have gone on waiting for a processor, and not for room.
			lateAt, err = sent, s.conn.SetWriteDeadline(time.Now().Add(lastChance))
		}
	}
	return err
}
