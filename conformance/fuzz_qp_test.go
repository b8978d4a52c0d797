package conformance

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// The memory of a verbsVictim is slots of one size. Peers may write the first and
// read the first two. The guards between them, and the other slots, hold secrets.
const (
	slotLen  = 4 * mtu
	guardLen = 64
	secret   = 0xEE

	writable, readable, local, foreign, revoked = 0, 1, 2, 3, 4
	slots                                       = 5
)

// A verbsVictim has one queue pair, of any type and in any state.
type verbsVictim struct {
	*victim
	pd      *mr.PD
	qp      *qp.QP
	cq      *qp.CQ
	srq     *qp.SRQ
	memory  []byte
	regions []*mr.Region
	keys    []mr.Remote
	forged  []*packet.Packet
	psn     packet.PSN // of the peer's next request
	posted  int        // requests that must complete
}

func slotAt(i int) int { return guardLen + i*(slotLen+guardLen) }

func (v *verbsVictim) register() {
	const all = mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic | mr.FlushGlobal | mr.WindowBind
	v.memory = freshMemory()
	for i, access := range [slots]mr.Access{writable: all, readable: mr.RemoteRead, local: mr.LocalWrite, foreign: all, revoked: all} {
		pd := v.pd
		if i == foreign {
			pd = v.dev.NewPD()
		}
		r := must(pd.Register(v.memory[slotAt(i):][:slotLen], mr.Config{Access: access}))
		v.regions, v.keys = append(v.regions, r), append(v.keys, r.Remote())
	}
	v.check(v.regions[revoked].Deregister())
}

func freshMemory() []byte {
	memory := bytes.Repeat([]byte{secret}, slotAt(slots))
	clear(memory[slotAt(writable):][:slotLen])
	clear(memory[slotAt(readable):][:slotLen])
	return memory
}

func newVerbsVictim(t *testing.T, input []byte) *verbsVictim {
	v := &verbsVictim{victim: newVictim(t, input), psn: packet.MaxPSN - 2}
	v.pd, v.cq = v.dev.NewPD(), must(v.dev.NewCQ(2*maxMoves))
	v.register()
	if pick(&v.tape, false, false, true) {
		v.srq = must(v.dev.NewSRQ(v.pd, qp.SRQConfig{}))
	}
	v.qp = must(v.dev.NewQP(v.pd, qp.Config{Type: pick(&v.tape, qp.RC, qp.RC, qp.RC, qp.UC, qp.UD), SendCQ: v.cq, SRQ: v.srq, SignalAll: true}))
	v.bringUp(pick(&v.tape, qp.RTS, qp.RTS, qp.RTS, qp.RTS, qp.RTS, qp.RTS, qp.Reset, qp.Init, qp.RTR, qp.SQD, qp.SQE, qp.Err))
	return v
}

func (v *verbsVictim) typ() qp.Type { return v.qp.Query().Config.Type }

func (v *verbsVictim) bringUp(to qp.State) {
	var toRTR qp.Attr
	if v.typ() != qp.UD {
		toRTR = qp.Attr{MTU: mtu, Peer: qp.Endpoint{Addr: netip.AddrPortFrom(v.addrs.peer, 0), QPN: 0x11, PSN: v.psn}}
	}
	if v.typ() == qp.RC {
		toRTR.ResponderDepth = new(pick(&v.tape, 16, 1, 2, 0))
	}
	for i, attr := range []qp.Attr{{}, toRTR, {}}[:min(to, qp.RTS)] {
		v.check(v.qp.Modify(qp.Init+qp.State(i), attr))
	}
	switch to {
	case qp.SQD, qp.Err:
		if v.post(); v.qp.State() == qp.RTS { // an atomic of the wrong length fails it
			v.check(v.qp.Modify(to, qp.Attr{}))
		}
	case qp.SQE: // or ERR, on RC
		v.postSend(qp.SendWR{Op: qp.Send, SGL: []mr.Span{v.regions[revoked].Span(0, 1)}})
	}
	synctest.Wait()
}

