package qp

import (
	"bytes"
	"errors"
	"slices"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// A job is a send request, and what the model knows of it.
type job struct {
	SendWR
	local          *localBuffer
	data           []byte // to be sent
	offset, length int    // in the target
	first, end     protocol.Seq
	skew           int
	want           []byte // the result, once executed
	executed       bool

	mustFail, mayFail Status
}

func (j *job) takesReceive() bool {
	return j.Op == Send || j.Op == SendImm || j.Op == SendInvalidate || j.Op == WriteImm
}

func (j *job) changesTarget() bool { return j.Op == Write || j.Op == WriteImm || j.Op.isAtomic() }

var simOpcodes = []Opcode{
	Write, Write, WriteImm, Send, Send, SendImm, SendInvalidate, Read, Read, Read,
	CompareSwap, FetchAdd, AtomicWrite, Flush, BindWindow, LocalInvalidate,
}

// invent makes the flow's next request.
func (f *flow) invent() *job {
	w := f.world
	j := &job{SendWR: SendWR{ID: uint64(len(f.jobs)), Op: oneOf(w, f.mix...), Imm: w.rand.Uint32()}}
	if j.Op == LocalInvalidate && len(f.bound) == 0 {
		j.Op = BindWindow
	}
	f.chooseRange(j)
	f.chooseOperands(j)
	f.chooseFlags(j)
	if w.chance(f.mischief) {
		f.spoil(j)
	}
	f.number(j)
	return j
}

// number gives j the next packet numbers.
func (f *flow) number(j *job) {
	j.first, j.end = f.packets, f.packets
	switch class := opcodes[j.Op].kind; {
	case class == protocol.SendOrWrite || j.Op == Read:
		j.end += protocol.Seq(max(1, (j.length+j.skew+f.mtu-1)/f.mtu))
	case class == protocol.ReadOrAtomic:
		j.end++
	}
	f.packets = j.end
}

// renumber takes the skews of the outstanding requests, which the requester is free to choose.
func (f *flow) renumber() {
	q := f.from.q
	head := int(q.m.Requester.Head())
	for i, j := range f.jobs[head:] {
		if i == 0 {
			f.packets = j.first
		}
		j.skew = int(q.sq.at(uint64(head + i)).Skew)
		if f.number(j); j.skew != 0 && (!q.m.Packs() || j.length <= f.mtu && !q.set.CutsShort) {
			violate("request %d has a skew of %d", j.ID, j.skew)
		}
	}
}

func (f *flow) chooseRange(j *job) {
	w := f.world
	switch {
	case opcodes[j.Op].kind == protocol.Local:
		return
	case j.Op.isAtomic():
		j.offset, j.length = wordSize*w.rand.IntN(4), wordSize
	default:
		edge := f.mtu*w.rand.IntN(4) + w.rand.IntN(3) - 1
		j.length = min(f.longest, max(0, oneOf(w, edge, w.rand.IntN(64), w.rand.IntN(f.longest+1), f.longest)))
		j.offset = w.rand.IntN(len(f.model) - 2*guardLen - j.length + 1)
	}
	if j.Op != Flush {
		j.local = f.from.host.newBuffer(j.length)
		j.SGL, j.data = j.local.sgl, j.local.contents()
	}
	j.Remote = oneOf(w, f.region.Remote(), f.window).Slice(uint64(j.offset), uint64(j.length))
}

func (f *flow) chooseOperands(j *job) {
	w := f.world
	switch j.Op {
	case CompareSwap:
		j.Compare, j.Swap = w.rand.Uint64N(2), w.rand.Uint64N(2)
	case FetchAdd:
		j.Add = oneOf(w, 1, w.rand.Uint64())
	case SendInvalidate:
		j.Invalidate = f.window.Key
		f.openWindow()
	case BindWindow:
		host := f.from.host
		region := result(host.pd.Register(make([]byte, 1), mr.Config{Access: mr.WindowBind}))
		j.Bind = new(result(host.pd.NewWindow(mr.Type2)).Binding(region.Span(0, 1), mr.RemoteRead))
		f.bound = append(f.bound, j.Bind.Remote().Key)
	case LocalInvalidate:
		j.Invalidate, f.bound = f.bound[0], f.bound[1:]
	}
}

func (f *flow) chooseFlags(j *job) {
	w := f.world
	// A repeated READ reads again, so only a fence keeps later requests out of its result.
	endangers := func(read *job) bool {
		return read.Op == Read && (j.Op == SendInvalidate && read.Remote.Key == j.Invalidate ||
			j.changesTarget() && j.offset < read.offset+read.length && read.offset < j.offset+j.length)
	}
	if w.chance(0.05) || slices.ContainsFunc(f.jobs[f.completed:], endangers) {
		j.Flags |= Fence
	}
	if w.chance(f.signalled) || len(f.jobs) == f.total-1 {
		j.Flags |= Signaled
	}
	if opcodes[j.Op].kind == protocol.SendOrWrite && j.length <= f.from.q.cfg.MaxInline && w.chance(0.3) {
		j.Flags |= Inline
	}
}

// spoil arranges for j to fail, or to be at risk.
func (f *flow) spoil(j *job) {
	w := f.world
	remote := opcodes[j.Op].remote && j.length > 0
	switch kind := w.rand.IntN(4); {
	case kind == 0 && remote:
		j.Remote.Key, j.mustFail = packet.RKeyFromUint32(j.Remote.Key.Uint32()^1), RemoteAccessError
	case kind == 1 && remote:
		j.Remote.Addr, j.mustFail = f.region.Remote().Addr+uint64(f.region.Len()-j.length+wordSize), RemoteAccessError
	case kind == 2 && j.Op == Send:
		j.length, j.Flags, j.mustFail = f.longest+1, j.Flags&^Inline, RemoteInvalidRequest
		j.local = f.from.host.newBuffer(j.length)
		j.SGL = j.local.sgl
	case kind == 3 && j.local != nil:
		j.mayFail = LocalProtectionError
		w.after(w.upTo(4*w.weather.delay), func() {
			j.local.deregister()
			f.revoked = append(f.revoked, &localBuffer{memory: j.local.memory, before: bytes.Clone(j.local.memory)})
		})
	}
}

// post posts a few more requests, if there is room, and comes back for the rest.
func (f *flow) post() {
	w, q := f.world, f.from.q
	var batch []SendWR
	for range min(oneOf(w, 1, 3, 50), f.total-len(f.jobs), q.sq.free()) {
		j := f.invent()
		if j.local != nil && j.mayFail == Success && w.chance(0.3) {
			j.local.useSlices(w)
		}
		w.log("post   qp=%v id=%d %v %v length=%d psn=%v", q.QPN(), j.ID, j.Op, j.Flags, j.length, f.psn.Add(int(j.first)))
		f.jobs, batch = append(f.jobs, j), append(batch, j.SendWR)
		if j.takesReceive() {
			w.after(w.upTo(oneOf(w, 0, 0, f.lateness)), f.inbox.add)
		}
	}
	result(q.PostSend(batch...))
	f.renumber()
	if w.chance(w.waiting) { // as by Do
		q.task.Called(0, true)
		q.task.Await(nil, nil, nil) // which finds the reader busy, and tells it
	}
	if f.waiting = len(batch) == 0; !f.waiting {
		w.after(w.upTo(oneOf(w, 0, time.Microsecond, 3*w.weather.delay)), f.post)
	}
}

// A mailbox keeps a receive queue supplied: one receive for each message.
type mailbox struct {
	host    *simHost
	post    func(...RecvWR) (int, error)
	size    int
	owed    int
	buffers []*localBuffer // by ID; nil once completed
	next    *localBuffer   // waits for room in the queue
	oldest  int
	shared  bool
}

func (b *mailbox) add() {
	b.owed++
	b.refill()
}

func (b *mailbox) refill() {
	for ; b.owed > 0; b.owed-- {
		if b.next == nil {
			b.next = b.host.newBuffer(b.size)
		}
		_, err := b.post(RecvWR{ID: uint64(len(b.buffers)), SGL: b.next.sgl})
		if errors.Is(err, ErrQueueFull) {
			return
		}
		succeed(err)
		b.buffers, b.next = append(b.buffers, b.next), nil
	}
}

// take returns the buffer of a receive that has completed.
func (b *mailbox) take(id uint64) *localBuffer {
	buffer := b.buffers[id]
	if buffer == nil || !b.shared && int(id) != b.oldest {
		violate("receive %d completed twice or out of order", id)
	}
	b.buffers[id] = nil
	b.oldest++
	return buffer
}
