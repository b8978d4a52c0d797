package sched

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/link"
)

const testPeriod = 50 * time.Microsecond

// A rig is a reader whose socket brings packets for one task, and that task's stepper. Each packet
// answers a goroutine that waits for ready.
type rig struct {
	*Reader
	task  *Task
	ready chan struct{}
	load  atomic.Pointer[Load]

	arrived           atomic.Int32
	unwatched, closed atomic.Bool
	readable          chan struct{}

	inbox     atomic.Int32
	stall     atomic.Int64 // how long the next step takes
	deadline  atomic.Int64 // that each step leaves, if not 0
	woke      atomic.Bool
	steps     atomic.Int32
	borrowing atomic.Int32 // waiters that have read
}

func withRig(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{ready: make(chan struct{}, 1), readable: make(chan struct{}, 1)}
		r.load.Store(&Load{Running: 1, Processors: 2})
		s := New(NewClock(), func() Gauge { return r.gauge })
		r.task = s.NewTask((*stepper)(r))
		r.task.Unlock()
		r.Reader = s.NewReader(r, testPeriod, func() bool {
			n, err := r.Read(new(link.Batches{{}}))
			if n > 0 {
				r.inbox.Add(1)
				r.Assign(r.task)
			}
			return err == nil
		})
		go r.task.Serve()
		go s.Work()
		go r.Serve()
		test(t, r)
		time.Sleep(time.Second)
		r.closed.Store(true)
		chans.Signal(r.readable)
		r.end()
		s.Close()
	})
}

func (r *rig) end() {
	r.task.Lock()
	defer r.task.Unlock()
	r.task.End()
}

// gauge counts the goroutine that the reader has just woken as runnable.
func (r *rig) gauge() Load {
	load := *r.load.Load()
	if r.woke.Swap(false) {
		load.Runnable++
	}
	return load
}

func (r *rig) arrive() {
	if r.arrived.Add(1); !r.unwatched.Load() {
		chans.Signal(r.readable)
	}
}

func (r *rig) Poll(*link.Batches) (int, error) {
	if r.arrived.Swap(0) > 0 {
		return 1, nil
	}
	time.Sleep(time.Microsecond)
	return 0, nil
}

func (r *rig) Wait() error {
	for r.Watch(true); ; {
		switch <-r.readable; {
		case r.closed.Load():
			return net.ErrClosed
		case r.arrived.Load() > 0:
			return nil
		}
	}
}

func (r *rig) Watch(on bool) {
	if r.unwatched.Store(!on); !on {
		r.borrowing.Add(1)
	} else if r.arrived.Load() > 0 {
		chans.Signal(r.readable)
	}
}

func (*rig) Yield() {}

// stepper is a rig as a Stepper, whose Receive is not the socket's.
type stepper rig

func (*stepper) Begin(time.Duration)  {}
func (*stepper) Arrived() (int, bool) { return 0, false }
func (*stepper) Unsent(int) int       { return 0 }

func (s *stepper) Receive() {
	s.steps.Add(1)
	time.Sleep(time.Duration(s.stall.Swap(0)))
	if s.inbox.Swap(0) > 0 {
		s.woke.Store(!s.unwatched.Load())
		chans.Signal(s.ready)
	}
}

func (s *stepper) Send(Mode) Outcome {
	if d := time.Duration(s.deadline.Swap(0)); d != 0 {
		return Outcome{Deadline: s.sched.clock.Now() + d}
	}
	return Outcome{Deadline: Never}
}

func (*rig) Receive(*link.Batches) (int, error) { panic("a poller is polled") }

// call waits for an answer that comes after 10 µs, and reports whether the caller read the socket.
func (r *rig) call() bool {
	synctest.Wait()
	before := r.borrowing.Load()
	time.AfterFunc(10*time.Microsecond, r.arrive)
	r.task.Await(r.ready, nil, nil)
	<-r.ready
	return r.borrowing.Load() > before
}

// calls returns how many of n callers read the socket.
func (r *rig) calls(n int) (read int) {
	for range n {
		if r.call() {
			read++
		}
	}
	return read
}

func TestOnlyALoneWaiterReads(t *testing.T) {
	for name, c := range map[string]struct {
		load     Load
		excluded bool
		want     int
	}{
		"alone":                         {load: Load{Running: 1, Processors: 2}, want: 100 - loneRounds},
		"with one processor":            {load: Load{Running: 1, Processors: 1}},
		"with no processor idle":        {load: Load{Running: 4, Processors: 4}, want: busyLooks - 2},
		"beside one that could run":     {load: Load{Runnable: 1, Running: 1, Processors: 2}},
		"while a step could be held up": {load: Load{Running: 1, Processors: 2}, excluded: true},
	} {
		withRig(t, func(t *testing.T, r *rig) {
			if r.load.Store(&c.load); c.excluded {
				r.sched.ExcludeWaiters()
			}
			if got := r.calls(100); got != c.want {
				t.Errorf("%s: %d callers read the socket, want %d", name, got, c.want)
			}
		})
	}
}