// post has the application post a request, which the state or type may refuse.
func (v *verbsVictim) post() {
	length := pick(&v.tape, 8, 0, mtu, mtu+1, slotLen)
	sgl := []mr.Span{v.regions[local].Span(slotLen-length, length)}
	switch op := pick(&v.tape, qp.Read, qp.Write, qp.Send, qp.FetchAdd, qp.Flush, qp.BindWindow); {
	case pick(&v.tape, false, true):
		if v.srq != nil {
			must(v.srq.PostRecv(qp.RecvWR{ID: 1, SGL: sgl}))
		} else if _, err := v.qp.PostRecv(qp.RecvWR{SGL: sgl}); err == nil {
			v.posted++
		}
	case op == qp.BindWindow:
		b := must(v.pd.NewWindow(mr.Type2)).Binding(v.regions[writable].Span(0, slotLen), mr.RemoteWrite|mr.RemoteRead)
		v.keys = append(v.keys, b.Remote())
		v.postSend(qp.SendWR{Op: op, Bind: &b})
	default:
		v.postSend(qp.SendWR{Op: op, SGL: sgl, Remote: mr.Remote{Length: slotLen}})
	}
}

func (v *verbsVictim) postSend(wr qp.SendWR) {
	wr.To = must(v.qp.NewAddressHandle(qp.Destination{Addr: netip.AddrPortFrom(v.addrs.peer, 0), QPN: 0x11}))
	if _, err := v.qp.PostSend(wr); err == nil {
		v.posted++
	}
	synctest.Wait()
}

// forge makes a packet that is right in most ways.
func (v *verbsVictim) forge() *packet.Packet {
	const operations = 30 // of one transport
	t, p := &v.tape, new(packet.Packet)
	service := map[qp.Type]packet.Transport{qp.RC: packet.RC, qp.UC: packet.UC, qp.UD: packet.UD}[v.typ()]
	anything := packet.Opcode(t.next() % operations)
	op := pick(t, packet.RCWriteOnly, packet.RCReadRequest, packet.RCSendOnly, packet.RCAcknowledge, packet.RCReadResponseOnly, anything, anything, anything)
	p.Opcode = packet.Opcode(t.mostly(uint64(op)|uint64(service), 1))
	p.DestQP, p.AckReq = packet.QPN(t.mostly(uint64(v.qp.QPN()), 3))&packet.MulticastQPN, pick(t, true, false)

	psn := v.psn.Add(pick(t, 0, 0, 0, 0, 0, 0, -1, -2))
	if sent := v.history(); p.Opcode.IsResponse() && len(sent) > 0 {
		psn = sent[len(sent)-1-int(t.next())%min(4, len(sent))].PSN.Add(pick(t, 0, 0, 1))
	}
	p.PSN = packet.PSN(t.mostly(uint64(psn), 3)) & packet.MaxPSN

	length := pick(t, 8, 8, 0, 1, mtu, mtu+1, 2*mtu, slotLen)
	key := pick(t, v.keys[writable], v.keys[len(v.keys)-1], pick(t, v.keys...), v.keys[writable])
	p.RETH = packet.RETH{
		Addr: t.mostly(key.Addr+uint64(pick(t, 0, slotLen-length, 0, slotLen-length+1)), 8),
		RKey: packet.RKeyFromUint32(uint32(t.mostly(uint64(key.Key.Uint32()), 4))), Length: uint32(t.mostly(uint64(length), 4)),
	}
	p.AtomicETH = packet.AtomicETH{Addr: p.RETH.Addr, RKey: p.RETH.RKey} // adds nothing that looks secret
	p.IETH.RKey, p.DETH.QKey = p.RETH.RKey, packet.QKey(t.mostly(0, 4))
	p.FETH = packet.FETH{Placement: packet.Placement(t.mostly(1, 1) & 15), Selectivity: packet.Selectivity(t.next() % 2)}
	p.AETH.Syndrome = pick(t, packet.ACK, packet.ACK, packet.NAKSequence, packet.Syndrome(t.next()))
	switch {
	case !p.Opcode.Has(packet.PartPayload):
		length = 0
	case !p.Opcode.IsLast():
		length = mtu
	}
	p.Payload = bytes.Repeat([]byte{1}, int(t.mostly(uint64(min(length, mtu)), 2)%(path.MaxMTU+8)))
	return p
}

