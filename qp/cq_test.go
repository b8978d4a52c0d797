package qp_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// notifies has a message reach b, and reports whether that signals its CQ.
func notifies(t *testing.T, a, b *end, op qp.Opcode, flags qp.SendFlags) bool {
	t.Helper()
	receive(b, 1)
	wr := request(op, a, b, mtu+1)
	wr.Flags = flags
	run(t, a, wr, qp.Success)
	synctest.Wait()
	select {
	case <-b.RecvCQ.Notify():
		return true
	default:
		return false
	}
}

func TestArmingGivesOneSignal(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		equal(t, "unarmed", notifies(t, a, b, qp.Send, 0), false)
		b.RecvCQ.Arm()
		equal(t, "signals from arming alone", len(b.RecvCQ.Notify()), 0)
		equal(t, "armed", notifies(t, a, b, qp.Send, 0), true)
		equal(t, "after the signal", notifies(t, a, b, qp.Send, qp.Solicited), false)
	})
}

func TestArmingForSolicitedOnly(t *testing.T) {
	each(t, endConfig{}, map[string]qp.Opcode{"send": qp.Send, "write": qp.WriteImm}, func(t *testing.T, op qp.Opcode, a, b *end) {
		cq := b.RecvCQ
		cq.ArmSolicited()
		equal(t, "unsolicited", notifies(t, a, b, op, 0), false)
		equal(t, "solicited", notifies(t, a, b, op, qp.Solicited), true)
		for _, arm := range [][2]func(){{cq.Arm, cq.ArmSolicited}, {cq.ArmSolicited, cq.Arm}} {
			arm[0]()
			arm[1]()
			equal(t, "armed both ways", notifies(t, a, b, op, 0), true)
		}
		cq.ArmSolicited()
		receive(b, 2)
		b.QP.Fail(nil)
		equal(t, "signals for a failure", len(cq.Notify()), 1)
	})
}

func TestOverflowFailsOnlyItsOwnQueuePairs(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		small := must(a.Device.NewCQ(2))
		c, idle := sibling(a, qp.Config{SendCQ: small}), sibling(a, qp.Config{SendCQ: small})
		rocetest.Connect(c, sibling(b, qp.Config{}))
		for range 3 {
			must(c.QP.PostSend(request(qp.Write, a, b, 8)))
		}
		wantEvents(t, a, qp.EventCQError, qp.EventQPFatal, qp.EventQPFatal)
		wantState(t, qp.Err, c, idle)
		wantOutcomes(t, small, make([]outcome, 2)...)
		_, err := small.Poll(make([]qp.Completion, 1))
		wantIs(t, err, qp.ErrOverflow)
		run(t, a, request(qp.Write, a, b, 8), qp.Success)
	})
}

func TestOverflowEventNamesTheCQ(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		small := must(a.Device.NewCQ(1))
		c := sibling(a, qp.Config{SendCQ: small})
		rocetest.Connect(c, sibling(b, qp.Config{}))
		must(c.QP.PostSend(request(qp.Write, a, b, 8), request(qp.Write, a, b, 8)))
		event := <-a.Device.Events()
		equal(t, "CQ", event.CQ, small)
		wantIs(t, event.Err, qp.ErrOverflow)
	})
}

func TestCQSizes(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		_, err := a.Device.NewCQ(0)
		wantError(t, err, "at least 1")
		_, err = a.Device.NewCQ(a.Device.Info().Limits.CQSize + 1)
		wantIs(t, err, transport.ErrLimit)

		ok(t, a.SendCQ.Resize(3))
		run(t, a, request(qp.Write, a, b, 8), qp.Success) // so that what follows wraps
		for id := range uint64(3) {
			must(a.QP.PostSend(qp.SendWR{ID: id, Op: qp.Write, Flags: qp.Signaled}))
		}
		settle()
		wantError(t, a.SendCQ.Resize(2), "at least 3")
		ok(t, a.SendCQ.Resize(4))
		equal(t, "size", a.SendCQ.Size(), 4)
		wantOutcomes(t, a.SendCQ, outcome{0, qp.Success}, outcome{1, qp.Success}, outcome{2, qp.Success})
	})
}

