package qp_test

import (
	"net"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func unconnected(n *rocetest.Network) (a, b *end) {
	return n.NewHost().NewEnd(endConfig{}), n.NewHost().NewEnd(endConfig{})
}

func TestBadTransitionsChangeNothing(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, b := unconnected(n)
		peer := qp.Attr{Peer: b.QP.Endpoint()}
		refused := func(to qp.State, attr qp.Attr, why string) {
			t.Helper()
			before := a.QP.Query()
			wantError(t, a.QP.Modify(to, attr), why)
			equal(t, "state", a.QP.State(), before.State)
			equal(t, "access", *a.QP.Query().Attr.Access, *before.Attr.Access)
		}
		refused(qp.RTR, peer, "no such transition")
		refused(qp.Err, qp.Attr{}, "no such transition")
		refused(qp.Init, qp.Attr{QKey: new(packet.QKey(1))}, "RC has no attribute QKey")
		ok(t, a.QP.Modify(qp.Init, qp.Attr{}))
		refused(qp.RTS, qp.Attr{}, "no such transition")
		refused(qp.RTR, qp.Attr{Access: new(mr.RemoteRead)}, "endpoint is missing")
		refused(qp.RTR, qp.Attr{Peer: peer.Peer, MTU: 1500}, "not 256, 512")
		refused(qp.RTR, qp.Attr{Peer: peer.Peer, Retries: new(1)}, "Retries cannot be set")
		ok(t, a.QP.Modify(qp.RTR, peer))
		refused(qp.RTS, qp.Attr{Retries: new(8)}, "0 to 7")
		refused(qp.RTS, qp.Attr{InitiatorDepth: new(129)}, "at most 128")
		ok(t, a.QP.Modify(qp.RTS, qp.Attr{}))
		refused(qp.RTR, peer, "no such transition")
		refused(qp.SQE, qp.Attr{}, "no such transition")
		wantError(t, a.QP.Connect(peer.Peer, qp.Attr{}), "in RTS")
	})
}

func TestQueryTellsWhatWasChosen(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, b := unconnected(n)
		q := must(a.Device.NewQP(a.PD, qp.Config{SendCQ: a.SendCQ, QPN: 2, SendDepth: 3}))
		ok(t, q.Connect(b.QP.Endpoint(), qp.Attr{SendPSN: new(packet.PSN(0)), Retries: new(0), RNRDelay: time.Millisecond, MTU: 512}))
		info := q.Query()
		want := qp.Config{Type: qp.RC, SendCQ: a.SendCQ, RecvCQ: a.SendCQ, QPN: 2, SendDepth: 3, RecvDepth: 128, MaxSGE: 32, MaxInline: 1024}
		if !reflect.DeepEqual(info.Config, want) {
			t.Errorf("config: got %+v, want %+v", info.Config, want)
		}
		equal(t, "retries", [2]int{*info.Attr.Retries, *info.Attr.RNRRetries}, [2]int{0, qp.RNRForever})
		equal(t, "RNR delay", info.Attr.RNRDelay, 1280*time.Microsecond)
		equal(t, "endpoint", q.Endpoint(), qp.Endpoint{Addr: a.Device.Addr(), QPN: 2, PSN: 0, MTU: 512})
	})
}

func TestStatsTellTheRoundTripTime(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		a.Network.SetLink(nil, nil, rocetest.Link{Delay: 100 * time.Microsecond})
		equal(t, "RTT before traffic", a.QP.Stats().RTT, 0)
		run(t, a, request(qp.Write, a, b, 8), qp.Success)
		synctest.Wait() // a completion is given out before the path hears of its acknowledgement
		equal(t, "RTT", a.QP.Stats().RTT, 200*time.Microsecond)
	})
}

func TestPathMTUFollowsTheLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := unconnected(rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{MTU: 1500}}))
		wantError(t, a.QP.Connect(qp.Endpoint{Addr: b.Device.Addr(), QPN: b.QP.QPN()}, qp.Attr{MTU: 2048}), "2048", "1500")
		rocetest.Connect(a, b)
		equal(t, "MTU", a.QP.Query().Attr.MTU, 1024)
	})
}

func TestPostingTooEarlyIsRefused(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, b := unconnected(n)
		_, err := a.QP.PostRecv(qp.RecvWR{})
		wantError(t, err, "RESET")
		for _, next := range []struct {
			state qp.State
			attr  qp.Attr
		}{{qp.Init, qp.Attr{}}, {qp.RTR, qp.Attr{Peer: b.QP.Endpoint()}}, {qp.RTS, qp.Attr{}}} {
			_, err := a.QP.PostSend(qp.SendWR{Op: qp.Send})
			wantError(t, err, a.QP.State().String())
			ok(t, a.QP.Modify(next.state, next.attr))
			must(a.QP.PostRecv(qp.RecvWR{}))
		}
	})
}

func TestPeerThatIsNotReadyAnswersNothing(t *testing.T) {
	for _, states := range [][]qp.State{{}, {qp.Init}, {qp.Init, qp.Err}} {
		onNetwork(t, func(t *testing.T, n *rocetest.Network) {
			a, b := unconnected(n)
			ok(t, a.QP.Connect(b.QP.Endpoint(), qp.Attr{}))
			for _, state := range states {
				ok(t, b.QP.Modify(state, qp.Attr{}))
			}
			if b.QP.State() == qp.Init {
				receive(b, 1)
			}
			run(t, a, request(qp.Send, a, b, 8), qp.RetryExceeded)
			wantOutcomes(t, b.RecvCQ)
			equal(t, "packets from the peer", b.Device.Stats().PacketsSent, 0)
		})
	}
}

func TestPeerInRTRServes(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, b := unconnected(n)
		ok(t, a.QP.Connect(b.QP.Endpoint(), qp.Attr{}))
		ok(t, b.QP.Modify(qp.Init, qp.Attr{}))
		ok(t, b.QP.Modify(qp.RTR, qp.Attr{Peer: a.QP.Endpoint()}))
		receive(b, 1)
		run(t, a, request(qp.Send, a, b, 8), qp.Success)
		run(t, a, request(qp.Read, a, b, 3*mtu), qp.Success)
		wantOutcomes(t, b.RecvCQ, outcome{1, qp.Success})
		wantEvents(t, b, qp.EventEstablished)
	})
}

func TestErrFlushesInOrder(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		a.Network.Partition(a.Host, b.Host)
		write := func(id uint64) qp.SendWR {
			return qp.SendWR{ID: id, Op: qp.Write, SGL: sgl(a, 0, 8), Remote: b.Region.Remote()}
		}
		must(a.QP.PostSend(write(1), write(2)))
		receive(a, 4)
		synctest.Wait()
		ok(t, a.QP.Modify(qp.Err, qp.Attr{}))
		<-a.QP.Failed()
		a.Network.Heal(a.Host, b.Host)
		must(a.QP.PostSend(write(3)))
		receive(a, 5)
		wantOutcomes(t, a.SendCQ, outcome{1, qp.Flushed}, outcome{2, qp.Flushed}, outcome{3, qp.Flushed})
		wantOutcomes(t, a.RecvCQ, outcome{4, qp.Flushed}, outcome{5, qp.Flushed})
		wantPrefix(t, b, 0)
	})
}

func TestUnsignaledFailureIsReported(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		good := b.Region.Remote()
		for i, remote := range []mr.Remote{good, wrongKey(good), good.Slice(8, 8)} {
			must(a.QP.PostSend(qp.SendWR{ID: uint64(i), Op: qp.Write, SGL: sgl(a, 0, 8), Remote: remote}))
		}
		wantOutcomes(t, a.SendCQ, outcome{1, qp.RemoteAccessError}, outcome{2, qp.Flushed})
		wantPrefix(t, b, 8)
		wantIs(t, a.QP.Err(), qp.RemoteAccessError)
	})
}

