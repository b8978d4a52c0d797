package qp

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp/internal/protocol"
)

// A flow is one direction of a connection: an application that posts random
// requests, and a plain model of what they must do.
type flow struct {
	world    *world
	from, to *simDriver
	reverse  *flow
	inbox    *mailbox // at the responder
	attr     Attr     // of the requester
	psn      packet.PSN
	mtu      int

	// What to post.
	mix                 []Opcode
	total, longest      int
	signalled, mischief float64
	lateness            time.Duration // of receives
	waiting             bool          // for room in the send queue
	packets             protocol.Seq
	bound               []packet.RKey

	// The target, with a guard at each end, and what it should hold.
	target, model []byte
	region        *mr.Region
	window        mr.Remote
	windows       []*mr.Window
	changes       uint64 // that its owner is told of
	targetGone    bool
	frozen        bool // the peer can no longer change it
	revoked       []*localBuffer
	detached      bool // the responder has let go of its program
	closed        bool // and has then ended the connection

	jobs                          []*job
	executed, received, completed int    // how far each has come in jobs
	status                        Status // of the first that failed
	ledger
}

// A ledger is what the wire shows of the retry budget since the last progress.
type ledger struct {
	blind      bool  // encryption hides the packets
	sent       []int // how often each packet was sent or asked for
	unacked    protocol.Seq
	progressAt time.Duration
	gaps, rnrs int // responses that told of a gap, or of no receive
	unread     struct{ gaps, rnrs int }
}

func (f *flow) openWindow() {
	const rights = mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic | mr.FlushGlobal
	if f.targetGone {
		f.window.Key = packet.RKeyFromUint32(f.window.Key.Uint32() + 1)
		return
	}
	window := result(f.to.host.pd.NewWindow(mr.Type2))
	binding := window.Binding(f.region.Span(0, f.region.Len()), rights)
	succeed(f.to.q.dma.Bind(&binding))
	f.window, f.windows = binding.Remote(), append(f.windows, window)
}

func (f *flow) revokeTarget() {
	f.world.log("revoke the target of qp=%v", f.from.q.QPN())
	for _, window := range f.windows {
		succeed(window.Destroy())
	}
	if f.world.chance(0.5) {
		succeed(f.region.Revoke())
	} else {
		succeed(f.region.Deregister())
	}
	f.targetGone, f.frozen = true, true
}

// detach does to the responder what closing a Conn does while its peer is silent.
func (f *flow) detach() {
	w := f.world
	w.log("detach qp=%v", f.to.q.QPN())
	f.detached = true
	(*owner)(f.to.q).Detach()
	f.checkResponder()
	f.frozen = true
	copy(f.target, w.noise(len(f.target))) // the program has its memory back
	copy(f.model, f.target)
	f.inbox.post = func(...RecvWR) (int, error) { return 0, ErrQueueFull }
	w.after(w.upTo(100*w.weather.delay), func() {
		f.closed = true
		f.to.q.Fail(nil)
		f.from.q.Fail(nil)
	})
}

func (f *flow) noteRequest(p *packet.Packet) {
	f.renumber()
	s, n := p.PSN.Sub(f.psn), 1
	if p.Opcode == packet.RCReadRequest {
		n = max(1, (int(p.RETH.Length)+packing.Skew(p, f.mtu)+f.mtu-1)/f.mtu)
	}
	for i := max(s, 0); i < s+n; i++ {
		for len(f.sent) <= i {
			f.sent = append(f.sent, 0)
		}
		f.sent[i]++
	}
}

func (f *flow) noteResponse(p *packet.Packet) {
	switch s := protocol.Seq(p.PSN.Sub(f.psn)); {
	case s+1 == f.unacked && p.Opcode == packet.RCAcknowledge && len(p.Payload) > 0: // it lists packets beyond a gap
		f.unread.gaps++
	case s < f.unacked:
	case p.Opcode == packet.RCAcknowledge && p.AETH.Syndrome.IsRNR():
		f.unread.rnrs++
	default:
		f.unread.gaps++
	}
}