func TestAWaiterTakesTheStepsOfItsGroup(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		other := r.sched.NewTask(nil)
		Join(r.task, other)
		r.calls(2 * loneRounds)
		time.AfterFunc(time.Microsecond, r.arrive)
		if other.Await(r.ready, nil, nil); len(r.ready) == 0 {
			t.Error("the waiter for one task has not taken the step of the other")
		}
	})
}

func TestTheReaderServesWhileNobodyWaits(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		if r.calls(loneRounds); !r.call() {
			t.Error("the socket was not lent")
		}
		r.arrive()
		if synctest.Wait(); len(r.ready) == 0 {
			t.Error("a packet waits for the waiter to come back")
		}
	})
}

func TestAWaiterGivesUp(t *testing.T) {
	ended := make(chan struct{})
	close(ended)
	for name, c := range map[string]struct {
		cancel, closed chan struct{}
		company        bool
		want           time.Duration
	}{
		"in silence":  {want: waitPeriods * testPeriod},
		"cancelled":   {cancel: ended, want: yieldInterval},
		"closed":      {closed: ended, want: yieldInterval},
		"for another": {company: true, want: yieldInterval},
	} {
		withRig(t, func(t *testing.T, r *rig) {
			r.calls(2 * loneRounds)
			if c.company {
				time.AfterFunc(time.Microsecond, func() { r.load.Store(&Load{Runnable: 1, Running: 1, Processors: 2}) })
			}
			start := time.Now()
			if r.task.Await(r.ready, c.cancel, c.closed); time.Since(start) != c.want || r.unwatched.Load() {
				t.Errorf("%s: it left after %v, want %v; the socket is unwatched: %v", name, time.Since(start), c.want, r.unwatched.Load())
			}
		})
	}
}

func TestAWaiterThatIsExcludedMeanwhileLeavesTheStepToTheTask(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.calls(2 * loneRounds)
		time.AfterFunc(time.Microsecond, r.sched.ExcludeWaiters)
		time.AfterFunc(2*time.Microsecond, r.arrive)
		r.stall.Store(int64(time.Millisecond))
		start := time.Now()
		if r.task.Await(r.ready, nil, nil); time.Since(start) >= time.Millisecond {
			t.Error("the waiter was held up by the step")
		}
		<-r.ready
	})
}

func TestNobodyPollsInASilenceThatAWaiterHasSatOut(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.calls(2 * loneRounds)
		r.task.Await(r.ready, nil, nil)
		if r.call() {
			t.Error("a second waiter has polled")
		}
	})
}

func TestATaskThatHasEndedKeepsNoWaiterBusy(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.calls(2 * loneRounds)
		r.deadline.Store(int64(10 * time.Microsecond))
		r.call()
		r.end()
		ctx, cancel := context.WithTimeout(t.Context(), 10*testPeriod)
		defer cancel()
		if r.task.Await(r.ready, ctx.Done(), nil); ctx.Err() != nil {
			t.Error("the waiter has polled until it was cancelled")
		}
	})
}

func TestAWaiterThatPanicsGivesTheSocketBack(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.calls(2 * loneRounds)
		read := r.read
		func() {
			defer func() { _ = recover() }()
			r.read = func() bool {
				r.read = read
				panic("as a tap might")
			}
			r.task.Await(r.ready, nil, nil)
			t.Error("the socket was not lent")
		}()
		r.arrive()
		<-r.ready // or else the bubble is deadlocked
	})
}

func TestLoansThatDoNotPayBecomeRare(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		read := 0
		for range 2000 {
			read += r.calls(1)
			r.arrive() // while the caller is busy elsewhere
			<-r.ready
		}
		if read < freeLosses/2 || read > freeLosses+mostDoublings {
			t.Errorf("%d of 2,000 callers read the socket", read)
		}
		if r.calls(loneRounds << mostDoublings); r.calls(100) != 100 {
			t.Error("the socket is not lent once that would pay")
		}
	})
}

func TestANearDeadlineOutlivesItsWaiter(t *testing.T) {
	const near = 10 * time.Microsecond
	for _, comesBack := range []bool{true, false} {
		withRig(t, func(t *testing.T, r *rig) {
			r.calls(2 * loneRounds)
			r.deadline.Store(int64(near))
			r.call()
			steps := r.steps.Load()
			if comesBack {
				r.task.Await(r.ready, nil, nil)
			} else {
				time.Sleep(near + lateTime)
			}
			if synctest.Wait(); r.steps.Load() != steps+1 {
				t.Errorf("comes back: %v: %d steps for one deadline", comesBack, r.steps.Load()-steps)
			}
		})
	}
}

func TestAWaiterThatIsHeldUpLosesTheSocket(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.calls(2 * loneRounds)
		r.stall.Store(int64(time.Second / 2))
		time.AfterFunc(mostStall, func() {
			r.arrive()
			if time.Sleep(time.Microsecond); r.arrived.Load() > 0 {
				t.Error("nobody reads the socket")
			}
		})
		if !r.call() {
			t.Error("the socket was not lent")
		}
	})
}
