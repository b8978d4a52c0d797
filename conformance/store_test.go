package conformance

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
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
	for _, fetch := range []qp.Opcode{qp.Read, qp.FetchAdd, qp.CompareSwap} {
		for _, push := range []qp.Opcode{qp.Write, qp.Send} {
			synctest.Test(t, func(t *testing.T) {
				a, b := rocetest.NewNetwork(t, rocetest.Config{}).Pair(rocetest.EndConfig{})
				store := &countedStore{bytes: []byte("PRIVATE.payload")}
				local := must(a.PD.RegisterStore(store, len(store.bytes), mr.Config{Access: mr.LocalWrite, Batch: true}))
				must(b.QP.PostRecv(qp.RecvWR{SGL: []mr.Span{b.Region.Span(0, 7)}}))
				err := a.QP.Do(t.Context(),
					qp.SendWR{Op: qp.Write}, // so that the fetch does not have the first packet number
					qp.SendWR{Op: fetch, SGL: []mr.Span{local.Span(0, 8)}, Remote: b.Region.Remote().Slice(8, 8)},
					qp.SendWR{Op: push, SGL: []mr.Span{local.Span(8, 7)}, Remote: b.Region.Remote()})
				if synctest.Wait(); err != nil || string(b.Buf[:7]) != "payload" {
					t.Errorf("after a %v, the %v gives %v and %q", fetch, push, err, b.Buf[:7])
				}
			})
		}
	}
}
