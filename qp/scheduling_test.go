package qp_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/congestion"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// These tests are about who runs a queue pair's step, and what waits for it.

// withoutTimers leaves no probe or time-out to make up for a wake-up that was lost.
var withoutTimers = endConfig{Attr: qp.Attr{Timeout: new(time.Duration(0))}}

// A hookStore is memory that keeps nothing, and calls a function for each access.
type hookStore func()

func (f hookStore) ReadAt(p []byte, _ int64) (int, error)  { f(); return len(p), nil }
func (f hookStore) WriteAt(p []byte, _ int64) (int, error) { f(); return len(p), nil }

func hooked(e *end, size int, f func()) *mr.Region {
	return must(e.PD.RegisterStore(hookStore(f), size, mr.Config{Access: readWrite}))
}

func slowDisk(e *end, d time.Duration) *mr.Region {
	persist := func(int, int) error { time.Sleep(d); return nil }
	return must(e.PD.Register(make([]byte, 8), mr.Config{Access: mr.FlushPersistent, Persist: persist}))
}

func flushOf(r *mr.Region) qp.SendWR {
	return qp.SendWR{Op: qp.Flush, Flags: qp.Signaled, Placement: packet.PlacementPersistent, Remote: r.Remote()}
}

func timed(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

func TestAStepThatOutlastsItsReaderIsFinished(t *testing.T) {
	const size = 1 << 20 // several steps' worth
	onPair(t, withoutTimers, func(t *testing.T, a, b *end) {
		var stall atomic.Bool
		source := hooked(b, size, func() {
			if stall.Swap(false) {
				time.Sleep(time.Second)
			}
		})
		read := qp.SendWR{Op: qp.Read, SGL: plain(make([]byte, size)), Remote: source.Remote()}
		for range 3 { // until the window takes it in one request, after which nothing more arrives
			run(t, a, read, qp.Success)
		}
		stall.Store(true)
		run(t, a, read, qp.Success)
	})
}

func TestAReaderThatIsHeldUpIsReplaced(t *testing.T) {
	onPair(t, withoutTimers, func(t *testing.T, a, b *end) {
		c, _ := otherPair(a, b)
		slow := hooked(b, 8, func() { time.Sleep(30 * time.Millisecond) })
		// While a worker still has the queue pair from connecting, the first stall would be that worker's.
		synctest.Wait()
		for i, most := range []time.Duration{10 * time.Millisecond, 0} { // it is not caught twice in a row
			must(a.QP.PostSend(qp.SendWR{Flags: qp.Signaled, SGL: sgl(a, 0, 8), Remote: slow.Remote()}))
			synctest.Wait()
			if took := timed(func() { run(t, c, qp.SendWR{}, qp.Success) }); took > most {
				t.Errorf("stall %d held another queue pair up for %v", i, took)
			}
			wantStatus(t, a.NextSend(), qp.Success)
		}
	})
}

func TestNoExecutorWaitsForAPersistentFlush(t *testing.T) {
	onPair(t, withoutTimers, func(t *testing.T, a, b *end) {
		c, _ := otherPair(a, b)
		must(a.QP.PostSend(flushOf(slowDisk(b, time.Second))))
		synctest.Wait()
		equal(t, "another queue pair's WRITE took", timed(func() { run(t, c, qp.SendWR{}, qp.Success) }), 0)
		equal(t, "a post took", timed(func() { must(b.QP.PostSend(qp.SendWR{Flags: qp.Signaled})) }), 0)
		wantStatus(t, a.NextSend(), qp.Success)
		wantStatus(t, b.NextSend(), qp.Success)
	})
}

func TestAPosterSendsALoneRequestItself(t *testing.T) {
	onPair(t, withoutTimers, func(t *testing.T, a, b *end) {
		synctest.Wait()
		must(a.QP.PostSend(request(qp.Write, a, b, 8)))
		equal(t, "packets sent within the post", a.QP.Stats().PacketsSent, 1)
	})
}

func TestWhatAPosterCannotSendIsSentLater(t *testing.T) {
	each(t, withoutTimers, map[string]func(a *end, post func(qp.SendWR)){
		"from a Store": func(a *end, post func(qp.SendWR)) {
			var mu sync.Mutex
			source := hooked(a, 8, func() { mu.Lock(); defer mu.Unlock() })
			mu.Lock()
			defer mu.Unlock()
			post(qp.SendWR{SGL: []mr.Span{source.Span(0, 8)}})
		},
		"within Region.Do": func(a *end, post func(qp.SendWR)) {
			a.Region.Do(func([]byte) { post(qp.SendWR{SGL: sgl(a, 0, 8)}) })
		},
		"scattered, within Region.Do": func(a *end, post func(qp.SendWR)) {
			a.Region.Do(func([]byte) { post(qp.SendWR{SGL: append(plain([]byte{1}), a.Region.Span(0, 8))}) })
		},
		"a bind within Region.Do": func(a *end, post func(qp.SendWR)) {
			binding := must(a.PD.NewWindow(mr.Type2)).Binding(a.Region.Span(0, 8), mr.RemoteRead)
			a.Region.Do(func([]byte) { post(qp.SendWR{Op: qp.BindWindow, Bind: &binding}) })
		},
	}, func(t *testing.T, arrange func(*end, func(qp.SendWR)), a, b *end) {
		synctest.Wait()
		arrange(a, func(wr qp.SendWR) {
			wr.Flags, wr.Remote = qp.Signaled, b.Region.Remote()
			must(a.QP.PostSend(wr))
		})
		wantStatus(t, a.NextSend(), qp.Success)
	})
}

func TestGettersDoNotWaitForAStep(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		var mu sync.Mutex
		entered := make(chan struct{})
		target := hooked(b, 8, func() { close(entered); mu.Lock(); defer mu.Unlock() })
		mu.Lock()
		must(a.QP.PostSend(qp.SendWR{Flags: qp.Signaled, SGL: sgl(a, 0, 8), Remote: target.Remote()}))
		<-entered
		q := b.QP
		_, _, _ = q.Stats(), q.Failed(), b.Device.Stats()
		ok(t, q.Err())
		equal(t, "number", q.Endpoint().QPN, q.QPN())
		equal(t, "state", q.Query().State, q.State())
		equal(t, "rights", target.Access(), readWrite)
		must(q.NewAddressHandle(qp.Destination{Addr: a.Device.Addr(), QPN: 17}))
		mu.Unlock()
		wantStatus(t, a.NextSend(), qp.Success)
	})
}

