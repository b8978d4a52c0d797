package mr_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"math/bits"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

const readWrite = mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A domain is a PD, with the handle through which a queue pair would use it.
type domain struct {
	*mr.PD
	eng *engine.Engine
	dma *mr.DMA
}

func newDomain(limits engine.Limits) domain {
	eng := engine.New(engine.Config{Limits: must(limits.WithDefaults()), Env: engine.Env{Seed: &[32]byte{1}}})
	pd := mr.NewPD(eng)
	return domain{pd, eng, must(mr.NewDMA(eng, pd))}
}

func reason(r *verbs.Refusal) packet.DropReason {
	if r == nil {
		return ""
	}
	return r.Reason
}

func TestRegisterRefuses(t *testing.T) {
	d, buf := newDomain(engine.Limits{}), make([]byte, 64)
	taken := must(d.Register(buf, mr.Config{})).Remote().Key
	for name, tc := range map[string]struct {
		buf  []byte
		opts mr.Config
		want string
	}{
		"remote write alone":     {buf, mr.Config{Access: mr.RemoteWrite}, "needs LOCAL_WRITE"},
		"remote atomic alone":    {buf, mr.Config{Access: mr.RemoteAtomic}, "needs LOCAL_WRITE"},
		"unknown right":          {buf, mr.Config{Access: 64}, "unknown rights"},
		"persistence, no hook":   {buf, mr.Config{Access: mr.FlushPersistent}, "Persist hook"},
		"misaligned atomic base": {buf, mr.Config{Access: mr.LocalWrite | mr.RemoteAtomic, Base: new(uint64(4))}, "modulo 8"},
		"base that wraps":        {buf, mr.Config{Base: new(uint64(math.MaxUint64 - 8))}, "wrap"},
		"zero-based with a base": {buf, mr.Config{Access: mr.ZeroBased, Base: new(uint64(8))}, "contradicts"},
		"key in use":             {buf, mr.Config{Key: taken}, "is taken"},
		"shared, misaligned":     {buf[1:9], mr.Config{Shared: true}, "aligned"},
		"shared, part of a word": {buf[:12], mr.Config{Shared: true}, "whole"},
	} {
		if _, err := d.Register(tc.buf, tc.opts); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: got %v, want an error with %q", name, err, tc.want)
		}
	}
}

func TestBaseAndKeyAreRandomUnlessChosen(t *testing.T) {
	d, buf := newDomain(engine.Limits{}), make([]byte, 64)
	a, b := must(d.Register(buf[3:], mr.Config{})).Remote(), must(d.Register(buf[3:], mr.Config{})).Remote()
	if a.Key == b.Key || a.Addr == b.Addr || a.Addr%8 != 3 {
		t.Errorf("two registrations of a slice at 3 modulo 8 gave %v and %v", a, b)
	}
	for n := range uint32(3) { // as an FPGA might want them
		want := mr.Remote{Key: packet.RKeyFromUint32(n + 1), Length: 64}
		if got := must(d.Register(buf, mr.Config{Base: new(uint64(0)), Key: want.Key})).Remote(); got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestBoundsCannotOverflow(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 100
		base := rapid.SampledFrom([]uint64{0, 4096, math.MaxUint64 - size}).Draw(t, "base")
		d := newDomain(engine.Limits{})
		at := must(d.Register(make([]byte, size), mr.Config{Access: readWrite, Base: &base})).Remote()
		near := rapid.Int64Range(-2*size, 2*size)
		at.Addr, at.Length = base+uint64(near.Draw(t, "offset")), uint64(near.Draw(t, "length"))

		end, carry := bits.Add64(at.Addr, at.Length, 0)
		want := packet.DropRKeyRange
		if carry == 0 && at.Addr >= base && end <= base+size {
			want = ""
		}
		if got := reason(d.dma.Read(at, verbs.Payloads{}, false)); got != want {
			t.Fatalf("%v: refused with %q, want %q", at, got, want)
		}
	})
}

func TestByteSwappedKeyIsNamed(t *testing.T) {
	d, buf := newDomain(engine.Limits{}), make([]byte, 8)
	at := must(d.Register(buf, mr.Config{Access: readWrite, Key: packet.RKeyFromUint32(0x01020304)})).Remote()
	for key, want := range map[uint32]packet.DropReason{0x04030201: packet.DropRKeySwapped, 0x01020305: packet.DropRKeyUnknown, 0: packet.DropRKeyUnknown} {
		at.Key = packet.RKeyFromUint32(key)
		if got := reason(d.dma.Write(at, verbs.Payload([]byte{1}), 1)); got != want || buf[0] != 0 {
			t.Errorf("key %v: refused with %q and wrote %d, want %q and nothing", at.Key, got, buf[0], want)
		}
	}
}

