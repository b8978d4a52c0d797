package sched

import "sync"

// The gatherer runs the steps of tasks that have little to send. While it is being
// woken more of them join the list, and their packets then share a send.
type gatherer struct {
	standIn
	bell chan struct{}

	mu      sync.Mutex // guards what follows
	waiting []*Task
	closed  bool
}

func (g *gatherer) init(s *Scheduler) {
	g.relief.sched, g.bell = s, make(chan struct{}, 1)
}

func (g *gatherer) add(t *Task) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.waiting = append(g.waiting, t)
	g.ring()
}

func (g *gatherer) ring() {
	select {
	case g.bell <- struct{}{}:
	default:
	}
}

// beginRound makes a round of the tasks that are waiting. It reports false once the
// scheduler is closed.
func (g *gatherer) beginRound() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.round, g.waiting = g.waiting, g.round
	return !g.closed
}

func (g *gatherer) work() (stillOnDuty bool) {
	unfinished, onDuty := g.finishRound()
	if unfinished != nil {
		unfinished.Wake()
	}
	return onDuty
}

// Gather is the gatherer's goroutine. It returns after [Scheduler.Close].
func (s *Scheduler) Gather() {
	g := &s.gatherer
	g.serve(func() {
		for g.work() {
			<-g.bell
			if !g.beginRound() {
				return
			}
		}
	})
}

// GatherOnce is Gather for a simulation, which has no goroutines. It runs one round,
// and is called when [Scheduler.GathererWoken] is true.
func (s *Scheduler) GatherOnce() {
	g := &s.gatherer
	<-g.bell
	g.beginRound()
	g.work()
}

// GathererWoken reports whether the gatherer has been asked for a round.
func (s *Scheduler) GathererWoken() bool { return len(s.gatherer.bell) > 0 }

func (g *gatherer) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	g.ring()
}
