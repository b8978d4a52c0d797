package qp_test

import (
	"bytes"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

var oneSided = map[string]qp.Opcode{"write": qp.Write, "read": qp.Read, "atomic": qp.FetchAdd}

func TestEmptyAccessChecksNoKey(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, _ *end) {
		for _, op := range []qp.Opcode{qp.Write, qp.Read} {
			run(t, a, qp.SendWR{Op: op, Remote: mr.Remote{Addr: 1, Key: packet.RKeyFromUint32(2)}}, qp.Success)
		}
	})
}

func TestForbiddenAccessTouchesNothing(t *testing.T) {
	type access struct {
		remote func(b *end) mr.Remote
		reason packet.DropReason
		says   string
	}
	shifted := func(by int) func(*end) mr.Remote {
		return func(b *end) mr.Remote {
			r := b.Region.Remote()
			r.Addr += uint64(by)
			return r
		}
	}
	cases := map[string]access{
		"starts before": {shifted(-1), packet.DropRKeyRange, "out of range"},
		"ends after":    {shifted(1), packet.DropRKeyRange, "out of range"},
		"wrong key":     {func(b *end) mr.Remote { return wrongKey(b.Region.Remote()) }, packet.DropRKeyUnknown, "rkey is unknown"},
		"swapped key": {func(b *end) mr.Remote {
			r := must(b.PD.Register(b.Buf, mr.Config{Access: readWrite, Key: packet.RKeyFromUint32(0x01020304)})).Remote()
			r.Key = packet.RKeyFromUint32(0x04030201)
			return r
		}, packet.DropRKeySwapped, "looks byte-swapped"},
		"another domain": {func(b *end) mr.Remote {
			return must(b.Device.NewPD().Register(b.Buf, mr.Config{Access: readWrite})).Remote()
		}, packet.DropRKeyUnknown, "another protection domain"},
		"no right": {func(b *end) mr.Remote {
			return must(b.PD.Register(b.Buf, mr.Config{Access: mr.LocalWrite})).Remote()
		}, packet.DropRKeyRights, "lacks a right"},
	}
	for _, op := range []qp.Opcode{qp.Write, qp.Read} {
		each(t, endConfig{Size: 3 * mtu}, cases, func(t *testing.T, c access, a, b *end) {
			wantError(t, run(t, a, qp.SendWR{Op: op, SGL: sgl(a, 0, 3*mtu), Remote: c.remote(b)}, qp.RemoteAccessError).Err, "rkey")
			wantEvents(t, b, qp.EventQPAccessError)
			wantError(t, b.QP.Err(), c.says)
			wantDrops(t, b, c.reason, 1)
			wantPrefix(t, b, 0)
			equal(t, "the requester's memory is untouched", bytes.Equal(contents(a), pattern(1, 3*mtu)), true)
		})
	}
}

func TestQueuePairAccessComesBeforeTheKey(t *testing.T) {
	each(t, endConfig{Attr: qp.Attr{Access: new(mr.Access(0))}}, oneSided, func(t *testing.T, op qp.Opcode, a, b *end) {
		run(t, a, request(op, a, b, 8), qp.RemoteInvalidRequest)
		wantEvents(t, b, qp.EventQPRequestError)
		wantPrefix(t, b, 0)
	})
}

func TestWhenBothKeysAreBad(t *testing.T) {
	each(t, endConfig{}, oneSided, func(t *testing.T, op qp.Opcode, a, b *end) {
		want := qp.RemoteAccessError
		if op == qp.Write {
			want = qp.LocalProtectionError
		}
		run(t, a, qp.SendWR{Op: op, SGL: []mr.Span{badSpans["deregistered"](a)}, Remote: wrongKey(b.Region.Remote())}, want)
	})
}

func TestResultNeedsLocalWrite(t *testing.T) {
	each(t, endConfig{}, map[string]qp.Opcode{"read": qp.Read, "atomic": qp.CompareSwap}, func(t *testing.T, op qp.Opcode, a, b *end) {
		run(t, a, qp.SendWR{Op: op, SGL: readOnly(a), Remote: b.Region.Remote()}, qp.LocalProtectionError)
		equal(t, "untouched", bytes.Equal(contents(a), pattern(1, len(a.Buf))), true)
	})
}