// follow keeps the peer's PSN in step with what the queue pair expects.
func (v *verbsVictim) follow(p *packet.Packet, before qp.Stats) {
	if p.PSN != v.psn || p.Opcode.IsResponse() || fmt.Sprint(v.qp.Stats().Drops) != fmt.Sprint(before.Drops) {
		return
	}
	if v.psn = v.psn.Add(1); p.Opcode == packet.RCReadRequest && p.RETH.Length > 0 {
		v.psn = v.psn.Add(int((p.RETH.Length - 1) / mtu))
	}
}

// contents returns a copy of the memory, without racing the engine.
func (v *verbsVictim) contents() (memory []byte) {
	synctest.Wait()
	v.regions[writable].Do(func([]byte) {
		v.regions[local].Do(func([]byte) { memory = slices.Clone(v.memory) })
	})
	return memory
}

// observe describes all that the application and the peer can see, but for drops.
func (v *verbsVictim) observe() string {
	memory, s := v.contents(), v.qp.Stats()
	v.collect()
	return fmt.Sprint(v.qp.State(), v.posted, len(v.history()), len(v.dev.Events()), s.Window, s.InFlight, string(memory))
}

// collect counts off the completions, except those of an SRQ.
func (v *verbsVictim) collect() {
	var buf [2 * maxMoves]qp.Completion
	n, _ := v.cq.Poll(buf[:]) // it ends with the device
	for _, c := range buf[:n] {
		if v.posted -= 1 - int(c.ID); c.Len > slotLen && c.Op != qp.CompletedRecvWriteImm {
			v.t.Errorf("a completion is longer than its buffer: %+v", c)
		}
	}
}

func (v *verbsVictim) move() {
	switch pick(&v.tape, "peer", "peer", "peer", "peer", "post", "post", "pause", "stranger", "again", "revive") {
	case "again":
		if len(v.forged) > 0 {
			v.inject(v.addrs.peer, pick(&v.tape, v.forged...))
		}
	case "revive":
		if synctest.Wait(); v.qp.State() == qp.Err {
			v.check(v.qp.Modify(qp.Reset, qp.Attr{}))
			v.bringUp(qp.RTS)
		}
	case "peer":
		p, before := v.forge(), v.qp.Stats()
		v.forged = append(v.forged, p)
		v.inject(v.addrs.peer, p)
		v.follow(p, before)
	case "post":
		v.post()
	case "pause":
		v.pause()
	case "stranger":
		p, before := v.forge(), v.observe()
		v.inject(v.addrs.stranger, p)
		if v.typ() != qp.UD && p.DestQP != packet.ManagementQPN && v.observe() != before {
			v.t.Fatalf("%v from the wrong address had an effect", p)
		}
	}
}

// FuzzQueuePair sends a queue pair packets that are intact but may be wrong.
func FuzzQueuePair(f *testing.F) {
	addRandomTapes(f, 200)
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			v := newVerbsVictim(t, input)
			for i := 0; i < maxMoves && len(v.tape) > 0; i++ {
				v.move()
			}
			v.check(v.dev.Close())
			if v.collect(); v.posted != 0 {
				t.Errorf("%d more requests were posted than completed", v.posted)
			}
			want := freshMemory()
			for _, open := range []int{writable, local} {
				copy(want[slotAt(open):][:slotLen], v.memory[slotAt(open):])
			}
			if !bytes.Equal(v.memory, want) {
				t.Error("memory changed that the peer may not write")
			}
		})
	})
}
