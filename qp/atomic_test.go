package qp_test

import (
	"encoding/binary"
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

func TestAtomicsReturnTheOldValue(t *testing.T) {
	const old = 0x0102030405060708
	type atomicCase struct {
		wr   qp.SendWR
		op   qp.CompletionOp
		want uint64
	}
	each(t, endConfig{}, map[string]atomicCase{
		"add":      {qp.SendWR{Op: qp.FetchAdd, Add: 0xF8}, qp.CompletedFetchAdd, old + 0xF8},
		"add zero": {qp.SendWR{Op: qp.FetchAdd}, qp.CompletedFetchAdd, old},
		"match":    {qp.SendWR{Op: qp.CompareSwap, Compare: old, Swap: 9}, qp.CompletedCompareSwap, 9},
		"mismatch": {qp.SendWR{Op: qp.CompareSwap, Compare: old + 1, Swap: 9}, qp.CompletedCompareSwap, old},
	}, func(t *testing.T, c atomicCase, a, b *end) {
		word, result := must(b.Region.Word(16)), make([]byte, 8)
		word.Store(old)
		c.wr.SGL, c.wr.Remote = append(plain(result[:3]), plain(result[3:])...), b.Region.Remote().Slice(16, 8)
		equal(t, "opcode", run(t, a, c.wr, qp.Success).Op, c.op)
		equal(t, "result", binary.NativeEndian.Uint64(result), old)
		equal(t, "memory", word.Load(), c.want)
	})
}

func TestMisalignedAtomicWinsOverABadKey(t *testing.T) {
	each(t, endConfig{}, map[string]qp.Opcode{"add": qp.FetchAdd, "write": qp.AtomicWrite}, func(t *testing.T, op qp.Opcode, a, b *end) {
		wr := qp.SendWR{Op: op, Add: 1, SGL: sgl(a, 0, 8), Remote: wrongKey(b.Region.Remote().Slice(4, 8))}
		wantError(t, run(t, a, wr, qp.RemoteInvalidRequest).Err, "multiple of 8")
		wantState(t, qp.Err, a, b)
		wantPrefix(t, b, 0)
	})
}

func TestAtomicBufferMustBeEightBytes(t *testing.T) {
	for _, op := range []qp.Opcode{qp.FetchAdd, qp.AtomicWrite} {
		each(t, endConfig{}, map[string]int{"short": 7, "long": 9}, func(t *testing.T, n int, a, b *end) {
			run(t, a, qp.SendWR{Op: op, Add: 1, SGL: sgl(a, 0, n), Remote: b.Region.Remote().Slice(0, 8)}, qp.LocalLengthError)
			wantPrefix(t, b, 0)
		})
	}
}

func TestAtomicWhoseResponseIsLostRunsOnce(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		word, result := must(b.Region.Word(0)), make([]byte, 8)
		word.Store(40)
		a.Network.Drop(rocetest.Match{From: b.Host, Count: 3})
		run(t, a, qp.SendWR{Op: qp.FetchAdd, Add: 2, SGL: plain(result), Remote: b.Region.Remote()}, qp.Success)
		equal(t, "result and memory", [2]uint64{binary.NativeEndian.Uint64(result), word.Load()}, [2]uint64{40, 42})
		wantDrops(t, b, packet.DropDuplicate, 3)
	})
}

func TestFetchesKeepToTheDepth(t *testing.T) {
	onPair(t, endConfig{Attr: qp.Attr{InitiatorDepth: new(3)}}, func(t *testing.T, a, b *end) {
		responses := a.Network.Hold(rocetest.Match{From: b.Host, Count: rocetest.All})
		must(a.QP.PostSend(slices.Repeat([]qp.SendWR{request(qp.Read, a, b, 8), request(qp.FetchAdd, a, b, 8)}, 4)...))
		synctest.Wait()
		equal(t, "outstanding", a.QP.Stats().PacketsSent, 3)
		responses.Release()
		wantOutcomes(t, a.SendCQ, make([]outcome, 8)...)
	})
	for status, attr := range map[qp.Status]qp.Attr{qp.LocalOperationError: {InitiatorDepth: new(0)}, qp.RemoteInvalidRequest: {ResponderDepth: new(0)}} {
		onPair(t, endConfig{Attr: attr}, func(t *testing.T, a, b *end) {
			wantError(t, run(t, a, request(qp.Read, a, b, 8), status).Err, "Depth")
		})
	}
}

func TestAtomicWriteAndFlushGetAnEmptyReadResponse(t *testing.T) {
	var persisted [][2]int
	persist := func(offset, length int) error {
		persisted = append(persisted, [2]int{offset, length})
		return nil
	}
	memory := mr.Config{Access: readWrite | mr.FlushGlobal | mr.FlushPersistent, Persist: persist}
	onPair(t, endConfig{Region: memory, Size: 1024}, func(t *testing.T, a, b *end) {
		empty := a.Network.Drop(rocetest.Match{Count: 3, If: func(p *packet.Packet) bool {
			return p.Opcode == packet.RCReadResponseOnly && len(p.Payload) == 0
		}})
		part := b.Region.Remote().Slice(100, 200)
		ok(t, a.QP.Do(t.Context(),
			request(qp.AtomicWrite, a, b, 8),
			qp.SendWR{Op: qp.Flush, Remote: part},
			qp.SendWR{Op: qp.Flush, Remote: part, Placement: packet.PlacementPersistent},
			qp.SendWR{Op: qp.Flush, Remote: part, Placement: packet.PlacementPersistent, Selectivity: packet.SelectRegion},
		))
		equal(t, "empty responses lost", empty.Hits(), 3)
		wantPrefix(t, b, 8)
		if want := [][2]int{{100, 200}, {0, 1024}}; !slices.Equal(persisted, want) {
			t.Errorf("persisted %v, want %v", persisted, want)
		}
	})
}

func TestFlushFails(t *testing.T) {
	for status, memory := range map[qp.Status]mr.Config{
		qp.RemoteAccessError:    {Access: mr.FlushGlobal},
		qp.RemoteOperationError: {Access: mr.FlushPersistent, Persist: func(int, int) error { return errors.New("disk full") }},
	} {
		onPair(t, endConfig{Region: memory}, func(t *testing.T, a, b *end) {
			run(t, a, qp.SendWR{Op: qp.Flush, Remote: b.Region.Remote(), Placement: packet.PlacementPersistent}, status)
		})
	}
}