type revocation struct {
	revoke func(b *end) error
	status qp.Status
}

var revocations = map[string]revocation{
	"deregister":    {func(b *end) error { return b.Region.Deregister() }, qp.RemoteAccessError},
	"region access": {func(b *end) error { return b.Region.SetAccess(mr.LocalWrite) }, qp.RemoteAccessError},
	"QP access":     {func(b *end) error { return b.QP.Modify(qp.RTS, qp.Attr{Access: new(mr.Access(0))}) }, qp.RemoteInvalidRequest},
	"ERR":           {func(b *end) error { return b.QP.Modify(qp.Err, qp.Attr{}) }, qp.RetryExceeded},
	"destroy":       {func(b *end) error { return b.QP.Destroy() }, qp.RetryExceeded},
}

func TestRevokedWriteLeavesAPrefix(t *testing.T) {
	each(t, endConfig{}, revocations, func(t *testing.T, r revocation, a, b *end) {
		rest := a.Network.Hold(rocetest.Match{From: a.Host, Nth: 3, Count: rocetest.All})
		must(a.QP.PostSend(request(qp.Write, a, b, 5*mtu)))
		synctest.Wait()
		ok(t, r.revoke(b))
		rest.Release()
		wantStatus(t, a.NextSend(), r.status)
		wantPrefix(t, b, 2*mtu)
	})
}

func TestRevokedReadFailsMidway(t *testing.T) {
	each(t, endConfig{Size: 1 << 20}, revocations, func(t *testing.T, r revocation, a, b *end) {
		rest := a.Network.Hold(rocetest.Match{From: a.Host, Nth: 2, Count: rocetest.All})
		must(a.QP.PostSend(request(qp.Read, a, b, len(a.Buf))))
		synctest.Wait()
		ok(t, r.revoke(b))
		clear(b.Buf)
		rest.Release()
		wantStatus(t, a.NextSend(), r.status)
		got := contents(a)
		equal(t, "it began", bytes.HasPrefix(got, pattern(2, mtu)), true)
		equal(t, "it read after the barrier", bytes.Contains(got, make([]byte, 8)), false)
	})
}

// fading is a store that fails beyond its first packet.
type fading struct{ mr.Store }

func (fading) ReadAt(p []byte, offset int64) (int, error) {
	return bytes.NewReader(make([]byte, mtu)).ReadAt(p, offset)
}

func TestMemoryThatFailsWithinOneResponse(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		remote := must(b.PD.RegisterStore(fading{}, 3*mtu, mr.Config{Access: mr.RemoteRead})).Remote()
		run(t, a, qp.SendWR{Op: qp.Read, SGL: sgl(a, 0, 3*mtu), Remote: remote}, qp.RemoteOperationError)
		wantState(t, qp.Err, b)
	})
}

func TestRegistrationsOfOneSliceAreRevokedSeparately(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		second := must(b.PD.Register(b.Buf, mr.Config{Access: readWrite}))
		ok(t, b.Region.Deregister())
		run(t, a, qp.SendWR{Op: qp.Write, SGL: sgl(a, 0, 8), Remote: second.Remote()}, qp.Success)
		run(t, a, request(qp.Write, a, b, 16), qp.RemoteAccessError)
		b.Region = second
		wantPrefix(t, b, 8)
	})
}

func TestFenceWaitsForEarlierFetches(t *testing.T) {
	each(t, endConfig{}, map[string]qp.Opcode{"read": qp.Read, "atomic": qp.FetchAdd}, func(t *testing.T, op qp.Opcode, a, b *end) {
		responses := a.Network.Hold(rocetest.Match{From: b.Host, Count: rocetest.All})
		first, fenced := qp.SendWR{Op: op, SGL: plain(make([]byte, 8)), Remote: b.Region.Remote()}, request(qp.Write, a, b, 16)
		fenced.Flags |= qp.Fence
		must(a.QP.PostSend(first, request(qp.Write, a, b, 8), fenced))
		synctest.Wait()
		wantPrefix(t, b, 8)
		responses.Release()
		settle()
		wantPrefix(t, b, 16)
	})
}
