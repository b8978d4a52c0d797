package qp

import (
	"fmt"
	"net/netip"

	"github.com/goroce/roce/packet"
)

// GRHLen is the length of the header area that starts every UD receive buffer. The area is named
// after InfiniBand's global route header (GRH). It holds the packet's IPv6 header, or 20 zero bytes
// and its IPv4 header.
const GRHLen = 40

const ipv4HeaderLen = 20

// Attach makes a UD queue pair receive what is sent to a multicast group, at the device's UDP port.
// Attaching to the same group again has no effect.
func (q *QP) Attach(group netip.Addr) (err error) {
	defer wrap(&err, "attach")
	q.task.Lock()
	defer q.task.Unlock()
	switch {
	case q.ended != nil:
		return q.ended
	case q.cfg.Type != UD || !group.IsMulticast():
		return fmt.Errorf("it takes a UD queue pair and a multicast group, not %v and %v", q.cfg.Type, group)
	}
	route, err := q.eng.Route(q.set.source, netip.AddrPortFrom(group, 0))
	if err != nil {
		return err
	}
	return q.slot.Join(route.Dst.Addr(), route.Src.Addr())
}

// Detach undoes [QP.Attach].
func (q *QP) Detach(group netip.Addr) (err error) {
	defer wrap(&err, "detach")
	return q.slot.Leave(group.Unmap())
}

// headerArea rebuilds the IP header of a datagram of the batch in hand.
func (q *QP) headerArea(datagram []byte) []byte {
	area := q.grh[:0]
	if q.arrival.Dst.Addr().Is4() {
		area = append(area, make([]byte, GRHLen-ipv4HeaderLen)...)
	}
	d := q.arrival.Datagram(datagram, packet.Ident{})
	q.grh = d.AppendHeaders(area)
	return q.grh[:GRHLen]
}
