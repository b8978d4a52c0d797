package simnet

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// A station is a host with one socket, which keeps what it receives.
type station struct {
	*Host
	link.Socket
	t    *testing.T
	addr netip.AddrPort

	mu       sync.Mutex
	arrivals []arrival
}

type arrival struct {
	psn  int
	at   time.Duration
	path link.Envelope
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newStation(t *testing.T, n *Network, ip string) *station {
	s := &station{t: t, addr: netip.AddrPortFrom(netip.MustParseAddr(ip), packet.Port)}
	s.Host = must(n.NewHost(s.addr.Addr()))
	s.listen()
	return s
}

func (s *station) listen() {
	socket := must(s.Listen(s.addr, link.Options{}))
	s.Socket = socket
	s.t.Cleanup(func() { _ = socket.Close() })
	go func() {
		var batches link.Batches
		for from := socket.Receiver(); ; {
			n, err := from.Receive(&batches)
			if err != nil {
				return
			}
			for _, b := range batches[:n] {
				s.keep(b)
			}
		}
	}()
}

func (s *station) keep(b *link.Batch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var flow packet.Flow
	flow.Reset(b.Src, b.Dst)
	for _, data := range b.All() {
		var p packet.Packet
		if _, ok := flow.Verify(data, packet.Ident{}); !ok || p.DecodeFromBytes(data, nil) != nil {
			s.t.Errorf("damaged packet %x", data)
		}
		s.arrivals = append(s.arrivals, arrival{int(p.PSN), s.net.now(), b.Envelope})
	}
}

// batch returns count IPv4 packets of 1000 bytes, numbered from first.
func (s *station) batch(dst netip.AddrPort, first, count int) *link.Batch {
	b := &link.Batch{Envelope: link.Envelope{Src: s.addr, Dst: dst}, Segment: 972}
	for i := range count {
		p := packet.Packet{BTH: packet.BTH{Opcode: packet.RCSendOnly, PSN: packet.PSN(first + i)}, Payload: make([]byte, 956)}
		b.Buf = p.Append(b.Buf)
	}
	b.SetICRC(true)
	return b
}

func (s *station) send(to *station, count int) {
	for first := 0; first < count; first += 50 {
		if err := s.Send(s.batch(to.addr, first, min(50, count-first))); err != nil {
			s.t.Fatal(err)
		}
	}
}

// take waits for the network to settle, and returns what has arrived since the last call.
func (s *station) take() []arrival {
	time.Sleep(time.Minute)
	s.mu.Lock()
	defer s.mu.Unlock()
	got := s.arrivals
	s.arrivals = nil
	return got
}

func (s *station) psns() (psns []int) {
	for _, a := range s.take() {
		psns = append(psns, a.psn)
	}
	return psns
}

func (s *station) expect(psns ...int) {
	s.t.Helper()
	if got := s.psns(); !slices.Equal(got, psns) {
		s.t.Errorf("%v received %v, want %v", s.addr, got, psns)
	}
}

func inBubble(t *testing.T, cfg Config, f func(t *testing.T, n *Network, a, b *station)) {
	synctest.Test(t, func(t *testing.T) {
		n := New(cfg)
		defer n.Close()
		f(t, n, newStation(t, n, "10.0.0.1"), newStation(t, n, "10.0.0.2"))
	})
}

func TestRatesAndAccounts(t *testing.T) {
	faults := Faults{Loss: 0.1, Corrupt: 0.1, Duplicate: 0.1, Reorder: 0.1, Jitter: time.Millisecond}
	inBubble(t, Config{Seed: 1, Faults: faults}, func(t *testing.T, n *Network, a, b *station) {
		a.send(b, 3000)
		got, s := b.psns(), n.Stats()
		for name, c := range map[string][2]uint64{
			"lost": {s.Lost, 300}, "corrupted": {s.Corrupted, 270}, "duplicated": {s.Duplicated, 243}, "reordered": {s.Reordered, 221},
		} {
			if c[0] < c[1]*8/10 || c[0] > c[1]*12/10 {
				t.Errorf("%d %s, want about %d", c[0], name, c[1])
			}
		}
		if want := s.Sent + s.Duplicated - s.Lost - s.Corrupted; uint64(len(got)) != want || s.Delivered != want || n.inFlight != 0 {
			t.Errorf("%d arrived, want %d; %+v; %d bytes in flight", len(got), want, s, n.inFlight)
		}
	})
}

func TestSeedFixesEachDirection(t *testing.T) {
	run := func(seed uint64, noise int) (got []int) {
		inBubble(t, Config{Seed: seed, Faults: Faults{Loss: 0.3, Reorder: 0.3}}, func(_ *testing.T, _ *Network, a, b *station) {
			b.send(a, noise)
			a.send(b, 100)
			got = b.psns()
		})
		return got
	}
	if !slices.Equal(run(1, 0), run(1, 37)) {
		t.Error("traffic in one direction changed the faults of the other")
	}
	if slices.Equal(run(1, 0), run(2, 0)) {
		t.Error("two seeds gave the same faults")
	}
}

func TestReorderingWaitsOnlyForTheNextPacket(t *testing.T) {
	inBubble(t, Config{Faults: Faults{Reorder: 1}}, func(t *testing.T, _ *Network, a, b *station) {
		a.send(b, 3)
		path := link.Envelope{Src: a.addr, Dst: b.addr, HopLimit: 64}
		if got, want := b.take(), []arrival{{1, 0, path}, {0, 0, path}, {2, reorderWait, path}}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestReorderingByPlacesAndByTime(t *testing.T) {
	for want, late := range map[[6]int]Faults{
		{1, 2, 3, 0, 4, 5}: {ReorderBy: 3},
		{1, 2, 3, 4, 5, 0}: {ReorderBy: 50}, // it does not wait for ever
		{1, 2, 0, 3, 4, 5}: {ReorderDelay: 2500 * time.Microsecond},
	} {
		inBubble(t, Config{}, func(t *testing.T, n *Network, a, b *station) {
			late.Bandwidth, late.Reorder = 8e6, 1 // a packet takes 1 ms
			n.SetFaults(nil, nil, late)
			a.send(b, 1)
			late.Reorder = 0
			n.SetFaults(nil, nil, late)
			if err := a.Send(a.batch(b.addr, 1, 5)); err != nil {
				t.Fatal(err)
			}
			b.expect(want[:]...)
		})
	}
}

func TestLossInBursts(t *testing.T) {
	const sent, loss, burst = 20_000, 0.05, 8
	inBubble(t, Config{Seed: 1, Faults: Faults{Loss: loss, LossBurst: burst, Bandwidth: 1e9, Queue: sent * 1000}}, func(t *testing.T, _ *Network, a, b *station) {
		a.send(b, sent)
		got, bursts := b.psns(), 0
		for i := 1; i < len(got); i++ {
			if got[i] != got[i-1]+1 {
				bursts++
			}
		}
		lost := float64(sent - len(got))
		if share, mean := lost/sent, lost/float64(bursts); share < 0.7*loss || share > 1.3*loss || mean < 0.7*burst || mean > 1.3*burst {
			t.Errorf("lost %.3f of the packets, in bursts of %.1f", share, mean)
		}
	})
}

func TestAHiddenMTUDropsSilently(t *testing.T) {
	for mtu, want := range map[int][]int{1000: {0, 1}, 999: nil} {
		inBubble(t, Config{Faults: Faults{HiddenMTU: mtu}}, func(t *testing.T, n *Network, a, b *station) {
			a.send(b, 2)
			b.expect(want...)
			if _, known, _ := a.Route(netip.Addr{}, b.addr.Addr()); known != defaultMTU || int(n.Stats().Lost) != 2-len(want) {
				t.Errorf("the route has MTU %d; %+v", known, n.Stats())
			}
		})
	}
}

func TestJitterKeepsOrder(t *testing.T) {
	inBubble(t, Config{Faults: Faults{Delay: time.Second, Jitter: time.Millisecond}}, func(t *testing.T, _ *Network, a, b *station) {
		a.send(b, 100)
		got := b.take()
		for i, p := range got {
			if p.psn != i || p.at < time.Second || p.at > time.Second+time.Millisecond {
				t.Fatalf("arrival %d is %v", i, p)
			}
		}
		if len(got) != 100 || got[0].at == got[99].at {
			t.Errorf("no jitter in %v", got)
		}
	})
}

func TestSendersShareTheInboundWire(t *testing.T) {
	inBubble(t, Config{}, func(t *testing.T, n *Network, a, b *station) {
		c := newStation(t, n, "10.0.0.3")
		c.SetInbound(Faults{Bandwidth: 8e6, Queue: 6000, MarkAbove: 1500}) // a packet takes 1 ms
		a.send(c, 3)
		capable := b.batch(c.addr, 3, 5)
		capable.TrafficClass = link.ECNCapable
		if err := b.Send(capable); err != nil {
			t.Fatal(err)
		}
		got := c.take()
		for i, p := range got {
			if p.psn != i || p.at != time.Duration(i+1)*time.Millisecond || (p.path.TrafficClass == link.ECNCongestion) != (i >= 3) {
				t.Errorf("arrival %d is %v", i, p)
			}
		}
		if s := n.Stats(); len(got) != 6 || s.Overflowed != 2 || s.Marked != 3 {
			t.Errorf("%d arrived; %+v", len(got), s)
		}
	})
}

func TestRules(t *testing.T) {
	inBubble(t, Config{}, func(t *testing.T, n *Network, a, b *station) {
		odd := func(p *packet.Packet) bool { return p.PSN%2 == 1 }
		n.AddRule(Drop, Match{If: odd, Skip: 1, Count: 1})
		n.AddRule(Drop, Match{From: b.Host, Count: -1})
		n.AddRule(Duplicate, Match{To: b.Host, Count: 1})
		hold := n.AddRule(Hold, Match{If: odd, Skip: 2, Count: -1})
		a.send(b, 8)
		b.expect(0, 0, 1, 2, 4, 6)
		<-hold.Hit()
		hold.Release()
		a.send(b, 2)
		b.expect(5, 7, 0, 1)
		if hold.Hits() != 2 {
			t.Errorf("%d hits, want 2", hold.Hits())
		}
		history := strings.Split(n.History((*packet.Packet).String), "\n")
		if want := "10.0.0.1 > 10.0.0.2 RC_SEND_ONLY qp=0x000000 psn=0x000003 payload=956 [dropped by a rule]"; !strings.HasSuffix(history[3], want) {
			t.Errorf("history has %q, want %q", history[3], want)
		}
	})
}

func TestSeverAndCrash(t *testing.T) {
	inBubble(t, Config{}, func(t *testing.T, n *Network, a, b *station) {
		n.Partition(a.Host, b.Host, true)
		a.send(b, 1)
		b.send(a, 1)
		b.expect()
		a.expect(0)
		n.Partition(a.Host, b.Host, false)

		b.Crash()
		a.send(b, 1)
		b.expect()
		if _, err := b.Listen(b.addr, link.Options{}); !errors.Is(err, errDown) {
			t.Errorf("Listen on a crashed host: %v", err)
		}
		b.Restart()
		b.send(a, 1)
		a.expect()
		b.listen()
		a.send(b, 1)
		b.expect(0)
	})
}

func TestMulticast(t *testing.T) {
	inBubble(t, Config{}, func(t *testing.T, n *Network, a, b *station) {
		c, group := newStation(t, n, "10.0.0.3"), netip.MustParseAddrPort("239.1.1.1:4791")
		must(b.Join(group.Addr(), b.addr.Addr()))
		must(c.Join(group.Addr(), c.addr.Addr()))
		err := errors.Join(a.Send(a.batch(group, 0, 1)), c.Leave(group.Addr(), c.addr.Addr()), a.Send(a.batch(group, 1, 1)))
		if err != nil {
			t.Fatal(err)
		}
		a.expect()
		b.expect(0, 1)
		c.expect(0)
	})
}

func TestAddressesAndErrors(t *testing.T) {
	inBubble(t, Config{}, func(t *testing.T, n *Network, a, b *station) {
		is := func(err, want error) {
			t.Helper()
			if !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
		ip := netip.MustParseAddr
		_, err := a.Listen(netip.MustParseAddrPort("0.0.0.0:4791"), link.Options{})
		is(err, link.ErrAddrInUse)
		_, _, err = a.Route(netip.Addr{}, ip("fd00::2"))
		is(err, link.ErrNoRoute)
		is(a.SetAddresses(b.addr.Addr()), link.ErrAddrInUse)
		n.SetFaults(nil, b.Host, Faults{MTU: 999})
		is(a.Send(a.batch(b.addr, 0, 1)), link.ErrTooLarge)

		changes := 0
		stop := must(a.Watch(func() { changes++ }))
		is(a.SetAddresses(ip("10.1.0.1"), ip("10.0.0.9"), ip("fe80::1")), nil)
		is(a.Send(a.batch(b.addr, 0, 1)), link.ErrNoSource)
		if src, mtu, err := a.Route(netip.Addr{}, b.addr.Addr()); src != ip("10.0.0.9") || mtu != 999 {
			t.Errorf("route from %v with MTU %d: %v", src, mtu, err)
		}
		if got := must(a.Addresses())[2].IP; got != ip("fe80::1%sim0") {
			t.Errorf("link-local address is %v", got)
		}
		stop()
		is(a.SetAddresses(), nil)
		if changes != 1 {
			t.Errorf("%d changes seen, want 1", changes)
		}
		is(a.Close(), nil)
		is(a.Send(a.batch(b.addr, 0, 1)), net.ErrClosed)
	})
}

func TestMemoryIsBounded(t *testing.T) {
	inBubble(t, Config{Faults: Faults{Delay: time.Second}}, func(t *testing.T, n *Network, a, b *station) {
		unread := must(b.Listen(netip.AddrPortFrom(b.addr.Addr(), 0), link.Options{Buffer: 64 << 10}))
		batch := a.batch(unread.Info().Addr, 0, 50) // in a buffer of 64 KiB
		const room = maxInFlight >> 16
		for range room + 1 {
			if err := a.Send(batch); err != nil {
				t.Fatal(err)
			}
		}
		if s := n.Stats(); s.Overflowed != 50 {
			t.Errorf("a full network: %+v", s)
		}
		time.Sleep(time.Minute)
		if s, info := n.Stats(), unread.Info(); s.Delivered != 100 || info.Overflows != (room-2)*50 {
			t.Errorf("a full socket: %+v, %+v", s, info)
		}
	})
}
