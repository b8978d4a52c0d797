package qp_test

import (
	"testing"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

func bind(t *testing.T, e *end, b mr.Binding) mr.Remote {
	t.Helper()
	equal(t, "opcode", run(t, e, qp.SendWR{Op: qp.BindWindow, Bind: &b}, qp.Success).Op, qp.CompletedBind)
	return b.Remote()
}

// open binds a new window to the first 64 bytes of e's buffer.
func open(t *testing.T, e *end, typ mr.WindowType) (*mr.Window, mr.Remote) {
	t.Helper()
	w := must(e.PD.NewWindow(typ))
	return w, bind(t, e, w.Binding(e.Region.Span(0, 64), mr.RemoteWrite))
}

func writeTo(a *end, remote mr.Remote) qp.SendWR {
	return qp.SendWR{Op: qp.Write, SGL: sgl(a, 0, 8), Remote: remote}
}

// otherPair returns two more connected ends that share a's and b's domains.
func otherPair(a, b *end) (c, d *end) {
	c, d = sibling(a, qp.Config{}), sibling(b, qp.Config{})
	rocetest.Connect(c, d)
	return c, d
}

func TestBadBindFailsEvenUnsignaled(t *testing.T) {
	region := func(pd *mr.PD, access mr.Access) mr.Span {
		return must(pd.Register(make([]byte, 64), mr.Config{Access: access})).Span(0, 8)
	}
	each(t, endConfig{}, map[string]func(*end, *mr.Window) mr.Binding{
		"outside the region": func(e *end, w *mr.Window) mr.Binding { return w.Binding(e.Region.Span(1, len(e.Buf)), 0) },
		"region elsewhere":   func(e *end, w *mr.Window) mr.Binding { return w.Binding(region(e.Device.NewPD(), mr.WindowBind), 0) },
		"window elsewhere": func(e *end, _ *mr.Window) mr.Binding {
			return must(e.Device.NewPD().NewWindow(mr.Type2)).Binding(e.Region.Span(0, 8), 0)
		},
		"no bind right":  func(e *end, w *mr.Window) mr.Binding { return w.Binding(region(e.PD, readWrite), 0) },
		"no local write": func(e *end, w *mr.Window) mr.Binding { return w.Binding(region(e.PD, mr.WindowBind), mr.RemoteAtomic) },
		"a plain slice":  func(e *end, w *mr.Window) mr.Binding { return w.Binding(mr.Bytes(e.Buf), 0) },
		"empty type 2":   func(e *end, w *mr.Window) mr.Binding { return w.Binding(e.Region.Span(0, 0), 0) },
		"zero-based type 1": func(e *end, _ *mr.Window) mr.Binding {
			return must(e.PD.NewWindow(mr.Type1)).Binding(e.Region.Span(0, 8), mr.ZeroBased)
		},
	}, func(t *testing.T, binding func(*end, *mr.Window) mr.Binding, a, _ *end) {
		must(a.QP.PostSend(qp.SendWR{Op: qp.BindWindow, Bind: new(binding(a, must(a.PD.NewWindow(mr.Type2))))}))
		wantOutcomes(t, a.SendCQ, outcome{0, qp.WindowBindError})
		ok(t, a.Region.Deregister())
	})
}

func TestWindowCoversOnlyItsSpan(t *testing.T) {
	each(t, endConfig{}, map[string]mr.Access{"addressed": 0, "zero-based": mr.ZeroBased}, func(t *testing.T, base mr.Access, a, b *end) {
		remote := bind(t, b, must(b.PD.NewWindow(mr.Type2)).Binding(b.Region.Span(100, 16), mr.RemoteRead|base))
		equal(t, "zero-based", remote.Addr == 0, base != 0)
		got := make([]byte, 8)
		run(t, a, qp.SendWR{Op: qp.Read, SGL: plain(got), Remote: remote.Slice(8, 8)}, qp.Success)
		equal(t, "data", string(got), string(pattern(2, 116)[108:]))
		remote.Addr += 9
		run(t, a, qp.SendWR{Op: qp.Read, SGL: plain(got), Remote: remote}, qp.RemoteAccessError)
	})
}

func TestType1KeyDiesOnRebinding(t *testing.T) {
	each(t, endConfig{}, map[string]int{"unbound": 0, "bound again": 64}, func(t *testing.T, length int, a, b *end) {
		w, old := open(t, b, mr.Type1)
		c, _ := otherPair(a, b)
		run(t, c, writeTo(c, old), qp.Success)
		bind(t, b, w.Binding(b.Region.Span(0, length), mr.RemoteWrite))
		run(t, a, writeTo(a, old), qp.RemoteAccessError)
		equal(t, "the region is free", b.Region.Deregister() == nil, length == 0)
	})
}

func TestType2BelongsToItsQueuePair(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		w, remote := open(t, b, mr.Type2)
		c, _ := otherPair(a, b)
		run(t, c, writeTo(c, remote), qp.RemoteAccessError)
		_, d := otherPair(a, b)
		run(t, d, qp.SendWR{Op: qp.LocalInvalidate, Invalidate: remote.Key}, qp.LocalOperationError)
		_, d = otherPair(a, b)
		run(t, d, qp.SendWR{Op: qp.BindWindow, Bind: new(w.Binding(b.Region.Span(0, 8), 0))}, qp.WindowBindError)
		run(t, a, writeTo(a, remote), qp.Success)

		equal(t, "opcode", run(t, b, qp.SendWR{Op: qp.LocalInvalidate, Invalidate: remote.Key}, qp.Success).Op, qp.CompletedInvalidate)
		run(t, a, writeTo(a, bind(t, b, w.Binding(b.Region.Span(0, 8), mr.RemoteWrite))), qp.Success)
		run(t, a, writeTo(a, remote), qp.RemoteAccessError)
	})
}

