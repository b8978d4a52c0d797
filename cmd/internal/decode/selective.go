package decode

import (
	"fmt"
	"strings"

	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// Kept is a run of packets that arrived after a gap, and that the responder has kept. Under selective repeat,
// its ACKs list these runs. First and Last are both included.
type Kept struct{ First, Last packet.PSN }

// String returns a PSN, or a range.
func (k Kept) String() string {
	if k.First == k.Last {
		return k.First.String()
	}
	return fmt.Sprintf("%v-%v", k.First, k.Last)
}

// noteSelective sets r.Flags and r.Kept from the captured start of r's packet.
func (r *Record) noteSelective(captured []byte) {
	p, flags := &r.Packet, selective.FlagsOf(captured)
	r.Flags, r.Kept = 0, nil
	switch {
	case !r.Headers || flags&selective.Extended == 0:
	case p.Opcode == packet.RCReadRequest:
		r.Flags = flags
	case p.Opcode == packet.RCAcknowledge && p.AETH.Syndrome.IsACK():
		r.Flags = selective.Extended
		if len(captured) < p.Opcode.HeaderLen()+len(p.Payload) || !selective.Valid(p.Payload) {
			return
		}
		for kept := range selective.Ranges(p.Payload) {
			r.Kept = append(r.Kept, Kept{p.PSN.Add(1 + int(kept.First)), p.PSN.Add(int(kept.End))})
		}
	}
}

// DescribeSelective returns what selective repeat adds to the text of r's packet, if anything.
func (r *Record) DescribeSelective() string {
	switch {
	case r.Flags == 0:
		return ""
	case r.Flags&selective.Unordered != 0:
		return " extended unordered"
	case r.Packet.Opcode == packet.RCReadRequest, r.Kept == nil && r.ICRC == Truncated:
		return " extended"
	case r.Kept == nil:
		return " extended [bad ranges]"
	}
	runs := make([]string, len(r.Kept))
	for i, kept := range r.Kept {
		runs[i] = kept.String()
	}
	return " kept=" + strings.Join(runs, ",")
}
