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

func (s *socket) Receiver() link.Receiver { return &singleReader{socket: s} }

// A singleReader is the portable [link.Receiver]. It reads one datagram a call.
type singleReader struct {
	*socket
	only    *membership // if set, datagrams for anything else are skipped
	control [controlSize]byte
}

func (r *singleReader) Receive(batches *link.Batches) (int, error) {
	b := readyToRead(&batches[0])
	for {
		n, controlLen, _, src, err := r.conn.ReadMsgUDPAddrPort(b.Buf[:readSize], r.control[:])
		if errors.Is(err, net.ErrClosed) {
			return 0, net.ErrClosed
		}
		if err != nil {
			time.Sleep(errorPause)
			continue
		}
		if n == readSize { // only a truncated datagram fills the buffer
			n = 0
		}
		// Some systems show a socket every group that the host has joined, on every interface.
		if a, m := parseControl(r.control[:controlLen]), r.only; m == nil || a.dst == m.group && (a.ifindex == m.ifindex || a.ifindex == 0) {
			r.describe(b, n, netip.AddrPortFrom(src.Addr().Unmap(), src.Port()), a)
			return 1, nil
		}
	}
}

// readyToRead returns the batch in entry, after putting a new one there if the last was kept.
func readyToRead(entry **link.Batch) *link.Batch {
	if *entry == nil {
		*entry = link.NewBatch(readSize)
	}
	return *entry
}

// describe completes b, into which n bytes have been read.
func (s *socket) describe(b *link.Batch, n int, src netip.AddrPort, a arrival) {
	b.Envelope = link.Envelope{Src: src, Dst: s.addr, TrafficClass: a.trafficClass, HopLimit: a.hopLimit}
	if a.dst.IsValid() {
		b.Dst = netip.AddrPortFrom(s.addresses.zoned(a.dst, a.ifindex), s.addr.Port())
	}
	b.Buf, b.Segment = b.Buf[:n], a.segmentSize
}
