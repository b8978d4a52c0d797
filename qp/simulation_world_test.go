package qp

import (
	"bytes"
	"container/heap"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A world runs hosts, their queue pairs and the network between them on one goroutine
// and a clock of its own. It plays each goroutine of the real scheduler, and only when
// that has been woken, so a lost wake-up is a hang here too.
type world struct {
	rand  *rand.Rand
	trace *bytes.Buffer // nil unless wanted

	now      time.Duration
	agenda   agenda
	serial   int
	hosts    []*simHost
	drivers  []*simDriver
	weather  weather
	poll     time.Duration // of new hosts
	maxPause time.Duration // between a wake-up and its step
	timerLag time.Duration // unless it is 0, short paths are not paced, as on a real host
	standard bool          // new hosts speak no extensions

	// onSend and onArrive, if set, see each packet as it leaves and arrives.
	onSend, onArrive func(to *simHost, p *packet.Packet)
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
	b := make([]byte, 256<<10)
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
			w.wake(&h.gathering, h.Sched.GathererWoken(), h.Sched.GatherOnce)
			w.wake(&h.reading, len(h.arrivals) > 0 || h.polling, h.read)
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

// A simHost is an engine whose sockets are the world.
type simHost struct {
	*engine.Engine
	world   *world
	addr    netip.AddrPort
	pd      *mr.PD
	ingress *engine.Ingress
	sends   int

	arrivals           []*link.Batch
	polling            bool // the reader has not parked since its last read
	reading, gathering bool // that is on the agenda
}

func (w *world) newHost(socketBuffer int) *simHost {
	ip := netip.AddrFrom4([4]byte{10, 0, 0, byte(len(w.hosts) + 1)})
	h := &simHost{world: w, addr: netip.AddrPortFrom(ip, packet.Port)}
	h.Engine = engine.New(engine.Config{
		Env:     engine.Env{Seed: (*[32]byte)(w.noise(32)), Clock: w},
		Sockets: simSockets{simWire{simHost: h}}, Limits: result(engine.Limits{}.WithDefaults()),
		Granted: link.Info{ReceiveBuffer: socketBuffer, GSO: true}, Poll: w.poll, NoExtensions: w.standard,
	})
	h.pd, h.ingress = mr.NewPD(h.Engine), h.NewIngress(simWire{simHost: h})
	w.hosts = append(w.hosts, h)
	return h
}

// read is one pass of the read loop.
func (h *simHost) read() {
	h.polling = h.ingress.Read()
	if h.polling {
		h.ingress.RunSteps()
	}
}

// A simWire is a host's link.Socket and its link.Poller.
type simWire struct {
	*simHost
	link.Socket // for the methods that are never called
}

// simSockets are its engine.Sockets.
type simSockets struct{ simWire }

func (s simSockets) Addr() (netip.AddrPort, int)                    { return s.addr, path.MaxMTU }
func (s simSockets) Has(addr netip.Addr) bool                       { return addr == s.addr.Addr() }
func (s simSockets) Route(_, _ netip.Addr) (netip.Addr, int, error) { return s.addr.Addr(), 9000, nil }
func (s simSockets) Socket(netip.AddrPort) link.Socket              { return s.simWire }
func (s simSockets) SourcePorts(netip.Addr) []uint16                { return nil }

func (s simWire) Close() error { return nil }
func (s simWire) Yield()       {}

// Receive ends the pass of the read loop, since there is no goroutine to park.
func (s simWire) Receive(*link.Batches) (int, error) { return 0, net.ErrClosed }

func (s simWire) Poll(batches *link.Batches) (int, error) {
	w := s.world
	batches.Free()
	n := copy(batches[:], s.arrivals)
	s.arrivals = s.arrivals[n:]
	if n == 0 && w.poll > 0 {
		w.now += time.Microsecond
	}
	for _, b := range batches[:n] {
		if w.onArrive != nil {
			w.show(w.onArrive, "arrive", s.simHost, b.Buf)
		}
	}
	return n, nil
}

func (s simWire) Send(b *link.Batch) error {
	w, sky := s.world, &s.world.weather
	to := w.hosts[b.Dst.Addr().As4()[3]-1]
	s.sends++
	if w.onSend == nil {
		w.carry(to, b.Clone(0, len(b.Buf)), sky.delay)
		return nil
	}
	for i, datagram := range b.All() {
		w.show(w.onSend, "send", to, datagram)
		copies := 1
		if w.chance(sky.loss) || sky.darkFrom <= w.now && w.now < sky.darkUntil {
			copies = 0
		} else if w.chance(sky.duplicate) {
			copies = 2
		}
		for range copies {
			c, delay := b.Clone(i*b.Size(), i*b.Size()+len(datagram)), sky.delay
			if w.chance(sky.reorder) {
				delay += w.upTo(oneOf(w, sky.delay, sky.delay, 30*sky.delay))
			}
			if w.chance(sky.mark) {
				c.TrafficClass |= link.ECNCongestion
			}
			w.carry(to, c, delay)
		}
	}
	return nil
}

func (w *world) carry(to *simHost, b *link.Batch, delay time.Duration) {
	w.after(delay, func() { to.arrivals = append(to.arrivals, b) })
}

func (w *world) show(observer func(*simHost, *packet.Packet), verb string, to *simHost, datagram []byte) {
	var p packet.Packet
	succeed(p.DecodeFromBytes(datagram, nil))
	if w.trace != nil {
		w.log("%-6s %v crc=%08x", verb, &p, crc32.ChecksumIEEE(p.Payload))
	}
	if p.DestQP != 0 { // a hello belongs to no queue pair
		observer(to, &p)
	}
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
}

func (d *simDriver) activity() activity {
	sent, _ := d.q.flow.Sent()
	return activity{sent, d.q.shown.packetsReceived.Load(), d.q.m.req.posted, d.q.m.req.head, d.q.m.state}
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
