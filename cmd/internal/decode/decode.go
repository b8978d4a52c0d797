// Package decode finds the RoCE packets in a capture and sums them up.
//
// A RoCE packet is the payload of a UDP datagram. It begins with the base transport header (BTH) and ends
// with a checksum, the ICRC. The BTH names the destination queue pair, which is one end of a connection, and
// holds the packet sequence number (PSN). The end that sends a request is the requester, and the end that
// answers is the responder. A READ request asks for the responder's memory, and takes up one PSN for each
// packet of the response.
//
// A capture may also show what two devices of this library add to the standard: hellos, the messages in which
// they agree on extensions; selective repeat, which resends only the packets that were lost; packing, by which
// packets share a datagram; and encrypted ("sealed") datagrams.
//
// One frame may hold a batch of packets, because a capture sees datagrams before the kernel's segmentation
// offload (GSO) splits them, and after its receive offload (GRO) joins them.
package decode

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/pcap"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// A Record is one RoCE packet of a capture.
type Record struct {
	Frame    int
	Segment  int // its place in a batch, from 1; 0 if the frame is not a batch
	Time     time.Time
	Src, Dst netip.AddrPort
	ICRC     Verdict
	Resent   bool   // its PSN, or a later one, was seen before
	Unsplit  bool   // it is too long for one packet, and could not be split
	CM       string // describes the connection management message in it, if any
	Hello    string // describes the hello in it, if any
	Sealed   string // describes an encrypted datagram; the fields below are then unset

	Flags selective.Flags // the selective repeat flags of an ACK or a READ request
	Kept  []Kept          // the runs that an ACK lists, if the list is valid and was captured

	Packed bool // it shares its datagram with other packets, or with padding
	Short  bool // it is a First packet with less than the MTU
	Skew   int  // of a READ request: how much less its first response is to have

	// Packet has only its BTH set unless Headers is true. Its payload has the
	// length that it had on the wire, with zeros for what was not captured.
	Packet  packet.Packet
	Headers bool
	Err     error // why the packet is malformed
}

// Read calls the function each for every RoCE packet in a capture. Those are the packets to or from UDP port
// 4791 or one of ports. A Record and its payload are valid only during the call. After an error, the summary
// covers the part of the capture before the error.
func Read(in io.Reader, ports []uint16, each func(*Record) error) (*Summary, error) {
	d := decoder{ports: append([]uint16{packet.Port}, ports...), each: each, summary: newSummary(), sessions: make(map[seal.ID]bool)}
	frames, err := pcap.NewReader(in)
	for err == nil {
		var frame pcap.Frame
		if frame, err = frames.Next(); err == nil {
			err = d.frame(frame)
		}
	}
	s := d.summary
	switch {
	case !errors.Is(err, io.EOF):
		return s, err
	case s.Frames > 0 && s.UnknownLink == s.Frames:
		return s, fmt.Errorf("link type %d is not supported: capture on Ethernet, raw IP, loopback or \"any\"", d.unknown)
	}
	return s, nil
}

type decoder struct {
	ports    []uint16
	each     func(*Record) error
	summary  *Summary
	unknown  pcap.LinkType
	record   Record
	padded   []byte
	sessions map[seal.ID]bool
}

func (d *decoder) frame(f pcap.Frame) error {
	d.summary.Frames++
	ip, at, known := stripLink(f)
	if !known {
		d.summary.UnknownLink++
		d.unknown = f.Link
		return nil
	}
	udp, ok := parseUDP(ip)
	if sealed := d.describeSealed(udp.payload); sealed != "" {
		d.summary.Sealed++
		return d.each(&Record{Frame: f.Number, Time: f.Time, Src: udp.src, Dst: udp.dst, ICRC: Encrypted, Sealed: sealed})
	}
	if !ok || !d.selects(&udp) {
		return nil
	}
	verdict, size := udp.verdict(), 0
	if !verdict.isIntact() {
		size = udp.segmentSize()
	}
	d.record = Record{Frame: f.Number, Time: f.Time, Src: udp.src, Dst: udp.dst, ICRC: verdict}
	if size == 0 {
		return d.datagram(at, udp.payload[:min(len(udp.payload), udp.length)], udp.length)
	}
	d.summary.Batches++
	for k, offset := 0, 0; offset < udp.length; k, offset = k+1, offset+size {
		length := min(size, udp.length-offset)
		d.record.Segment, d.record.ICRC = k+1, udp.segmentVerdict(k, offset, length)
		captured := udp.payload[min(offset, len(udp.payload)):min(offset+length, len(udp.payload))]
		if err := d.datagram(at, captured, length); err != nil {
			return err
		}
	}
	return nil
}

// selects reports whether udp is to be read as RoCE. Any program may happen to
// send from one of our ports, so a source port alone does not decide.
func (d *decoder) selects(udp *datagram) bool {
	switch {
	case slices.Contains(d.ports, udp.dst.Port()):
		return true
	case !resemblesBTH(udp.payload):
		return false
	case slices.Contains(d.ports, udp.src.Port()):
		return true
	case d.summary.OtherPort == 0 && (udp.verdict().isIntact() || udp.segmentSize() > 0):
		d.summary.OtherPort = udp.dst.Port()
	}
	return false
}

// packet completes d.record from the captured start of a packet, and reports it. The whole of that has zeros
// for the rest.
func (d *decoder) packet(at capturePoint, captured, whole []byte) error {
	if len(captured) < bthLen {
		d.summary.Headless++
		return nil
	}
	r, p := &d.record, &d.record.Packet
	*p = packet.Packet{}
	r.Err = p.DecodeFromBytes(whole, nil)
	r.Headers = r.Err == nil && len(captured) >= p.Opcode.HeaderLen()
	r.CM, r.Hello = "", ""
	if r.Headers && len(captured) >= p.Opcode.HeaderLen()+hello.MinLen && hello.Is(p) {
		r.Hello = hello.Describe(p.Payload)
	}
	r.noteSelective(captured)
	r.notePacking(captured)
	// The longest probe of the path's MTU, which goes to hello.QPN, has more payload than any other packet,
	// but shorter headers. It is therefore judged by its whole length.
	r.Unsplit = len(p.Payload) > maxPayload && (p.DestQP != hello.QPN || len(whole) > maxPacket)
	if r.Headers && r.ICRC != Truncated && p.DestQP == packet.ManagementQPN && p.Opcode == packet.UDSendOnly {
		r.CM = describeMAD(p.Payload)
	}
	r.Resent = d.summary.add(at, r)
	return d.each(r)
}

func describeMAD(payload []byte) string {
	message, err := mad.Parse(payload)
	if err != nil {
		return err.Error()
	}
	return message.String()
}
