package links

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

const (
	kbit = 1_000
	mbit = 1_000_000
	gbit = 1_000_000_000

	kib = 1 << 10
	mib = 1 << 20

	us = time.Microsecond
	ms = time.Millisecond
)

var (
	writes  = load{op: qp.Write, size: mib}
	reads   = load{op: qp.Read, size: mib}
	streams = load{stream: true}
)

// A route is a link's rate and round trip.
type route struct {
	rate int64
	rtt  time.Duration
}

func (r route) String() string {
	switch {
	case r.rate >= gbit:
		return fmt.Sprintf("%.3g Gbit/s, %v", float64(r.rate)/gbit, r.rtt)
	case r.rate >= mbit:
		return fmt.Sprintf("%.3g Mbit/s, %v", float64(r.rate)/mbit, r.rtt)
	}
	return fmt.Sprintf("%.3g kbit/s, %v", float64(r.rate)/kbit, r.rtt)
}

// pipe returns how many bytes the route holds.
func (r route) pipe() int { return int(float64(r.rate) / 8 * r.rtt.Seconds()) }

func (r route) timeFor(bytes int) time.Duration {
	return time.Duration(8 * float64(bytes) / float64(r.rate) * float64(time.Second))
}

func (r route) with(faults rocetest.Link) rocetest.Link {
	faults.Bandwidth, faults.Delay = r.rate, r.rtt/2
	return faults
}

// alone returns the result of one transfer that has the route to itself, with its goodput
// as a share of the route's rate. The period spans several cycles of the congestion control.
func (r route) alone(t *testing.T, seed uint64, faults rocetest.Link, l load, cfg transport.Config) result {
	n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: r.with(faults)})
	l.posted = min(max(8*r.pipe(), 4*mib), 64*mib, 1024*l.size)
	warmUp, period := max(30*r.rtt, r.timeFor(mib)), max(min(300*r.rtt, 10*time.Second), 30*r.rtt, r.timeFor(16*mib))
	got := measure(t, warmUp, period, newTransfer(t, newNode(n, cfg), newNode(n, cfg), l))[0]
	got.goodput /= float64(r.rate)
	return got
}

var routes = [...]route{{10 * gbit, 100 * us}, {gbit, ms}, {gbit, 20 * ms}, {gbit, 100 * ms}}

var conditions = []struct {
	name    string
	faults  rocetest.Link
	targets [len(routes)]float64
}{
	{"Clean", rocetest.Link{}, [...]float64{0.93, 0.93, 0.9, 0.8}},
	{"0.1% loss", rocetest.Link{Loss: 0.001}, [...]float64{0.85, 0.85, 0.7, 0.5}},
	{"1% loss", rocetest.Link{Loss: 0.01}, [...]float64{0.85, 0.85, 0.7, 0.5}},
	{"1% loss in bursts of 8", rocetest.Link{Loss: 0.01, LossBurst: 8}, [...]float64{0.85, 0.85, 0.7, 0.5}},
	{"5% loss", rocetest.Link{Loss: 0.05}, [...]float64{0.7, 0.6, 0.6, 0.02}},
	{"2% late by 3 places", rocetest.Link{Reorder: 0.02, ReorderBy: 3}, [...]float64{0.9, 0.9, 0.85, 0.8}},
	{"25% late by 1 place", rocetest.Link{Reorder: 0.25}, [...]float64{0.9, 0.9, 0.85, 0.8}},
	{"25% late by 16 places", rocetest.Link{Reorder: 0.25, ReorderBy: 16}, [...]float64{0.8, 0.75, 0.7, 0.7}},
	{"64 KiB queue", rocetest.Link{Queue: 64 * kib}, [...]float64{0.9, 0.9, 0.85, 0.7}},
}

func TestGoodput(t *testing.T) {
	tb := newTable(t, "Goodput over the link's rate: WRITE, READ, stream")
	for _, c := range conditions {
		for i, r := range routes {
			for _, l := range []load{writes, reads, streams} {
				tb.add(trial{row: c.name, column: r.String(), name: l.String(), least: c.targets[i],
					quick: r.rtt <= ms && !l.stream || l.stream && r.rtt == 20*ms && c.faults == rocetest.Link{},
					run: func(t *testing.T, seed uint64) float64 {
						got := r.alone(t, seed, c.faults, l, transport.Config{})
						if c.faults == (rocetest.Link{}) && got.resent >= 0.01 {
							t.Errorf("%.1f%% of the packets were resent", 100*got.resent)
						}
						return got.goodput
					}})
			}
		}
	}
}

// A READ waits at the responder for a lost WRITE before it, which neither kind shows alone.
func TestGoodputOfMixedWork(t *testing.T) {
	tb := newTable(t, "WRITEs and READs in turn, both directions together: messages of 64 KiB, 1 MiB")
	for _, c := range conditions[:3] {
		for i, r := range routes {
			for _, size := range []int{64 * kib, mib} {
				targets := [...]float64{0.85, 0.85, 0.7, 0.1}
				if c.faults.Loss == 0 {
					targets = [...]float64{0.95, 0.95, 0.95, 0.7}
				}
				quick := r.rtt == ms || r.rtt == 20*ms && c.faults.Loss == 0.01 && size < mib
				tb.add(trial{row: c.name, column: r.String(), name: fmt.Sprint(size), quick: quick, least: targets[i],
					run: func(t *testing.T, seed uint64) float64 {
						return r.alone(t, seed, c.faults, load{op: qp.Write, mixed: true, size: size}, transport.Config{}).goodput
					}})
			}
		}
	}
}

