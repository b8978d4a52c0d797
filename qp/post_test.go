package qp_test

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

func TestListThatOverflowsIsTakenInPart(t *testing.T) {
	onPair(t, endConfig{QP: qp.Config{SendDepth: 3, RecvDepth: 3, MaxSGE: 2}}, func(t *testing.T, a, b *end) {
		n, err := a.QP.PostSend(slices.Repeat([]qp.SendWR{request(qp.Write, a, b, 8)}, 5)...)
		equal(t, "sends taken", n, 3)
		wantIs(t, err, qp.ErrQueueFull)
		wantOutcomes(t, a.SendCQ, make([]outcome, 3)...)

		long := make([]mr.Span, 3)
		n, err = a.QP.PostSend(request(qp.Write, a, b, 8), qp.SendWR{Op: qp.Send, SGL: long})
		equal(t, "sends taken", n, 1)
		wantError(t, err, "request 1", "MaxSGE is 2")
		n, err = a.QP.PostRecv(qp.RecvWR{}, qp.RecvWR{SGL: long})
		equal(t, "receives taken", n, 1)
		wantError(t, err, "request 1", "MaxSGE is 2")
		n, err = a.QP.PostRecv(make([]qp.RecvWR, 5)...)
		equal(t, "receives taken", n, 2)
		wantIs(t, err, qp.ErrQueueFull)
	})
}

func TestInvalidRequestsAreRefusedAtOnce(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		remote := b.Region.Remote()
		for want, wr := range map[string]qp.SendWR{
			"not an operation":      {Op: 99},
			"length -1":             {Op: qp.Send, SGL: sgl(a, 0, -1)},
			"longer than the limit": {Op: qp.Send, SGL: slices.Repeat(sgl(a, 0, 1<<30), 3)},
			"does not fit":          {Op: qp.Write, SGL: sgl(a, 0, 8), Remote: remote.Slice(remote.Length-4, 8)},
			"needs Bind":            {Op: qp.BindWindow},
			"no FLUSH has":          {Op: qp.Flush, Placement: 4},
			"cannot be inline":      {Op: qp.Read, Flags: qp.Inline, SGL: sgl(a, 0, 8), Remote: remote},
			"MaxInline is 1024":     {Op: qp.Send, Flags: qp.Inline, SGL: sgl(a, 0, 1025)},
		} {
			_, err := a.QP.PostSend(wr)
			wantError(t, err, want)
		}
		wantOutcomes(t, a.SendCQ)
		wantState(t, qp.RTS, a)
	})
}

func TestRequestAndSGLCanBeReusedAtOnce(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		sends := []qp.SendWR{{ID: 1, Op: qp.Send, Flags: qp.Signaled, SGL: append(sgl(a, 0, 5), sgl(a, 5, 5)...)}}
		receives := []qp.RecvWR{{ID: 2, SGL: sgl(b, 0, 10)}}
		must(a.QP.PostSend(sends...))
		clear(sends[0].SGL)
		clear(sends)
		synctest.Wait() // it finds no receive, so must be sent again
		must(b.QP.PostRecv(receives...))
		clear(receives[0].SGL)
		clear(receives)
		wantOutcomes(t, a.SendCQ, outcome{1, qp.Success})
		wantOutcomes(t, b.RecvCQ, outcome{2, qp.Success})
		wantPrefix(t, b, 10)
	})
}

func TestInlineCopiesDuringThePost(t *testing.T) {
	each(t, endConfig{}, map[string]qp.Opcode{"send": qp.Send, "write": qp.WriteImm}, func(t *testing.T, op qp.Opcode, a, b *end) {
		data := pattern(1, 100)
		foreign := must(a.Device.NewPD().Register(data, mr.Config{}))
		must(a.QP.PostSend(qp.SendWR{Op: op, Flags: qp.Inline, SGL: []mr.Span{foreign.Span(0, 100)}, Remote: b.Region.Remote()}))
		clear(data)
		receive(b, 1)
		wantStatus(t, b.NextRecv(), qp.Success)
		wantPrefix(t, b, 100)
	})
}

func TestScatterAndGatherAcrossPackets(t *testing.T) {
	for _, pathMTU := range []int{256, 512, 1024, 2048, 4096} {
		onPair(t, endConfig{Attr: qp.Attr{MTU: pathMTU}}, func(t *testing.T, a, b *end) {
			data := pattern(1, 3*mtu+3)
			split := func(p []byte, at ...int) (spans []mr.Span) {
				for _, n := range at {
					spans, p = append(spans, mr.Bytes(p[:n])), p[n:]
				}
				return append(spans, mr.Bytes(p))
			}
			sent, read := make([]byte, len(data)), make([]byte, len(data))
			must(b.QP.PostRecv(qp.RecvWR{SGL: split(sent, 7, 0, mtu)}))
			ok(t, a.QP.Do(t.Context(),
				qp.SendWR{Op: qp.Send, SGL: split(data, 1, 255, 0, 2*mtu)},
				qp.SendWR{Op: qp.Write, SGL: split(data, mtu, mtu), Remote: b.Region.Remote()},
				qp.SendWR{Op: qp.Read, SGL: split(read, 257, 3), Remote: b.Region.Remote()},
			))
			equal(t, "length", b.NextRecv().Len, len(data))
			equal(t, "intact", bytes.Equal(sent, data) && bytes.Equal(read, data), true)
			wantPrefix(t, b, len(data))
		})
	}
}
