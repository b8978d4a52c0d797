package conformance

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

// tenGigabit carries a packet of 4 KiB in 3.3 µs.
const tenGigabit = 10_000_000_000

// A meter is memory that counts the bytes placed in it, and keeps none.
type meter struct{ placed atomic.Int64 }

func (*meter) ReadAt(p []byte, _ int64) (int, error) { return len(p), nil }

func (m *meter) WriteAt(p []byte, _ int64) (int, error) {
	m.placed.Add(int64(len(p)))
	return len(p), nil
}

// A transfer moves messages from one end to another, as fast as it can.
type transfer struct {
	meter
	qp *qp.QP
	wr qp.SendWR
}

func newTransfer(from, to *rocetest.Host, op qp.Opcode, size int, cfg rocetest.EndConfig) *transfer {
	cfg.Size = 8
	source, sink := from.NewEnd(cfg), to.NewEnd(cfg)
	rocetest.Connect(source, sink)
	x, opts := new(transfer), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}
	local, remote := must(source.PD.RegisterStore(&x.meter, size, opts)), must(sink.PD.RegisterStore(&x.meter, size, opts))
	if x.qp = source.QP; op == qp.Read {
		x.qp, local, remote = sink.QP, remote, local
	}
	x.wr = qp.SendWR{Op: op, SGL: []mr.Span{local.Span(0, size)}, Remote: remote.Remote()}
	return x
}

// goodputs runs transfers together, two messages at a time each, and returns their
// bits per second over the period after the warm-up.
func goodputs(t *testing.T, warmUp, period time.Duration, transfers ...*transfer) []float64 {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, x := range slices.Concat(transfers, transfers) {
		running.Go(func() {
			for ctx.Err() == nil {
				if err := x.qp.Do(ctx, x.wr); err != nil && ctx.Err() == nil {
					t.Errorf("%v failed: %v", x.wr.Op, err)
					return
				}
			}
		})
	}
	time.Sleep(warmUp)
	for _, x := range transfers {
		x.placed.Store(0)
	}
	time.Sleep(period)
	var rates []float64
	for _, x := range transfers {
		rates = append(rates, 8*float64(x.placed.Load())/period.Seconds())
	}
	cancel()
	running.Wait()
	return rates
}

func inVirtualTime(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func TestSixteenSendersShareABottleneck(t *testing.T) {
	if race.Enabled {
		t.Skip("moves 2 GB to measure shares in virtual time; the run without the race detector does that")
	}
	const senders = 16
	for _, op := range []qp.Opcode{qp.Write, qp.Read} {
		for _, ecn := range []bool{false, true} {
			for _, queue := range []int{256 << 10, 1 << 20} {
				inVirtualTime(t, fmt.Sprintf("%v/ECN=%v/queue=%dK", op, ecn, queue>>10), func(t *testing.T) {
					n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: rocetest.Link{Bandwidth: tenGigabit, Delay: 20 * time.Microsecond, Jitter: 2 * time.Microsecond}})
					sink := n.NewHost()
					sink.SetInbound(rocetest.Link{Bandwidth: tenGigabit, Queue: queue, MarkAbove: queue / 4})
					var transfers []*transfer
					for range senders {
						transfers = append(transfers, newTransfer(n.NewHost(), sink, op, 1<<20, rocetest.EndConfig{Attr: qp.Attr{ECN: &ecn}}))
					}
					rates, total := goodputs(t, 20*ms, 200*ms, transfers...), 0.0
					for _, rate := range rates {
						total += rate
					}
					used, least := total/tenGigabit, slices.Min(rates)/(tenGigabit/senders)
					t.Logf("goodput is %.0f%% of the link; the slowest sender has %.0f%% of its share", 100*used, 100*least)
					if used < 0.8 || least < 0.5 {
						t.Error("want at least 80% and 50%")
					}
				})
			}
		}
	}
}

func TestGoodputUnderRandomLoss(t *testing.T) {
	for _, op := range []qp.Opcode{qp.Write, qp.Read} {
		for _, roundTrip := range []time.Duration{20 * time.Microsecond, 50 * time.Microsecond} {
			inVirtualTime(t, fmt.Sprintf("%v/%v", op, roundTrip), func(t *testing.T) {
				goodput := func(loss float64, period time.Duration) float64 {
					n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: rocetest.Link{Bandwidth: tenGigabit, Delay: roundTrip / 2, Queue: 4 << 20, Loss: loss}})
					return goodputs(t, 5*ms, period, newTransfer(n.NewHost(), n.NewHost(), op, 1<<20, rocetest.EndConfig{}))[0]
				}
				clean, lossy := goodput(0, 5*ms), goodput(0.01, 100*ms)
				t.Logf("%.1f Gbit/s without loss, and %.0f%% of that at 1%%", clean/1e9, 100*lossy/clean)
				if clean < 0.9*tenGigabit || lossy < 0.45*clean {
					t.Error("want at least 9 Gbit/s and 45%")
				}
			})
		}
	}
}

func TestLargeReadLeavesRoomForOthers(t *testing.T) {
	inVirtualTime(t, "", func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: rocetest.Link{Bandwidth: tenGigabit, Delay: 20 * time.Microsecond, Queue: 4 << 20}})
		server, client := n.NewHost(), n.NewHost()
		read := func(size int) *transfer { return newTransfer(server, client, qp.Read, size, rocetest.EndConfig{}) }
		const small = 64
		rates := goodputs(t, 10*ms, 40*ms, read(1<<30), read(1<<20), read(small))
		wait := time.Duration(2 * 8 * small / rates[2] * float64(time.Second))
		t.Logf("READs of 1 GiB get %.1f Gbit/s, those of 1 MiB %.1f, and a small one takes %v", rates[0]/1e9, rates[1]/1e9, wait)
		// A peer's budget of 2 MiB takes 1.7 ms to cross the link.
		if min(rates[0], rates[1]) < tenGigabit/4 || wait > 3*ms {
			t.Error("want at least 2.5 Gbit/s each, and at most 3 ms")
		}
	})
}
