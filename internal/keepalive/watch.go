// Package keepalive makes an idle connection fail when its peer is gone.
//
// With a standard peer, each connection sends its own pings, which are empty requests that the peer
// must acknowledge (watch.go). The connections to a device with this module's extensions instead
// share a roll call: one periodic question that asks the peer which of them it still has. Its cost
// hardly grows with their number (roll.go). Either way it is a ping that finds a silent peer dead,
// so the error is that of any other request.
//
// A peer that has restarted, or whose port is closed, is found sooner (suspicion.go). Each life of
// a device, from its opening to its closing, has a random ID that shows a restart.
package keepalive

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
)

// A connection's time-out is divided into beats, which by default last a second. A ping takes a
// little over half the time-out to fail, so it must begin within six beats.
const beats = 15

// A connection that is on no roll pings after soonestPing to latestPing beats.
const soonestPing, latestPing = 3, 5

// A Conn is a connection to watch. Its methods are called from any goroutine.
type Conn interface {
	// Ping returns once the peer has answered, or the connection has ended. If the connection ended
	// for want of an answer, the result silence holds the cause.
	Ping() (ok bool, silence error)

	// Fail ends the connection.
	Fail(cause error)

	// Forsake ends the connection as if a request had gone unanswered, because the peer is known to
	// have gone.
	Forsake(why error)

	// Ended reports whether the connection has ended. It does not wait.
	Ended() bool

	// Line returns how to ask the peer about the connection, if it is known to take roll calls.
	// Otherwise only the envelope is set.
	Line() (_ Line, _ hello.Name, ok bool)
}

// A Line is what the connections on one roll have in common. The ping of any one of them
// therefore stands for all.
type Line struct {
	Envelope link.Envelope
	Instance hello.Instance // of the peer
	MTU      int

	// These decide how long a ping takes to fail.
	RetryAfter time.Duration
	Retries    int
}

// beat returns the length of a beat for a time-out. It is capped behind NAT, so that even pings
// come within the 30 s for which Linux keeps its shortest mappings.
func (l *Line) beat(timeout time.Duration) time.Duration {
	const longestBehindNAT = 4 * time.Second
	if l.Envelope.Translated {
		return min(timeout/beats, longestBehindNAT)
	}
	return timeout / beats
}

// A Table watches the connections of one device. It is safe for concurrent use.
type Table struct {
	send func(link.Envelope, hello.Message)

	mu      sync.Mutex // guards what follows, and all rolls and watches
	random  *rand.Rand
	rolls   map[rollKey]*roll
	byToken map[uint64]*roll

	suspicions       map[suspect]*suspicion
	suspicionByToken map[uint64]*suspicion
}

// NewTable returns a table that sends its questions through send. The table takes over the random
// source, whose numbers a peer must not be able to guess.
func NewTable(send func(link.Envelope, hello.Message), source rand.Source) *Table {
	return &Table{
		send: send, random: rand.New(source), rolls: make(map[rollKey]*roll), byToken: make(map[uint64]*roll),
		suspicions: make(map[suspect]*suspicion), suspicionByToken: make(map[uint64]*suspicion),
	}
}

// between returns a random time, which keeps connections that began together from staying in step.
func (t *Table) between(least, most time.Duration) time.Duration {
	return least + time.Duration(t.random.Int64N(int64(most-least)+1))
}

// A Watch is the keepalive of one connection. At any time it is on a roll, waits for its timer,
// or pings.
type Watch struct {
	table   *Table
	conn    Conn
	timeout time.Duration
	stopped bool

	timer *time.Timer
	due   time.Time

	roll     *roll
	name     hello.Name
	age      int // answered calls since the peer last named it
	scouting bool
}

// Watch makes c fail within timeout of its peer's end, until [Watch.Stop] is called.
func (t *Table) Watch(c Conn, timeout time.Duration) *Watch {
	w := &Watch{table: t, conn: c, timeout: timeout}
	w.resume()
	return w
}

// Stop ends the watch. A ping that is under way ends with its connection.
func (w *Watch) Stop() {
	w.table.mu.Lock()
	defer w.table.mu.Unlock()
	w.stopped = true
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.roll != nil {
		w.roll.remove(w)
	}
}

// resume starts the next wait, on a roll or on a timer, after a sign of life from the peer.
func (w *Watch) resume() {
	line, name, shares := w.conn.Line()
	t, beat := w.table, line.beat(w.timeout)
	t.mu.Lock()
	defer t.mu.Unlock()
	if !w.stopped && (!shares || !t.enrol(w, line, name)) {
		w.pingAfter(t.between(soonestPing*beat, latestPing*beat))
	}
}

func (w *Watch) pingAfter(d time.Duration) {
	w.due = time.Now().Add(d)
	w.timer = time.AfterFunc(d, w.onTimer)
}

func (w *Watch) onTimer() {
	t, beat := w.table, w.timeout/beats
	t.mu.Lock()
	// A timer is this late only when the process has been stopped. All the timers are then due
	// together, so their pings are spread out.
	crowded := time.Since(w.due) > beat/4 && !w.due.IsZero() && !w.stopped
	if crowded {
		w.pingAfter(t.between(1, beat))
		w.due = time.Time{} // it is put off only once
	}
	t.mu.Unlock()
	if crowded {
		return
	}
	if ok, _ := w.conn.Ping(); ok {
		w.resume()
	}
}