func TestWindowsWithOneTagGetDifferentKeys(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		var keys [2]uint32
		for i := range keys {
			remote := bind(t, b, mr.Binding{Window: must(b.PD.NewWindow(mr.Type2)), Span: b.Region.Span(0, 8), Access: mr.RemoteWrite, Tag: 0x2A})
			run(t, a, writeTo(a, remote), qp.Success)
			keys[i] = remote.Key.Uint32()
		}
		if keys[0] == keys[1] || uint8(keys[0]) != 0x2A || uint8(keys[1]) != 0x2A {
			t.Errorf("keys %#x", keys)
		}
	})
}

func TestSendWithInvalidate(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		_, remote := open(t, b, mr.Type2)
		receive(b, 1)
		run(t, a, qp.SendWR{Op: qp.SendInvalidate, Invalidate: remote.Key, SGL: sgl(a, 0, mtu+1)}, qp.Success)
		equal(t, "completion", b.NextRecv(), qp.Completion{ID: 1, QPN: b.QP.QPN(), SrcQP: a.QP.QPN(), Op: qp.CompletedRecv, Flags: qp.WithInvalidate, Invalidated: remote.Key, Len: mtu + 1})
		run(t, a, writeTo(a, remote), qp.RemoteAccessError)
	})
	each(t, endConfig{}, map[string]func(t *testing.T, a, b *end) mr.Remote{
		"a region's key": func(_ *testing.T, _, b *end) mr.Remote { return b.Region.Remote() },
		"a type 1 key":   func(t *testing.T, _, b *end) mr.Remote { _, r := open(t, b, mr.Type1); return r },
		"a wrong key":    func(t *testing.T, _, b *end) mr.Remote { _, r := open(t, b, mr.Type2); return wrongKey(r) },
		"another QP's key": func(t *testing.T, a, b *end) mr.Remote {
			_, d := otherPair(a, b)
			_, r := open(t, d, mr.Type2)
			return r
		},
	}, func(t *testing.T, remote func(*testing.T, *end, *end) mr.Remote, a, b *end) {
		receive(b, 1)
		run(t, a, qp.SendWR{Op: qp.SendInvalidate, Invalidate: remote(t, a, b).Key}, qp.RemoteInvalidRequest)
		wantOutcomes(t, b.RecvCQ, outcome{1, qp.RemoteInvalidRequest})
	})
}