func TestOnlyTheLatestRevocationsAreForeseen(t *testing.T) {
	d := newDomain(engine.Limits{})
	foreseen := make(map[mr.Remote]bool)
	for i := range 4098 {
		r := must(d.Register([]byte{0}, mr.Config{Access: readWrite}))
		end := r.Revoke
		if i == 4097 {
			end = r.Deregister
		}
		if err := end(); err != nil {
			t.Fatal(err)
		}
		foreseen[r.Remote()] = i > 0 && i < 4097
	}
	for at, want := range foreseen {
		if got := d.dma.Write(at, verbs.Payload([]byte{1}), 1); reason(got) != packet.DropRKeyUnknown || got.Foreseen != want {
			t.Fatalf("%v: refused with %#v, want Foreseen %v", at, got, want)
		}
	}
}

// The race detector is the judge here: the owner writes plainly after the barrier.
func TestTakingARightAwayIsABarrier(t *testing.T) {
	for name, revoke := range map[string]func(*mr.Region) error{
		"deregister": (*mr.Region).Deregister,
		"revoke":     (*mr.Region).Revoke,
		"set access": func(r *mr.Region) error { return r.SetAccess(mr.LocalWrite) },
	} {
		t.Run(name, func(t *testing.T) {
			d, buf := newDomain(engine.Limits{}), make([]byte, 4096)
			r := must(d.Register(buf, mr.Config{Access: readWrite}))
			refused := make(chan struct{})
			go func() {
				for ones := bytes.Repeat([]byte{1}, len(buf)); d.dma.Write(r.Remote(), verbs.Payload(ones), 1) == nil; {
					continue
				}
				close(refused)
			}()
			must(r.WaitWrite(t.Context(), 0))
			if err := revoke(r); err != nil {
				t.Fatal(err)
			}
			clear(buf)
			if <-refused; bytes.Contains(buf, []byte{1}) {
				t.Error("a write landed after the barrier")
			}
		})
	}
}

func TestAccessChangesOnlyToAValidSet(t *testing.T) {
	r := must(newDomain(engine.Limits{}).Register(make([]byte, 8), mr.Config{Access: readWrite}))
	if err := r.SetAccess(mr.RemoteWrite); err == nil || r.Access() != readWrite {
		t.Errorf("RemoteWrite without LocalWrite gave %v, and left %v", err, r.Access())
	}
	if err := r.SetAccess(mr.RemoteRead); err != nil || r.Access() != mr.RemoteRead {
		t.Errorf("RemoteRead gave %v, and left %v", err, r.Access())
	}
}

func TestChosenKeyCanBeRegisteredAgain(t *testing.T) {
	d, first, second := newDomain(engine.Limits{}), make([]byte, 1), make([]byte, 1)
	opts := mr.Config{Access: readWrite, Key: packet.RKeyFromUint32(7), Base: new(uint64(0))}
	for i, buf := range [][]byte{first, second} {
		r := must(d.Register(buf, opts))
		if refusal := d.dma.Write(r.Remote(), verbs.Payload([]byte{byte(i + 1)}), 1); refusal != nil || r.Deregister() != nil {
			t.Fatal(refusal)
		}
	}
	if first[0] != 1 || second[0] != 2 {
		t.Errorf("the regions hold %d and %d, want 1 and 2", first[0], second[0])
	}
}

func TestReadAtAndWriteAt(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		buf, model := make([]byte, 40), make([]byte, 40)
		r := must(newDomain(engine.Limits{}).Register(buf, mr.Config{Shared: rapid.Bool().Draw(t, "shared")}))
		for range 8 {
			p, offset := rapid.SliceOfN(rapid.Byte(), 1, 30).Draw(t, "p"), rapid.IntRange(-2, 45).Draw(t, "offset")
			fits := offset >= 0 && offset+len(p) <= len(model)
			if fits {
				copy(model[offset:], p)
			}
			if _, err := r.WriteAt(p, int64(offset)); (err == nil) != fits || !bytes.Equal(buf, model) {
				t.Fatalf("WriteAt: %v, leaving %x instead of %x", err, buf, model)
			}
			want := make([]byte, len(p))
			wantN, wantErr := bytes.NewReader(model).ReadAt(want, int64(offset))
			n, err := r.ReadAt(p, int64(offset))
			if n != wantN || !bytes.Equal(p[:n], want[:n]) || errors.Is(err, io.EOF) != errors.Is(wantErr, io.EOF) || (err == nil) != (wantErr == nil) {
				t.Fatalf("ReadAt gave %x, %v; want %x, %v", p[:n], err, want[:wantN], wantErr)
			}
		}
	})
}

func TestWordMustBeAlignedAndInside(t *testing.T) {
	r := must(newDomain(engine.Limits{}).Register(make([]byte, 32)[4:], mr.Config{}))
	for offset, ok := range map[int]bool{-4: false, 0: false, 4: true, 20: true, 28: false, math.MaxInt - 3: false} {
		if _, err := r.Word(offset); (err == nil) != ok {
			t.Errorf("Word(%d): %v", offset, err)
		}
	}
}

