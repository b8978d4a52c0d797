// Package checker finds the mistakes of an RDMA program that a NIC hides, as a sanitizer does. Package uverbs tells it
// what the programs do, and it reports each mistake once.
package checker

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// maxPrinted is the most reports that a job prints. The rest only count.
const maxPrinted = 1000

// A Checker watches one job. It is safe for concurrent use.
type Checker struct {
	print   func(text string)
	ignored []Kind
	writes  writeLog

	mu       sync.Mutex // guards what follows
	seen     map[mistake]bool
	errors   int
	locked   map[int]uint64 // the bytes that each process has registered
	unmapped map[int]*Place // by process: a use of unmapped memory that no request has been blamed for, or nil
}

// New returns a checker that gives each report to print, as one line.
func New(print func(text string), ignored ...Kind) *Checker {
	return &Checker{print: print, ignored: ignored, seen: make(map[mistake]bool), locked: make(map[int]uint64), unmapped: make(map[int]*Place)}
}

// A Place says where a mistake was made, as far as is known.
type Place struct {
	Process child.Process
	Verb    string
	Device  string
	QPN     packet.QPN
	ID      *uint64 // the request's wr_id

	why error
}

func (p Place) String() string {
	parts := []string{fmt.Sprintf("process %d %q", p.Process.PID, p.Process.Name), p.Verb, p.Device}
	if p.QPN != 0 {
		parts[2] += fmt.Sprint(" qp ", p.QPN)
	}
	if p.ID != nil {
		parts = append(parts, fmt.Sprintf("wr_id %#x", *p.ID))
	}
	return strings.Join(parts, ", ")
}

// A Kind names a sort of mistake, in its report and to users who want it ignored.
type Kind string

const (
	bufferChanged  Kind = "buffer-changed"
	bufferGone     Kind = "buffer-gone"
	receiveGone    Kind = "receive-gone"
	unmappedMemory Kind = "unmapped-memory"
	sendOverrun    Kind = "send-overrun"
	cqOverrun      Kind = "cq-overrun"
	busy           Kind = "busy"
	leak           Kind = "leak"
	lockLimit      Kind = "memlock"
)

// Kinds lists them all.
var Kinds = []Kind{bufferChanged, bufferGone, receiveGone, unmappedMemory, sendOverrun, cqOverrun, busy, leak, lockLimit}

// A mistake is reported once, however many queue pairs and requests the process makes it with.
type mistake struct {
	kind Kind
	pid  int
	verb string
}

func (c *Checker) report(k Kind, at Place, format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m, level := mistake{k, at.Process.PID, at.Verb}, "warning"
	if c.seen[m] || slices.Contains(c.ignored, k) {
		return
	}
	if k != lockLimit {
		c.errors, level = c.errors+1, "error"
	}
	if len(c.seen) < maxPrinted {
		c.seen[m] = true
		c.print(fmt.Sprintf("%s: %s: %v: %s", level, k, at, fmt.Sprintf(format, args...)))
	}
}

// Finish returns how many errors the job has made. It is called when the programs have ended.
func (c *Checker) Finish() (errors int) {
	c.mu.Lock()
	unblamed := c.unmapped
	c.unmapped = make(map[int]*Place)
	c.mu.Unlock()
	for _, at := range unblamed {
		if at != nil {
			c.report(unmappedMemory, *at, "%v", at.why)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.errors
}

// Failed takes why a request or a queue pair has failed.
func (c *Checker) Failed(at Place, why error) {
	if refusal, is := errors.AsType[*verbs.Refusal](why); is {
		why = refusal.Cause
	}
	if gone, is := errors.AsType[*child.UnmappedError](why); is {
		c.report(unmappedMemory, at, "%v", gone)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.unmapped[at.Process.PID] = nil
	}
}

// AccessFailed takes why the device could not reach memory. A request or a queue pair mostly fails next, which tells
// more. But an unreliable WRITE is only dropped.
func (c *Checker) AccessFailed(at Place, why error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.unmapped[at.Process.PID]; !known && errors.As(why, new(*child.UnmappedError)) {
		at.why, c.unmapped[at.Process.PID] = why, &at
	}
}

// ReceiveGone says that a receive is still posted, whose buffer is not there any more.
func (c *Checker) ReceiveGone(at Place, b Buffer, why error) {
	c.report(receiveGone, at, "a receive into %v is still posted, but %v", b, why)
}

// Overfull says that a CQ has got a completion beyond its size.
func (c *Checker) Overfull(at Place, size uint32) {
	c.report(cqOverrun, at, "this completion finds %d in a CQ that was made for %[1]d; a NIC would fail the CQ and its queue pairs", size)
}

// Busy says that an object could not be destroyed.
func (c *Checker) Busy(at Place, why error) { c.report(busy, at, "%v", why) }

// Closed says that a context is being closed while it has some objects.
func (c *Checker) Closed(at Place, left string) { c.report(leak, at, "the context still has %s", left) }

// Registered says that a process has registered memory that a NIC would pin, or with a negative length that it has
// deregistered it.
func (c *Checker) Registered(at Place, length int64) {
	c.mu.Lock()
	total := c.locked[at.Process.PID] + uint64(length)
	if c.locked[at.Process.PID] = total; total == 0 {
		delete(c.locked, at.Process.PID)
	}
	c.mu.Unlock()
	if limit := at.Process.LockLimit; length > 0 && total > limit {
		c.report(lockLimit, at, "%d bytes are registered, which a NIC would refuse, since RLIMIT_MEMLOCK is %d", total, limit)
	}
}
