package peer

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
)

const testRoom = 3 << 20

// A channel carries hellos between a table and its peer, and discards all else.
type channel struct {
	t     *testing.T
	delay time.Duration // one way
	near  *Table

	mu        sync.Mutex // guards what follows
	random    *rand.Rand
	far       *Table                    // nil for a standard device
	loses     func(*hello.Message) bool // may be nil
	questions []hello.Message           // that near has sent
}

func newChannel(t *testing.T, delay time.Duration) *channel {
	c := &channel{t: t, delay: delay, random: rand.New(rand.NewPCG(1, 2))}
	c.near = c.newTable(1)
	c.restart(2)
	return c
}

func (c *channel) newTable(instance hello.Instance) *Table {
	table := NewTable(Config{Paths: path.Device{Clock: sched.NewClock(), Exit: c, MaxInFlight: testRoom}, Extensions: true, Seed: [32]byte{byte(instance)}})
	table.instance = instance
	c.t.Cleanup(table.Close)
	return table
}

// restart gives the peer another instance, or makes it a standard device if that is 0.
func (c *channel) restart(instance hello.Instance) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.far = nil
	if instance != 0 {
		c.far = c.newTable(instance)
	}
}

func (c *channel) lose(loses func(*hello.Message) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.loses = loses
}

// asked returns the questions since the last call.
func (c *channel) asked() (questions []hello.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	questions, c.questions = c.questions, nil
	return questions
}

func (c *channel) Leaving(*link.Batch)             {}
func (c *channel) Left(*link.Batch, error)         {}
func (c *channel) SourcePorts(netip.Addr) []uint16 { return nil }

func (c *channel) Send(b *link.Batch) error {
	var p packet.Packet
	if p.DecodeFromBytes(b.Buf, nil) != nil || !hello.Is(&p) {
		return nil
	}
	m, err := hello.Parse(p.Payload)
	if err != nil {
		c.t.Error(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	e, to := b.Envelope, c.near
	if e.Src == towards(1).Src {
		to = c.far
		c.questions = append(c.questions, m)
	}
	if to != nil && (c.loses == nil || !c.loses(&m)) {
		time.AfterFunc(c.delay, func() { to.ReceiveHello(e, &m) })
	}
	return nil
}

// towards returns the route to the nth peer.
func towards(n int) link.Envelope {
	dst := netip.AddrFrom4([4]byte{10, 1, byte(n >> 8), byte(n)})
	return link.Envelope{Src: netip.MustParseAddrPort("10.0.0.1:4791"), Dst: netip.AddrPortFrom(dst, 4791)}
}

// An end stands for an RC queue pair that is connected by hand.
type end struct {
	*Member
	flow *path.Flow
}

func join(table *Table, route link.Envelope) *end {
	e := &end{flow: table.NewFlow(nil)}
	e.join(table, route)
	return e
}

func (e *end) join(table *Table, route link.Envelope) {
	name := hello.Name{Asker: packet.QPN(table.between(2, 1<<24-2))}
	e.Member = table.Join(nil, e.flow, Terms{Route: route, Name: name, Reliable: true})
}

func (e *end) close() {
	e.Leave(nil)
	e.flow.Close()
}

func (e *end) peer() Info {
	e.Learn()
	return e.Info()
}

func (e *end) send() {
	e.flow.SendFreely(path.Burst, func(t *path.Turn) { t.Add(100, 100) })
	e.flow.End()
	e.Negotiate()
}

// hear has e take a step in which n packets come from the other queue pair.
func hear(e *end, n int) {
	e.Learn()
	e.Hears(&link.Batch{Envelope: e.Route.Back(), Buf: make([]byte, 20*n), Segment: 20})
	e.Negotiate()
}

func (c *channel) busyEnd() *end {
	f := join(c.near, towards(1))
	hear(f, packetsBeforeAsking)
	return f
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func wantPeer(t *testing.T, f *end, instance hello.Instance) {
	t.Helper()
	var want Info
	if instance != 0 {
		want = Info{SelectiveRepeat: true, RollCall: true, Packing: true, Room: testRoom, Instance: instance}
	}
	if got := f.peer(); got != want {
		t.Fatalf("the peer is %+v, want %+v", got, want)
	}
}

func (c *channel) wantQuestions(what string, n int) {
	c.t.Helper()
	if got := len(c.asked()); got != n {
		c.t.Fatalf("%s: %d questions, want %d", what, got, n)
	}
}

func TestAQueuePairAsksOnceItHasHeardAndCarriesMoreThanAFewPackets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newChannel(t, time.Millisecond)
		quiet, unheard := join(c.near, towards(1)), join(c.near, towards(1))
		hear(quiet, packetsBeforeAsking-1)
		for range 10 * packetsBeforeAsking {
			unheard.send()
		}
		pass(time.Second)
		c.wantQuestions("at first", 0)

		hear(unheard, 1)
		pass(2 * time.Millisecond)
		wantPeer(t, unheard, 2)
		wantPeer(t, quiet, 0)
		hear(unheard, 1000)
		pass(time.Minute)
		c.wantQuestions("in all", 1)
	})
}

func TestACrowdOfQueuePairsSharesItsQuestions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newChannel(t, time.Millisecond)
		var flows []*end
		for range 1000 {
			flows = append(flows, c.busyEnd())
		}
		pass(4 * time.Millisecond)
		for _, f := range flows {
			wantPeer(t, f, 2)
		}
		pass(time.Minute)
		c.wantQuestions("for 1,000 flows", 2)
	})
}

