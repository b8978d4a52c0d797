package qp

import (
	"bytes"
	"container/heap"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A world runs hosts, their queue pairs and the network between them on one
// goroutine and a clock of its own. A queue pair gets a step only when it was
// woken or its deadline is due, so a lost wake-up is a hang here too.
type world struct {
	rand  *rand.Rand
	trace *bytes.Buffer // nil unless wanted

	now      time.Duration
	agenda   agenda
	serial   int
	hosts    []*simHost
	drivers  []*simDriver
	weather  weather
	maxPause time.Duration // between a wake-up and its step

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

// run goes on until nothing is left to happen.
func (w *world) run(limit time.Duration) {
	for {
		for _, d := range w.drivers {
			if !d.due && d.q.port.Woken() {
				d.schedule()
			}
		}
		if len(w.agenda) == 0 {
			return
		}
		next := heap.Pop(&w.agenda).(*appointment)
		if w.now = next.at; w.now > limit {
			violate("still busy after %v", limit)
		}
		next.do()
	}
}

// A simHost is an engine whose Wire and Socket are the world.
type simHost struct {
	simSocket
	*engine.Host
	world   *world
	addr    netip.AddrPort
	pd      *mr.PD
	ingress engine.Ingress
	sends   int
}

// simSocket stands for the methods that a queue pair never calls.
type simSocket interface{ link.Socket }

func (w *world) newHost(socketBuffer int) *simHost {
	ip := netip.AddrFrom4([4]byte{10, 0, 0, byte(len(w.hosts) + 1)})
	h := &simHost{world: w, addr: netip.AddrPortFrom(ip, packet.Port)}
	h.Host = engine.NewHost(engine.Config{
		Env:  engine.Env{Seed: (*[32]byte)(w.noise(32))},
		Wire: simWire{h}, Limits: result(engine.Limits{}.WithDefaults()), SocketBuffer: socketBuffer,
	})
	h.pd, h.ingress.Host = mr.NewPD(h.Host), h.Host
	w.hosts = append(w.hosts, h)
	return h
}

type simWire struct{ *simHost }

func (s simWire) Addr() (netip.AddrPort, int)                    { return s.addr, engine.MaxMTU }
func (s simWire) Route(_, _ netip.Addr) (netip.Addr, int, error) { return s.addr.Addr(), 9000, nil }
func (s simWire) Socket(netip.Addr) link.Socket                  { return s }
func (s simWire) AfterPoll(d time.Duration, waker link.Waker) bool {
	polling := s.world.chance(0.5)
	if polling {
		s.world.after(s.world.upTo(d), waker.Wake)
	}
	return polling
}
func (s simWire) Close() error { return nil }

func (s simWire) Send(b *link.Batch) error {
	w, sky := s.world, &s.world.weather
	to := w.hosts[b.Dst.Addr().As4()[3]-1]
	b.Seal(true)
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
			c, delay := b.Clone(i*b.Size, i*b.Size+len(datagram)), sky.delay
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
	w.after(delay, func() {
		if w.onArrive != nil {
			w.show(w.onArrive, "arrive", to, b.Buf)
		}
		if !to.ingress.Receive(b) {
			b.Free()
		}
	})
}

func (w *world) show(observer func(*simHost, *packet.Packet), verb string, to *simHost, datagram []byte) {
	var p packet.Packet
	succeed(p.DecodeFromBytes(datagram, nil))
	if w.trace != nil {
		w.log("%-6s %v crc=%08x", verb, &p, crc32.ChecksumIEEE(p.Payload))
	}
	observer(to, &p)
}

// A simDriver does for one queue pair what its goroutine and timer would.
type simDriver struct {
	host      *simHost
	q         *QP
	afterStep func()
	due       bool
	timerAt   time.Duration
	idle      int // steps in a row with nothing in or out
}

func (h *simHost) newCQ(size int) *CQ { return result(NewCQ(h.Host, func(Event) {}, size)) }

func (h *simHost) newDriver(cfg Config) *simDriver {
	d := &simDriver{host: h, q: result(build(h.Host, func(Event) {}, h.pd, cfg)), afterStep: func() {}}
	h.world.drivers = append(h.world.drivers, d)
	return d
}

func (d *simDriver) schedule() {
	w := d.host.world
	d.due = true
	w.after(w.upTo(w.maxPause), d.step)
}

func (d *simDriver) step() {
	// Posts, stale timers and turns at the budget wake a queue pair in vain, but not for ever.
	const spinning = 300
	w, m := d.host.world, &d.q.m
	d.due, m.now = false, w.now
	before := m.packetsReceived + m.out.Packets + m.req.posted
	more := d.q.step()
	if d.idle++; m.packetsReceived+m.out.Packets+m.req.posted != before {
		d.idle = 0
	} else if d.idle > spinning {
		violate("QP %v spins", d.q.QPN())
	}
	if at := m.deadline(); at != never && (d.timerAt <= w.now || at < d.timerAt) {
		d.timerAt = at
		w.after(at-w.now, func() {
			if d.timerAt == at {
				d.q.wake()
			}
		})
	}
	if more {
		d.schedule()
	}
	d.afterStep()
}
