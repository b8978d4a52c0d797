package qp_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

// badSpans make 8 bytes of local memory that cannot be read or written.
var badSpans = map[string]func(e *end) mr.Span{
	"outside the region": func(e *end) mr.Span { return e.Region.Span(len(e.Buf)-4, 8) },
	"before the region":  func(e *end) mr.Span { return e.Region.Span(-4, 8) },
	"another domain": func(e *end) mr.Span {
		return must(e.Device.NewPD().Register(e.Buf, mr.Config{Access: readWrite})).Span(0, 8)
	},
	"deregistered": func(e *end) mr.Span {
		r := must(e.PD.Register(e.Buf, mr.Config{Access: readWrite}))
		_ = r.Deregister()
		return r.Span(0, 8)
	},
}

func readOnly(e *end) []mr.Span {
	return []mr.Span{must(e.PD.Register(e.Buf, mr.Config{})).Span(0, 8)}
}

func TestMessageLongerThanTheReceive(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		must(b.QP.PostRecv(qp.RecvWR{SGL: sgl(b, 0, mtu+7)}))
		run(t, a, request(qp.Send, a, b, mtu+8), qp.RemoteInvalidRequest)
		wantError(t, wantStatus(t, b.NextRecv(), qp.LocalLengthError).Err, "longer than the posted receive")
		wantState(t, qp.Err, a, b)
		wantPrefix(t, b, mtu)
	})
}

func TestUnusableReceiveIsFoundWhenDataArrives(t *testing.T) {
	check := func(t *testing.T, spans []mr.Span, a, b *end) {
		must(b.QP.PostRecv(qp.RecvWR{SGL: spans}))
		wantOutcomes(t, b.RecvCQ)
		run(t, a, request(qp.Send, a, b, 2), qp.RemoteOperationError)
		wantStatus(t, b.NextRecv(), qp.LocalProtectionError)
		wantPrefix(t, b, 0)
	}
	each(t, endConfig{}, badSpans, func(t *testing.T, bad func(*end) mr.Span, a, b *end) { check(t, []mr.Span{bad(b)}, a, b) })
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) { check(t, readOnly(b), a, b) })
}

func TestUnusableSourceSendsNothing(t *testing.T) {
	each(t, endConfig{}, badSpans, func(t *testing.T, bad func(*end) mr.Span, a, b *end) {
		wr := request(qp.Write, a, b, 2*mtu)
		wr.SGL = append(wr.SGL, bad(a))
		equal(t, "sent", run(t, a, wr, qp.LocalProtectionError).Err.(*qp.Error).Sent, false) //nolint:errorlint // the type is promised
		wantPrefix(t, b, 0)
		wantState(t, qp.RTS, b)
	})
}

func TestSourceNeedsNoRights(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		run(t, a, qp.SendWR{Op: qp.Write, SGL: readOnly(a), Remote: b.Region.Remote()}, qp.Success)
		wantPrefix(t, b, 8)
	})
}

func TestEmptySendTakesOneReceive(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		must(b.QP.PostRecv(qp.RecvWR{ID: 1, SGL: sgl(b, -99, 0)}, qp.RecvWR{ID: 2}))
		run(t, a, qp.SendWR{Op: qp.SendImm, Imm: 7, SGL: sgl(a, 1<<30, 0)}, qp.Success)
		equal(t, "completion", b.NextRecv(), qp.Completion{ID: 1, QPN: b.QP.QPN(), SrcQP: a.QP.QPN(), Op: qp.CompletedRecv, Flags: qp.WithImm, Imm: 7})
		wantOutcomes(t, b.RecvCQ)
	})
}

func TestMissingReceiveExhaustsTheRNRRetries(t *testing.T) {
	onPair(t, endConfig{Attr: qp.Attr{RNRRetries: new(2)}}, func(t *testing.T, a, b *end) {
		wantError(t, run(t, a, request(qp.Send, a, b, 3*mtu), qp.RNRRetryExceeded).Err, "no receive was posted")
		equal(t, "RNR NAKs", b.QP.Stats().RNRNAKsSent, 3)
		wantState(t, qp.RTS, b)
	})
}

