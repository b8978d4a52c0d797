package rxe

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

const (
	requestID = 0x1122334455667788
	receiveID = 0x99AABBCCDDEEFF00
	immediate = 0x0A1B2C3D

	// A transfer has guard bytes on both sides, which also leave it misaligned.
	guardLen = 67
)

var completedAs = map[qp.Opcode]qp.CompletionOp{
	qp.Send: qp.CompletedSend, qp.SendImm: qp.CompletedSend, qp.SendInvalidate: qp.CompletedSend,
	qp.Write: qp.CompletedWrite, qp.WriteImm: qp.CompletedWrite, qp.Read: qp.CompletedRead,
	qp.CompareSwap: qp.CompletedCompareSwap, qp.FetchAdd: qp.CompletedFetchAdd,
	qp.Flush: qp.CompletedFlush, qp.AtomicWrite: qp.CompletedAtomicWrite,
}

func (p *verbsPair) post(wr qp.SendWR, offset, length int) {
	wr.ID, wr.Flags = requestID, wr.Flags|qp.Signaled
	p.from.send(wr, offset, length)
}

// succeeds runs a request on the start of the requester's buffer.
func (p *verbsPair) succeeds(wr qp.SendWR, length int) {
	p.Helper()
	p.post(wr, 0, length)
	p.completes(p.from, qp.Completion{ID: requestID, Op: completedAs[wr.Op], Len: length})
}

// fails also checks that the request behind the failing one is flushed.
func (p *verbsPair) fails(wr qp.SendWR, length int, status qp.Status) {
	p.Helper()
	p.post(wr, 0, length)
	p.from.send(qp.SendWR{ID: 2, Op: qp.Send}, 0, 0)
	p.completes(p.from, qp.Completion{ID: requestID, Status: status})
	p.completes(p.from, qp.Completion{ID: 2, Status: qp.Flushed})
}

// receipt returns the completion that op causes at the responder, if any.
func receipt(op qp.Opcode, size int) (c qp.Completion, ok bool) {
	c = qp.Completion{ID: receiveID, Op: qp.CompletedRecv, Len: size}
	if op == qp.SendImm || op == qp.WriteImm {
		c.Flags, c.Imm = qp.WithImm, immediate
	}
	if op == qp.WriteImm {
		c.Op = qp.CompletedRecvWriteImm
	}
	return c, op != qp.Write && op != qp.Read
}

// transfer moves size bytes, and checks them, their surroundings and both ends'
// completions. If late, the receive is posted only after an RNR NAK.
func (p *verbsPair) transfer(op qp.Opcode, size int, late bool) {
	p.Helper()
	source, sink := p.from, p.to
	if op == qp.Read {
		source, sink = sink, source
	}
	want := p.fill(sink, 0, size+2*guardLen)
	copy(want[guardLen:], p.fill(source, guardLen, size))

	received, consumes := receipt(op, size)
	postReceive := func() {
		switch {
		case op == qp.WriteImm: // no buffer, or one that is too short and must stay untouched
			p.to.recv(receiveID, 0, size%2*8)
		case consumes:
			p.to.recv(receiveID, guardLen, size+guardLen)
		}
	}
	rnrNAKs := func() uint64 { s := p.ours.qp.Stats(); return s.RNRWaits + s.RNRNAKsSent }
	before := rnrNAKs()
	if !late {
		postReceive()
	}
	p.post(qp.SendWR{Op: op, Imm: immediate, Remote: p.to.remote().Slice(guardLen, uint64(size))}, guardLen, size)
	if late {
		lab.Eventually(p.T, "an RNR NAK", func() bool { return rnrNAKs() > before })
		postReceive()
	}
	p.completes(p.from, qp.Completion{ID: requestID, Op: completedAs[op], Len: size})
	if consumes {
		p.completes(p.to, received)
	}
	p.holds(sink, 0, want)
}

// nothingPending checks that no message was delivered twice, nor a receive used
// by a plain WRITE: a last SEND is the next to arrive, and finds its receive.
func (p *verbsPair) nothingPending() {
	p.Helper()
	p.to.recv(7, 0, 3)
	p.succeeds(qp.SendWR{Op: qp.Write, Remote: p.to.remote()}, 5)
	p.succeeds(qp.SendWR{Op: qp.Send}, 3)
	p.completes(p.to, qp.Completion{ID: 7, Op: qp.CompletedRecv, Len: 3})
}

