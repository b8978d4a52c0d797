// Package verbs has the words in which the engine, the protocol and packages mr and qp speak of
// memory and counters. They are here so that no public package has to export them.
package verbs

import (
	"errors"
	"fmt"

	"github.com/goroce/roce/packet"
)

// Waiting says whether an access may wait for the application's code, which is a
// Store's method or whatever else holds the region.
type Waiting uint8

// The two answers.
const (
	MayWait Waiting = iota
	NoWait          // fail with ErrWouldWait instead
)

// ErrWouldWait means that an access with [NoWait] was not made.
var ErrWouldWait = errors.New("the memory is not at hand")

// A Change is what an atomic operation does to a word.
type Change struct {
	Add     bool // Operand is added, instead of taking the word's place
	IfEqual bool // nothing happens unless the word is Compare
	Operand uint64
	Compare uint64
}

// Apply returns what becomes of a word.
func (c Change) Apply(old uint64) uint64 {
	switch {
	case c.IfEqual && old != c.Compare:
		return old
	case c.Add:
		return old + c.Operand
	}
	return c.Operand
}

// A Refusal is why a peer's request cannot be carried out.
//
//nolint:errname // a verdict first, and an error only as a cause
type Refusal struct {
	Reason           packet.DropReason
	Summary          string
	Expected, Actual string
	Cause            error // Actual, if that was an error; not wrapped, since a Store's could pass for the connection's
	Foreseen         bool  // the program has brought it about on purpose, so it is no incident
}

// Refuse returns a Refusal with the evidence for it.
func Refuse[E, A any](reason packet.DropReason, summary string, expected E, actual A) *Refusal {
	cause, _ := any(actual).(error)
	return &Refusal{Reason: reason, Summary: summary, Expected: fmt.Sprint(expected), Actual: fmt.Sprint(actual), Cause: cause}
}

func (r *Refusal) Error() string {
	return fmt.Sprintf("%s (expected %s, got %s)", r.Summary, r.Expected, r.Actual)
}

// An Incident is something other than traffic or a drop that is counted.
type Incident int

// The incidents, each named after its field of qp.Counters.
const (
	Retransmitted Incident = iota
	Probes
	Timeouts
	NAKsSent
	NAKsReceived
	RNRNAKsSent
	RNRWaits
	CNPsSent
	CNPsReceived
	Incidents // how many kinds there are
)
