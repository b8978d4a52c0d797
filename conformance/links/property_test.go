package links

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

var (
	paths     = flag.Int("links.paths", 16, "how many paths TestDrawnPaths draws")
	firstPath = flag.Int("links.first", 0, "the number of the first of them, which is its seed")
)

// A path is a route with its queue and its faults.
type path struct {
	route
	faults rocetest.Link
}

func (p path) String() string {
	f := p.faults
	return fmt.Sprintf("%v, queue %d KiB, loss %.1f%%, jitter %v, %.0f%% late by %d", p.route, f.Queue/kib, 100*f.Loss, f.Jitter, 100*f.Reorder, f.ReorderBy)
}

// A scenario is equal senders to one host, on a path that changes.
type scenario struct {
	senders       int
	load          load
	before, after path
}

// mostPipe keeps a case to about a second of processor time.
const mostPipe = 4 * mib

// mostFair is how many senders must get half the mean each.
const mostFair = 8

type dice struct{ *rand.Rand }

// between returns a number whose logarithm is uniform.
func (d dice) between(least, most float64) float64 { return least * math.Pow(most/least, d.Float64()) }

func (d dice) scenario() scenario {
	s := scenario{senders: 1, load: []load{writes, reads, streams, {op: qp.Write, mixed: true}}[d.IntN(4)]}
	if d.IntN(2) == 0 {
		s.senders = int(d.between(2, 65))
	}
	s.load.size = int(d.between(64*kib, mib)) &^ (kib - 1)
	mtu := []int{1500, 9000}[d.IntN(2)]
	s.before = d.path(s.senders, mtu, route{})
	s.after = d.path(s.senders, mtu, []route{{}, {rate: s.before.rate}, {rtt: s.before.rtt}}[d.IntN(3)])
	return s
}

// path draws a path, which has the rate or the round trip of kept if that has one.
func (d dice) path(senders, mtu int, kept route) (p path) {
	// A sender with less than 64 kbit/s would wait for its next packet for as long as its time-out.
	for p.rate < int64(senders)*64*kbit || p.pipe() > mostPipe*payload(mtu)/4096 {
		if p.route = kept; p.rate == 0 {
			p.rate = int64(d.between(256*kbit, 25*gbit))
		}
		if p.rtt == 0 {
			p.rtt = time.Duration(d.between(float64(50*us), float64(300*ms))).Round(2 * us)
		}
	}
	p.faults = rocetest.Link{MTU: mtu, Queue: min(max(int(d.between(0.2, 16)*float64(p.pipe())), 8*payload(mtu)), mostPipe)}
	if d.IntN(2) == 0 {
		return p
	}
	p.faults.Loss = []float64{0, 0.01, 0.03 * d.Float64()}[d.IntN(3)]
	if d.IntN(2) == 0 {
		p.faults.Jitter = time.Duration(d.Float64() * float64(p.rtt/8)).Round(us)
	}
	if d.IntN(2) == 0 {
		p.faults.Reorder, p.faults.ReorderBy = d.between(0.01, 0.25), 1+d.IntN(4)
	}
	return p
}

// payload returns the path MTU on a link with some MTU.
func payload(mtu int) int { return map[int]int{1500: 1024, 9000: 4096}[mtu] }

// period returns a time that spans several cycles of the congestion control, and enough packets to
// show a loss rate and the senders' shares.
func (s scenario) period(p path) time.Duration {
	bytes := max(60*route{p.rate, p.rtt + ms/2}.pipe(), 4000*payload(p.faults.MTU))
	if s.senders > 1 && s.senders <= mostFair { // shares take some cuts to settle, which come in 40 rounds or so
		bytes = max(200*(p.pipe()+min(p.faults.Queue, p.pipe())), 1000*s.senders*payload(p.faults.MTU))
	}
	return p.timeFor(bytes)
}

