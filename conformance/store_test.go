package conformance

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// A countedStore is an [mr.AtomicStore] that counts its calls, and fails beyond its bytes.
type countedStore struct {
	bytes []byte
	calls int
}

func (s *countedStore) at(offset int64, n int) ([]byte, error) {
	if s.calls++; int(offset)+n > len(s.bytes) {
		return nil, errors.New("a bad sector")
	}
	return s.bytes[offset:][:n], nil
}

func (s *countedStore) ReadAt(p []byte, offset int64) (int, error) {
	part, err := s.at(offset, len(p))
	return copy(p, part), err
}

func (s *countedStore) WriteAt(p []byte, offset int64) (int, error) {
	part, err := s.at(offset, len(p))
	return copy(part, p), err
}

func (s *countedStore) UpdateWord(offset int64, update func(uint64) uint64) (old uint64, err error) {
	word, err := s.at(offset, 8)
	if err == nil {
		old = binary.NativeEndian.Uint64(word)
		binary.NativeEndian.PutUint64(word, update(old))
	}
	return old, err
}

const storeSize = 1<<20 + 3

// storeBehind returns an end with random bytes, and a store at its peer that claims 8 bytes more than it has.
func storeBehind(t *testing.T, link rocetest.Link) (*rocetest.End, *countedStore, mr.Remote) {
	a, b := rocetest.NewNetwork(t, rocetest.Config{Link: link}).Pair(rocetest.EndConfig{Size: storeSize + 8})
	must(rand.NewChaCha8([32]byte{}).Read(a.Buf))
	store := &countedStore{bytes: make([]byte, storeSize)}
	access := mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic
	return a, store, must(b.PD.RegisterStore(store, storeSize+8, mr.Config{Access: access, Base: new(uint64(0)), Batch: true})).Remote()
}

func perform(a *rocetest.End, wr qp.SendWR, n int) qp.Status {
	wr.Flags, wr.SGL = qp.Signaled, []mr.Span{a.Region.Span(0, n)}
	must(a.QP.PostSend(wr))
	defer synctest.Wait()
	return a.NextSend().Status
}

func TestAStoreTakesBatches(t *testing.T) {
	for _, loss := range []float64{0, 0.05} {
		synctest.Test(t, func(t *testing.T) {
			a, store, remote := storeBehind(t, rocetest.Link{Loss: loss})
			for _, op := range []qp.Opcode{qp.Write, qp.Read} {
				if status := perform(a, qp.SendWR{Op: op, Remote: remote}, storeSize); status != qp.Success || !bytes.Equal(a.Buf[:storeSize], store.bytes) {
					t.Fatalf("with loss %v, the %v gives %v or other bytes", loss, op, status)
				}
				if packets := storeSize / 4096; loss == 0 && store.calls > packets/3 {
					t.Errorf("the %v of %d packets takes %d calls", op, packets, store.calls)
				}
				clear(a.Buf)
				store.calls = 0
			}
		})
	}
}

func TestABatchThatFailsIsNotAcknowledged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _, remote := storeBehind(t, rocetest.Link{})
		if status := perform(a, qp.SendWR{Op: qp.Write, Remote: remote}, storeSize+1); status != qp.RemoteOperationError {
			t.Errorf("got %v", status)
		}
	})
}

func TestAStoreTakesAtomics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, store, remote := storeBehind(t, rocetest.Link{Loss: 0.1})
		for want := range uint64(50) {
			status := perform(a, qp.SendWR{Op: qp.FetchAdd, Remote: remote, Add: 1}, 8)
			if old := binary.NativeEndian.Uint64(a.Buf); status != qp.Success || old != want {
				t.Fatalf("got %v and %d, want %d", status, old, want)
			}
		}
		if store.calls != 50 {
			t.Errorf("50 additions take %d calls", store.calls)
		}
	})
}

func TestEachRequestOfAListCarriesItsOwnBytes(t *testing.T) {
	for _, first := range []qp.Opcode{qp.Read, qp.FetchAdd, qp.CompareSwap} {
		for _, second := range []qp.Opcode{qp.Write, qp.Send} {
			synctest.Test(t, func(t *testing.T) {
				a, b := rocetest.NewNetwork(t, rocetest.Config{}).Pair(rocetest.EndConfig{})
				store := &countedStore{bytes: []byte("PRIVATE.payload")}
				local := must(a.PD.RegisterStore(store, len(store.bytes), mr.Config{Access: mr.LocalWrite, Batch: true}))
				must(b.QP.PostRecv(qp.RecvWR{SGL: []mr.Span{b.Region.Span(0, 7)}}))
				err := a.QP.Do(t.Context(),
					qp.SendWR{Op: qp.Write}, // so that the next does not have the first packet number
					qp.SendWR{Op: first, SGL: []mr.Span{local.Span(0, 8)}, Remote: b.Region.Remote().Slice(8, 8)},
					qp.SendWR{Op: second, SGL: []mr.Span{local.Span(8, 7)}, Remote: b.Region.Remote()})
				if synctest.Wait(); err != nil || string(b.Buf[:7]) != "payload" {
					t.Errorf("after a %v, the %v gives %v and %q", first, second, err, b.Buf[:7])
				}
			})
		}
	}
}

// A slowStore takes a while over each call.
type slowStore struct {
	countedStore
	delay time.Duration
}

func (s *slowStore) ReadAt(p []byte, offset int64) (int, error) {
	time.Sleep(s.delay)
	return s.countedStore.ReadAt(p, offset)
}

func (s *slowStore) WriteAt(p []byte, offset int64) (int, error) {
	time.Sleep(s.delay)
	return s.countedStore.WriteAt(p, offset)
}

func TestASlowStoreIsReadAsQuicklyAsItIsWritten(t *testing.T) {
	const size = 8 << 20
	for _, standard := range []bool{false, true} {
		for _, delay := range []time.Duration{20 * time.Millisecond, 100 * time.Millisecond} {
			var calls [2]int
			var took [2]time.Duration
			for i, op := range []func(mr.Remote, []byte) transport.Op{transport.WriteOp, transport.ReadOp} {
				synctest.Test(t, func(t *testing.T) {
					n, device := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: 50 * time.Microsecond}}), transport.Config{NoExtensions: standard}
					server := n.NewHost().Open(device)
					store, pd := &slowStore{countedStore{bytes: make([]byte, size)}, delay}, server.NewPD()
					region := must(pd.RegisterStore(store, size, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead, Batch: true}))
					l := must(server.ListenWith(":1", transport.ListenConfig{MTU: 1024, Conn: transport.ConnConfig{PD: pd}}))
					go func() { _, _ = l.Accept(t.Context()) }() // the dial tells of a failure
					conn, data := must(n.NewHost().Open(device).Dial(t.Context(), "10.0.0.1:1")), make([]byte, size)
					must(rand.NewChaCha8([32]byte{}).Read([][]byte{data, store.bytes}[i]))
					start := time.Now()
					if err := conn.Do(t.Context(), op(region.Remote(), data)); err != nil || !bytes.Equal(data, store.bytes) {
						t.Errorf("at %v a call: %v, or other bytes", delay, err)
					}
					calls[i], took[i] = store.calls, time.Since(start)
					time.Sleep(time.Minute) // for the calls that a probe has drawn
				})
			}
			if 2*calls[1] > 3*calls[0] || 2*took[1] > 3*took[0] {
				t.Errorf("standard %v, %v a call: WRITE and READ take %v calls and %v", standard, delay, calls, took)
			}
		}
	}
}
