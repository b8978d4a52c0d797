package qp

import (
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/enum"
)

// A State says what a queue pair can do at present.
type State uint8

// These are the states, with libibverbs' numbers.
const (
	Reset State = 0 // new, or emptied
	Init  State = 1 // takes receives, but no packets
	RTR   State = 2 // ready to receive
	RTS   State = 3 // ready to send
	SQD   State = 4 // send queue drained: finishes what has started, starts nothing
	SQE   State = 5 // send queue error, on UC and UD: flushes sends, still receives
	Err   State = 6 // flushes everything
)

var stateNames = map[State]string{Reset: "RESET", Init: "INIT", RTR: "RTR", RTS: "RTS", SQD: "SQD", SQE: "SQE", Err: "ERR"}

// String returns libibverbs' name for s, without its prefix.
func (s State) String() string { return enum.Name(s, stateNames, "State") }

var errFailedOnRequest = errors.New("the queue pair was moved to ERR")

// Groups of attributes, by when they are given.
const (
	initFields = fieldAccess | fieldQKey
	rtrFields  = fieldPeer | fieldSource | fieldMTU | fieldResponderDepth | fieldRNRDelay | fieldMarking
	rtsFields  = fieldSendPSN | fieldRetry | fieldInitiatorDepth
	liveFields = initFields | fieldRNRDelay
)

// transitions lists the moves other than to RESET and ERR, and what each may set.
var transitions = map[[2]State]fields{
	{Reset, Init}: initFields,
	{Init, Init}:  initFields,
	{Init, RTR}:   initFields | rtrFields,
	{RTR, RTS}:    liveFields | rtsFields,
	{RTS, RTS}:    liveFields,
	{RTS, SQD}:    0,
	{SQD, SQD}:    liveFields | fieldRetry | fieldInitiatorDepth | fieldResponderDepth | fieldMarking,
	{SQD, RTS}:    liveFields,
	{SQE, RTS}:    initFields,
}

// Modify moves the queue pair to a state, as ibv_modify_qp does, and sets the
// attributes that attr gives. If it fails, nothing changes. It is a barrier: once
// it returns, a right that was taken away is never used again.
//
// Each move takes the attributes that it does in libibverbs:
//
//	RESET, INIT to INIT   Access, QKey
//	INIT to RTR           those, Peer, Source, MTU, ResponderDepth, RNRDelay,
//	                      TrafficClass, HopLimit, ECN
//	RTR to RTS            Access, QKey, RNRDelay, SendPSN, Timeout, Retries,
//	                      RNRRetries, InitiatorDepth
//	RTS, SQD to RTS       Access, QKey, RNRDelay
//	RTS to SQD            none
//	SQD to SQD            all but Peer, Source, MTU and SendPSN
//	SQE to RTS            Access, QKey
//
// Any state may go to RESET, which discards all requests without completions,
// and any but RESET to ERR, which first sends an acknowledgement that is owed.
func (q *QP) Modify(to State, attr Attr) (err error) {
	q.lock()
	defer q.unlock()
	from := q.State()
	defer wrap(&err, fmt.Sprintf("modify %v to %v", from, to))
	allowed, ok := transitions[[2]State{from, to}]
	switch {
	case q.ended != nil:
		return q.ended
	case !ok && to != Reset && (to != Err || from == Reset):
		return errors.New("no such transition")
	}
	next, err := q.set.with(attr, allowed, q.cfg.Type, q.eng, to == RTR)
	if err != nil {
		return err
	}
	q.enter(to, next)
	return nil
}

// Connect connects a queue pair to peer, which takes it from RESET or INIT to RTS. The attr may
// hold any attribute but Peer, and its zero value is a good choice. If Connect fails, nothing
// changes. For UD, which has no peer, pass the zero Endpoint.
//
// A connection takes two Connect calls, one at each end. Receives may be posted before the call, in
// INIT, or after it. RC retries a message until a receive is posted for it, while UC and UD drop
// such a message.
func (q *QP) Connect(peer Endpoint, attr Attr) (err error) {
	defer wrap(&err, "connect")
	terms := q.nextTerms.Swap(nil)
	q.lock()
	defer q.unlock()
	switch state := q.State(); {
	case q.ended != nil:
		return q.ended
	case state != Reset && state != Init:
		return fmt.Errorf("the queue pair is in %v, not RESET or INIT", state)
	case attr.Peer != Endpoint{}:
		return errors.New("the peer is an argument, so Attr.Peer must be unset")
	}
	attr.Peer = peer
	next, err := q.set.with(attr, initFields|rtrFields|rtsFields, q.cfg.Type, q.eng, true)
	if err != nil {
		return err
	}
	if terms != nil {
		q.attach(terms, &next)
	}
	q.enter(RTR, next)
	q.enter(RTS, next)
	return nil
}

// enter makes a transition that has been checked.
func (q *QP) enter(to State, next settings) {
	switch from := q.State(); to {
	case Err:
		q.failOnRequest(errFailedOnRequest)
	case Reset:
		q.admit(Reset)
		q.endRequests(errors.New("the queue pair was reset"), true)
		q.reset()
	default:
		q.flush() // what was posted in SQE
		q.followSettings(from, to, &next)
		q.setSettings(next)
		q.shown.setState(to, nil)
		q.m.Requester.Draining, q.draining = to == SQD, q.draining || from == RTS && to == SQD
	}
}

func (q *QP) setSettings(next settings) {
	q.set, q.m.Settings = next, next.Settings
	q.shown.setSettings(next)
}

// reset returns to RESET. Nothing may be outstanding.
func (q *QP) reset() {
	q.m.Reset((*host)(q), q.sq.tail.Load())
	q.lifetime = lifetime{earlierICRCs: q.badICRCs()}
	q.setSettings(q.defaultSettings())
	q.shown.reset()
}

// followSettings aims the flow at the peer, and has a reliable one join the path's window.
func (q *QP) followSettings(from, to State, next *settings) {
	if to == RTR && q.cfg.Type != UD {
		q.m.Responder.Expect(next.peer.PSN)
		q.joinPeer(next)
	} else if next.route.Dst.IsValid() {
		q.flow.Aim(next.route.Envelope)
	}
	if q.cfg.Type == RC && from == RTR {
		q.flow.JoinWindow(next.MTU)
		q.m.Requester.Timing = q.flow.Timing()
		q.shown.path.Store(q.flow.Path())
	}
}

var errBefore = map[State]error{
	Reset: errors.New("the queue pair is in RESET; call Connect or Modify first"),
	Init:  errors.New("the queue pair is in INIT, and sends need RTS"),
	RTR:   errors.New("the queue pair is in RTR, and sends need RTS"),
}

// admit lets in the posts that a state allows.
func (q *QP) admit(state State) {
	sends, receives := q.ended, q.ended
	if q.ended == nil {
		sends = errBefore[state]
		if state == Reset {
			receives = sends
		}
	}
	q.sq.refuse(sends)
	if q.cfg.SRQ == nil {
		q.rq.refuse(receives)
	}
}
