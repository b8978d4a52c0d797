package decode

import (
	"fmt"

	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/packet"
)

// datagram reports each packet of a datagram, as far as that was captured.
func (d *decoder) datagram(at capturePoint, captured []byte, length int) error {
	rest := captured
	if len(captured) < length {
		d.padded = append(append(d.padded[:0], captured...), make([]byte, length-len(captured))...)
		rest = d.padded
	}
	d.record.Packed = false
	for more := true; more; more = rest != nil {
		whole, seen, marked := rest, max(0, len(captured)-(length-len(rest))), false
		if rest = nil; d.record.ICRC != Bad {
			whole, rest, marked = packing.Cut(whole)
		}
		d.record.Packed = d.record.Packed || marked
		if err := d.packet(at, whole[:min(seen, len(whole))], whole); err != nil {
			return err
		}
	}
	return nil
}

// notePacking sets r.Short and r.Skew from the captured start of r's packet. A skew is no data, and so is
// taken out of the payload.
func (r *Record) notePacking(captured []byte) {
	p := &r.Packet
	r.Short = r.Headers && (p.Opcode == packet.RCWriteFirst || p.Opcode == packet.RCSendFirst) && packing.IsShort(captured)
	if r.Skew = 0; r.Flags&selective.Extended != 0 && p.Opcode == packet.RCReadRequest {
		r.Skew, p.Payload = packing.Skew(p, maxPayload), nil
	}
}

// DescribePacking returns what packing adds to the text of r's packet, if anything.
func (r *Record) DescribePacking() (text string) {
	if r.Short {
		text = " short"
	} else if r.Skew > 0 {
		text = fmt.Sprint(" skew=", r.Skew)
	}
	if r.Packed {
		text += " [packed]"
	}
	return text
}