func TestResetDiscardsAndAllowsReuse(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		run(t, a, qp.SendWR{Op: qp.Write, SGL: sgl(a, 0, 8), Remote: wrongKey(b.Region.Remote())}, qp.RemoteAccessError)
		for round := range uint64(2) {
			ok(t, a.QP.Modify(qp.Reset, qp.Attr{}))
			ok(t, b.QP.Modify(qp.Reset, qp.Attr{}))
			rocetest.Connect(a, b)
			ok(t, a.QP.Err())
			receive(b, round)
			run(t, a, request(qp.Send, a, b, 3*mtu), qp.Success)
			wantOutcomes(t, b.RecvCQ, outcome{round, qp.Success})
			receive(a, 9)
			must(a.QP.PostSend(request(qp.Send, a, b, 8))) // waits for a receive until the reset
			synctest.Wait()
		}
		ok(t, a.QP.Modify(qp.Reset, qp.Attr{}))
		wantOutcomes(t, a.SendCQ)
		wantOutcomes(t, a.RecvCQ)
	})
}

func TestLiveQPNumbersAreUnique(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, seen := n.NewHost().NewEnd(endConfig{}), map[packet.QPN]bool{}
		cfg := qp.Config{SendCQ: a.SendCQ, SendDepth: 1, RecvDepth: 1}
		for range 7000 { // enough that random numbers are likely to collide
			qpn := must(a.Device.NewQP(a.PD, cfg)).QPN()
			equal(t, "handed out twice", seen[qpn], false)
			seen[qpn] = true
		}
		cfg.QPN = a.QP.QPN()
		_, err := a.Device.NewQP(a.PD, cfg)
		wantError(t, err, "is taken")
		ok(t, a.QP.Destroy())
		must(a.Device.NewQP(a.PD, cfg))
	})
}

func TestSQDFinishesWhatHasStarted(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		acks := a.Network.Hold(rocetest.Match{If: rocetest.ACK, Count: rocetest.All})
		must(a.QP.PostSend(request(qp.Write, a, b, 8)))
		<-acks.Hit()
		ok(t, a.QP.Modify(qp.SQD, qp.Attr{}))
		later := request(qp.Write, a, b, 16)
		later.ID = 2
		must(a.QP.PostSend(later))
		synctest.Wait()
		equal(t, "events before the ACK", len(a.Device.Events()), 0)
		acks.Release()
		wantEvents(t, a, qp.EventSQDrained)
		wantOutcomes(t, a.SendCQ, outcome{0, qp.Success})
		wantPrefix(t, b, 8)
		ok(t, a.QP.Modify(qp.SQD, qp.Attr{Retries: new(3)}))
		ok(t, a.QP.Modify(qp.RTS, qp.Attr{}))
		wantOutcomes(t, a.SendCQ, outcome{2, qp.Success})
		wantPrefix(t, b, 16)
	})
}

func TestSQEFlushesSendsAndStillReceives(t *testing.T) {
	onPair(t, ofType(qp.UC), func(t *testing.T, a, b *end) {
		run(t, a, qp.SendWR{Op: qp.Send, SGL: sgl(a, 1, len(a.Buf))}, qp.LocalProtectionError)
		wantState(t, qp.SQE, a)
		run(t, a, request(qp.Write, a, b, 8), qp.Flushed)
		receive(a, 1)
		run(t, b, qp.SendWR{Op: qp.Send}, qp.Success)
		wantOutcomes(t, a.RecvCQ, outcome{1, qp.Success})
		ok(t, a.QP.Modify(qp.RTS, qp.Attr{}))
		run(t, a, request(qp.Write, a, b, 8), qp.Success)
		settle()
		wantPrefix(t, b, 8)
	})
}