func TestGoodputWithStandardPeers(t *testing.T) {
	tb := newTable(t, "The same without extensions: WRITE, READ with a known depth of 16")
	for _, c := range conditions {
		for _, r := range routes {
			for _, l := range []load{writes, reads} {
				l.attr.InitiatorDepth = new(16)
				// Each loss costs a round trip and all that was sent in it, but some packets get through in each.
				target, quick := 2*4*kib/float64(r.pipe()), false
				switch {
				case c.faults == rocetest.Link{} || c.faults.ReorderBy == 3:
					target, quick = min(0.8, 0.7*8*mib/float64(r.pipe())), r.rtt == ms // 16 pieces of a READ are 8 MiB
				case c.faults.Queue > 0 && r.rtt == 20*ms:
					target, quick = 0.3, l.op == qp.Read
				case r.rtt <= ms:
					target = 0.02
				}
				tb.add(trial{row: c.name, column: r.String(), name: l.String(), quick: quick, least: target,
					run: func(t *testing.T, seed uint64) float64 {
						return r.alone(t, seed, c.faults, l, transport.Config{NoExtensions: true}).goodput
					}})
			}
		}
	}
}

// TestGoodputOnDrawnRoutes keeps the algorithms from being fitted to the table's routes.
func TestGoodputOnDrawnRoutes(t *testing.T) {
	tb := newTable(t, "Routes, message sizes and MTUs drawn at random: WRITE, READ")
	dice := rand.New(rand.NewPCG(1, 2))
	between := func(least, most float64) float64 { return least * math.Pow(most/least, dice.Float64()) }
	for i := range 16 {
		r := route{rate: int64(between(5*mbit, 25*gbit))}
		r.rtt = time.Duration(between(float64(50*us), float64(min(200*ms, r.timeFor(4*mib))))).Round(10 * us)
		size, mtu := int(between(16*kib, 4*mib))&^(kib-1), 1024<<dice.IntN(3)
		for _, c := range []struct {
			name   string
			faults rocetest.Link
			target float64
		}{
			{"Clean", rocetest.Link{}, 0.85},
			{"2% loss", rocetest.Link{Loss: 0.02}, 0.7},
			{"10% late by a third of the round trip", rocetest.Link{Reorder: 0.1, ReorderDelay: r.rtt / 3}, 0.7},
			{"Jitter of a tenth", rocetest.Link{Jitter: r.rtt / 10}, 0.7},
			{"96 KiB queue", rocetest.Link{Queue: 96 * kib}, 0.7},
		} {
			for _, l := range []load{writes, reads} {
				l.size, l.attr.MTU = size, mtu
				tb.add(trial{row: fmt.Sprintf("%v, %d KiB at MTU %d", r, size/kib, mtu), column: c.name, name: l.String(), quick: i < 2, least: c.target,
					run: func(t *testing.T, seed uint64) float64 {
						return r.alone(t, seed, c.faults, l, transport.Config{}).goodput
					}})
			}
		}
	}
}

func TestSlowPaths(t *testing.T) {
	tb := newTable(t, "Slow paths: WRITE, READ, stream")
	for _, c := range []struct {
		route
		target float64
	}{
		{route{64 * kbit, 10 * ms}, 0.7},
		{route{256 * kbit, 10 * ms}, 0.8},
		{route{100 * mbit, time.Second}, 0.3},
		{route{10 * mbit, 3 * time.Second}, 0.3},
	} {
		for _, standard := range []bool{false, true} {
			for _, l := range []load{writes, reads, streams} {
				column, target := "Our own ends", c.target
				if standard {
					column = "Without extensions"
				}
				switch {
				case l.stream && (c.rtt > time.Second || c.rate < 256*kbit):
					continue // its time-out is exact, and follows from PeerTimeout
				case standard && l.op == qp.Read && c.pipe() > mib:
					target = 0.01 // one piece of a READ is outstanding at a time
				}
				tb.add(trial{row: c.String(), column: column, name: l.String(), quick: c.rate < mbit && !l.stream, least: target,
					run: func(t *testing.T, seed uint64) float64 {
						return c.alone(t, seed, rocetest.Link{}, l, transport.Config{NoExtensions: standard}).goodput
					}})
			}
		}
	}
}

// A full packet takes longer on these links than the first probes wait, and each probe is one more.
func TestProbesDoNotFloodASlowLink(t *testing.T) {
	tb := newTable(t, "The first 512 KiB on a slow link with jumbo frames: WRITE, READ, stream")
	for _, rate := range []int64{128 * kbit, 256 * kbit, 500 * kbit, mbit} {
		for _, rtt := range []time.Duration{ms, 5 * ms, 20 * ms, 50 * ms} {
			for _, l := range []load{writes, reads, streams} {
				r := route{rate, rtt}
				tb.add(trial{row: fmt.Sprint(rate/kbit, " kbit/s"), column: rtt.String(), name: l.String(), quick: true, least: 0.8,
					run: func(t *testing.T, seed uint64) float64 {
						n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: r.with(rocetest.Link{})})
						x := newTransfer(t, newNode(n, transport.Config{}), newNode(n, transport.Config{}), l)
						return measure(t, 0, r.timeFor(512*kib), x)[0].goodput / float64(rate)
					}})
			}
		}
	}
}
