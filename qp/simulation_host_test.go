package qp

import (
	"bytes"
	"context"
	"hash/crc32"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A hostConfig is how a host's device and its network are set up.
type hostConfig struct {
	socketBuffer, queues int
	limits               engine.Limits
	noGSO, noGRO         bool
	standard, behindNAT  bool
	encrypted, tapped    bool // only a tap shows encrypted packets, and it changes how they are made
}

// A simHost is an engine whose sockets are the world.
type simHost struct {
	*engine.Engine
	cfg          hostConfig
	world        *world
	addr, public netip.AddrPort // they differ behind NAT
	ports        []uint16       // that it sends from
	queues       []*simQueue
	pd           *mr.PD
	sends        int
	working      bool // that is on the agenda
}

func (w *world) newHost(cfg hostConfig) *simHost {
	n := len(w.hosts) + 1
	h := &simHost{cfg: cfg, world: w, addr: netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(n)}), packet.Port)}
	if h.public = h.addr; cfg.behindNAT {
		h.public = netip.AddrPortFrom(netip.AddrFrom4([4]byte{203, 0, 113, 1}), uint16(40000+n))
	}
	seed := (*[32]byte)(w.noise(32))
	pause := time.Duration(max(0, int(seed[0])-224)) * 100 * time.Microsecond // an eighth of the hosts have one
	settings := engine.Config{
		Env:     engine.Env{Seed: seed, HostPause: pause, Clock: w, NewGauge: func() sched.Gauge { return w.load }},
		Sockets: simSockets{h}, Limits: result(cfg.limits.WithDefaults()),
		Granted: link.Info{ReceiveBuffer: cfg.socketBuffer, GSO: !cfg.noGSO}, Poll: w.poll, NoExtensions: cfg.standard,
	}
	if cfg.encrypted {
		settings.TLS = result(seal.ConfigFor(bytes.Repeat([]byte{1}, seal.KeyLen)))
	}
	if cfg.tapped {
		settings.Tap = h.tap
	}
	h.Engine = engine.New(settings)
	h.pd = mr.NewPD(h.Engine)
	for i := range cfg.queues {
		q := &simQueue{host: h, ready: make(chan struct{}, 1)}
		q.ingress = h.NewIngress(q)
		h.queues, h.ports = append(h.queues, q), append(h.ports, packet.Port+uint16(i))
	}
	w.hosts = append(w.hosts, h)
	return h
}

func (w *world) hostAt(public netip.AddrPort) *simHost {
	return w.hosts[slices.IndexFunc(w.hosts, func(h *simHost) bool { return h.public == public })]
}

func (h *simHost) tap(d packet.Datagram) {
	if w := h.world; d.Outbound {
		w.show(w.onSend, "send", w.hostAt(d.Dst), d.Payload)
	} else {
		w.show(w.onArrive, "arrive", h, d.Payload)
	}
}

func (w *world) show(observer func(*simHost, *packet.Packet), verb string, to *simHost, datagram []byte) {
	for d := range packing.Unpack(packet.Datagram{Src: to.addr, Dst: to.addr, Payload: datagram}) {
		var p packet.Packet
		succeed(p.DecodeFromBytes(d.Payload, nil))
		if w.trace != nil {
			w.log("%-6s %v crc=%08x", verb, &p, crc32.ChecksumIEEE(p.Payload))
		}
		if p.DestQP != 0 { // a hello belongs to no queue pair
			observer(to, &p)
		}
	}
}

// A simQueue is one of a host's receive queues: a link.Poller, and its reader.
type simQueue struct {
	link.Receiver
	host     *simHost
	ingress  *engine.Ingress
	arrivals []*link.Batch
	polling  bool // the reader has not parked since its last read
	reading  bool // that is on the agenda

	ready     chan struct{} // of a waiter
	unwatched bool
}

// read is one pass of the read loop.
func (q *simQueue) read() {
	q.polling = q.ingress.Read()
	if q.polling {
		q.ingress.RunSteps()
	}
}

func (*simQueue) Yield() {}

func (q *simQueue) Watch(on bool) {
	if q.unwatched = !on; !on {
		q.host.world.waiters++
	}
}

// Wait has the program wait for some of its queue pairs meanwhile. It ends the pass of the read loop if
// nothing is left to read, since there is no goroutine to park.
func (q *simQueue) Wait() error {
	w := q.host.world
	for _, d := range w.drivers {
		if d.host == q.host && w.chance(w.waiting) && (len(q.arrivals) > 0 || w.chance(0.02)) { // silence ends a loan
			w.isWaiting = true
			d.q.task.Await(q.ready, nil, nil)
			w.isWaiting = false
			chans.IsReady(q.ready)
		}
	}
	if q.unwatched {
		violate("a waiter has left, and nobody watches the socket")
	}
	if len(q.arrivals) == 0 {
		return net.ErrClosed
	}
	return nil
}