func TestVerbsTransfers(t *testing.T) {
	l := startVerbsPeer(t)
	for _, s := range everyPath {
		bothWays(t, l, s, func(p *verbsPair) {
			for _, op := range []qp.Opcode{qp.Send, qp.SendImm, qp.Write, qp.WriteImm, qp.Read} {
				for _, size := range []int{0, 1, p.mtu, p.mtu + 2, 40*p.mtu + 3} {
					p.transfer(op, size, false)
				}
			}
			p.nothingPending()
			// A packet that rxe discards, such as for its ICRC, would draw a NAK.
			if s := p.ours.dev.Stats(); s.NAKsReceived+s.NAKsSent+s.Drops[packet.DropBadICRC] != 0 {
				p.Error("packets went missing on a link without loss")
			}
		})
	}
}

func TestVerbsLateReceive(t *testing.T) {
	l := startVerbsPeer(t)
	for _, s := range everyPath {
		bothWays(t, l, s, func(p *verbsPair) {
			for _, op := range []qp.Opcode{qp.WriteImm, qp.Send} {
				for _, size := range []int{0, 37, 5*p.mtu + 1} {
					p.transfer(op, size, true)
				}
			}
			p.nothingPending()
		})
	}
}

func TestVerbsSolicited(t *testing.T) {
	bothWays(t, startVerbsPeer(t), bothFamilies[0], func(p *verbsPair) {
		p.to.solicited()
		for _, op := range []qp.Opcode{qp.WriteImm, qp.Send} {
			for _, flags := range []qp.SendFlags{0, qp.Solicited} {
				const size = 2500
				p.to.recv(receiveID, 0, size)
				p.succeeds(qp.SendWR{Op: op, Flags: flags, Imm: immediate, Remote: p.to.remote()}, size)
				received, _ := receipt(op, size)
				p.completes(p.to, received)
				if woken := p.to.solicited(); woken != (flags != 0) {
					p.Errorf("%v with flags %v: woken is %t", op, flags, woken)
				}
			}
		}
	})
}

func TestVerbsErrorNAKs(t *testing.T) {
	l := startVerbsPeer(t)
	refused := func(s verbsSetup, op qp.Opcode, status qp.Status, spoil func(*mr.Remote)) {
		bothWays(t, l, s, func(p *verbsPair) {
			p.fill(p.from, 0, 8)
			before, remote := p.fill(p.to, 0, p.size), p.to.remote()
			spoil(&remote)
			p.fails(qp.SendWR{Op: op, Remote: remote}, 8, status)
			p.holds(p.to, 0, before)
		})
	}
	const size = 4096
	swapKey := func(r *mr.Remote) { r.Key = packet.RKeyFromUint32(bits.ReverseBytes32(r.Key.Uint32())) }
	move := func(by uint64) func(*mr.Remote) { return func(r *mr.Remote) { r.Addr += by } }
	refused(verbsSetup{name: "write-swapped-key", size: size}, qp.Write, qp.RemoteAccessError, swapKey)
	refused(verbsSetup{name: "read-swapped-key", size: size, ipv6: true}, qp.Read, qp.RemoteAccessError, swapKey)
	refused(verbsSetup{name: "write-past-end", size: size}, qp.Write, qp.RemoteAccessError, move(size-7))
	refused(verbsSetup{name: "region-forbids", size: size, rights: mr.RemoteRead, qpRights: dataRights}, qp.Write, qp.RemoteAccessError, move(0))
	refused(verbsSetup{name: "qp-forbids", size: size, qpRights: mr.RemoteRead}, qp.Write, qp.RemoteInvalidRequest, move(0))
	refused(verbsSetup{name: "no-receive", size: size, rnrRetries: new(2)}, qp.Send, qp.RNRRetryExceeded, move(0))

	t.Run("misaligned-atomic/to-rxe", func(t *testing.T) { // libibverbs refuses to post one
		p := newVerbsPair(t, l, verbsSetup{})
		p.fails(qp.SendWR{Op: qp.FetchAdd, Remote: p.to.remote().Slice(4, 8)}, 8, qp.RemoteInvalidRequest)
	})
	bothWays(t, l, verbsSetup{name: "send-too-long"}, func(p *verbsPair) {
		requester, responder := qp.RemoteInvalidRequest, qp.LocalLengthError
		if p.to == p.theirs { // rxe departs from the standard here
			requester, responder = qp.RemoteOperationError, qp.LocalOperationError
		}
		p.to.recv(receiveID, 0, 100)
		p.fails(qp.SendWR{Op: qp.Send}, 101, requester)
		p.completes(p.to, qp.Completion{ID: receiveID, Status: responder})
	})
}

