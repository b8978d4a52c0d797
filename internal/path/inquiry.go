package path

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
)

const (
	// A question is repeated after about two round trips, but on a long path well before its
	// answer is due, so that losing one costs a fraction of a round trip.
	longestFirstRepeat = 10 * time.Millisecond

	repeatFactor = 3
	mostRepeats  = 5
)

// A serial numbers a path's questions from 1.
type serial uint64

// An answer is what the peer said to one question. It never changes.
type answer struct {
	to   serial
	peer Peer
}

// An inquiry asks a path's peer who it is, once for all the flows that want to know.
type inquiry struct {
	latest atomic.Pointer[answer] // to the latest question that has one

	mu       sync.Mutex // guards what follows
	secret   uint64     // a question's token is this plus its serial
	asked    serial
	wanted   serial        // some flow believes no answer to an earlier question
	envelope link.Envelope // of the questions
	timer    sched.Timer
	waiting  bool          // the timer is set
	interval time.Duration // of the timer
	repeats  int           // that are left
	silent   bool          // all repeats were spent, and no hello has come since
}

// inquire sees to it that a question will leave, and returns its serial.
func (p *Path) inquire(e link.Envelope, patience time.Duration) serial {
	q := &p.inquiry
	q.mu.Lock()
	wanted := q.asked + 1
	q.wanted, q.envelope = wanted, e

	// Flows that come in a crowd share the next question, if that is due soon.
	first := min(patience, longestFirstRepeat)
	soon := q.waiting && q.interval <= repeatFactor*first
	q.repeats = mostRepeats
	if q.silent {
		q.repeats = 0
	}
	if soon {
		q.mu.Unlock()
		return wanted
	}
	q.interval = first
	p.askAndUnlock()
	return wanted
}

// askAndUnlock sends the next question, and sets the timer. The inquiry's lock is held,
// and is released before the send.
func (p *Path) askAndUnlock() {
	q := &p.inquiry
	if q.asked == 0 {
		q.secret = p.table.cfg.Random()
	}
	q.asked++
	q.waiting = true
	if q.timer == nil {
		q.timer = p.afterFunc(q.interval, p.askAgain)
	} else {
		q.timer.Reset(q.interval)
	}
	e, token := q.envelope, q.secret+uint64(q.asked)
	q.mu.Unlock()
	p.sendHello(e, hello.Message{Token: token})
}

// askAgain runs when a question has gone unanswered. An answer that comes after the last
// repeat still counts.
func (p *Path) askAgain() {
	q := &p.inquiry
	inUse := p.isInUse()
	q.mu.Lock()
	switch {
	case !q.waiting:
	case !inUse:
		q.waiting = false
	case q.wanted > q.asked:
		p.askAndUnlock()
		return
	case q.repeats > 0:
		q.repeats--
		q.interval *= repeatFactor
		p.askAndUnlock()
		return
	default:
		q.waiting, q.silent = false, true
	}
	q.mu.Unlock()
}

// takeAnswer reports whether m answers one of the inquiry's questions.
func (p *Path) takeAnswer(m *hello.Message) bool {
	q := &p.inquiry
	q.mu.Lock()
	to := serial(m.Token - q.secret)
	if to == 0 || to > q.asked {
		q.mu.Unlock()
		return false
	}
	if latest := q.latest.Load(); latest == nil || to > latest.to {
		q.latest.Store(&answer{to: to, peer: p.peerIn(m)})
	}
	q.silent = false
	switch {
	case !q.waiting:
	case q.wanted > q.asked:
		p.askAndUnlock()
		return true
	case to >= q.wanted:
		q.waiting = false
		q.timer.Stop()
	}
	q.mu.Unlock()
	return true
}

// noteQuestion takes a question of the peer's as a sign that ours are worth repeating.
func (q *inquiry) noteQuestion() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.silent {
		q.silent, q.repeats = false, mostRepeats
	}
}
