package qp_test

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

type (
	end       = rocetest.End
	endConfig = rocetest.EndConfig
)

const (
	readWrite = mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead
	mtu       = 4096
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got %v, want an error with %q", err, part)
		}
	}
}

func wantIs(t testing.TB, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got %v, want %v", err, target)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

// onNetwork runs f in virtual time.
func onNetwork(t *testing.T, f func(t *testing.T, n *rocetest.Network)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { f(t, rocetest.NewNetwork(t, rocetest.Config{Seed: 1})) })
}

// onPair runs f in virtual time, with two connected ends. Their buffers hold
// pattern(1) and pattern(2).
func onPair(t *testing.T, cfg endConfig, f func(t *testing.T, a, b *end)) {
	t.Helper()
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, b := n.Pair(cfg)
		must(a.Region.WriteAt(pattern(1, len(a.Buf)), 0))
		must(b.Region.WriteAt(pattern(2, len(b.Buf)), 0))
		f(t, a, b)
	})
}

// each runs f on a fresh pair for each named case.
func each[C any](t *testing.T, cfg endConfig, cases map[string]C, f func(t *testing.T, c C, a, b *end)) {
	t.Helper()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			onPair(t, cfg, func(t *testing.T, a, b *end) { f(t, c, a, b) })
		})
	}
}

func ofType(typ qp.Type) endConfig { return endConfig{QP: qp.Config{Type: typ}} }

func pattern(seed, n int) []byte {
	p := make([]byte, n)
	for i := range p {
		p[i] = byte(seed*101 + i%251)
	}
	return p
}

func contents(e *end) []byte {
	p := make([]byte, len(e.Buf))
	must(e.Region.ReadAt(p, 0))
	return p
}

// wantPrefix checks that b's buffer starts with n bytes of a's, and is otherwise
// as onPair left it.
func wantPrefix(t testing.TB, b *end, n int) {
	t.Helper()
	want := pattern(2, len(b.Buf))
	if copy(want, pattern(1, n)); !bytes.Equal(contents(b), want) {
		t.Fatalf("the buffer does not hold just %d bytes of the peer's", n)
	}
}

func sgl(e *end, offset, length int) []mr.Span { return []mr.Span{e.Region.Span(offset, length)} }

func plain(p []byte) []mr.Span { return []mr.Span{mr.Bytes(p)} }

// request moves n bytes between the starts of the two buffers.
func request(op qp.Opcode, a, b *end, n int) qp.SendWR {
	return qp.SendWR{Op: op, Flags: qp.Signaled, SGL: sgl(a, 0, n), Remote: b.Region.Remote()}
}

func wrongKey(r mr.Remote) mr.Remote {
	r.Key = packet.RKeyFromUint32(r.Key.Uint32() ^ 0x100)
	return r
}

func receive(e *end, id uint64) { must(e.QP.PostRecv(qp.RecvWR{ID: id, SGL: sgl(e, 0, len(e.Buf))})) }

// run posts wr, and checks how it ends.
func run(t testing.TB, e *end, wr qp.SendWR, want qp.Status) qp.Completion {
	t.Helper()
	wr.Flags |= qp.Signaled
	must(e.QP.PostSend(wr))
	return wantStatus(t, e.NextSend(), want)
}

func wantStatus(t testing.TB, c qp.Completion, want qp.Status) qp.Completion {
	t.Helper()
	if c.Status != want || (c.Err == nil) != (want == qp.Success) || c.Err != nil && !errors.Is(c.Err, want) {
		t.Fatalf("request %d ended with %v (%v), want %v", c.ID, c.Status, c.Err, want)
	}
	return c
}

// settle lets everything happen that is going to.
func settle() { time.Sleep(time.Minute) }

type outcome struct {
	id     uint64
	status qp.Status
}

// wantOutcomes checks all that ever comes to cq.
func wantOutcomes(t testing.TB, cq *qp.CQ, want ...outcome) {
	t.Helper()
	settle()
	buf := make([]qp.Completion, 256)
	var got []outcome
	for _, c := range buf[:must(cq.Poll(buf))] {
		got = append(got, outcome{c.ID, c.Status})
	}
	if !slices.Equal(got, want) {
		t.Fatalf("completions %v, want %v", got, want)
	}
}

// wantEvents checks all events that ever come to e's device.
func wantEvents(t testing.TB, e *end, want ...qp.EventType) {
	t.Helper()
	settle()
	var got []qp.EventType
	for events := e.Device.Events(); len(events) > 0; {
		got = append(got, (<-events).Type)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("events %v, want %v", got, want)
	}
}

func wantState(t testing.TB, want qp.State, ends ...*end) {
	t.Helper()
	synctest.Wait()
	for _, e := range ends {
		equal(t, "state", e.QP.State(), want)
	}
}

func wantDrops(t testing.TB, e *end, reason packet.DropReason, want uint64) {
	t.Helper()
	synctest.Wait()
	equal(t, string(reason), e.Device.Stats().Drops[reason], want)
}

// sibling returns another end in e's device and domain, with the same memory.
func sibling(e *end, cfg qp.Config) *end {
	s := e.Host.NewEnd(endConfig{})
	s.PD, s.Buf, s.Region = e.PD, e.Buf, e.Region
	if cfg.SendCQ == nil {
		cfg.SendCQ, cfg.RecvCQ = s.SendCQ, s.RecvCQ
	}
	s.QP = must(e.Device.NewQP(e.PD, cfg))
	return s
}
