package udp

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
)

const (
	// readSize holds any datagram but a jumbogram, and any run that GRO joins.
	readSize = link.MaxBuffer

	// controlSize holds the control messages of one datagram, either way.
	controlSize = 160

	// errorPause keeps an error that does not go away from using up a processor.
	errorPause = time.Millisecond
)

// An arrival is what control messages say about a read. What they leave out is zero.
type arrival struct {
	dst                    netip.Addr
	ifindex                int
	trafficClass, hopLimit uint8
	segmentSize            int
}

// Serve returns once no call of receive is running or can start.
func (s *socket) Serve(receive link.Receiver) {
	s.receive = receive
	s.groups.serve(s.serveGroup)
	defer s.groups.readers.Wait()
	if s.granted.Batched {
		s.serveBatched()
	} else {
		s.serveSingly(s.endpoint, func(arrival) bool { return true })
	}
}

// serveSingly is the portable read loop. It runs until e is closed.
func (s *socket) serveSingly(e *endpoint, wanted func(arrival) bool) {
	b, control := link.NewBatch(readSize), make([]byte, controlSize)
	for {
		n, controlLen, _, src, err := e.conn.ReadMsgUDPAddrPort(b.Buf[:readSize], control)
		if errors.Is(err, net.ErrClosed) {
			b.Free()
			return
		}
		if err != nil {
			time.Sleep(errorPause)
			continue
		}
		if n == readSize { // only a truncated datagram fills the buffer
			n = 0
		}
		if a := parseControl(control[:controlLen]); wanted(a) {
			b = s.deliver(b, n, netip.AddrPortFrom(src.Addr().Unmap(), src.Port()), a)
		}
	}
}

// deliver hands on the n bytes read into b, and returns the batch to read into next.
func (s *socket) deliver(b *link.Batch, n int, src netip.AddrPort, a arrival) *link.Batch {
	b.Path = link.Path{Src: src, Dst: s.addr, TrafficClass: a.trafficClass, HopLimit: a.hopLimit}
	if a.dst.IsValid() {
		b.Dst = netip.AddrPortFrom(s.addresses.zoned(a.dst, a.ifindex), s.addr.Port())
	}
	b.Buf, b.Size = b.Buf[:n], n
	if a.segmentSize > 0 {
		b.Size = min(a.segmentSize, n)
	}
	s.delivering.Lock()
	taken := s.receive(b)
	s.delivering.Unlock()
	if taken {
		return link.NewBatch(readSize)
	}
	return b
}
