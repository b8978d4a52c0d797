package qp

import (
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// common is what the requester and the responder of a queue pair share. Neither refers
// to the other.
type common struct {
	typ   Type
	slot  *engine.Slot
	dma   *mr.DMA
	shown *snapshot // where getters find the state

	state State
	cause error // of ERR or SQE
	set   settings

	selective bool // the peer has shown that it speaks selective repeat
	leisurely bool // see leisure.go
	detached  bool // see detach.go

	now     time.Duration // when the step began
	arrival *link.Batch   // the one being handled, or nil
	results results
}

// results are what a step has for the application.
type results struct {
	any             bool
	sends, receives completions
	calls           []*call
	events          []Event
	discard         bool // requests end without completions
}

type completions struct {
	list   []Completion
	urgent bool // one is solicited, or a failure
}

func (c *completions) pushTo(cq *CQ) {
	if len(c.list) > 0 {
		cq.push(c.list, c.urgent)
		c.list, c.urgent = c.list[:0], false
	}
}

// complete adds a completion to one of the two lists, as failed if err is set.
func (c *common) complete(to *completions, done Completion, solicited bool, err *Error) {
	if c.results.discard {
		return
	}
	if err != nil {
		done = Completion{ID: done.ID, Op: done.Op, Status: err.Status, Err: err}
	}
	done.QPN = c.slot.QPN
	to.list = append(to.list, done)
	to.urgent = to.urgent || solicited || err != nil
	c.results.any = true
}

func (c *common) raise(event EventType, cause error) {
	c.results.events = append(c.results.events, Event{Type: event, Err: cause})
	c.results.any = true
}

func (c *common) setState(s State, cause error) {
	c.state, c.cause = s, cause
	c.shown.setState(s, cause)
}

// fail moves to ERR, unless the queue pair is there already. The requests are flushed
// later in the step, by [machine.flush].
func (c *common) fail(cause error) {
	if c.state != Err {
		c.setState(Err, cause)
		c.results.any = true
	}
}

// failWith is fail for a cause that no completion reports.
func (c *common) failWith(event EventType, cause error) {
	if c.state != Err {
		c.raise(event, cause)
		c.fail(cause)
	}
}

// drop counts the packet being handled as dropped.
func drop[E, A any](c *common, reason packet.DropReason, expected E, actual A) {
	c.slot.Drop(engine.Detail(c.slot.Engine, packet.Drop{Reason: reason, Peer: c.arrival.Src}, expected, actual))
}

// flagsOf returns the bits of a packet that selective repeat gives a meaning to. Without
// extensions they are reserved, and so ignored.
func (c *common) flagsOf(datagram []byte) selective.Flags {
	if !c.slot.Engine.Extensions {
		return 0
	}
	return selective.FlagsOf(datagram)
}

// packetsFor returns how many packets carry length bytes.
func (c *common) packetsFor(length uint32) seq {
	if length <= uint32(c.set.mtu) {
		return 1
	}
	return seq((length-1)/uint32(c.set.mtu) + 1)
}
