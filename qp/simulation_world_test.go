package qp

import (
	"bytes"
	"container/heap"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
)

// A world runs hosts, their queue pairs and the network between them on one goroutine
// and a clock of its own. It plays each goroutine of the real scheduler, and only when
// that has been woken, so a lost wake-up is a hang here too.
type world struct {
	rand  *rand.Rand
	trace *bytes.Buffer // nil unless wanted

	now       time.Duration
	agenda    agenda
	serial    int
	hosts     []*simHost
	drivers   []*simDriver
	weather   weather
	poll      time.Duration // of new hosts
	waiting   float64       // the chance that a goroutine waits for a queue pair when a reader parks
	isWaiting bool
	waiters   int           // that have read a socket
	maxPause  time.Duration // between a wake-up and its step
	timerLag  time.Duration // unless it is 0, short paths are not paced, as on a real host

	// onSend and onArrive, if set, see each packet as it leaves and arrives, unless it is hidden by
	// encryption.
	onSend, onArrive func(to *simHost, p *packet.Packet)

	handshakes handshakeWire
}

// weather is what the network does to packets.
type weather struct {
	loss, duplicate, reorder, mark float64
	delay                          time.Duration
	darkFrom, darkUntil            time.Duration // everything is lost
}

// A violation ends a run, as a panic.
type violation string

func violate(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

func succeed(err error) {
	if err != nil {
		violate("%v", err)
	}
}

func result[T any](v T, err error) T {
	succeed(err)
	return v
}

func newWorld(seed uint64) *world { return &world{rand: rand.New(rand.NewPCG(seed, 0))} }

func (w *world) chance(p float64) bool { return p > 0 && w.rand.Float64() < p }

func (w *world) upTo(d time.Duration) time.Duration {
	return time.Duration(w.rand.Int64N(int64(d) + 1))
}

// noisePool is cheaper to copy from than random bytes are to make.
var noisePool = sync.OnceValue(func() []byte {
	b := make([]byte, 512<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
})

func (w *world) noise(n int) []byte {
	pool := noisePool()
	return bytes.Clone(pool[w.rand.IntN(len(pool)-n):][:n])
}

func oneOf[T any](w *world, choices ...T) T { return choices[w.rand.IntN(len(choices))] }

func (w *world) log(format string, args ...any) {
	if w.trace != nil {
		fmt.Fprintf(w.trace, "%12v %s\n", w.now, fmt.Sprintf(format, args...))
	}
}

type appointment struct {
	at     time.Duration
	serial int
	do     func()
}

type agenda []*appointment

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(x any)   { *a = append(*a, x.(*appointment)) }

func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].serial < a[j].serial
}

func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}

func (w *world) after(d time.Duration, do func()) {
	w.serial++
	heap.Push(&w.agenda, &appointment{w.now + max(d, 0), w.serial, do})
}

// load is a sched.Gauge, for a process that mostly has a processor to spare, and one goroutine that a
// reader has woken or that is waiting.
func (w *world) load() sched.Load {
	load := sched.Load{Runnable: oneOf(w, 1, 1, 1, 1, 1, 1, 1, 2), Running: oneOf(w, 1, 1, 2), Processors: 2}
	if w.isWaiting {
		load.Runnable--
	}
	return load
}

// Now and AfterFunc make the world a sched.Clock.
func (w *world) Now() time.Duration { return w.now }

func (w *world) AfterFunc(d time.Duration, f func()) sched.Timer {
	t := &simTimer{world: w, f: f}
	t.Reset(d)
	return t
}

type simTimer struct {
	world   *world
	f       func()
	setting int // counts the calls of Reset and Stop
}

func (t *simTimer) Reset(d time.Duration) bool {
	if d <= 0 {
		violate("a timer is born due, which under synctest can crash the race detector")
	}
	t.setting++
	setting := t.setting
	t.world.after(d+t.world.timerLag, func() {
		if t.setting == setting {
			t.f()
		}
	})
	return true
}

func (t *simTimer) Stop() bool {
	t.setting++
	return true
}

// run goes on until nothing is left to happen.
func (w *world) run(limit time.Duration) {
	for {
		for _, d := range w.drivers {
			d.noteSteps()
			w.wake(&d.due, d.q.task.Woken(), d.step)
		}
		for _, h := range w.hosts {
			w.wake(&h.working, h.Sched.WorkerWoken(), h.Sched.WorkOnce)
			for _, q := range h.queues {
				w.wake(&q.reading, len(q.arrivals) > 0 || q.polling, q.read)
			}
		}
		if len(w.agenda) == 0 {
			return
		}
		next := heap.Pop(&w.agenda).(*appointment)
		w.now = max(w.now, next.at)
		if w.now > limit {
			violate("still busy after %v", limit)
		}
		next.do()
	}
}

// wake runs a goroutine's work after a pause, if it has been woken.
func (w *world) wake(due *bool, woken bool, work func()) {
	if *due || !woken {
		return
	}
	*due = true
	w.after(w.upTo(w.maxPause), func() {
		*due = false
		work()
	})
}

// A simDriver plays one queue pair's goroutine, and notices the steps of all others.
type simDriver struct {
	host      *simHost
	q         *QP
	afterStep func()
	due       bool
	noted     activity
	idle      int // steps of its own in a row with nothing in or out
}

// activity differs after any step that did something.
type activity struct {
	sent, received, posted, head uint64
	state                        State
	receives                     int
}

func (d *simDriver) activity() activity {
	sent, _ := d.q.flow.Sent()
	return activity{sent, d.q.shown.packetsReceived.Load(), d.q.sq.tail.Load(), d.q.m.Requester.Head(), d.q.State(), d.q.cfg.RecvCQ.held.Len()}
}

func (h *simHost) newCQ(size int) *CQ { return result(NewCQ(h.Engine, func(Event) {}, size)) }

func (h *simHost) newDriver(cfg Config) *simDriver {
	d := &simDriver{host: h, q: result(build(h.Engine, func(Event) {}, h.pd, cfg, nil)), afterStep: func() {}}
	h.world.drivers = append(h.world.drivers, d)
	return d
}

// noteSteps runs the checks if anybody has taken a step. They may post, and so take more.
func (d *simDriver) noteSteps() {
	for d.activity() != d.noted {
		d.noted, d.idle = d.activity(), 0
		d.afterStep()
	}
}

func (d *simDriver) step() {
	// Posts, stale timers and grants wake a queue pair in vain, but not for ever.
	const spinning = 300
	d.q.task.ServeOnce()
	d.idle++
	if d.idle > spinning {
		violate("QP %v spins", d.q.QPN())
	}
	d.afterStep()
}