// The connection manager asks for the Stats of a queue pair whose data overtook the RTU.
func TestAStalledQueuePairDoesNotStallTheConnectionManager(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, b := n.NewHost().NewEnd(endConfig{}), n.NewHost().NewEnd(endConfig{})
		target, l := hooked(b, 8, func() { time.Sleep(time.Minute) }), must(b.Device.Listen(":1"))
		rtu := n.Hold(rocetest.Match{If: rocetest.CM[*mad.RTU], Count: rocetest.All})
		go func() { _, _ = must(l.Request(t.Context())).AcceptQP(t.Context(), b.QP, transport.QPConnConfig{}) }()
		must(a.Device.Connect(t.Context(), l.Addr().String(), a.QP, transport.QPConnConfig{}))
		must(a.QP.PostSend(qp.SendWR{SGL: sgl(a, 0, 8), Remote: target.Remote()}))
		time.Sleep(time.Second)
		rtu.Release()
		time.Sleep(time.Second)
		equal(t, "listening took", timed(func() { must(b.Device.Listen(":2")) }), 0)
		time.Sleep(time.Minute)
	})
}

func TestCancellingWaitsForNoOtherCallback(t *testing.T) {
	const timeout, stall = 10 * time.Millisecond, time.Second
	sleep := func() { time.Sleep(stall) }
	stalls := map[string]func(a, b *end){
		"the peer's FLUSH": func(a, b *end) { must(b.QP.PostSend(flushOf(slowDisk(a, stall)))) },
		"the peer's WRITE": func(a, b *end) {
			must(b.QP.PostSend(qp.SendWR{SGL: sgl(b, 0, 8), Remote: hooked(a, 8, sleep).Remote()}))
		},
		"Region.Do": func(a, b *end) {
			go a.Region.Do(func([]byte) { sleep() })
			synctest.Wait()
			must(b.QP.PostSend(request(qp.Write, b, a, 8)))
		},
	}
	each(t, endConfig{Size: 2 * qp.MaxCancelCopy}, stalls, func(t *testing.T, begin func(a, b *end), a, b *end) {
		// One request is sent before the stall and finishes from a copy, and one is withdrawn.
		held := a.Network.Drop(rocetest.Match{From: a.Host, Count: rocetest.All})
		var calls sync.WaitGroup
		cancelled := func(offset int, sent bool) {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			data := pattern(1, 16)[offset:][:8]
			start := time.Now()
			err := a.QP.Do(ctx, qp.SendWR{SGL: plain(data), Remote: b.Region.Remote().Slice(uint64(offset), 8)})
			clear(data)
			failed, _ := errors.AsType[*qp.Error](err)
			if !errors.Is(err, context.DeadlineExceeded) || failed.Sent != sent || time.Since(start) != timeout {
				t.Errorf("Do returned %#v after %v, want Sent %t after %v", failed, time.Since(start), sent, timeout)
			}
		}
		calls.Go(func() { cancelled(0, true) })
		synctest.Wait()
		begin(a, b)
		synctest.Wait()
		cancelled(8, false)
		calls.Wait()
		held.Release()
		run(t, a, qp.SendWR{}, qp.Success)
		wantPrefix(t, b, 8)
	})
	each(t, endConfig{Size: 2 * qp.MaxCancelCopy}, stalls, func(t *testing.T, begin func(a, b *end), a, b *end) {
		a.Network.Drop(rocetest.Match{From: a.Host, Count: rocetest.All})
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		go func() { time.Sleep(timeout / 2); begin(a, b) }()
		long := qp.SendWR{SGL: plain(make([]byte, len(b.Buf))), Remote: b.Region.Remote()}
		equal(t, "cancelling a long WRITE took", timed(func() { wantIs(t, a.QP.Do(ctx, long), context.DeadlineExceeded) }), timeout)
		equal(t, "state", a.QP.State(), qp.Err)
		wantError(t, a.QP.Err(), "cancelled under way")
		<-a.QP.Failed()
		settle()
	})
}

