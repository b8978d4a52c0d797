package transport_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type udpEnd struct {
	dev    *transport.Device
	cq     *qp.CQ
	qp     *qp.QP
	pd     *mr.PD
	buf    []byte
	region *mr.Region
}

func openEnd(t testing.TB, cfg transport.Config, size int) *udpEnd {
	e := &udpEnd{dev: must(transport.Open(cfg)), buf: make([]byte, size)}
	t.Cleanup(func() { _ = e.dev.Close() })
	e.pd, e.cq = e.dev.NewPD(), must(e.dev.NewCQ(512))
	e.qp = must(e.dev.NewQP(e.pd, qp.Config{SendCQ: e.cq}))
	e.region = must(e.pd.Register(e.buf, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic}))
	return e
}

func udpPair(t testing.TB, cfg transport.Config, size int) (a, b *udpEnd) {
	cfg.Addr = "127.0.0.1:0"
	a, b = openEnd(t, cfg, size), openEnd(t, cfg, size)
	for _, err := range []error{a.qp.Connect(b.qp.Endpoint(), qp.Attr{}), b.qp.Connect(a.qp.Endpoint(), qp.Attr{})} {
		if err != nil {
			t.Fatal(err)
		}
	}
	return a, b
}

func TestOperationsOverUDP(t *testing.T) {
	for name, cfg := range map[string]transport.Config{"batched": {}, "portable": {Portable: true}, "small buffers": {SocketBuffer: 64 << 10}} {
		t.Run(name, func(t *testing.T) {
			a, b := udpPair(t, cfg, 4<<20)
			random := rand.NewChaCha8([32]byte{1})
			for _, size := range []int{0, 1, 4095, 4096, 4097, 100_001, 3<<20 + 2} {
				data, back, got := make([]byte, size), make([]byte, size), make([]byte, size)
				_, _ = random.Read(data)
				must(b.qp.PostRecv(qp.RecvWR{ID: 1}, qp.RecvWR{ID: 2, SGL: []mr.Span{mr.Bytes(got)}}))
				err := a.qp.Do(t.Context(),
					qp.SendWR{Op: qp.WriteImm, Imm: 0x01020304, SGL: []mr.Span{mr.Bytes(data)}, Remote: b.region.Remote()},
					qp.SendWR{Op: qp.Read, SGL: []mr.Span{mr.Bytes(back)}, Remote: b.region.Remote()},
					qp.SendWR{Op: qp.Send, SGL: []mr.Span{mr.Bytes(data)}},
				)
				if err != nil {
					t.Fatal(err)
				}
				var c [2]qp.Completion
				for n := 0; n < len(c); {
					n += must(b.cq.Wait(t.Context(), c[n:]))
				}
				want := [2]qp.Completion{
					{ID: 1, QPN: b.qp.QPN(), SrcQP: a.qp.QPN(), Op: qp.CompletedRecvWriteImm, Flags: qp.WithImm, Imm: 0x01020304, Len: size},
					{ID: 2, QPN: b.qp.QPN(), SrcQP: a.qp.QPN(), Op: qp.CompletedRecv, Len: size},
				}
				if c != want || !bytes.Equal(back, data) || !bytes.Equal(got, data) || !bytes.Equal(b.buf[:size], data) {
					t.Fatalf("size %d: wrong data, or completions %+v", size, c)
				}
			}
			word, old := must(b.region.Word(8)), make([]byte, 8)
			word.Store(40)
			err := a.qp.Do(t.Context(), qp.SendWR{Op: qp.FetchAdd, Add: 2, SGL: []mr.Span{mr.Bytes(old)}, Remote: b.region.Remote().Slice(8, 8)})
			if err != nil || binary.NativeEndian.Uint64(old) != 40 || word.Load() != 42 {
				t.Fatalf("fetch-and-add: %v, old %x, now %d", err, old, word.Load())
			}
		})
	}
}

func TestStalledQueuePairHoldsUpNoOther(t *testing.T) {
	a, b := udpPair(t, transport.Config{}, 8)
	c, d := must(a.dev.NewQP(a.dev.NewPD(), qp.Config{SendCQ: a.cq})), must(b.dev.NewQP(b.dev.NewPD(), qp.Config{SendCQ: b.cq}))
	if err := errors.Join(c.Connect(d.Endpoint(), qp.Attr{}), d.Connect(c.Endpoint(), qp.Attr{})); err != nil {
		t.Fatal(err)
	}
	b.region.Do(func([]byte) {
		must(a.qp.PostSend(qp.SendWR{Op: qp.Write, Flags: qp.Signaled, SGL: []mr.Span{mr.Bytes(a.buf)}, Remote: b.region.Remote()}))
		for b.dev.Stats().PacketsReceived == 0 {
			runtime.Gosched()
		}
		if err := c.Do(t.Context(), qp.SendWR{Op: qp.Write}); err != nil {
			t.Error(err)
		}
	})
	var done [1]qp.Completion
	if must(a.cq.Wait(t.Context(), done[:])); done[0].Err != nil {
		t.Error(done[0].Err)
	}
}

// The socket's reader steps a queue pair as soon as that has a number.
func TestQueuePairIsMadeUnderFire(t *testing.T) {
	const number = 77
	a, b := udpPair(t, transport.Config{}, 8)
	gun := must(a.dev.NewQP(a.dev.NewPD(), qp.Config{Type: qp.UC, SendCQ: a.cq}))
	if err := gun.Connect(qp.Endpoint{Addr: b.dev.Addr(), QPN: number}, qp.Attr{}); err != nil {
		t.Fatal(err)
	}
	pd := b.dev.NewPD()
	for range 200 {
		must(gun.PostSend(qp.SendWR{Op: qp.Write}))
		target := must(b.dev.NewQP(pd, qp.Config{SendCQ: b.cq, QPN: number, SendDepth: 1024}))
		if err := errors.Join(gun.Do(t.Context(), qp.SendWR{Op: qp.Write}), target.Destroy()); err != nil {
			t.Fatal(err)
		}
	}
}

func TestObjectsThatNoDeviceMadeAreRefused(t *testing.T) {
	a, _ := udpPair(t, transport.Config{}, 8)
	dev, pd := a.dev, a.dev.NewPD()
	ud := must(dev.NewQP(pd, qp.Config{Type: qp.UD, SendCQ: a.cq}))
	if err := ud.Connect(qp.Endpoint{}, qp.Attr{}); err != nil {
		t.Fatal(err)
	}
	for name, err := range map[string]error{
		"nil PD":         errOf(dev.NewQP(nil, qp.Config{SendCQ: a.cq})),
		"zero PD":        errOf(dev.NewSRQ(new(mr.PD), qp.SRQConfig{})),
		"zero CQ":        errOf(dev.NewQP(pd, qp.Config{SendCQ: a.cq, RecvCQ: new(qp.CQ)})),
		"zero SRQ":       errOf(dev.NewQP(pd, qp.Config{SendCQ: a.cq, SRQ: new(qp.SRQ)})),
		"zero handle":    errOf(ud.PostSend(qp.SendWR{Op: qp.Send, To: new(qp.AddressHandle)})),
		"no destination": errOf(ud.NewAddressHandle(qp.Destination{QPN: 2})),
		"zero window":    a.qp.Do(t.Context(), qp.SendWR{Op: qp.BindWindow, Bind: &mr.Binding{Window: new(mr.Window)}}),
		"nil hook":       errOf(dev.OnShutdown(nil)),
	} {
		if err == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}

func errOf[T any](_ T, err error) error { return err }
