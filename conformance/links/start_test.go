package links

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// A sender that starts into a full queue may lose its first packet several times, and then its whole first
// window. It must not conclude that the path is as long as its wait for the first answer was.
func TestAnUnluckyStart(t *testing.T) {
	for _, op := range []qp.Opcode{qp.Write, qp.Read} {
		for _, standard := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				n := rocetest.NewNetwork(t, rocetest.Config{Link: routes[1].with(rocetest.Link{})})
				a, b := n.Pair(rocetest.EndConfig{Device: transport.Config{NoExtensions: standard}})
				source := map[qp.Opcode]*rocetest.Host{qp.Write: a.Host, qp.Read: b.Host}[op]
				timeWithLosses := func(size, losses int) time.Duration {
					n.Drop(rocetest.Match{From: source, Count: losses})
					began := time.Now()
					if err := a.QP.Do(t.Context(), qp.SendWR{Op: op, SGL: []mr.Span{a.Region.Span(0, size)}, Remote: b.Region.Remote()}); err != nil {
						t.Fatal(err)
					}
					return time.Since(began)
				}
				if first, second := timeWithLosses(4*kib, 5), timeWithLosses(64*kib, 5); second > first {
					t.Errorf("%v, standard=%v: the first message took %v, and the second %v", op, standard, first, second)
				}
			})
		}
	}
}

// The first probes on a path are sent blind, and the first answer may come just after one. Whatever
// the round trip, that must not make a clean path seem to have lost its first window.
func TestStartupIsNotMisledByItsProbes(t *testing.T) {
	for rtt := 5 * ms; rtt < 200*ms; rtt += rtt / 25 {
		for _, op := range []qp.Opcode{qp.Write, qp.Read} {
			synctest.Test(t, func(t *testing.T) {
				const size, mostTrips = 512 * kib, 10
				n := rocetest.NewNetwork(t, rocetest.Config{Link: route{gbit, rtt}.with(rocetest.Link{})})
				a, b := n.Pair(rocetest.EndConfig{Size: size})
				began := time.Now()
				if err := a.QP.Do(t.Context(), qp.SendWR{Op: op, SGL: []mr.Span{a.Region.Span(0, size)}, Remote: b.Region.Remote()}); err != nil {
					t.Fatal(err)
				}
				if took := time.Since(began); took > mostTrips*rtt {
					t.Errorf("%v took %v with a round trip of %v", op, took, rtt)
				}
			})
		}
	}
}

// Short messages make no queue, so their jitter and their losses say nothing of what the path can carry.
func TestShortMessagesDoNotEndStartup(t *testing.T) {
	const size = 16 * mib
	for name, faults := range map[string]rocetest.Link{"jitter": {Jitter: 3 * ms}, "and loss": {Jitter: 3 * ms, Loss: 0.03}} {
		t.Run(name, func(t *testing.T) {
			bulkAfter := func(messages int) (took time.Duration) {
				synctest.Test(t, func(t *testing.T) {
					n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: route{200 * mbit, 40 * ms}.with(faults)})
					a, b := n.Pair(rocetest.EndConfig{Size: size})
					write := func(size int) {
						if err := a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write, SGL: []mr.Span{a.Region.Span(0, size)}, Remote: b.Region.Remote()}); err != nil {
							t.Fatal(err)
						}
					}
					for range messages {
						write(64)
						time.Sleep(100 * ms)
					}
					began := time.Now()
					write(size)
					took = time.Since(began)
				})
				return took
			}
			if without, with := bulkAfter(0), bulkAfter(2000); with > without*3/2 {
				t.Errorf("the bulk took %v after them, and %v without", with, without)
			}
		})
	}
}

// On a slow link one full packet takes longer than the round trip of a short message, so the first probes come too
// early. If that went on for each queue pair, the probes would fill the link, and connections would time out.
func TestBulkAfterShortMessagesOnASlowLink(t *testing.T) {
	const rate = mbit
	tb := newTable(t, "Goodput of 64 queue pairs over 1 Mbit/s, from 15 s after short messages: WRITE, READ")
	for _, mtu := range []int{1500, 9000} {
		for _, standard := range []bool{false, true} {
			for _, l := range []load{writes, reads} {
				tr := trial{row: fmt.Sprint("MTU ", mtu), column: fmt.Sprint("NoExtensions ", standard), name: l.String(), quick: true, least: 0.7}
				tr.run = func(t *testing.T, seed uint64) float64 {
					n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: rocetest.Link{Bandwidth: rate, Delay: ms, MTU: mtu}})
					from, to := newNode(n, transport.Config{NoExtensions: standard}), newNode(n, transport.Config{NoExtensions: standard})
					short := l
					short.size, short.posted, l.posted = 8, 0, 0
					var transfers []*transfer
					for range 64 {
						transfers = append(transfers, newTransfer(t, from, to, l))
					}
					measure(t, 0, 100*ms, newTransfer(t, from, to, short))
					return total(measure(t, 15*time.Second, 20*time.Second, transfers...)) / rate
				}
				tb.add(tr)
			}
		}
	}
}