func TestTimeOutsCountFromWhenThePacketLeft(t *testing.T) {
	const timeout, stall = 100 * time.Millisecond, 150 * time.Millisecond
	sleep := func() { time.Sleep(stall) }
	cfg := endConfig{Attr: qp.Attr{Timeout: new(timeout), Retries: new(0)}}
	for _, dead := range []bool{false, true} {
		each(t, cfg, map[string]func(a, b *end){
			"in Region.Do": func(a, b *end) {
				a.Region.Do(func([]byte) { must(a.QP.PostSend(request(qp.Write, a, b, 8))); sleep() })
			},
			"long, in Region.Do": func(a, b *end) {
				a.Region.Do(func([]byte) { must(a.QP.PostSend(request(qp.Write, a, b, 4*mtu))); sleep() })
			},
			"from a slow Store": func(a, b *end) {
				var once sync.Once
				source := hooked(a, 8, func() { once.Do(sleep) })
				must(a.QP.PostSend(qp.SendWR{Flags: qp.Signaled, SGL: []mr.Span{source.Span(0, 8)}, Remote: b.Region.Remote()}))
			},
			"behind the peer's FLUSH": func(a, b *end) {
				must(b.QP.PostSend(flushOf(slowDisk(a, stall))))
				synctest.Wait()
				must(a.QP.PostSend(request(qp.Write, a, b, 8)))
			},
		}, func(t *testing.T, post func(a, b *end), a, b *end) {
			const delay = 20 * time.Millisecond
			ok(t, errors.Join(b.QP.Modify(qp.SQD, qp.Attr{}), b.QP.Modify(qp.SQD, qp.Attr{Timeout: new(time.Hour)}), b.QP.Modify(qp.RTS, qp.Attr{})))
			a.Network.SetLink(a.Host, b.Host, rocetest.Link{Delay: delay})
			want, after, timers := qp.Success, stall+delay, 0
			if dead {
				a.Network.SetLink(a.Host, b.Host, rocetest.Link{Loss: 1})
				want, after, timers = qp.RetryExceeded, stall+timeout, 1
			}
			wantAfterTimers(t, timed(func() { post(a, b); wantStatus(t, a.NextSend(), want) }), after, timers)
		})
	}
}

