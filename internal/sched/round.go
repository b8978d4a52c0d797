package sched

import "sync"

// A standIn is a reader or the gatherer, which runs other tasks' steps in rounds. One
// goroutine at a time is on duty as that. If a step holds it up, the relief puts a new one
// on duty, which takes over all these fields.
type standIn struct {
	relief relief

	round []*Task  // whose steps are to be run
	next  int      // the first of them that has not been started
	held  []Outbox // to flush at the end of the round
	woke  bool     // the round has made another goroutine runnable
}

// serve runs loop until it returns on the goroutine that is on duty. Each relief
// starts loop anew, so it must begin by finishing the round.
func (s *standIn) serve(loop func()) {
	var goroutines sync.WaitGroup
	s.relief.successor = func() { goroutines.Go(loop) }
	s.relief.successor()
	goroutines.Wait()
	s.relief.stop()
}

// finishRound runs the steps that are left in the round, and sends what they held
// back. If the round had one task and that has more to do, it is returned.
//
// If stillOnDuty is false the caller has been relieved, and must not touch s again.
func (s *standIn) finishRound() (unfinished *Task, stillOnDuty bool) {
	s.relief.rounds.Add(1)
	role := InRound
	if len(s.round) == 1 {
		role = Sole
	}
	for s.next < len(s.round) {
		t := s.round[s.next]
		s.next++
		outcome, onDuty := s.run(t, role)
		if !onDuty {
			return nil, false
		}
		switch {
		case outcome.More && !outcome.Declined && role == Sole:
			unfinished = t
		case outcome.More || outcome.Declined:
			t.Wake()
			s.woke = true
		}
		s.woke = s.woke || outcome.Woke
		s.hold(outcome.Held)
	}
	clear(s.round)
	s.round, s.next = s.round[:0], 0
	return unfinished, s.flush()
}

// run takes a step of t, under the eye of the relief.
func (s *standIn) run(t *Task, role Role) (_ Outcome, stillOnDuty bool) {
	t.listed.Store(false) // what arrives from now on needs another step
	if t.sched.isCautious() {
		return Outcome{Declined: true}, true
	}
	ticket := s.relief.enter()
	outcome := t.tryStep(role)
	if s.relief.leave(ticket) {
		return outcome, true
	}
	// The successor knows nothing of this outcome, so it is dealt with here.
	if outcome.Held != nil {
		outcome.Held.Flush()
	}
	if outcome.More || outcome.Declined {
		t.Wake()
	}
	return outcome, false
}

func (s *standIn) hold(o Outbox) {
	if o != nil && (len(s.held) == 0 || s.held[len(s.held)-1] != o) {
		s.held = append(s.held, o)
	}
}

// flush sends what the round held back. A send waits if the socket's buffer is full.
func (s *standIn) flush() (stillOnDuty bool) {
	for len(s.held) > 0 {
		last := len(s.held) - 1
		outbox := s.held[last]
		s.held[last], s.held = nil, s.held[:last]
		ticket := s.relief.enter()
		outbox.Flush()
		if !s.relief.leave(ticket) {
			return false
		}
	}
	return true
}
