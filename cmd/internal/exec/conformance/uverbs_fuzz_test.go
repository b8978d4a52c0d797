//go:build linux && (amd64 || arm64)

package conformance

import (
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/checker"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/cmd/internal/exec/uverbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

// A provider does what the rxe provider does, and then what the tape says.
type provider struct {
	*program
	tape    tape
	device  *uverbs.Device
	file    child.File
	arena   int      // the descriptor of the rings' memory
	written [][]byte // correct commands, to be spoilt

	pd, cq  abi.Handle
	ah      abi.AH
	regions []abi.MR
	window  abi.MW
	srq     abi.SRQ
	qps     []createdQP
	rings   [][]byte
}

type createdQP struct {
	abi.QP
	abi.QPRings
}

// verb encodes a command. One with a response gives room for any.
func verb[In any](number abi.Command, responds bool, in In) []byte {
	body := abi.Bytes(&in)
	if responds {
		body = slices.Concat(make([]byte, abi.Len[abi.Address]()), body)
	}
	h := abi.Header{Command: number, InWords: uint16(2 + len(body)/4), OutWords: responseRoom / 8}
	return slices.Concat(abi.Bytes(&h), body)
}

func extendedVerb[In any](number abi.Command, in In) []byte {
	h, more := abi.Header{Command: abi.Extended | number, InWords: uint16(abi.Len[In]() / 8), OutWords: 40}, abi.ExtendedHeader{ProviderOutWords: 4}
	return slices.Concat(abi.Bytes(&h), abi.Bytes(&more), abi.Bytes(&in))
}

// result writes a command that must succeed.
func result[Out any](p *provider, command []byte) Out {
	p.t.Helper()
	p.written = append(p.written, command)
	check(p.t, p.file.Write(p, command))
	out, _ := abi.Read[Out](p.bytes)
	return out
}

func (p *provider) mapRing(m abi.Mapping) []byte {
	ring, err := syscall.Mmap(p.arena, int64(m.Offset), int(m.Size), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	check(p.t, err)
	p.t.Cleanup(func() { _ = syscall.Munmap(ring) })
	return ring
}

const (
	regionStart, regionLength = 1 << 12, 1 << 17
	allRights                 = mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic | mr.FlushGlobal
)

// newProvider makes one object of each kind, and pairs of RC, UC and UD queue pairs in RTS.
func newProvider(t *testing.T, input []byte) *provider {
	cfg, p := openDevice(t), &provider{program: newProgram(t), tape: input}
	if p.tape.next() >= 128 {
		cfg.Checker = checker.New(func(string) {})
	}
	p.device = uverbs.New(cfg)
	file, arena, err := p.device.Open(p)
	check(t, err)
	p.file, p.arena = file, int(arena.Fd())
	p.files = append(p.files, file)
	t.Cleanup(p.exit)
	result[abi.Context](p, verb(abi.CmdGetContext, true, abi.None{}))
	p.pd = result[abi.Handle](p, verb(abi.CmdAllocPD, true, abi.None{}))
	create := abi.CreateCQ{Entries: 30, Channel: result[int32](p, verb(abi.CmdCreateCompChannel, true, abi.None{}))}
	cq := result[struct {
		abi.CQ
		abi.Mapping
	}](p, verb(abi.CmdCreateCQ, true, create))
	for _, access := range []mr.Access{allRights | mr.WindowBind, mr.RemoteRead} {
		register := abi.RegMR{Start: regionStart, IOVA: regionStart, Length: regionLength, PD: p.pd, Access: uint32(access)}
		p.regions = append(p.regions, result[abi.MR](p, verb(abi.CmdRegMR, true, register)))
	}
	dest := abi.Dest{DGID: deviceAddr.As16(), IsGlobal: 1, Port: 1}
	p.ah = result[abi.AH](p, verb(abi.CmdCreateAH, true, abi.CreateAH{PD: p.pd, Vector: dest.Vector()}))
	p.window = result[abi.MW](p, verb(abi.CmdAllocMW, true, abi.AllocMW{PD: p.pd, Type: 2}))
	p.srq = result[abi.SRQ](p, verb(abi.CmdCreateSRQ, true, abi.CreateSRQ{PD: p.pd, SRQAttr: abi.SRQAttr{MaxWR: 7, MaxSGE: 2}}))
	p.cq, p.rings = cq.Handle, [][]byte{p.mapRing(cq.Mapping), p.mapRing(p.srq.Ring)}
	for _, typ := range []qp.Type{qp.RC, qp.UC, qp.UD} {
		a, b := p.createQP(typ, 0), p.createQP(typ, 1)
		p.connect(typ, a, b, dest)
		p.connect(typ, b, a, dest)
	}
	p.written = append(p.written, extendedVerb(abi.CmdCreateCQ, abi.ExtendedCreateCQ{CreateCQ: create}))
	p.addOtherVerbs()
	return p
}

// createQP adds a send ring and a receive ring, which may be the SRQ's, to the rings.
func (p *provider) createQP(typ qp.Type, hasSRQ uint8) createdQP {
	create := abi.CreateQP{
		PD: p.pd, SendCQ: p.cq, RecvCQ: p.cq, SRQ: p.srq.Handle, HasSRQ: hasSRQ, Type: uint8(typ), SignalAll: 1,
		Capacity: abi.Capacity{SendWR: 7, RecvWR: 7, SendSGE: 2, RecvSGE: 2},
	}
	q, recvs := result[createdQP](p, verb(abi.CmdCreateQP, true, create)), p.rings[1]
	if hasSRQ == 0 {
		recvs = p.mapRing(q.Recv)
	}
	p.qps, p.rings = append(p.qps, q), append(p.rings, p.mapRing(q.Send), recvs)
	p.written = append(p.written, extendedVerb(abi.CmdCreateQP, abi.ExtendedCreateQP{CreateQP: create}))
	return q
}

func (p *provider) connect(typ qp.Type, q, peer createdQP, dest abi.Dest) {
	masks := [3]abi.AttrMask{abi.AttrAccess, abi.AttrVector | abi.AttrMTU | abi.AttrDestQPN | abi.AttrRecvPSN}
	switch typ {
	case qp.UD:
		masks = [3]abi.AttrMask{abi.AttrQKey}
	case qp.RC:
		masks[1] |= abi.AttrRNRTimer | abi.AttrResponderDepth
		masks[2] |= abi.AttrTimeout | abi.AttrRetries | abi.AttrRNRRetries | abi.AttrInitiatorDepth
	default:
	}
	masks[0] |= abi.AttrPKeyIndex | abi.AttrPort
	masks[2] |= abi.AttrSendPSN
	for i, state := range []qp.State{qp.Init, qp.RTR, qp.RTS} {
		result[abi.None](p, verb(abi.CmdModifyQP, false, abi.ModifyQP{
			QP: q.Handle, Mask: abi.AttrState | masks[i], State: uint8(state), Dest: dest, MTU: abi.MTUOf(1024),
			Numbering: abi.Numbering{DestQPN: peer.QPN, Access: uint32(allRights)},
			Tuning:    abi.Tuning{Port: 1, InitiatorDepth: 2, ResponderDepth: 2, RNRTimer: 14, Timeout: 12, Retries: 2, RNRRetries: 2},
		}))
	}
}

func (p *provider) addOtherVerbs() {
	group := abi.Membership{Group: [16]byte{10: 0xff, 0xff, 239, 1, 1, 1}, QP: p.qps[4].Handle}
	p.written = append(p.written,
		verb(abi.CmdQueryDevice, true, abi.None{}), extendedVerb(abi.CmdQueryDevice, abi.None{}), verb(abi.CmdQueryPort, true, uint64(1)),
		verb(abi.CmdResizeCQ, true, abi.ResizeCQ{CQ: p.cq, Entries: 5}), verb(abi.CmdReqNotifyCQ, false, abi.NotifyCQ{CQ: p.cq}),
		verb(abi.CmdModifySRQ, false, abi.ModifySRQ{SRQ: p.srq.Handle, Mask: abi.SRQMaxWR | abi.SRQLimit, MaxWR: 3, Limit: 2}),
		verb(abi.CmdQuerySRQ, true, p.srq.Handle), verb(abi.CmdCreateXSRQ, true, abi.CreateXSRQ{PD: p.pd, SRQAttr: abi.SRQAttr{MaxWR: 1}}),
		verb(abi.CmdAttachMcast, false, group), verb(abi.CmdDetachMcast, false, group),
		verb(abi.CmdDeregMR, false, p.regions[0].Handle), verb(abi.CmdDeallocMW, false, p.window.Handle),
		verb(abi.CmdDestroyAH, false, p.ah.Handle), verb(abi.CmdDestroySRQ, true, p.srq.Handle),
		verb(abi.CmdDestroyCQ, true, p.cq), verb(abi.CmdDeallocPD, false, p.pd))
	for _, q := range p.qps {
		p.written = append(p.written, verb(abi.CmdQueryQP, true, q.Handle), verb(abi.CmdDestroyQP, true, q.Handle))
		for _, state := range []qp.State{qp.Reset, qp.SQD, qp.RTS, qp.Err} {
			p.written = append(p.written, verb(abi.CmdModifyQP, false, abi.ModifyQP{QP: q.Handle, Mask: abi.AttrState, State: uint8(state)}))
		}
	}
}

// post adds an entry to a ring of 8 slots, whether there is room or not.
func post(ring, entry []byte, slotLen int) {
	producer := &abi.HeaderOf(ring).Producer
	index := atomic.LoadUint32(producer) % 8
	copy(ring[abi.Len[abi.RingHeader]()+int(index)*slotLen:][:slotLen], entry)
	atomic.StoreUint32(producer, (index+1)%8)
}

func (p *provider) sge() abi.SGE {
	return abi.SGE{Addr: regionStart, Length: pick[uint32](&p.tape, 8, 900, 70000, regionLength), LKey: p.regions[p.tape.next()/240].LKey}
}

func (p *provider) postRecv(i int) {
	entry, sge := abi.RecvEntry{Data: abi.Data{SGEs: 1}}, p.sge()
	post(p.rings[3+2*i], p.tape.spoil(slices.Concat(abi.Bytes(&entry), abi.Bytes(&sge))), 128)
}

func (p *provider) postSend(i int) error {
	sge, key := p.sge(), pick(&p.tape, p.regions[0].RKey, p.regions[0].RKey, p.regions[1].RKey, p.window.RKey^1)
	op := pick(&p.tape, qp.Write, qp.Send, qp.Read, qp.FetchAdd, qp.BindWindow, qp.LocalInvalidate, qp.Flush, qp.AtomicWrite)
	entry := abi.SendEntry{Opcode: uint32(op), Data: abi.Data{Length: sge.Length, SGEs: 1}}
	operands := abi.Bytes(&abi.RDMA{Addr: regionStart, RKey: key})
	switch {
	case i >= 4:
		entry.Opcode, operands = uint32(qp.Send), abi.Bytes(&abi.Datagram{QPN: p.qps[i^1].QPN, AH: p.ah.Number})
	case op == qp.FetchAdd:
		operands = abi.Bytes(&abi.Atomic{Addr: regionStart, CompareOrAdd: 1, RKey: key})
	case op == qp.Flush:
		operands = abi.Bytes(&abi.Flush{Addr: regionStart, RKey: key, Placement: 1})
	case op == qp.BindWindow:
		operands = abi.Bytes(&abi.Bind{
			Addr: regionStart, Length: 1000, RegionKey: key, WindowKey: p.window.RKey, NewKey: p.window.RKey ^ 1, Access: uint32(mr.RemoteWrite),
		})
	}
	copy(entry.Operands[:], operands)
	post(p.rings[2+2*i], p.tape.spoil(slices.Concat(abi.Bytes(&entry), abi.Bytes(&sge))), 256)
	return p.write(verb(abi.CmdPostSend, true, [4]abi.Handle{p.qps[i].Handle}))
}

// write does what the supervisor does with a command.
func (p *provider) write(command []byte) error {
	if rung, err := p.file.(child.Context).Ring(p, command); rung {
		return err
	}
	return p.file.Write(p, command)
}

// suffer does what the other processes of a job can do to the device.
func (p *provider) suffer(i int) {
	switch choice := p.tape.next(); {
	case choice < 64:
		p.device.FailQueuePairs(&p.qps[i].QPN)
	case choice < 128:
		check(p.t, p.device.Calls.Fail("ibv_post_send", "", 1, syscall.ENOMEM))
	case choice < 160:
		p.device.SetDown(choice%2 == 0)
	case choice < 240:
		p.device.Describe(&status.Device{Counters: status.Counters{}}, true)
		p.file.(child.Context).Closing(p)
	default:
		p.device.Remove()
	}
}

func (p *provider) move() {
	i := int(p.tape.next()) % len(p.qps)
	switch choice := p.tape.next(); {
	case choice < 100:
		_ = p.postSend(i)
	case choice < 160:
		p.postRecv(i)
	case choice < 220:
		_ = p.write(p.tape.spoil(pick(&p.tape, p.written...)))
	case choice < 226:
		p.suffer(i)
	case choice < 240:
		h := abi.HeaderOf(pick(&p.tape, p.rings...))
		atomic.StoreUint32(pick(&p.tape, &h.Producer, &h.Consumer, &h.IndexMask, &h.Log2SlotSize), uint32(int8(p.tape.next())))
	default:
		time.Sleep(pick(&p.tape, time.Millisecond, 100*time.Millisecond))
	}
	synctest.Wait()
}

// FuzzVerbs has a program lie in its commands and its rings. The device must neither fail nor
// hang, must keep to registered memory and its rights, and must let go of all at the end.
func FuzzVerbs(f *testing.F) {
	addRandomTapes(f)
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			for p, n := newProvider(t, input), 0; len(p.tape) > 0 && n < 100; n++ {
				p.move()
			}
		})
	})
}

