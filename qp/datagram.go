package qp

import (
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

// GRHLen is the length of the header area that starts every UD receive buffer.
// It holds the packet's IPv6 header, or 20 zero bytes and its IPv4 header.
const GRHLen = 40

const ipv4HeaderLen = 20

// Attach has a UD queue pair receive what is sent to a multicast group, at the
// device's UDP port. Attaching twice is attaching once.
func (q *QP) Attach(group netip.Addr) (err error) {
	defer wrap(&err, "attach")
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.ended != nil:
		return q.ended
	case q.cfg.Type != UD || !group.IsMulticast():
		return fmt.Errorf("it takes a UD queue pair and a multicast group, not %v and %v", q.cfg.Type, group)
	}
	route, err := q.host.Route(q.m.set.source, netip.AddrPortFrom(group, 0))
	if err != nil {
		return err
	}
	return q.port.Join(route.Dst.Addr(), route.Src.Addr())
}

// Detach undoes [QP.Attach].
func (q *QP) Detach(group netip.Addr) (err error) {
	defer wrap(&err, "detach")
	return q.port.Leave(group.Unmap())
}

func (m *machine) addressDatagram(p *packet.Packet, to *AddressHandle) {
	m.out.SetPath(to.route.Path)
	p.DestQP, p.DETH.SrcQP, p.DETH.QKey = to.qpn, m.port.QPN, to.qkey
	if to.qkey&ownQKey != 0 {
		p.DETH.QKey = m.set.qkey
	}
}

// receiveDatagram handles a packet on UD.
func (m *machine) receiveDatagram(p *packet.Packet) {
	r := &m.resp
	switch n := len(p.Payload); {
	case p.DETH.QKey != m.set.qkey:
		drop(m, packet.DropBadQKey, m.set.qkey, p.DETH.QKey)
		return
	case n > engine.MaxMTU || (n+int(p.PadCount))%4 != 0:
		drop(m, packet.DropInvalidRequest, "at most 4096 bytes, padded to 4", n)
		return
	case !m.claim():
		m.countFault(errNoReceive)
		return
	}
	r.placed = 0
	f := m.place(m.headerArea())
	if f == nil {
		f = m.place(p.Payload)
	}
	if f != nil {
		m.dropUnreliable(f)
		return
	}
	m.deliver(p, Completion{Op: CompletedRecv, Flags: WithGRH, Len: int(r.placed)}, p.DETH.SrcQP)
}

// headerArea rebuilds the IP header of the datagram being handled.
func (m *machine) headerArea() []byte {
	area := m.scratch[:0]
	if m.from.Dst.Addr().Is4() {
		area = append(area, make([]byte, GRHLen-ipv4HeaderLen)...)
	}
	d := m.from.Datagram(m.raw, packet.Ident{})
	m.scratch = d.AppendHeaders(area)
	return m.scratch[:GRHLen]
}
