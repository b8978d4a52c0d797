package qp

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// This file adds what the queue pair knows of the network to the protocol's account of a failure.

// explainSilence returns the likely reason why the retries ran out.
func (q *QP) explainSilence(s *protocol.Silence) error {
	const check = "the peer never answered; check that it is running, its address, UDP port and QP number, that its QP is connected, "
	peer, why := q.set.peer, errors.New(s.Reason)
	switch badICRCs := q.badICRCs() - q.earlierICRCs; {
	case q.heard:
	case badICRCs > 0:
		why = fmt.Errorf("every packet from the peer (%d) failed its ICRC; NAT or a proxy is likely rewriting addresses or ports", badICRCs)
	case q.stranger.Src.IsValid():
		why = fmt.Errorf("packets came from an unexpected address, %v instead of %v; pin the peer's source address, or connect to that one",
			origin(q.stranger), direction{q.set.route.Dst, q.set.route.Src})
	case q.flow.Err() != nil:
		why = fmt.Errorf("sending failed: %w", q.flow.Err())
	case q.set.IsConnection && s.Large: // the peer has answered the handshake, whose packets are short
		why = fmt.Errorf("%w, or path MTU %d does not fit every link", why, q.set.MTU)
	case q.set.IsConnection:
	case s.Large:
		why = fmt.Errorf(check+"for firewalls and NAT, and that path MTU %d fits every link", q.set.MTU)
	default:
		why = errors.New(check + "and for firewalls and NAT")
	}
	return fmt.Errorf("PSN %v to QP %v at %v went unacknowledged through %d retries: %w", s.PSN, peer.QPN, peer.Addr, q.set.Retries, why)
}

func (q *QP) badICRCs() uint64 { return q.slot.Counters().Drops[packet.DropBadICRC] }

// failForMTU ends a connection whose own packets the route refuses for their size. Retries cannot
// help, since the path MTU is fixed when it connects.
func (q *QP) failForMTU() {
	cause := fmt.Errorf("packets at path MTU %d no longer fit the route (%w); lower the MTU", q.set.MTU, q.flow.Err())
	if q.State() != Err && !q.m.Requester.IsDrained() {
		q.m.Requester.Fail(RetryExceeded.because(cause))
	}
	q.failWith(EventQPFatal, cause)
}

// A peer's lack of receives is named in errors after notReadyTime, and logged after notReadyWarning.
const notReadyTime, notReadyWarning = 100 * time.Millisecond, time.Second

var errNotReceiving = errors.New("the peer is not receiving its messages, and all that follows them waits")

// followRNR acts on a peer that keeps answering that it has no receive.
func (q *QP) followRNR() {
	waited, asked := q.m.Requester.NotReady()
	// Two ends that are both detached would wait for each other in vain. A standard peer means nothing
	// by the delay.
	if asked == closedDelay && q.m.IsSelective() && chans.IsReady(q.detached) {
		q.fail(cm.ErrClosedByPeer)
	}
	before := time.Duration(q.shown.notReady.Load())
	if waited == before {
		return
	}
	if q.shown.notReady.Store(int64(waited)); before < notReadyWarning && waited >= notReadyWarning {
		q.eng.Log.Warn("the peer is not receiving", zap.Stringer("qp", q.slot.QPN), zap.Stringer("peer", q.set.peer.Addr))
	}
}

// explainWait adds to the error of a context what has kept its requests waiting, if that is known.
func (q *QP) explainWait(err error) error {
	if time.Duration(q.shown.notReady.Load()) >= notReadyTime {
		return fmt.Errorf("%w (%w)", err, errNotReceiving)
	}
	return err
}

// direction prints the IP addresses of a packet.
type direction struct{ from, to netip.AddrPort }

func (d direction) String() string { return fmt.Sprintf("%v to %v", d.from.Addr(), d.to.Addr()) }

// An origin prints where a packet has come from that is not the peer's.
type origin link.Envelope

func (o origin) String() string {
	text := direction{o.Src, o.Dst}.String()
	if o.Session == nil {
		return text
	}
	if doubt := o.Session.Doubt(); doubt != nil {
		return fmt.Sprintf("%s (unverified: %v)", text, doubt)
	}
	return fmt.Sprintf("%s (in another session or a stale one, from UDP port %d)", text, o.Src.Port())
}

// datagramSummary prints a packet that could not be decoded.
type datagramSummary struct {
	opcode  packet.Opcode
	version uint8
	length  int
}

func (s datagramSummary) String() string {
	return fmt.Sprintf("%v, version %d, %d bytes", s.opcode, s.version, s.length)
}