// The fuzzer would find nothing if even its correct requests failed.
func TestTheFuzzersRequestsSucceed(t *testing.T) {
	for _, op := range []byte{0, 1, 2, 3, 4, 6, 7} { // all but the invalidation, which needs a bound window
		synctest.Test(t, func(t *testing.T) {
			p := newProvider(t, nil)
			p.postRecv(1)
			p.tape = tape{0, 0, 0, op}
			check(t, p.postSend(0))
			time.Sleep(time.Millisecond)
			done, _ := abi.Read[abi.Completion](p.rings[0][abi.Len[abi.RingHeader]():])
			if abi.HeaderOf(p.rings[0]).Producer == 0 || done.Status != 0 {
				t.Errorf("request %d gives %+v", op, done)
			}
		})
	}
}

// A device that closes lists its queue pairs and then stops them, while a program's exit destroys them.
func TestADestroyedQueuePairLeavesItsRingsAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProvider(t, nil)
		listed := p.device.Engine.Owners()
		for _, q := range p.qps {
			result[abi.Destroyed](p, verb(abi.CmdDestroyQP, true, q.Handle))
		}
		for _, q := range listed {
			q.Stop()
		}
		if n := abi.HeaderOf(p.rings[0]).Producer; len(listed) < len(p.qps) || n != 0 {
			t.Errorf("%d queue pairs were stopped, and gave %d completions", len(listed), n)
		}
	})
}