// checkResponder runs the model as far as the responder claims to be, and compares.
func (f *flow) checkResponder() {
	f.renumber()
	_, reached := f.to.q.m.Responder.Expected()
	for ; f.executed < len(f.jobs); f.executed++ {
		j := f.jobs[f.executed]
		if j.end > reached {
			if j.first < reached && j.changesTarget() && !f.frozen {
				f.execute(j, f.placedOf(j, int(reached-j.first)*f.mtu-j.skew))
			}
			break
		}
		f.execute(j, j.length)
		if j.executed = true; j.changesTarget() {
			f.changes += uint64((j.length + f.mtu - 1) / f.mtu)
		}
	}
	if reached > f.packets || !bytes.Equal(f.target, f.model) {
		violate("the target of QP %v differs from the model after %d requests", f.from.q.QPN(), f.executed)
	}
	for _, c := range drainCQ(f.to.q.cfg.RecvCQ) {
		f.world.log("recv   qp=%v id=%d %v length=%d", c.QPN, c.ID, c.Status, c.Len)
		f.checkReceive(c, f.inbox.take(c.ID))
	}
	f.inbox.refill()
}

// placedOf returns how many of the n bytes that have come of j must be in place. A queue pair that
// fails may not have stored the last batch of a message that will never be complete.
func (f *flow) placedOf(j *job, n int) int {
	for f.to.q.State() == Err && !bytes.Equal(f.target[guardLen+j.offset:][:n], j.data[:n]) {
		n = max(0, n-f.mtu)
	}
	return n
}

// execute applies the first n bytes of j to the model.
func (f *flow) execute(j *job, n int) {
	if j.mustFail != Success {
		violate("request %d was executed, but deserves %v", j.ID, j.mustFail)
	}
	at, order := f.model[guardLen+j.offset:][:n], binary.NativeEndian
	switch j.Op {
	case Write, WriteImm, AtomicWrite:
		copy(at, j.data)
	case Read:
		j.want = bytes.Clone(at)
	case FetchAdd:
		j.want = bytes.Clone(at)
		order.PutUint64(at, order.Uint64(at)+j.Add)
	case CompareSwap:
		if j.want = bytes.Clone(at); order.Uint64(at) == j.Compare {
			order.PutUint64(at, j.Swap)
		}
	}
}

func drainCQ(cq *CQ) (all []Completion) {
	var buf [8]Completion
	for {
		n := result(cq.Poll(buf[:]))
		if all = append(all, buf[:n]...); n == 0 {
			return all
		}
	}
}

func (f *flow) checkReceive(got Completion, buffer *localBuffer) {
	if got.Status != Success {
		if f.to.q.State() != Err && !f.detached {
			violate("a receive failed with %v on a live QP", got.Err)
		}
		return
	}
	i := slices.IndexFunc(f.jobs[f.received:f.executed], (*job).takesReceive)
	if i < 0 {
		violate("receive %d completed without a message", got.ID)
	}
	j := f.jobs[f.received+i]
	f.received += i + 1
	want, data := Completion{ID: got.ID, QPN: f.to.q.QPN(), Op: CompletedRecv, Len: j.length, SrcQP: f.from.q.QPN()}, j.data
	switch j.Op {
	case WriteImm:
		want.Op, want.Flags, want.Imm, data = CompletedRecvWriteImm, WithImm, j.Imm, nil
	case SendImm:
		want.Flags, want.Imm = WithImm, j.Imm
	case SendInvalidate:
		want.Flags, want.Invalidated = WithInvalidate, j.Invalidate
		if f.to.q.dma.Invalidate(j.Invalidate) == nil {
			violate("request %d left its key valid", j.ID)
		}
	}
	if got != want || !buffer.holds(data) {
		violate("request %d was received as %+v, want %+v; right bytes: %v", j.ID, got, want, buffer.holds(data))
	}
}

