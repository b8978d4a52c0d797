package qp

import (
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// A turn is a path's turn, with room for the packet that is being built. It lives on the
// stack of a pull, where it costs an idle queue pair nothing and is always in the cache.
type turn struct {
	*path.Turn
	packet packet.Packet
}

// compose starts the next packet. The caller sets whichever extension headers it has.
func (t *turn) compose(to packet.QPN, op packet.Opcode, psn packet.PSN) *packet.Packet {
	p := &t.packet
	p.Opcode, p.PKey, p.DestQP, p.PSN = op, packet.DefaultPKey, to, psn
	p.Solicited, p.AckReq, p.BECN = false, false, false
	return p
}

// add adds the packet that was composed, with n bytes of payload, and returns the place for those.
func (t *turn) add(n int) []byte { return t.packet.Frame(t.Add(t.packet.Opcode.Len(n), n), n) }

// remove takes back the packet that was just added, with its n bytes of payload.
func (t *turn) remove(n int) { t.Undo(t.packet.Opcode.Len(n)) }