func TestVerbsAtomics(t *testing.T) {
	l := startVerbsPeer(t)
	const first, second, addend = 0x0102030405060708, 0xF1F2F3F4F5F6F7F8, 0x1000000000000009
	word := func(n uint64) []byte { return binary.LittleEndian.AppendUint64(nil, n) } // both hosts are amd64
	for _, s := range bothFamilies {
		bothWays(t, l, s, func(p *verbsPair) {
			p.to.put(16, word(first))
			step := func(wr qp.SendWR, old, now uint64) {
				p.Helper()
				wr.Remote = p.to.remote().Slice(16, 8)
				p.succeeds(wr, 8)
				p.holds(p.from, 0, word(old))
				p.holds(p.to, 8, slices.Concat(word(0), word(now), word(0)))
			}
			step(qp.SendWR{Op: qp.CompareSwap, Compare: first + 1, Swap: second}, first, first)
			step(qp.SendWR{Op: qp.CompareSwap, Compare: first, Swap: second}, first, second)
			step(qp.SendWR{Op: qp.FetchAdd, Add: addend}, second, (second+addend)%(1<<64))
		})
	}
}

func TestVerbsSendInvalidate(t *testing.T) {
	l := startVerbsPeer(t)
	for _, s := range bothFamilies {
		bothWays(t, l, s, func(p *verbsPair) {
			var window mr.Remote
			for _, size := range []int{21, 2*p.mtu + 2} {
				window = p.to.window(8192, 64)
				data := p.fill(p.from, 0, size)
				p.succeeds(qp.SendWR{Op: qp.Write, Remote: window}, 16)
				p.holds(p.to, 8192, data[:16])

				p.to.recv(receiveID, 0, size)
				p.succeeds(qp.SendWR{Op: qp.SendInvalidate, Invalidate: window.Key}, size)
				p.completes(p.to, qp.Completion{ID: receiveID, Op: qp.CompletedRecv, Len: size, Flags: qp.WithInvalidate, Invalidated: window.Key})
				p.holds(p.to, 0, data)
			}
			p.fails(qp.SendWR{Op: qp.Write, Remote: window}, 16, qp.RemoteAccessError)
		})
	}
}

func startNewerVerbsPeer(t *testing.T) *lab.Lab {
	if lab.Shared(t).Kernel == "6.1" {
		t.Skip("rxe has ATOMIC WRITE and FLUSH from Linux 6.2")
	}
	return startVerbsPeer(t)
}

func TestVerbsAtomicWrite(t *testing.T) {
	l := startNewerVerbsPeer(t)
	for _, s := range bothFamilies {
		bothWays(t, l, s, func(p *verbsPair) {
			want := p.fill(p.to, 0, 24)
			copy(want[8:], p.fill(p.from, 0, 8))
			p.succeeds(qp.SendWR{Op: qp.AtomicWrite, Remote: p.to.remote().Slice(8, 8)}, 8)
			p.holds(p.to, 0, want)
			p.nothingPending()
		})
	}
}

func TestVerbsFlush(t *testing.T) {
	l := startNewerVerbsPeer(t)
	flush := func(p *verbsPair, placement packet.Placement, selectivity packet.Selectivity) qp.SendWR {
		return qp.SendWR{Op: qp.Flush, Remote: p.to.remote().Slice(100, 5000), Placement: placement, Selectivity: selectivity}
	}
	const both = mr.FlushGlobal | mr.FlushPersistent
	for _, s := range everyPath {
		s.rights, s.qpRights = dataRights|mr.FlushGlobal, dataRights|both
		bothWays(t, l, s, func(p *verbsPair) {
			p.succeeds(flush(p, packet.PlacementGlobal, packet.SelectRange), 5000)
			p.succeeds(flush(p, packet.PlacementGlobal, packet.SelectRegion), 5000)
			p.nothingPending()
			p.fails(flush(p, packet.PlacementPersistent, packet.SelectRange), 5000, qp.RemoteAccessError)
		})
	}

	// rxe grants persistence only on persistent memory, which the guest lacks.
	t.Run("persistent/from-rxe", func(t *testing.T) {
		p := newVerbsPair(t, l, verbsSetup{ipv6: true, qpRights: dataRights | both})
		p.from, p.to = p.to, p.from
		orFatal(t, p.ours.region.SetAccess(mr.LocalWrite|both))
		for selectivity, want := range [][2]int{packet.SelectRange: {100, 5000}, packet.SelectRegion: {0, p.size}} {
			p.succeeds(flush(p, packet.PlacementPersistent, packet.Selectivity(selectivity)), 5000)
			if len(p.ours.persisted) != 1 {
				t.Fatalf("Persist ran %d times", len(p.ours.persisted))
			}
			if got := <-p.ours.persisted; got != want {
				t.Errorf("persisted offset and length %v, want %v", got, want)
			}
		}
	})
}

