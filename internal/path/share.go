package path

import (
	"cmp"
	"time"

	"github.com/goroce/roce/internal/sched"
)

// This file divides a path's congestion window among its flows.
//
// While the window has room, a flow gets what it asks for. Otherwise it joins a queue,
// and is woken when a quantum is free for it: first come, first served. Two rules keep
// one flow from holding up another. A short message skips the queue, on a small
// allowance beside the window. And a flow that has stalled loses its part of the
// window to those that wait.

const (
	// MinWeight is the least that a packet counts in a window, since even an empty one
	// takes room in the peer's socket.
	MinWeight = 512

	// quantum is the most that a waiting flow is given at a time. It fills two sends.
	quantum = 128 << 10

	// ShortBytes is the most that counts as short: a few packets, which are better off
	// sharing a send than filling one.
	ShortBytes = 16 << 10

	// priorityShare makes the allowance for short messages an eighth of the window.
	priorityShare = 8

	// minStall is how long a flow keeps its part of the window while the whole peer is
	// silent. The peer's process may have paused, with our packets still in its socket.
	minStall = 50 * time.Millisecond
)

// Weight returns what a packet with so much payload counts in a window.
func Weight(payload int) int { return max(payload, MinWeight) }

// sharing is the path's side of the accounts.
type sharing struct {
	charged  int // the sum of its flows', which counts against the window
	priority int // the sum of its flows', which counts against the allowance

	waiting queue[Flow] // those that wait for a quantum, in order of arrival
	holding queue[Flow] // those with something charged or priority, by movedAt

	answeredAt time.Duration // when any flow last had an answer
	proven     time.Duration // when the latest packet was sent that is known to have arrived
	probing    bool          // since the last answer, a waiting flow was let send one packet
	timedOut   bool          // since the last answer, a flow has timed out

	timer    sched.Timer // runs checkStalls while flows wait
	timerSet bool
}

// A share is one flow's side of the accounts. What it holds, which is inFlight and
// granted together, is split into charged, priority and released.
type share struct {
	inFlight int // as last reported
	granted  int // given to it, and not yet reported as sent

	charged, priority int
	released          int // no longer counted, because the flow stalled

	bulkUntil time.Duration // it has lately had more than a short message
	grantedAt time.Duration // when it was last given anything
	want      int           // what it is waiting for
	least     int           // the smallest grant that it can make good use of
	movedAt   time.Duration // when it last had an answer, or began to hold something

	waiting, holding place[Flow]
}

// grant takes a flow's report at the start of its turn, and tells the turn how much more
// may be put in flight.
func (p *Path) grant(f *Flow, r *Report, now time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s, t := &f.share, &f.turn
	p.account(f, r, now)
	t.window, t.quantum, t.paced = p.cc.Window, p.cc.Quantum, p.cc.Pace > 0
	p.noteWant(f, r)
	p.noteLength(f, r, now)
	if p.waiting.len == 0 && s.want-s.granted <= p.free(f, now) {
		p.give(f, s.want-s.granted, now)
		if s.want == r.Want && p.charged < t.window {
			p.cc.NoteIdle(now)
		}
	} else {
		p.contend(f, r, t.window, now)
	}
	// The whole grant counts as in flight, unless settle hears otherwise.
	t.room, t.inFlight, t.shared = s.granted, r.InFlight, !p.isAlone(f)
	s.inFlight, s.granted = s.inFlight+s.granted, 0
	f.active = s.inFlight > 0 || s.waiting.queued
}

// noteWant records what f asks for. Even a flow whose share was released keeps to the window.
func (p *Path) noteWant(f *Flow, r *Report) {
	s, window := &f.share, p.cc.Window
	s.want, s.least = min(r.Want, window-r.InFlight), 0
	if r.Pieces > 0 {
		s.least = cmp.Or(r.Least, window/r.Pieces+p.cc.Packet)
	}
}

// free returns how much both the window and the pace have for f.
func (p *Path) free(f *Flow, now time.Duration) int {
	return min(p.cc.Window-p.charged, p.paced(&f.share, now))
}

// contend finds out what f gets of a window that is not enough for everybody.
func (p *Path) contend(f *Flow, r *Report, window int, now time.Duration) {
	s := &f.share
	p.enqueue(f)
	p.serve(f, now)
	switch {
	case s.granted > 0 && p.waiting.len == 0:
		p.give(f, min(s.want-s.granted, p.free(f, now)), now)
	case s.waiting.queued && p.hasPriority(r, window):
		p.waiting.remove(&s.waiting)
		p.beginHolding(f, now)
		s.granted, s.grantedAt = r.Want, now
		s.priority += r.Want
		p.priority += r.Want
	}
	p.watchStalls()
}