func TestDestroyingWhatIsInUseIsRefused(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		srq, window := must(b.Device.NewSRQ(b.PD, qp.SRQConfig{})), must(b.PD.NewWindow(mr.Type2))
		user := sibling(b, qp.Config{SRQ: srq})
		remote := bind(t, b, window.Binding(b.Region.Span(0, 8), mr.RemoteWrite))
		for _, err := range []error{b.PD.Destroy(), b.SendCQ.Destroy(), srq.Destroy(), b.Region.Deregister(), b.Region.SetAccess(0)} {
			wantIs(t, err, mr.ErrBusy)
		}
		run(t, a, qp.SendWR{Op: qp.Write, SGL: sgl(a, 0, 8), Remote: remote}, qp.Success)

		// Destroying the QP unbinds its window, which frees the region.
		for _, destroy := range []func() error{b.QP.Destroy, user.QP.Destroy, srq.Destroy, b.Region.Deregister, window.Destroy, b.SendCQ.Destroy, b.PD.Destroy} {
			ok(t, destroy())
			ok(t, destroy())
		}
		_, err := b.QP.PostSend(qp.SendWR{Op: qp.Send})
		wantIs(t, err, net.ErrClosed)
		_, err = b.PD.Register(nil, mr.Config{})
		wantIs(t, err, net.ErrClosed)
	})
}

func TestObjectsOfAnotherDeviceAreRefused(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		srq := must(b.Device.NewSRQ(b.PD, qp.SRQConfig{}))
		for _, cfg := range []qp.Config{{SendCQ: b.SendCQ}, {SendCQ: a.SendCQ, RecvCQ: b.RecvCQ}, {SendCQ: a.SendCQ, SRQ: srq}} {
			_, err := a.Device.NewQP(a.PD, cfg)
			wantError(t, err, "not this device's")
		}
		for _, pd := range []*mr.PD{b.PD, nil} {
			_, err := a.Device.NewQP(pd, qp.Config{SendCQ: a.SendCQ})
			wantError(t, err, "not this device's")
		}
		_, err := a.Device.NewQP(a.PD, qp.Config{SendCQ: a.SendCQ, SendDepth: 1 << 20})
		wantIs(t, err, transport.ErrLimit)
		equal(t, "QPs", a.Device.Stats().QPs, 1)
	})
}

func TestCloseFlushesAndWakesEveryWaiter(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		receive(a, 1)
		idle, woken := must(a.Device.NewCQ(1)), make(chan error)
		go func() { woken <- a.QP.Do(t.Context(), request(qp.Send, a, b, 8)) }()
		go func() { _, err := a.Region.WaitWrite(t.Context(), 0); woken <- err }()
		for range 2 {
			go func() { _, err := idle.Wait(t.Context(), make([]qp.Completion, 1)); woken <- err }()
		}
		synctest.Wait()
		ok(t, a.Device.Close())
		for range 4 {
			wantIs(t, <-woken, net.ErrClosed)
		}
		wantIs(t, wantStatus(t, a.NextRecv(), qp.Flushed).Err, net.ErrClosed)
		<-idle.Notify()
		_, err := a.Device.NewCQ(1)
		wantIs(t, err, net.ErrClosed)
	})
}

func TestASendQueueThatFailsWhileDrainingIsNotReportedAsDrained(t *testing.T) {
	const size = 1 << 20 // several steps' worth
	onPair(t, endConfig{QP: qp.Config{Type: qp.UC}, Size: size}, func(t *testing.T, a, b *end) {
		source := hooked(a, size, func() { time.Sleep(time.Millisecond) })
		must(a.QP.PostSend(qp.SendWR{SGL: []mr.Span{source.Span(0, size)}, Remote: b.Region.Remote()}))
		synctest.Wait()
		ok(t, a.QP.Modify(qp.SQD, qp.Attr{}))
		ok(t, source.Deregister())
		wantStatus(t, a.NextSend(), qp.LocalProtectionError)
		wantState(t, qp.SQE, a)
		wantEvents(t, a)
	})
}