// run starts the senders on fresh devices, checks what they achieve on p, and returns their goodput. Before
// they stop it calls then, if that is set, with the means to change the path and to measure.
func (s scenario) run(t *testing.T, seed uint64, p path, then func(change func(path), goodput func(time.Duration) float64)) float64 {
	n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed})
	sink := newNode(n, transport.Config{})
	change := func(p path) {
		link := p.with(p.faults)
		if s.senders > 1 { // the bottleneck is the one that they share
			sink.SetInbound(rocetest.Link{Bandwidth: p.rate, Queue: link.Queue})
			link.Queue, link.Jitter = mostPipe, max(link.Jitter, p.phaseJitter(payload(link.MTU)))
		}
		n.SetLink(nil, nil, link)
	}
	change(p)
	l := s.load
	l.attr.MTU = payload(p.faults.MTU)
	l.posted = max(8*max(s.before.pipe(), s.after.pipe())/s.senders, 4*l.size)
	transfers := make([]*transfer, s.senders)
	for i := range transfers {
		transfers[i] = newTransfer(t, newNode(n, transport.Config{}), sink, l)
	}
	defer start(t, transfers...)()
	time.Sleep(s.period(p) / 2)
	results := observe(s.period(p), transfers)
	s.check(t, p, results)
	if then != nil {
		then(change, func(period time.Duration) float64 { return total(observe(period, transfers)) })
	}
	return total(results)
}

func total(results []result) (goodput float64) {
	for _, r := range results {
		goodput += r.goodput
	}
	return goodput
}

// check tests the properties of fresh devices.
func (s scenario) check(t *testing.T, p path, results []result) {
	share, f := total(results)/float64(p.rate), p.faults
	slowest := slices.MinFunc(results, func(a, b result) int { return int(a.goodput - b.goodput) }).goodput * float64(s.senders) / total(results)
	t.Logf("%v: %.2f of the rate, the slowest %.2f of the mean, %.1f%% resent", p, share, slowest, 100*results[0].resent)
	switch clean := f == (rocetest.Link{MTU: f.MTU, Queue: f.Queue}); {
	case s.senders > 1:
		if s.senders <= mostFair && !(slowest >= 0.5) {
			t.Errorf("unfair: the slowest sender gets %.2f of the mean", slowest)
		}
	case clean && (share < 0.85 || results[0].resent >= 0.02):
		t.Errorf("clean link: %.2f of the rate, and %.1f%% resent", share, 100*results[0].resent)
	case f.Loss <= 0.01 && share < 0.7 && !s.load.mixed: // where a READ waits for each lost WRITE before it
		t.Errorf("imperfect link: %.2f of the rate", share)
	}
}

// TestDrawnPaths checks what must hold on any path, and after any change of it. No transfer may fail either.
func TestDrawnPaths(t *testing.T) {
	if race.Enabled {
		t.Skip(tooMuchForRace)
	}
	for number := *firstPath; number < *firstPath+*paths; number++ {
		t.Run(fmt.Sprint(number), func(t *testing.T) {
			t.Parallel()
			seed := uint64(number) + 1
			s := dice{rand.New(rand.NewPCG(seed, 0))}.scenario()
			t.Logf("%d x %v of %d KiB at MTU %d", s.senders, s.load, s.load.size/kib, s.before.faults.MTU)
			var fresh float64
			synctest.Test(t, func(t *testing.T) { fresh = s.run(t, seed, s.after, nil) })
			synctest.Test(t, func(t *testing.T) {
				s.run(t, seed, s.before, func(change func(path), goodput func(time.Duration) float64) {
					change(s.after)
					s.checkRecovery(t, fresh, goodput)
				})
			})
		})
	}
}

// checkRecovery follows a change. A fast path would carry gigabytes in the time allowed, so the test ends
// with the first period that is good enough, but not before the change has had time to do harm.
func (s scenario) checkRecovery(t *testing.T, fresh float64, goodput func(time.Duration) float64) {
	allowed, period, changed := max(15*time.Second, 100*s.after.rtt), s.after.timeFor(max(30*s.after.pipe(), 1000*payload(s.after.faults.MTU))), time.Now()
	time.Sleep(min(allowed, 2*period))
	for {
		took := time.Since(changed)
		switch got := goodput(period) / fresh; {
		case got >= 0.7:
			t.Logf("%.2f of what fresh devices get, %v after the change", got, took)
			return
		case took >= allowed:
			t.Fatalf("stuck: %.2f of what fresh devices get, %v after the change", got, took)
		}
	}
}