func TestLateReceiveCompletesOnce(t *testing.T) {
	cfg := endConfig{Attr: qp.Attr{RNRDelay: 100 * time.Millisecond}}
	each(t, cfg, map[string]qp.Opcode{"send": qp.Send, "write": qp.WriteImm}, func(t *testing.T, op qp.Opcode, a, b *end) {
		must(a.QP.PostSend(request(op, a, b, 3*mtu)))
		wantOutcomes(t, a.SendCQ)
		receive(b, 1)
		receive(b, 2)
		wantOutcomes(t, a.SendCQ, outcome{0, qp.Success})
		wantOutcomes(t, b.RecvCQ, outcome{1, qp.Success})
		wantPrefix(t, b, 3*mtu)
	})
}

func TestRNRWaitIsTheOneAskedFor(t *testing.T) {
	for _, delay := range []time.Duration{10 * time.Microsecond, 655360 * time.Microsecond} {
		attr := qp.Attr{RNRDelay: delay, RNRRetries: new(3), Timeout: new(time.Microsecond), Retries: new(0)}
		onPair(t, endConfig{Attr: attr}, func(t *testing.T, a, b *end) {
			start := time.Now()
			run(t, a, request(qp.Send, a, b, 8), qp.RNRRetryExceeded)
			wantAfterTimers(t, time.Since(start), 3*delay, 3)
			equal(t, "packets", a.QP.Stats().PacketsSent, 4)
		})
	}
}

func TestWriteWithImmediate(t *testing.T) {
	sizes := map[string]int{"empty": 0, "one packet": 37, "many packets": 3*mtu + 1}
	for _, typ := range []qp.Type{qp.RC, qp.UC} {
		each(t, ofType(typ), sizes, func(t *testing.T, size int, a, b *end) {
			must(b.QP.PostRecv(qp.RecvWR{ID: 1, SGL: []mr.Span{badSpans["deregistered"](b)}}, qp.RecvWR{ID: 2}))
			run(t, a, request(qp.Write, a, b, size), qp.Success)
			wantOutcomes(t, b.RecvCQ)

			wr := request(qp.WriteImm, a, b, size)
			wr.Imm = 0x01020304
			equal(t, "sender's opcode", run(t, a, wr, qp.Success).Op, qp.CompletedWrite)
			equal(t, "completion", b.NextRecv(), qp.Completion{ID: 1, QPN: b.QP.QPN(), SrcQP: a.QP.QPN(), Op: 129, Flags: qp.WithImm, Imm: 0x01020304, Len: size})
			wantOutcomes(t, b.RecvCQ)
			wantPrefix(t, b, size)
		})
	}
}

func TestWriteWithImmediateTakesItsReceiveLast(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		srq := must(b.Device.NewSRQ(b.PD, qp.SRQConfig{}))
		a, b = sibling(a, qp.Config{}), sibling(b, qp.Config{SRQ: srq})
		rocetest.Connect(a, b)
		must(srq.PostRecv(qp.RecvWR{ID: 1}))
		last := a.Network.Hold(rocetest.Match{If: rocetest.Opcode(packet.RCWriteLastImm), Count: rocetest.All})
		must(a.QP.PostSend(request(qp.WriteImm, a, b, 2*mtu+1)))
		synctest.Wait()
		equal(t, "receives left before the last packet", srq.Query().Posted, 1)
		wantPrefix(t, b, 2*mtu)
		last.Release()
		wantOutcomes(t, b.RecvCQ, outcome{1, qp.Success})
	})
}

func TestWriteWithImmediateAndABadKeyFailsTheReceive(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		receive(b, 1)
		run(t, a, qp.SendWR{Op: qp.WriteImm, SGL: sgl(a, 0, 8), Remote: wrongKey(b.Region.Remote())}, qp.RemoteAccessError)
		wantOutcomes(t, b.RecvCQ, outcome{1, qp.LocalAccessError})
	})
}