// settle takes a flow's report at the end of its turn. With again set, a flow that
// wants more goes to the back of the queue.
func (p *Path) settle(f *Flow, r *Report, again bool, now time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := &f.share
	p.spend(s, -f.turn.room, now)
	p.account(f, r, now)
	if again {
		p.noteWant(f, r)
		p.enqueue(f)
	}
	p.serve(nil, now)
	p.watchStalls()
	f.active = s.inFlight+s.granted > 0 || s.waiting.queued
}

// account brings the accounts up to date with a report.
func (p *Path) account(f *Flow, r *Report, now time.Duration) {
	s := &f.share
	// A time-out while other flows get answers says nothing about the path.
	silent := r.TimedOut && p.answeredAt <= s.movedAt
	if silent && !p.timedOut {
		r.Lost, r.LostSent = r.Lost+s.inFlight, s.grantedAt
	}
	if r.Timed {
		p.proven = max(p.proven, r.TimedFrom)
	}
	if r.Delivered > 0 {
		p.answeredAt, p.probing, p.timedOut = now, false, false
		s.movedAt = now
		p.holding.remove(&s.holding) // it returns at the back, if it still holds anything
	}
	s.inFlight = r.InFlight
	p.holdOnly(f, s.inFlight+s.granted, now)
	p.learn(f, &r.News, now)
	f.timing = p.timing()
	if silent {
		p.timedOut = true
		p.startAllWaiting(now)
	}
}

// holdOnly makes f hold n bytes. That is more than before only for a packet that had
// to be sent whole.
func (p *Path) holdOnly(f *Flow, n int, now time.Duration) {
	s := &f.share
	surplus := s.released + s.charged + s.priority - n
	fromReleased := max(0, min(surplus, s.released))
	fromCharged := min(surplus-fromReleased, s.charged)
	fromPriority := surplus - fromReleased - fromCharged
	s.released -= fromReleased
	s.charged -= fromCharged
	p.charged -= fromCharged
	s.priority -= fromPriority
	p.priority -= fromPriority
	if s.charged+s.priority > 0 {
		p.beginHolding(f, now)
	} else {
		p.holding.remove(&s.holding)
	}
}

func (p *Path) beginHolding(f *Flow, now time.Duration) {
	if s := &f.share; !s.holding.queued {
		s.movedAt = now
		p.holding.pushBack(&s.holding)
	}
}

// enqueue puts f in the queue if it wants more, where it keeps a place that it has.
func (p *Path) enqueue(f *Flow) {
	s := &f.share
	switch {
	case s.want <= 0:
		p.waiting.remove(&s.waiting)
	case !s.waiting.queued && s.granted == 0:
		p.waiting.pushBack(&s.waiting)
	}
}

// serve gives what is free to the flows that wait, and wakes them. The flow that is
// asking, if any, is awake already.
func (p *Path) serve(asking *Flow, now time.Duration) {
	window := p.cc.Window
	for f := range p.waiting.all() {
		// Waiting for a fair amount keeps the sends full. A flow that is alone has
		// nobody to wait for.
		paced := p.paced(&f.share, now)
		if paced == 0 {
			p.awaitPace(now)
			return
		}
		n, free := min(f.share.want, quantum, p.cc.Quantum, window, paced), window-p.charged
		if p.isAlone(f) {
			if p.cc.Pace > 0 {
				n = min(f.share.want, paced)
			}
			n = min(n, free)
		}
		if n > free || n <= 0 {
			return
		}
		p.give(f, n, now)
		if f != asking {
			f.waker.Wake(f.share.want)
		}
	}
}

// give grants f n more bytes of the window, which ends its wait.
func (p *Path) give(f *Flow, n int, now time.Duration) {
	if n <= 0 {
		return
	}
	s := &f.share
	p.waiting.remove(&s.waiting)
	p.beginHolding(f, now)
	s.grantedAt = now
	s.granted += n
	s.charged += n
	p.charged += n
	p.spend(s, n, now)
}

// isAlone reports whether no other flow uses the window or waits for it.
func (p *Path) isAlone(f *Flow) bool {
	othersWait := p.waiting.len > 1 || p.waiting.len == 1 && !f.share.waiting.queued
	return p.charged == f.share.charged && !othersWait
}

// hasPriority reports whether all that a flow has to send may skip the queue.
func (p *Path) hasPriority(r *Report, window int) bool {
	return r.InFlight+r.Want <= ShortBytes && p.priority+r.Want <= max(window/priorityShare, MaxMTU)
}

// leave takes f's last report, which has nothing in flight, and gives back all it holds.
func (p *Path) leave(f *Flow, r *Report) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	f.share.granted = 0
	p.waiting.remove(&f.share.waiting)
	p.account(f, r, now)
	p.serve(nil, now)
	p.reliable--
	p.outlier = nil // so as not to keep f alive
}