// checkRequester compares the send completions with the model.
func (f *flow) checkRequester() {
	w, q := f.world, f.from.q
	f.renumber()
	for _, c := range drainCQ(q.cfg.SendCQ) {
		w.log("done   qp=%v id=%d %v", c.QPN, c.ID, c.Status)
		if int(c.ID) < f.completed {
			violate("request %d completed twice or out of order", c.ID)
		}
		for _, j := range f.jobs[f.completed:c.ID] {
			if j.Flags&Signaled != 0 {
				violate("request %d has no completion", j.ID)
			}
			f.checkSuccess(j)
		}
		j := f.jobs[c.ID]
		f.completed = int(c.ID) + 1
		if c.Status != Success {
			f.checkFailure(j, c)
			continue
		}
		f.checkSuccess(j)
		if j.Flags&Signaled == 0 || c.Op != opcodes[j.Op].completion || c.Len != j.length {
			violate("request %d (%v, %v) completed as %+v", j.ID, j.Op, j.Flags, c)
		}
	}
	if unacked, _ := q.m.Requester.Span(); unacked != f.unacked {
		f.unacked, f.progressAt, f.gaps, f.rnrs = unacked, w.now, 0, 0
	}
	q.inbox = q.slot.Take(q.inbox)
	if len(q.inbox) == 0 {
		f.gaps, f.rnrs = f.gaps+f.unread.gaps, f.rnrs+f.unread.rnrs
		f.unread.gaps, f.unread.rnrs = 0, 0
	}
	if f.waiting && len(f.jobs) < f.total && q.sq.free() > 0 {
		f.post()
	}
}

func (f *flow) checkSuccess(j *job) {
	switch {
	case f.status != Success:
		violate("request %d succeeded after a failure", j.ID)
	case !j.executed && j.end > j.first:
		violate("request %d succeeded before the peer had executed it", j.ID)
	case j.local != nil && !j.local.holds(j.want):
		violate("request %d (%v) has the wrong bytes in its local buffer", j.ID, j.Op)
	}
}

func (f *flow) checkFailure(j *job, c Completion) {
	if !f.mayFail(j, c.Status) {
		violate("request %d (%v) failed without cause: %v", j.ID, j.Op, c.Err)
	}
	if !c.Err.(*Error).Sent && j.end > j.first && len(f.sent) > int(j.first) { //nolint:errorlint // as documented
		violate("request %d was sent, but its error says not", j.ID)
	}
	if f.status == Success {
		f.status = c.Status
	}
}

func (f *flow) mayFail(j *job, status Status) bool {
	switch {
	case f.status != Success:
		return status == Flushed
	case status == Flushed && (f.closed || f.reverse.closed || f.detached && f.reverse.detached):
		return true
	case status == Flushed: // its queue pair refused a request from the other side
		return f.reverse.targetGone || slices.ContainsFunc(f.reverse.jobs, func(j *job) bool { return j.mustFail != Success })
	case status == RetryExceeded && f.blind:
		return true // unless the network is calm, which is checked at the end
	case status == RetryExceeded:
		timeouts := int((f.world.now - f.progressAt) / *f.attr.Timeout)
		tries := slices.Max(f.sent[j.first:min(int(j.end), len(f.sent))])
		return tries > *f.attr.Retries && timeouts+f.gaps+f.unread.gaps+f.rnrs+f.unread.rnrs > *f.attr.Retries
	case status == RNRRetryExceeded:
		return (j.takesReceive() || f.detached) && *f.attr.RNRRetries != RNRForever && (f.blind || f.rnrs+f.unread.rnrs > *f.attr.RNRRetries)
	case f.targetGone && (status == RemoteAccessError && opcodes[j.Op].remote || status == RemoteInvalidRequest && j.Op == SendInvalidate):
		return true
	}
	return status == j.mustFail || status == j.mayFail
}

// checkEnd runs when nothing is left to happen.
func (f *flow) checkEnd() {
	qpn := f.from.q.QPN()
	if f.completed < f.total {
		violate("QP %v hangs with %d of %d requests completed", qpn, f.completed, f.total)
	}
	if slices.ContainsFunc(f.jobs[f.received:f.executed], (*job).takesReceive) {
		violate("a message from QP %v was executed but not received", qpn)
	}
	if box := f.inbox; !box.shared && f.to.q.State() == Err && box.oldest < len(box.buffers) {
		violate("receive %d of QP %v was not flushed", box.oldest, f.to.q.QPN())
	}
	if f.changes > 0 && !f.frozen && f.executed == f.total {
		if got := result(f.region.WaitWrite(context.Background(), 0)); got != f.changes {
			violate("the target of QP %v counts %d changes, want %d", qpn, got, f.changes)
		}
	}
	for _, b := range f.revoked {
		if !b.holds(nil) {
			violate("a buffer of QP %v changed after it was deregistered", qpn)
		}
	}
}