func TestWaitersShareACQ(t *testing.T) {
	onPair(t, endConfig{QP: qp.Config{SignalAll: true}}, func(t *testing.T, a, _ *end) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		results := make(chan error)
		for range 5 {
			go func() { _, err := a.SendCQ.Wait(ctx, make([]qp.Completion, 1)); results <- err }()
		}
		synctest.Wait()
		must(a.QP.PostSend(make([]qp.SendWR, 4)...))
		for range 4 {
			ok(t, <-results)
		}
		wantIs(t, <-results, context.DeadlineExceeded)
	})
}

// onSRQ returns a sender and a receiver, which takes from srq.
func onSRQ(a, b *end, typ qp.Type, srq *qp.SRQ) (c, d *end) {
	c, d = sibling(a, qp.Config{Type: typ}), sibling(b, qp.Config{Type: typ, SRQ: srq})
	rocetest.Connect(c, d)
	return c, d
}

func TestSRQLimitFiresOnceBelowIt(t *testing.T) {
	each(t, endConfig{}, map[string]qp.Type{"RC": qp.RC, "UC": qp.UC}, func(t *testing.T, typ qp.Type, a, b *end) {
		srq := must(b.Device.NewSRQ(b.PD, qp.SRQConfig{Depth: 4}))
		c, _ := onSRQ(a, b, typ, srq)
		must(srq.PostRecv(make([]qp.RecvWR, 4)...))
		wantError(t, srq.Arm(5), "at most 4")
		ok(t, srq.Arm(3))
		equal(t, "limit", srq.Query().Limit, 3)
		for _, want := range [][]qp.EventType{nil, {qp.EventSRQLimit}, nil} {
			run(t, c, request(qp.WriteImm, a, b, 8), qp.Success)
			wantEvents(t, b, want...)
		}
		equal(t, "SRQ", srq.Query(), qp.SRQInfo{SRQConfig: qp.SRQConfig{Depth: 4, MaxSGE: 32}, Posted: 1})
	})
}

func TestFailingQueuePairLeavesTheSRQAlone(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		srq := must(b.Device.NewSRQ(b.PD, qp.SRQConfig{}))
		_, failing := onSRQ(a, b, qp.RC, srq)
		c, d := onSRQ(a, b, qp.RC, srq)
		must(srq.PostRecv(qp.RecvWR{ID: 1}))
		_, err := d.QP.PostRecv(qp.RecvWR{})
		wantError(t, err, "SRQ")
		failing.QP.Fail(nil)
		wantEvents(t, b, qp.EventLastWQE)
		wantOutcomes(t, failing.RecvCQ)
		run(t, c, qp.SendWR{Op: qp.Send}, qp.Success)
		equal(t, "receiver", d.NextRecv().QPN, d.QP.QPN())
	})
}

func TestSRQBuffersBelongToItsDomain(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		pd := b.Device.NewPD()
		srq, own := must(b.Device.NewSRQ(pd, qp.SRQConfig{})), must(pd.Register(make([]byte, 8), mr.Config{Access: mr.LocalWrite}))
		c, d := onSRQ(a, b, qp.RC, srq)
		must(srq.PostRecv(qp.RecvWR{ID: 1, SGL: []mr.Span{own.Span(0, 8)}}, qp.RecvWR{ID: 2, SGL: sgl(b, 0, 8)}))
		run(t, c, request(qp.Send, a, b, 8), qp.Success)
		run(t, c, request(qp.Send, a, b, 8), qp.RemoteOperationError)
		wantOutcomes(t, d.RecvCQ, outcome{1, qp.Success}, outcome{2, qp.LocalProtectionError})
	})
}
