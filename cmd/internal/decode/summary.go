package decode

import (
	"net/netip"

	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// maxFlows keeps memory from growing with the capture.
const maxFlows = 1 << 14

// A Summary sums up a capture.
type Summary struct {
	Frames  int
	Packets int     // RoCE packets, each segment of a batch counted
	Flows   []*Flow // in order of appearance

	Batches     int    // frames that were split into packets
	Unsplit     int    // frames too long for one packet that could not be split
	Truncated   int    // packets whose end was not captured
	Headless    int    // datagrams that were too short, or cut too short, for a BTH
	Sealed      int    // encrypted frames, which are not among the packets
	Malformed   int    // packets that do not decode
	Untracked   int    // packets in no Flow, because there were too many
	UnknownLink int    // frames of a link type that is not understood
	OtherPort   uint16 // a port that carries RoCE but was not asked for, or 0

	index map[flowKey]*Flow
}

// A Flow is what one host sent to one queue pair, as seen on one interface.
type Flow struct {
	Src, Dst  netip.Addr
	QP        packet.QPN
	Transport packet.Transport

	Packets  int
	Messages int   // requests, each counted once
	Bytes    int64 // payload of requests and READ responses, each byte counted once
	Resent   int
	BadICRC  int // such packets count only here and in Packets, as no receiver acts on them
	NAKs     NAKs

	requests, responses sequence
}

// NAKs counts negative acknowledgements by kind. RNR (receiver not ready) means that the responder had no
// buffer for a message, and Sequence means that it saw a gap in the PSNs.
type NAKs struct {
	RNR, Sequence, InvalidRequest, RemoteAccess, RemoteOperation, Other int
}

type flowKey struct {
	at       capturePoint
	src, dst netip.Addr
	qp       packet.QPN
}

func newSummary() *Summary { return &Summary{index: make(map[flowKey]*Flow)} }

// add counts r and reports whether it is a retransmission.
func (s *Summary) add(at capturePoint, r *Record) (resent bool) {
	s.Packets++
	if r.ICRC == Truncated {
		s.Truncated++
	}
	if r.Unsplit {
		s.Unsplit++
	}
	if r.Err != nil {
		s.Malformed++
	}
	key := flowKey{at, r.Src.Addr(), r.Dst.Addr(), r.Packet.DestQP}
	f := s.index[key]
	if f == nil {
		if len(s.Flows) == maxFlows {
			s.Untracked++
			return false
		}
		f = &Flow{Src: key.src, Dst: key.dst, QP: key.qp, Transport: packet.RC}
		s.index[key], s.Flows = f, append(s.Flows, f)
	}
	return f.add(r, max(minGaps, min(maxGaps, sharedGaps/len(s.Flows))))
}

func (f *Flow) add(r *Record, gapLimit int) (resent bool) {
	p, op := &r.Packet, r.Packet.Opcode
	isTraffic := r.Err == nil && op != packet.CongestionNotification
	if isTraffic {
		f.Transport = op.Transport()
	}
	f.Packets++
	fresh := true
	switch {
	case r.ICRC == Bad:
		f.BadICRC++
		return false
	case !isTraffic:
		return false
	case op == packet.RCAcknowledge:
		if r.Headers {
			f.NAKs.add(p.AETH.Syndrome)
		}
		return false
	case op.IsResponse():
		resent, fresh = f.responses.see(p, false)
		f.responses.forget(gapLimit)
	case op.Transport() == packet.RC:
		unskewed := *p
		unskewed.RETH.Addr, unskewed.RETH.Length = p.RETH.Addr-uint64(r.Skew), p.RETH.Length+uint32(r.Skew)
		resent, fresh = f.requests.see(&unskewed, r.Flags&selective.Extended != 0)
		f.requests.forget(gapLimit)
	}
	if resent {
		f.Resent++
	}
	if fresh {
		f.Bytes += int64(len(p.Payload))
		if op.IsLast() && !op.IsResponse() {
			f.Messages++
		}
	}
	return resent
}

func (n *NAKs) add(s packet.Syndrome) {
	switch {
	case s.IsACK():
	case s.IsRNR():
		n.RNR++
	case s == packet.NAKSequence:
		n.Sequence++
	case s == packet.NAKInvalidRequest:
		n.InvalidRequest++
	case s == packet.NAKRemoteAccess:
		n.RemoteAccess++
	case s == packet.NAKRemoteOperation:
		n.RemoteOperation++
	default:
		n.Other++
	}
}