func TestVerbsUC(t *testing.T) {
	l := startVerbsPeer(t)
	for _, s := range bothFamilies {
		s.typ = qp.UC
		bothWays(t, l, s, func(p *verbsPair) {
			for _, size := range []int{0, 9, 3*p.mtu + 1} {
				for _, op := range []qp.Opcode{qp.Send, qp.SendImm, qp.WriteImm} {
					p.transfer(op, size, false)
				}
				// Only a later message tells that a plain WRITE has arrived.
				data := p.fill(p.from, 0, size)
				p.succeeds(qp.SendWR{Op: qp.Write, Remote: p.to.remote().Slice(8192, uint64(size))}, size)
				p.nothingPending()
				p.holds(p.to, 8192, data)
			}
		})
	}
}

// datagram sends to dst, at which p.from is aimed, and checks the header area too.
func (p *verbsPair) datagram(op qp.Opcode, size int, dst netip.Addr) {
	p.Helper()
	data := p.fill(p.from, 0, size)
	p.to.recv(receiveID, 0, qp.GRHLen+size)
	p.succeeds(qp.SendWR{Op: op, Imm: immediate}, size)
	received, _ := receipt(op, qp.GRHLen+size)
	received.Flags |= qp.WithGRH
	p.completes(p.to, received)

	addresses := append(p.from.endpoint().Addr.Addr().AsSlice(), dst.AsSlice()...)
	p.holds(p.to, qp.GRHLen-len(addresses), append(addresses, data...))
}

func TestVerbsUD(t *testing.T) {
	l := startVerbsPeer(t)
	for _, s := range everyPath {
		s.typ = qp.UD
		bothWays(t, l, s, func(p *verbsPair) {
			for _, size := range []int{0, 101, 4096} {
				p.datagram(qp.Send, size, p.to.endpoint().Addr.Addr())
				p.datagram(qp.SendImm, size, p.to.endpoint().Addr.Addr())
			}
		})
	}
}

func TestVerbsLongDatagram(t *testing.T) {
	bothWays(t, startVerbsPeer(t), verbsSetup{name: "ipv4", typ: qp.UD}, func(p *verbsPair) {
		p.to.recv(receiveID, 0, 64)
		p.succeeds(qp.SendWR{Op: qp.Send}, 200)
		data := p.fill(p.from, 0, 8)
		p.succeeds(qp.SendWR{Op: qp.Send}, len(data))
		p.completes(p.to, qp.Completion{ID: receiveID, Op: qp.CompletedRecv, Flags: qp.WithGRH, Len: qp.GRHLen + len(data)})
		p.holds(p.to, qp.GRHLen, data)
	})
}

func TestVerbsMulticast(t *testing.T) {
	l := startVerbsPeer(t)
	for _, s := range bothFamilies {
		s.typ = qp.UD
		group := netip.MustParseAddr("239.77.0.9")
		if s.ipv6 {
			group = netip.MustParseAddr("ff0e::77:9")
		}
		bothWays(t, l, s, func(p *verbsPair) {
			p.to.attach(group)
			p.from.aim(group, packet.MulticastQPN)
			p.datagram(qp.Send, 333, group)
			p.datagram(qp.SendImm, 4096, group)
		})
	}
}

func TestVerbsUnderLoss(t *testing.T) {
	l := startVerbsPeer(t)
	dropped := l.Lose(t, 2)
	for _, s := range []verbsSetup{{name: "ipv4", mtu: 4096}, {name: "ipv6", ipv6: true, mtu: 2048}} {
		s.size = 3 << 20
		bothWays(t, l, s, func(p *verbsPair) {
			fromBefore, toBefore := dropped()
			p.transfer(qp.Write, 2<<20+1, false)
			p.transfer(qp.Read, 2<<20+2, false)
			// The data alone is over 500 packets each way.
			if from, to := dropped(); from == fromBefore || to == toBefore {
				p.Errorf("lost %d packets from rxe and %d to it, want some of each", from-fromBefore, to-toBefore)
			}
		})
	}
}