func (q *simQueue) Poll(batches *link.Batches) (int, error) {
	w := q.host.world
	for i := 0; q.unwatched && i < len(w.drivers); i++ { // or the model would date a waiter's steps by its leaving
		w.drivers[i].noteSteps()
	}
	batches.Free()
	n := copy(batches[:], q.arrivals)
	q.arrivals = q.arrivals[n:]
	if q.unwatched && n > 0 && w.chance(0.5) {
		chans.Signal(q.ready)
	}
	if n == 0 && w.poll > 0 {
		w.now += time.Microsecond
	}
	for _, b := range batches[:n] {
		for _, datagram := range b.All() {
			if w.onArrive != nil && !q.host.cfg.encrypted {
				w.show(w.onArrive, "arrive", q.host, datagram)
			}
		}
	}
	return n, nil
}

// simSockets are a host's engine.Sockets.
type simSockets struct{ *simHost }

func (s simSockets) Addr() (netip.AddrPort, int)                    { return s.addr, path.MaxMTU }
func (s simSockets) Has(addr netip.Addr) bool                       { return addr == s.addr.Addr() }
func (s simSockets) Route(_, _ netip.Addr) (netip.Addr, int, error) { return s.addr.Addr(), 9000, nil }
func (s simSockets) Socket(netip.AddrPort) link.Socket              { return simSocket{from: s.simHost} }
func (s simSockets) SourcePorts(netip.Addr) []uint16                { return s.ports }

// A simSocket is where a host's packets enter the network.
type simSocket struct {
	link.Socket // for the methods that are never called
	from        *simHost
}

func (s simSocket) Send(b *link.Batch) error {
	w, sky := s.from.world, &s.from.world.weather
	to := w.hostAt(b.Dst)
	if w.handshakes.take(s.from, to, b) {
		return nil
	}
	s.from.sends++
	if w.onSend == nil {
		w.carry(to, s.from.cut(b, to, 0, len(b.Buf)), sky.delay)
		return nil
	}
	var run *link.Batch // of the latest packets, if nothing has happened to them
	for i, datagram := range b.All() {
		if !s.from.cfg.encrypted {
			w.show(w.onSend, "send", to, datagram)
		}
		copies := 1
		if w.chance(sky.loss) || sky.darkFrom <= w.now && w.now < sky.darkUntil {
			copies, run = 0, nil
		} else if w.chance(sky.duplicate) {
			copies, run = 2, nil
		}
		for range copies {
			c, late, marked := s.from.cut(b, to, i*b.Size(), i*b.Size()+len(datagram)), w.chance(sky.reorder), w.chance(sky.mark)
			if marked {
				c.TrafficClass |= link.ECNCongestion
			}
			switch {
			case late:
				w.carry(to, c, sky.delay+w.upTo(oneOf(w, sky.delay, sky.delay, 30*sky.delay)))
			case run != nil && run.Envelope == c.Envelope:
				run.Buf = append(run.Buf, datagram...)
			case copies == 1 && !to.cfg.noGRO:
				run = s.from.cut(b, to, i*b.Size(), len(b.Buf)) // so that it has room for the rest
				run.Envelope, run.Buf = c.Envelope, run.Buf[:len(datagram)]
				w.carry(to, run, sky.delay)
			default:
				w.carry(to, c, sky.delay)
			}
		}
	}
	return nil
}

// cut returns a part of a batch as it arrives, with only what the network carries of its envelope.
func (h *simHost) cut(b *link.Batch, to *simHost, start, end int) *link.Batch {
	c := b.Clone(start, end)
	c.Envelope = link.Envelope{Src: b.Src, Dst: to.addr, TrafficClass: b.TrafficClass}
	if h.cfg.behindNAT {
		c.Src = h.public
	}
	return c
}

func (w *world) carry(to *simHost, b *link.Batch, delay time.Duration) {
	w.after(delay, func() { to.receive(b) })
}

// receive chooses the queue by the source port, as a kernel does. Packets that come together from
// several senders are interleaved.
func (h *simHost) receive(b *link.Batch) *simQueue {
	q := h.queues[int(b.Src.Port())%len(h.queues)]
	at := len(q.arrivals)
	for at > 0 && q.arrivals[at-1].Src != b.Src && h.world.chance(0.9) {
		at--
	}
	q.arrivals = slices.Insert(q.arrivals, at, b)
	return q
}

// A handshakeWire carries the packets of encrypted handshakes, whose goroutines must not touch the world.
type handshakeWire struct {
	mu      sync.Mutex
	open    bool
	waiting []func()
}

func (c *handshakeWire) take(from, to *simHost, b *link.Batch) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open {
		b = from.cut(b, to, 0, len(b.Buf))
		c.waiting = append(c.waiting, func() { to.receive(b).read() })
	}
	return c.open
}

// shakeHands makes a session before any traffic, and returns the way through it from each end.
func (w *world) shakeHands(client, server *simHost) (out, back link.Envelope) {
	c := &w.handshakes
	c.open = true
	go func() {
		out = result(client.Seal.Dial(context.Background(), link.Envelope{Src: client.addr, Dst: server.public}, "")).Route()
	}()
	for synctest.Wait(); len(c.waiting) > 0; synctest.Wait() {
		next := c.waiting[0]
		c.waiting = c.waiting[1:]
		next()
	}
	c.open = false
	for _, s := range server.Seal.Sessions() {
		if s.Route().Dst == client.public && !s.Dialled() {
			back = s.Route()
		}
	}
	return out, back
}
