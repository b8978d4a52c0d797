package qp

import (
	"bytes"
	"flag"
	"fmt"
	"runtime/debug"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

var (
	simSeeds = flag.Uint64("sim.seeds", 200, "how many seeds the simulation runs; -short runs a tenth of them")
	simFirst = flag.Uint64("sim.first", 1, "the simulation's first seed")
	simTrace = flag.Int("sim.trace", 40, "lines of trace to show for a seed that fails")
	simEnds  = flag.Int("sim.extended", -1, "how many of the server and its clients speak extensions, from 0 to 2; by default the seed decides")
	simLong  = flag.Bool("sim.long", false, "also move messages of 2 GiB")
)

// A simulation is random traffic between a server and its clients, all of it decided by a seed.
type simulation struct {
	*world
	setting
	flows      []*flow
	unreliable []*unreliableFlow
	towards    map[destination]*flow // by responder
	longest    int
	mischief   float64
	srqs       map[*simHost]*SRQ
	boxes      map[*SRQ]*mailbox
}

type destination struct {
	host *simHost
	qpn  packet.QPN
}

// A setting is the features that all the hosts of a simulation use.
type setting struct {
	hostConfig
	clients, extended int
	nat, inSession    bool // in a session, as after a dial, and not by hand
}

// simulate runs one seed, and returns what went wrong, if anything. It is in a bubble for the sake of
// the encrypted handshakes. The bubble's clock stands still, so only the world's timers fire.
func simulate(t *testing.T, seed uint64, trace *bytes.Buffer) (s *simulation, problem string) {
	synctest.Test(t, func(*testing.T) {
		defer func() {
			switch r := recover().(type) {
			case nil:
			case violation:
				problem = string(r)
			default:
				problem = fmt.Sprintf("panic: %v\n%s", r, debug.Stack())
			}
		}()
		s = &simulation{
			world: newWorld(seed), towards: make(map[destination]*flow),
			srqs: make(map[*simHost]*SRQ), boxes: make(map[*SRQ]*mailbox),
		}
		s.trace, s.onSend, s.onArrive = trace, s.noteSend, s.noteArrival
		s.chooseConditions()
		s.chooseSetting()
		s.build()
		s.run(time.Hour)
		s.checkEnd()
	})
	return s, problem
}

func (s *simulation) chooseSetting() {
	w := s.world
	s.socketBuffer, s.queues = oneOf(w, 0, 0, 48<<10, 208<<10, 4<<20), oneOf(w, 1, 1, 2, 4)
	s.noGSO, s.noGRO = w.chance(0.2), w.chance(0.4)
	if w.chance(0.3) {
		s.limits = engine.Limits{
			SGEs: oneOf(w, 0, 1, 2), Inline: oneOf(w, 0, 1), ReadDepth: oneOf(w, 0, 1, 2),
			ReceiveMemory: 2 << 20,
		}
	}
	s.clients, s.extended = oneOf(w, 1, 2), oneOf(w, 0, 1, 2, 2, 2, 2)
	if *simEnds >= 0 {
		s.extended = *simEnds
	}
	if s.extended == 2 {
		s.nat, s.encrypted = w.chance(0.4), w.chance(0.3)
		if s.nat { // which the server must then tell apart by their ports
			s.clients = oneOf(w, 1, 2, 2, 3)
		}
		s.inSession, s.tapped = s.encrypted && (s.nat || w.chance(0.5)), s.encrypted && w.chance(0.5)
	}
}

// build makes the hosts and their connections.
func (s *simulation) build() {
	w, cfg := s.world, s.hostConfig
	cfg.standard = s.extended < 1
	server := s.newHost(cfg)
	for range s.clients {
		cfg.standard, cfg.behindNAT = s.extended < 2, s.nat
		client := s.newHost(cfg)
		out, back := link.Envelope{Src: client.addr, Translated: s.nat}, link.Envelope{Src: server.addr, Translated: s.nat}
		switch {
		case s.inSession:
			out, back = s.shakeHands(client, server)
		case s.encrypted:
			s.shakeHands(client, server)
			s.shakeHands(server, client)
		}
		for range oneOf(w, 1, 1, 2, 3, 5) {
			s.connect(client, server, out, back)
		}
		if !s.nat && w.chance(0.3) {
			s.connectUnreliably(client, server)
		}
	}
	for _, h := range w.hosts {
		var tasks []*sched.Task
		for _, d := range w.drivers {
			if d.host == h {
				tasks = append(tasks, d.q.task)
			}
		}
		sched.Join(tasks[oneOf(w, 0, 0, w.rand.IntN(len(tasks))):]...) // as the lanes of a trunk are
	}
}

func (s *simulation) chooseConditions() {
	w := s.world
	w.maxPause = oneOf(w, 0, 2*time.Microsecond, 50*time.Microsecond)
	w.timerLag = oneOf(w, 0, time.Microsecond)
	w.poll = oneOf(w, 0, 5*time.Microsecond, 30*time.Microsecond)
	w.waiting = oneOf(w, 0, 0.3, 1)
	w.weather = weather{delay: oneOf(w, 5*time.Microsecond, 100*time.Microsecond, 3*time.Millisecond), mark: oneOf(w, 0, 0, 0.1)}
	s.longest = oneOf(w, 100, 100, 3000, 3000, 3000, 10_000, 10_000, 40_000, 40_000, 3*batchBytes/2)
	if w.chance(0.2) {
		return
	}
	w.weather.loss = oneOf(w, 0, 0.01, 0.05, 0.2)
	w.weather.duplicate, w.weather.reorder = oneOf(w, 0, 0.02, 0.3), oneOf(w, 0, 0.02, 0.3)
	if w.chance(0.1) {
		w.weather.darkFrom = w.upTo(20 * w.weather.delay)
		w.weather.darkUntil = w.weather.darkFrom + w.upTo(oneOf(w, 200*time.Millisecond, 5*time.Second))
	}
	s.mischief = oneOf(w, 0, 0, 0, 0.05)
}

// calm reports whether nothing is lost, reordered or spoilt.
func (s *simulation) calm() bool {
	sky := s.weather
	return sky.loss == 0 && sky.reorder == 0 && sky.darkUntil == 0 && s.mischief == 0
}

// connect makes a connection whose ends follow two ways, as after a handshake.
func (s *simulation) connect(a, b *simHost, out, back link.Envelope) {
	w := s.world
	mtu := path.MinMTU << w.rand.IntN(5)
	ab, ba := s.newFlow(a, mtu), s.newFlow(b, mtu)
	ab.to, ab.reverse, ba.to, ba.reverse = ba.from, ba, ab.from, ab
	// Behind NAT a connection would end on a goroutine of its own when its peer fails.
	isConnection, delaysACKs := !s.nat && w.chance(0.3), s.extended == 2 && w.chance(0.3)
	for i, f := range []*flow{ab, ba} {
		if isConnection || s.nat || s.inSession {
			(*owner)(f.from.q).Agree(engine.Terms{Route: []link.Envelope{out, back}[i], GUID: f.to.host.Peers.GUID()})
		}
		f.attr.ResponderDepth = f.reverse.attr.InitiatorDepth
		succeed(f.from.q.Connect(Endpoint{Addr: f.to.host.public, QPN: f.to.q.QPN(), PSN: f.reverse.psn}, f.attr))
		set := f.from.q.set
		set.IsConnection, set.DelayedACK, set.CutsShort = isConnection, delaysACKs, w.chance(0.5)
		f.from.q.setSettings(set)
		s.flows, s.towards[destination{f.to.host, f.to.q.QPN()}] = append(s.flows, f), f
		f.from.afterStep = func() {
			f.reverse.checkResponder()
			f.checkRequester()
		}
		s.provide(f)
		w.after(0, f.post)
		if w.chance(0.2) {
			s.drainForAWhile(f.from.q)
		}
		if w.chance(4 * s.mischief) {
			w.after(w.upTo(30*w.weather.delay), f.revokeTarget)
		}
		if !f.inbox.shared && w.chance(4*s.mischief) {
			w.after(w.upTo(30*w.weather.delay), f.detach)
		}
	}
}

func (s *simulation) newFlow(h *simHost, mtu int) *flow {
	const most = 60
	w := s.world
	cfg := Config{SendCQ: h.newCQ(most), RecvCQ: h.newCQ(2 * most), SendDepth: oneOf(w, 1, 3, 16, most), RecvDepth: oneOf(w, 1, 4, most)}
	if w.chance(0.3) {
		if s.srqs[h] == nil {
			s.srqs[h] = result(NewSRQ(h.Engine, func(Event) {}, h.pd, SRQConfig{Depth: cfg.RecvDepth}))
		}
		cfg.SRQ = s.srqs[h]
	}
	f := &flow{
		world: w, from: h.newDriver(cfg), mtu: mtu, psn: oneOf(w, packet.PSN(w.rand.Uint32()), -packet.PSN(w.rand.IntN(40))) & packet.MaxPSN,
		mix:   oneOf(w, simOpcodes, simOpcodes, []Opcode{oneOf(w, simOpcodes...), oneOf(w, simOpcodes...)}),
		total: w.rand.IntN(most), longest: s.longest, signalled: oneOf(w, 0.1, 0.7, 1), mischief: s.mischief,
		lateness: oneOf(w, 0, 10*w.weather.delay), ledger: ledger{blind: s.encrypted && !s.tapped},
	}
	f.attr = Attr{
		MTU: mtu, SendPSN: &f.psn, InitiatorDepth: new(min(oneOf(w, 1, 2, 3, 16), h.Limits.ReadDepth)), ECN: new(true),
		RNRDelay: oneOf(w, w.weather.delay, 5*w.weather.delay),
		Timeout:  new(oneOf(w, 4*w.weather.delay+time.Millisecond, 70*time.Millisecond, time.Second)),
		Retries:  new(7), RNRRetries: new(RNRForever),
	}
	switch {
	case s.calm() && w.chance(0.5):
		f.attr.Timeout = new(time.Duration(0)) // no timer hides a missing acknowledgement
	case s.calm():
		// A reader pauses after every few packets, so a full window waits in its socket for
		// many pauses, and for the polling of the others, which holds up the whole world. A time-out
		// that is shorter than that wait rightly expires.
		*f.attr.Timeout += 200 * (w.maxPause + w.poll)
	case w.chance(0.1):
		f.attr.Retries, f.attr.RNRRetries = new(w.rand.IntN(8)), new(w.rand.IntN(8))
	}
	return f
}

// provide gives the responder of f its memory and its receives.
func (s *simulation) provide(f *flow) {
	const rights = mr.LocalWrite | mr.WindowBind | defaultAccess&^mr.FlushPersistent
	host, size := f.to.host, (2*s.longest+wordSize)&^(wordSize-1)
	f.target = s.noise(size + 2*guardLen)
	clear(f.target[guardLen:][:4*wordSize]) // so that some comparisons succeed
	f.model = bytes.Clone(f.target)
	f.region = host.register(f.target[guardLen:][:size], rights)
	f.openWindow()
	f.inbox = &mailbox{host: host, post: f.to.q.PostRecv, size: s.longest}
	if srq := f.to.q.cfg.SRQ; srq != nil {
		if s.boxes[srq] == nil {
			f.inbox.post, f.inbox.shared, s.boxes[srq] = srq.PostRecv, true, f.inbox
		}
		f.inbox = s.boxes[srq]
	}
}

func (s *simulation) drainForAWhile(q *QP) {
	move := func(from, to State) {
		if q.State() == from {
			succeed(q.Modify(to, Attr{}))
		}
	}
	s.after(s.upTo(10*s.weather.delay), func() {
		move(RTS, SQD)
		s.after(s.upTo(10*s.weather.delay), func() { move(SQD, RTS) })
	})
}

func (s *simulation) noteSend(to *simHost, p *packet.Packet) {
	if !p.Opcode.IsResponse() && p.Opcode.Transport() == RC.transport() {
		s.towards[destination{to, p.DestQP}].noteRequest(p)
	}
}

func (s *simulation) noteArrival(to *simHost, p *packet.Packet) {
	if p.Opcode.IsResponse() {
		s.towards[destination{to, p.DestQP}].reverse.noteResponse(p)
	}
}

func (s *simulation) checkEnd() {
	for _, f := range s.flows {
		f.checkEnd()
		// A probe that overtakes an RNR wait opens a real gap behind it.
		if c := f.from.q.Stats(); s.calm() && (c.Timeouts > 0 || c.NAKsSent > c.RNRNAKsSent || f.status != Success) {
			violate("QP %v ended with %v after %d time-outs and %d NAKs on a calm network", f.from.q.QPN(), f.status, c.Timeouts, c.NAKsSent)
		}
		if view := f.from.q.flow.Path().View(); view.Charged != 0 {
			violate("%d bytes of the window are still held at the end", view.Charged)
		}
	}
	for _, f := range s.unreliable {
		f.checkEnd(s.calm() && s.weather.duplicate == 0)
	}
}

// shortened is for runs under an emulator, where a seed takes up to fifty times as long.
func shortened(seeds uint64) uint64 {
	if testing.Short() {
		return (seeds + 9) / 10
	}
	return seeds
}

func TestSimulation(t *testing.T) {
	if race.Enabled {
		t.Skip("its traffic has one goroutine, so the race detector would only slow it down")
	}
	outcomes, requests, selective, skewed, waiters := make(map[Status]int), 0, 0, 0, 0
	for seed := *simFirst; seed < *simFirst+shortened(*simSeeds); seed++ {
		s, problem := simulate(t, seed, nil)
		if problem != "" {
			var trace bytes.Buffer
			simulate(t, seed, &trace)
			lines := strings.SplitAfter(trace.String(), "\n")
			t.Fatalf("-sim.first=%d -sim.seeds=1: %s\n%+v\n%+v\n%s", seed, problem, s.weather, s.setting, strings.Join(lines[max(0, len(lines)-*simTrace):], ""))
		}
		waiters += s.waiters
		for _, f := range s.flows {
			outcomes[f.status]++
			requests += f.total
			if f.from.q.m.IsSelective() {
				selective++
			}
			for _, j := range f.jobs {
				skewed += min(j.skew, 1)
			}
		}
	}
	t.Logf("%d requests, %d with a skew; %d flows with selective repeat; %d waiters that read; flows by first failure: %v",
		requests, skewed, selective, waiters, outcomes)
}

func TestSimulationRepeatsItself(t *testing.T) {
	var previous []byte
	for seed := range shortened(20) {
		var first, second bytes.Buffer
		simulate(t, seed, &first)
		simulate(t, seed, &second)
		if !bytes.Equal(first.Bytes(), second.Bytes()) {
			t.Errorf("seed %d gave two different traces", seed)
		}
		if bytes.Equal(first.Bytes(), previous) {
			t.Errorf("seed %d gave an empty trace, or that of the seed before", seed)
		}
		previous = first.Bytes()
	}
}