func TestManyStalledQueuePairsCostOneReplacement(t *testing.T) {
	for name, stall := range map[string]time.Duration{"long": time.Second, "each too short for a replacement": 4 * time.Millisecond} {
		onPair(t, withoutTimers, func(t *testing.T, a, b *end) {
			a.Network.SetLink(a.Host, b.Host, rocetest.Link{Delay: time.Millisecond})
			for range 24 { // whose packets leave some of the first window free
				c, _ := otherPair(a, b)
				must(c.QP.PostSend(qp.SendWR{SGL: sgl(a, 0, 8), Remote: hooked(b, 8, func() { time.Sleep(stall) }).Remote()}))
			}
			synctest.Wait()
			if took := timed(func() { run(t, a, qp.SendWR{}, qp.Success) }); took > 15*time.Millisecond {
				t.Errorf("%s: another queue pair was held up for %v", name, took)
			}
			settle()
		})
	}
}

func TestAnInlinePostThatWaitsHoldsUpNoOther(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		inline := request(qp.Write, a, b, 8)
		inline.Flags |= qp.Inline
		beyond := qp.SendWR{Flags: qp.Inline, SGL: sgl(a, len(a.Buf), 8), Remote: b.Region.Remote()}
		var posters sync.WaitGroup
		a.Region.Do(func([]byte) {
			posters.Go(func() {
				if n, err := a.QP.PostSend(qp.SendWR{}, inline, beyond); n != 2 || err == nil {
					t.Errorf("posted %d requests with %v, want 2 and an error", n, err)
				}
			})
			posters.Go(func() { ok(t, a.QP.Do(t.Context(), inline)) })
			synctest.Wait()
			run(t, a, qp.SendWR{}, qp.Success)
		})
		posters.Wait()
		wantOutcomes(t, a.SendCQ, outcome{0, qp.Success})
		wantPrefix(t, b, 8)
	})
}

func TestAQueuePairThatACancellationFailedDoesNoMore(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		// The long WRITE has left whole, and the step is stuck in the first of the peer's two.
		long := qp.SendWR{SGL: plain(make([]byte, 2*qp.MaxCancelCopy)), Remote: hooked(b, 2*qp.MaxCancelCopy, func() {}).Remote()}
		run(t, a, long, qp.Success)
		a.Network.Drop(rocetest.Match{If: rocetest.ACK, Count: rocetest.All})
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		go func() {
			time.Sleep(time.Millisecond / 2)
			stuck := hooked(a, 8, func() { time.Sleep(time.Second) })
			must(b.QP.PostSend(qp.SendWR{SGL: sgl(b, 0, 8), Remote: stuck.Remote()}, request(qp.Write, b, a, 8)))
		}()
		wantIs(t, a.QP.Do(ctx, long), context.DeadlineExceeded)
		run(t, a, request(qp.Write, a, b, 8), qp.Flushed)
		settle()
		wantPrefix(t, b, 0)
		equal(t, "our memory", string(contents(a)), string(pattern(1, len(a.Buf))))
	})
}

func TestASlowPeerDoesNotSlowAnothersRecovery(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		a.Network.SetLink(nil, nil, rocetest.Link{Delay: 50 * time.Microsecond})
		c, _ := otherPair(a, b)
		run(t, c, qp.SendWR{}, qp.Success)
		disk := slowDisk(b, 50*time.Millisecond)
		for range 20 {
			run(t, a, flushOf(disk), qp.Success)
		}
		before := a.QP.Stats().Probes
		run(t, a, flushOf(disk), qp.Success)
		equal(t, "probes of the slow queue pair", a.QP.Stats().Probes, before)
		a.Network.Drop(rocetest.Match{From: a.Host})
		if took := timed(func() { run(t, c, qp.SendWR{}, qp.Success) }); took > 2*time.Millisecond {
			t.Errorf("a lost packet took %v to repair", took)
		}
	})
}

// wantAfterTimers checks a time that includes the waits of so many timers, each of which may be late.
func wantAfterTimers(t *testing.T, got, want time.Duration, timers int) {
	t.Helper()
	if got < want || got > want+time.Duration(timers)*congestion.TimerSlack {
		t.Errorf("it took %v, want %v and the lateness of %d timers", got, want, timers)
	}
}
