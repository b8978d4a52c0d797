package qp

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// owner is a QP as its engine sees it: an [engine.Owner].
type owner QP

func (o *owner) Stop() { (*QP)(o).stop(engine.ErrClosed, false) }

func (o *owner) Sending() bool { return o.sq.head.Load() != o.sq.tail.Load() }

func (o *owner) Introduce(peer *path.Peer) { o.flow.Introduce(peer) }

func (o *owner) Introduced() *path.Peer { return o.flow.Introduced() }

func (o *owner) Path() *path.Path { return o.shown.getPath() }

func (o *owner) Reading() engine.Reading {
	s := (*QP)(o).Stats()
	return engine.Reading{Sent: s.PacketsSent, Resent: s.Retransmitted, MTU: o.shown.settings().mtu, Peer: o.Introduced()}
}

// HasSent checks a QP number and a PSN, of which a stranger would have to guess 36 bits.
func (o *owner) HasSent(peer netip.AddrPort, quote []byte) bool {
	const recent, srcQPEnd = 1 << 12, link.BTHLen + 8
	q, set, opcode := (*QP)(o), o.shown.settings(), packet.Opcode(quote[0])
	switch {
	case opcode.Transport() != q.cfg.Type.transport():
		return false
	case q.cfg.Type == UD:
		if len(quote) < srcQPEnd || packet.QPN(binary.BigEndian.Uint32(quote[srcQPEnd-4:])) != q.slot.QPN {
			return false
		}
	case link.DestQP(quote) != set.peer.QPN || peer.Addr().WithZone("") != set.route.Dst.Addr().WithZone(""):
		return false
	}
	q.borrow()
	defer q.giveBack()
	next, sent := q.m.req.psnOf(q.m.req.high), q.m.req.high
	if opcode.IsResponse() {
		next, sent = q.m.resp.psn, q.m.resp.expected
	}
	behind := seq(next.Sub(link.PSN(quote)))
	return behind > 0 && behind <= min(sent, recent)
}

func (o *owner) Follow(way link.Envelope) { o.nextWay.Store(&way) }

func (o *owner) Route() link.Envelope { return o.shown.settings().route.Envelope }

func (o *owner) UncapReads() {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	q.m.set.capsReads = false
}

func (o *owner) WindDown() engine.Service {
	q := (*QP)(o)
	q.borrow()
	defer q.giveBack()
	if q.m.state != Err {
		q.receiveNow() // what has arrived has begun
		q.m.resp.closing = q.m.state != Err
	}
	return q.m.resp.service()
}

func (o *owner) AddressGone(addr netip.Addr) {
	q := (*QP)(o)
	if q.shown.settings().source.WithZone("") != addr.WithZone("") {
		return
	}
	q.borrow()
	defer q.giveBack()
	q.m.failWith(EventQPFatal, fmt.Errorf("the source address %v is gone from this host", addr))
}

// Refuse is called within a step of the peer, which must not wait for one of ours.
func (o *owner) Refuse(status uint8) {
	go func() {
		q := (*QP)(o)
		q.borrow()
		defer q.giveBack()
		q.m.failWith(eventFor(Status(status)), failure(Status(status), "injected: refused the peer's request"))
	}()
}