func TestAQueuePairBelievesNoEarlierInstance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newChannel(t, time.Millisecond)
		f := c.busyEnd()
		c.restart(0) // the first instance's answer is still to come
		second := c.busyEnd()
		pass(time.Minute)
		wantPeer(t, f, 2)
		wantPeer(t, second, 0)

		f.close()
		f.join(c.near, towards(1))
		wantPeer(t, f, 0)
		c.restart(3)
		hear(f, packetsBeforeAsking)
		pass(2 * time.Millisecond)
		wantPeer(t, f, 3)
	})
}

func TestAStandardPeerIsAskedLittle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newChannel(t, time.Millisecond)
		c.restart(0)
		f := c.busyEnd()
		pass(time.Hour)
		c.wantQuestions("by the first flow", 1+mostRepeats)
		c.busyEnd()
		pass(time.Hour)
		c.wantQuestions("by the second", 1)
		for range 1 << 14 {
			hear(f, 64)
			pass(time.Millisecond)
		}
		c.wantQuestions("in a million packets", 5)
		wantPeer(t, f, 0)
	})
}

func TestAQueuePairAsksAgainAfterAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newChannel(t, time.Millisecond)
		c.lose(func(*hello.Message) bool { return true })
		f := c.busyEnd()
		pass(time.Minute)
		c.lose(nil)
		hear(f, askAgainFactor*packetsBeforeAsking)
		pass(2 * time.Millisecond)
		wantPeer(t, f, 2)
	})
}

func TestLossCostsAFractionOfALongRoundTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const roundTrip = 100 * time.Millisecond
		c := newChannel(t, roundTrip/2)
		c.lose(func(*hello.Message) bool { return c.random.Float64() < 0.05 })
		late := 0
		for range 500 {
			f := c.busyEnd()
			pass(roundTrip * 6 / 5)
			if f.peer() == (Info{}) {
				late++
			}
			pass(2 * roundTrip)
			wantPeer(t, f, 2)
			f.close()
			pass(time.Second)
		}
		if late > 5 {
			t.Errorf("%d of 500 flows waited for more than 1.2 round trips", late)
		}
	})
}

func TestAnAnswerCountsAfterTheLastRepeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newChannel(t, 5*time.Second).busyEnd()
		pass(10 * time.Second)
		wantPeer(t, f, 2)
	})
}

func TestQuestionsEndWithTheQueuePairsAndTheTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newChannel(t, time.Millisecond)
		c.restart(0)
		c.busyEnd().close()
		pass(time.Second)
		c.wantQuestions("after the flow has closed", 1)
		c.busyEnd()
		c.near.Close()
		pass(time.Second)
		c.wantQuestions("after the table has closed", 1)
	})
}

func TestLiesAreCountedOrBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newChannel(t, time.Millisecond)
		c.restart(0)
		from := func(src netip.AddrPort) link.Envelope { return link.Envelope{Src: src, Dst: towards(1).Src} }
		f := c.busyEnd()
		token := c.asked()[0].Token
		for _, lie := range []struct {
			src  netip.AddrPort
			m    hello.Message
			want packet.DropReason
		}{
			{towards(1).Dst, hello.Message{Answer: true, Token: token + 1}, packet.DropStaleResponse},
			{towards(1).Dst, hello.Message{Answer: true, Token: token - 1}, packet.DropStaleResponse},
			{towards(2).Dst, hello.Message{Answer: true, Token: token}, packet.DropStaleResponse},
			{netip.MustParseAddrPort("224.0.0.1:4791"), hello.Message{}, packet.DropWrongAddress},
			{netip.MustParseAddrPort("10.1.0.1:0"), hello.Message{}, packet.DropWrongAddress},
			{towards(1).Dst, hello.Message{Instance: 9, Room: 1}, ""},
		} {
			if got := c.near.ReceiveHello(from(lie.src), &lie.m); got != lie.want {
				t.Errorf("%v from %v: dropped as %q, want %q", &lie.m, lie.src, got, lie.want)
			}
			wantPeer(t, f, 0)
		}
		for n := range 3 * maxIdle {
			c.near.ReceiveHello(from(towards(2+n).Dst), &hello.Message{Len: hello.ProbeLen(path.MinMTU)})
		}
		if n := len(c.near.peers); n > maxIdle+1 {
			t.Errorf("strangers have left %d paths", n)
		}
	})
	for room, want := range map[uint32]int{0: 0, 1: leastRoom, math.MaxUint32: math.MaxInt32} {
		m := hello.Message{Room: room, SelectiveRepeat: hello.Versions{Lowest: 2, Highest: 3}}
		if got := new(Peer).infoIn(&m); got != (Info{Room: want}) {
			t.Errorf("%v gives %+v", &m, got)
		}
	}
}

func TestIdlePeersAreBoundedAndFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := newChannel(t, 0).near
		inUse, known := join(table, towards(0)), join(table, towards(1))
		known.flow.JoinWindow(path.MaxMTU)
		remembered := known.Path()
		known.close()
		for stranger := range 5 * maxIdle {
			_ = table.Send(&link.Batch{Envelope: towards(2 + stranger), Buf: make([]byte, 280)})
		}
		known.join(table, towards(1))
		if len(table.peers) > maxIdle+1 || known.Path() != remembered {
			t.Errorf("%d peers, and the known one is kept: %t", len(table.peers), known.Path() == remembered)
		}
		known.close()
		pass(2*idleTime + time.Second)
		if len(table.peers) != 1 || table.Open(towards(0)).path != inUse.Path() {
			t.Errorf("%d peers are left, want just the one in use", len(table.peers))
		}
	})
}