func TestWaitWriteEnds(t *testing.T) {
	for name, tc := range map[string]struct {
		act   func(domain, *mr.Region)
		count uint64
		err   error
	}{
		"write":        {func(d domain, r *mr.Region) { _ = d.dma.Write(r.Remote(), verbs.Payload([]byte{1}), 1) }, 1, nil},
		"read":         {func(d domain, r *mr.Region) { _ = d.dma.Read(r.Remote(), verbs.Payload([]byte{1}), false) }, 0, context.DeadlineExceeded},
		"deregister":   {func(_ domain, r *mr.Region) { _ = r.Deregister() }, 0, net.ErrClosed},
		"device close": {func(d domain, _ *mr.Region) { d.eng.Close() }, 0, net.ErrClosed},
	} {
		synctest.Test(t, func(t *testing.T) {
			d := newDomain(engine.Limits{})
			r := must(d.Register(make([]byte, 8), mr.Config{Access: readWrite}))
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			time.AfterFunc(time.Second, func() { tc.act(d, r) })
			if count, err := r.WaitWrite(ctx, 0); count != tc.count || !errors.Is(err, tc.err) {
				t.Errorf("%s: got %d, %v; want %d, %v", name, count, err, tc.count, tc.err)
			}
		})
	}
}

func TestRegionLimit(t *testing.T) {
	d := newDomain(engine.Limits{Regions: 2})
	r, _ := must(d.Register(nil, mr.Config{})), must(d.NewWindow(mr.Type1))
	if _, err := d.Register(nil, mr.Config{}); !errors.Is(err, engine.ErrLimit) {
		t.Errorf("a third: %v, want the limit", err)
	}
	_, _ = r.Deregister(), r.Deregister()
	must(d.Register(nil, mr.Config{}))
	if _, err := d.NewWindow(mr.Type2); !errors.Is(err, engine.ErrLimit) {
		t.Errorf("deregistering twice made room for two: %v", err)
	}
}

func TestAccessNames(t *testing.T) {
	if got, want := (mr.LocalWrite | mr.FlushGlobal | 64).String(), "LOCAL_WRITE|FLUSH_GLOBAL|0x40"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// A funcStore calls a function for each access.
type funcStore func()

func (f funcStore) ReadAt(p []byte, _ int64) (int, error)  { f(); return len(p), nil }
func (f funcStore) WriteAt(p []byte, _ int64) (int, error) { f(); return len(p), nil }

func TestDeregisterGetsATurnBetweenTwoPackets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const call = time.Second
		d := newDomain(engine.Limits{})
		r := must(d.RegisterStore(funcStore(func() { time.Sleep(call) }), 1, mr.Config{Access: readWrite}))
		go func() {
			for i := 0; i < 100 && d.dma.Write(r.Remote(), verbs.Payload([]byte{1}), 1) == nil; {
				i++
			}
		}()
		time.Sleep(call / 2)
		start := time.Now()
		if r.Access() != readWrite || time.Since(start) != 0 {
			t.Errorf("a getter waited %v for the store", time.Since(start))
		}
		if err := r.Deregister(); err != nil || time.Since(start) != call/2 {
			t.Errorf("Deregister returned %v after %v, want it to wait for just the call under way", err, time.Since(start))
		}
	})
}

func TestAStoreThatPanicsFailsTheOperation(t *testing.T) {
	d := newDomain(engine.Limits{})
	r := must(d.RegisterStore(funcStore(func() { panic("out of order") }), 1, mr.Config{Access: readWrite}))
	refusal := d.dma.Write(r.Remote(), verbs.Payload([]byte{1}), 1)
	if reason(refusal) != packet.DropMemoryFailed || refusal.Actual != "panic: out of order" || r.Deregister() != nil {
		t.Errorf("got %v", refusal)
	}
}

// Whoever waits for a region, or for the caller of a request, must not wait for a whole run of slow calls.
func TestOnlyAStoreWithoutBatchMovesAPacketAtATime(t *testing.T) {
	const size, packets = 256, 4
	d, run := newDomain(engine.Limits{}), verbs.Middles(make([]byte, packets*packet.RCWriteMiddle.Len(size)), size)
	var store struct{ mr.Store }
	for region, want := range map[*mr.Region]int{
		must(d.Register(make([]byte, run.Len()), mr.Config{})):          packets,
		must(d.RegisterStore(store, run.Len(), mr.Config{Batch: true})): packets,
		must(d.RegisterStore(store, run.Len(), mr.Config{})):            1,
	} {
		if now, later := d.dma.Portion([]mr.Span{{}, region.Span(0, run.Len())}, run); now.Len() != want*size || later.Len() != (packets-want)*size {
			t.Errorf("%d bytes now and %d later, want %d packets now", now.Len(), later.Len(), want)
		}
	}
}
