package qp

import (
	"cmp"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// cnpSpacing is the least time between two congestion notification packets (CNPs), as on common NICs.
const cnpSpacing = 50 * time.Microsecond

// answerMark tells the peer that a router has marked the batch in hand, unless it just was told.
func (q *QP) answerMark(op packet.Operation) {
	if op == packet.OpReadResponse {
		q.m.Requester.NoteCongestion() // it is this end that sets the pace of those
	}
	if op == packet.OpCongestion || op == packet.OpAcknowledge || q.now < q.nextCNP {
		return
	}
	q.nextCNP = q.now + cnpSpacing
	// Without a traffic class of its own, the CNP takes that of the marked packet.
	route := q.set.route.Envelope
	route.TrafficClass = cmp.Or(route.TrafficClass&^link.ECNMask, q.arrival.TrafficClass&^link.ECNMask)
	q.flow.Aim(route)
	q.flow.SendFreely(path.Burst, func(t *path.Turn) {
		cnp := packet.Packet{BTH: packet.BTH{Opcode: packet.CongestionNotification, PKey: packet.DefaultPKey, DestQP: q.set.PeerQPN, BECN: true}}
		t.Apart(true) // packing is only for RC packets, so the peer would drop a CNP that was followed
		cnp.Frame(t.Add(cnp.Opcode.Len(0), 0), 0)
		t.Apart(false)
	})
	q.flow.Aim(q.set.route.Envelope)
	q.slot.Count(verbs.CNPsSent, 1)
}
