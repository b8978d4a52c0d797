package links

import (
	"fmt"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// phaseJitter is the least jitter of senders that share a queue. Without it one sender's packets could take
// each place as it comes free (Floyd and Jacobson, "On Traffic Phase Effects in Packet-Switched Gateways").
func (r route) phaseJitter(packet int) time.Duration { return r.timeFor(packet) }

// incast has senders share the link into one host, and returns their total goodput as a
// share of its rate, and the slowest one's as a share of the mean.
func incast(t *testing.T, seed uint64, r route, senders int, inbound rocetest.Link, l load, cfg transport.Config) (total, slowest float64) {
	n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: r.with(rocetest.Link{Jitter: max(r.rtt/20, r.phaseJitter(4*kib))})})
	sink := newNode(n, cfg)
	inbound.Bandwidth = r.rate
	sink.SetInbound(inbound)
	var transfers []*transfer
	for range senders {
		transfers = append(transfers, newTransfer(t, newNode(n, cfg), sink, l))
	}
	slowest = float64(r.rate)
	for _, got := range measure(t, r.timeFor(16*mib), r.timeFor(128*mib), transfers...) {
		total, slowest = total+got.goodput, min(slowest, got.goodput)
	}
	return total / float64(r.rate), slowest / (total / float64(senders))
}

// addIncast adds a trial that prints the slowest sender's share, and also checks the total.
func (tb *table) addIncast(tr trial, leastTotal float64, run func(*testing.T, uint64) (total, slowest float64)) {
	tr.run = func(t *testing.T, seed uint64) float64 {
		total, slowest := run(t, seed)
		t.Logf("total %.3f, slowest %.2f", total, slowest)
		if total < leastTotal {
			t.Errorf("the total is %.3f of the link's rate, and the target is %v", total, leastTotal)
		}
		return slowest
	}
	tb.add(tr)
}

func TestIncast(t *testing.T) {
	tb := newTable(t, "Incast, the slowest sender over the mean: WRITE, READ, stream")
	for _, senders := range []int{8, 64} {
		for _, queue := range []int{128 * kib, mib} {
			for i, r := range []route{routes[0], routes[1], {gbit, 100 * us}} {
				for _, l := range []load{writes, reads, streams} {
					tr := trial{row: fmt.Sprintf("%d senders, %d KiB queue", senders, queue/kib), column: r.String(), name: l.String(), quick: i == 2 && !l.stream, least: 0.5}
					if senders > mostFair {
						tr.least = 0.3
					}
					tb.addIncast(tr, 0.85, func(t *testing.T, seed uint64) (float64, float64) {
						return incast(t, seed, r, senders, rocetest.Link{Queue: queue}, l, transport.Config{})
					})
				}
			}
		}
	}
}

func TestIncastWithStandardPeers(t *testing.T) {
	tb := newTable(t, "16 senders without extensions, the slowest over the mean: WRITE, READ")
	for _, queue := range []int{256 * kib, mib} {
		for _, ecn := range []bool{false, true} {
			for _, l := range []load{writes, reads} {
				l.attr = qp.Attr{ECN: &ecn, InitiatorDepth: new(16)}
				tr := trial{row: fmt.Sprintf("%d KiB queue", queue/kib), column: fmt.Sprint("ECN ", ecn), name: l.String(), quick: l.op == qp.Write, least: 0.4}
				tb.addIncast(tr, 0.8, func(t *testing.T, seed uint64) (float64, float64) {
					inbound := rocetest.Link{Queue: queue, MarkAbove: queue / 4}
					return incast(t, seed, route{10 * gbit, 40 * us}, 16, inbound, l, transport.Config{NoExtensions: true})
				})
			}
		}
	}
}

func TestShortQueues(t *testing.T) {
	tb := newTable(t, "The longest that a 64-byte WRITE takes beside 8 bulk queue pairs, in ms")
	r := route{gbit, 2 * ms}
	tb.add(trial{row: "8 MiB queue", column: r.String(), name: "WRITE", quick: true, most: 8, run: func(t *testing.T, seed uint64) float64 {
		n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: r.with(rocetest.Link{Queue: 8 * mib})})
		from, to := newNode(n, transport.Config{}), newNode(n, transport.Config{})
		var bulk []*transfer
		for range 8 {
			bulk = append(bulk, newTransfer(t, from, to, writes))
		}
		a, b := from.NewEnd(rocetest.EndConfig{Size: 64}), to.NewEnd(rocetest.EndConfig{Size: 64})
		rocetest.Connect(a, b)
		defer start(t, bulk...)()
		time.Sleep(30 * r.rtt)
		var longest time.Duration
		for range 200 {
			began := time.Now()
			if err := a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write, SGL: []mr.Span{a.Region.Span(0, 64)}, Remote: b.Region.Remote()}); err != nil {
				t.Fatal(err)
			}
			longest = max(longest, time.Since(began))
		}
		return float64(longest) / float64(ms)
	}})
}

// The benchmark has these paths on real sockets, so that the two can be compared.
func TestPathsOfTheBenchmark(t *testing.T) {
	tb := newTable(t, "Streams at MTU 1500: their goodput over the link's rate, and the percentage resent")
	for _, c := range []struct {
		route
		queue, senders int
		mostResent     float64
	}{
		{route{700 * mbit, 60 * us}, 96 * kib, 1, 2},
		{route{3 * gbit, 60 * us}, 200 * kib, 1, 2},
		{route{700 * mbit, 60 * us}, 96 * kib, 8, 5},
	} {
		run := func(t *testing.T, seed uint64) []result {
			n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: rocetest.Link{MTU: 1500, Delay: c.rtt / 2, Jitter: c.phaseJitter(kib)}})
			sink := newNode(n, transport.Config{})
			sink.SetInbound(rocetest.Link{Bandwidth: c.rate, Queue: c.queue})
			var transfers []*transfer
			for range c.senders {
				transfers = append(transfers, newTransfer(t, newNode(n, transport.Config{}), sink, streams))
			}
			return measure(t, c.timeFor(8*mib), c.timeFor(32*mib), transfers...)
		}
		row := fmt.Sprintf("%d into %v", c.senders, c.route)
		tb.add(trial{row: row, column: "Goodput", quick: true, least: 0.85, run: func(t *testing.T, seed uint64) float64 {
			return total(run(t, seed)) / float64(c.rate)
		}})
		tb.add(trial{row: row, column: "Resent", quick: true, most: c.mostResent, run: func(t *testing.T, seed uint64) float64 {
			return 100 * run(t, seed)[0].resent
		}})
	}
}
