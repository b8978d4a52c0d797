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

// sendTimeout is how long a send waits for buffer space. After that the batch
// counts as lost, and its queue pair gets on with its timers.
const sendTimeout = 40 * time.Millisecond

// lastChance is how long a datagram on the portable path may still wait after that.
const lastChance = 5 * time.Millisecond

func (s *socket) Send(b *link.Batch) error { return s.send(b, s.sendSingly) }

// send has write send b, unless the kernel would give it other headers than its ICRCs are for.
func (s *socket) send(b *link.Batch, write func(b *link.Batch, ifindex int) error) error {
	src, dst := b.Src.Addr(), b.Dst.Addr()
	ifindex, err := s.exit(src, dst)
	switch {
	case s.closed.Load():
		err = net.ErrClosed
	case b.Counted && (!s.granted.GSO || b.Len() > link.MaxSegments || len(b.Buf) > link.MaxBytes):
		err = link.ErrNoGSO
	case !s.carries(dst) || b.Dst.Port() == 0:
		err = link.ErrNoRoute
	case !s.carries(src) || b.Src.Port() != s.addr.Port(),
		src != s.addr.Addr() && !s.wildcard() && src.WithZone("") != s.addr.Addr().WithZone(""):
		err = link.ErrNoSource
	case dst.Is4() && b.Size() > link.MaxBytes: // Linux 6.18 would answer each try with an ICMP error, like a flood
		err = link.ErrTooLarge
	case err == nil && len(b.Buf) > 0:
		err = write(b, ifindex)
	}
	if err != nil {
		return fmt.Errorf("send from %v to %v: %w", b.Src, b.Dst, pathCause(err, src))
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
		if ifindex = s.addresses.index(dst.Zone()); ifindex == 0 {
			return 0, link.ErrNoRoute
		}
	}
	return ifindex, nil
}

// sendSingly is the portable send.
func (s *socket) sendSingly(b *link.Batch, ifindex int) error {
	deadline := time.Now().Add(sendTimeout)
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
