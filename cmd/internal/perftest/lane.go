package perftest

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

// A lane is a queue pair with its buffers. Its messages are numbered from 0, and the numbers carry on from
// one size to the next.
type lane struct {
	*layout
	index   uint64
	qp      *qp.QP
	to      *qp.AddressHandle // for UD
	exposed *mr.Region        // our memory that the peer's requests access
	remote  mr.Remote         // the peer's memory that our requests access
	recvBuf []byte            // takes the data of receives, READs and atomics
	locked  *mr.Region        // the receive buffer behind a lock, or nil; see lockedBuffer

	// The requests of the current size.
	size                int
	signalEvery         uint64
	posted, done, limit uint64
	wr                  [1]qp.SendWR
	sgl                 [2]mr.Span
	list                []qp.SendWR // copies of wr, if several are posted at once
	spans               []mr.Span   // the buffers of the requests in list

	// Only the goroutine that receives touches these.
	recvList []qp.RecvWR
	received uint64
	answered uint64 // messages that a ping-pong has dealt with
	writes   uint64 // the count that WaitWrite last gave
}

// A layout is what the lanes of a side have in common.
type layout struct {
	op       qp.Opcode
	verify   bool
	reliable bool
	marked   bool   // a message's last byte is its round's number, as in write_lat
	pattern  []byte // the source of all data; never written again
	header   int    // the bytes that precede a message in a receive buffer
	slotSize int
	slots    uint64 // how many messages a buffer holds side by side; 1 unless they are checked
	depth    uint64 // of the send queue
	receives int    // that are kept posted

	inline                 int
	postList, recvPostList uint64
	srq                    *qp.SRQ // or nil
	pacer                  *pacer  // or nil
}

// A request's ID, which its completion repeats, has the lane's index in the bits from laneShift up. The bits
// below hold the number of requests that the lane had posted, including that one.
const (
	laneShift = 48
	countMask = 1<<laneShift - 1
)

func (s *Side) newLayout() *layout {
	const receiveDepth, verifyMemory = 512, 64 << 20
	c, largest := s.Config, s.sizes[len(s.sizes)-1]
	y := &layout{
		op: c.opcode(), verify: c.Verify, reliable: c.Type == qp.RC, marked: c.Test == WriteLat && c.pingPong() && !c.WithImm,
		pattern: make([]byte, max(largest+shifts, s.pageSize)), slots: 1, depth: uint64(c.Depth), inline: c.Inline,
	}
	_, _ = rand.NewChaCha8([32]byte{}).Read(y.pattern) // never fails
	for at := 0; len(c.Payload) > 0 && at < len(y.pattern); {
		at += copy(y.pattern[at:], c.Payload)
	}
	if c.Type == qp.UD {
		y.header = qp.GRHLen
	}
	y.slotSize = y.header + largest
	if (c.Test.sends() || y.op == qp.WriteImm) && (!s.isClient || c.symmetric()) {
		limits := s.dev.Info().Limits
		if y.receives = min(cmp.Or(c.RecvDepth, max(receiveDepth, c.Depth)), limits.CQSize/c.QueuePairs); c.SRQ {
			y.receives = min(y.receives, limits.QueueDepth/c.QueuePairs)
		}
	}
	if c.Verify && !y.marked {
		y.slots = uint64(min(max(verifyMemory/c.QueuePairs/y.slotSize, 2), receiveDepth))
		// A WRITE lands before it takes its receive, so one slot has to be spare.
		y.receives = min(y.receives, int(y.slots)-1)
		if c.Test.isReadOrAtomic() {
			y.depth = min(y.depth, y.slots)
		}
	}
	y.postList, y.recvPostList = min(uint64(max(c.PostList, 1)), y.depth), uint64(max(min(c.RecvPostList, y.receives), 1))
	return y
}

// opcode returns the requests' operation. A message that the peer is to check
// carries its number as an immediate.
func (c Config) opcode() qp.Opcode {
	switch {
	case c.Test.sends() && (c.Verify || c.WithImm):
		return qp.SendImm
	case c.Test.sends():
		return qp.Send
	case c.Test.writes() && (c.Verify && !c.pingPong() || c.WithImm):
		return qp.WriteImm
	case c.Test.writes():
		return qp.Write
	case c.Test.Atomic() && c.CompareSwap:
		return qp.CompareSwap
	case c.Test.Atomic():
		return qp.FetchAdd
	}
	return qp.Read
}

// build makes the queue pairs, with their receives posted.
func (s *Side) build(ctx context.Context) error {
	source, err := s.source(ctx)
	if err != nil {
		return err
	}
	y, pd, n := s.newLayout(), s.dev.NewPD(), s.Config.QueuePairs
	if err := s.makeCQs(n*int(y.depth), n*y.receives); err != nil {
		return err
	}
	if s.Config.SRQ && y.receives > 0 {
		if y.srq, err = s.dev.NewSRQ(pd, qp.SRQConfig{Depth: n * y.receives}); err != nil {
			return err
		}
	}
	switch group := cmp.Or(s.Config.Group, defaultGroup(source.Addr())); {
	case !s.Config.Multicast:
	case !s.isClient:
		s.group = group
	case s.Config.symmetric():
		s.group = group.Next() // in one group, each end would receive its own datagrams
	}
	for index := range uint64(n) {
		l := &lane{layout: y, index: index, recvList: make([]qp.RecvWR, y.recvPostList)}
		if err := s.equip(l, pd); err != nil {
			return err
		}
		local := l.qp.Endpoint()
		local.Addr = source
		s.lanes, s.Local = append(s.lanes, l), append(s.Local, local)
	}
	if s.awaitsNames() {
		return nil
	}
	return s.postFirstReceives()
}

func (s *Side) postFirstReceives() (err error) {
	for _, l := range s.lanes {
		for n := 0; n < l.receives && err == nil; n++ {
			err = l.postReceives(l.receive(uint64(n), nil))
		}
	}
	return err
}

// makeCQs creates the completion queues. Receives get a CQ of their own if a separate goroutine handles them.
func (s *Side) makeCQs(sends, receives int) (err error) {
	if receives == 0 || s.Config.pingPong() {
		s.sendCQ, err = s.dev.NewCQ(sends + receives)
		return err
	}
	if s.sendCQ, err = s.dev.NewCQ(sends); err == nil {
		s.recvCQ, err = s.dev.NewCQ(receives)
	}
	return err
}

func (s *Side) equip(l *lane, pd *mr.PD) (err error) {
	test, room := s.Config.Test, int(l.slots)*l.slotSize
	exposed, access := l.pattern, mr.RemoteRead
	if test.writes() {
		exposed, access = make([]byte, max(room, s.pageSize)), mr.LocalWrite|mr.RemoteWrite
	} else {
		l.recvBuf = make([]byte, room)
	}
	if test.Atomic() {
		exposed, access = make([]byte, s.pageSize), mr.LocalWrite|mr.RemoteAtomic
	}
	if l.exposed, err = pd.Register(exposed, mr.Config{Access: access}); err != nil {
		return err
	}
	if l.srq != nil && l.recvBuf != nil && s.Config.QueuePairs > 1 {
		if l.locked, err = pd.RegisterStore(&lockedBuffer{buf: l.recvBuf}, room, mr.Config{Access: mr.LocalWrite}); err != nil {
			return err
		}
	}
	l.qp, err = s.dev.NewQP(pd, qp.Config{
		Type: s.Config.Type, SendCQ: s.sendCQ, RecvCQ: s.recvCQ, SRQ: l.srq, SendDepth: int(l.depth), RecvDepth: max(l.receives, 1),
	})
	if err == nil {
		err = l.qp.Modify(qp.Init, qp.Attr{})
	}
	return err
}

// slotOffset returns where message n lies in a buffer.
func (y *layout) slotOffset(n uint64) int {
	if y.slots == 1 {
		return 0
	}
	return int(n%y.slots) * y.slotSize
}

// slot returns the part of the receive buffer that takes message n.
func (l *lane) slot(n uint64) []byte { return l.recvBuf[l.slotOffset(n):][:l.slotSize] }

// receive returns the nth receive.
func (l *lane) receive(n uint64, span []mr.Span) qp.RecvWR {
	if l.locked != nil {
		span = append(span, l.locked.Span(0, l.slotSize))
	} else if l.recvBuf != nil {
		span = append(span, mr.Bytes(l.slot(n)))
	}
	return qp.RecvWR{ID: l.index << laneShift, SGL: span}
}

func (l *lane) postReceives(wrs ...qp.RecvWR) (err error) {
	if l.srq != nil {
		_, err = l.srq.PostRecv(wrs...)
	} else {
		_, err = l.qp.PostRecv(wrs...)
	}
	return err
}

// accept handles a receive's completion. After every recvPostList completions, it posts as many new receives.
func (l *lane) accept(c *qp.Completion) error {
	if l.verify {
		if err := l.checkReceived(c); err != nil {
			return err
		}
	}
	if l.received++; l.received%l.recvPostList != 0 {
		return nil
	}
	for i := range l.recvList {
		l.recvList[i] = l.receive(l.received+uint64(l.receives+i)-l.recvPostList, l.recvList[i].SGL[:0])
	}
	return l.postReceives(l.recvList...)
}

// begin readies l for count requests of size bytes, of which one in signalEvery is signalled. It lowers
// signalEvery if need be, so that a completion always comes to make room for the next list of requests.
func (l *lane) begin(size int, count, signalEvery uint64) {
	l.size, l.limit, l.signalEvery = size, l.posted+count, max(min(signalEvery, l.depth-l.postList+1), 1)
	l.wr[0] = qp.SendWR{Op: l.op, SGL: l.sgl[:1], Remote: l.remote, To: l.to, Add: 1}
	l.aim(l.posted)
}

// aim points the request at the memory of message n.
func (l *lane) aim(n uint64) {
	wr := &l.wr[0]
	switch l.op {
	case qp.Read:
		wr.Remote.Addr = l.remote.Addr + uint64(l.shift(n))
		fallthrough
	case qp.FetchAdd, qp.CompareSwap:
		l.sgl[0] = mr.Bytes(l.slot(n)[:l.size])
	default:
		l.sgl[0] = mr.Bytes(l.message(n, l.size))
		wr.Remote.Addr, wr.Imm = l.remote.Addr+uint64(l.slotOffset(n)), uint32(n)
	}
}

// compose makes wr the next request. The last one always asks for a completion.
func (l *lane) compose() {
	wr := &l.wr[0]
	if l.verify && !l.marked {
		l.aim(l.posted)
	}
	wr.Compare, wr.Swap = l.posted, l.posted+1
	l.posted++
	wr.ID, wr.Flags = l.index<<laneShift|l.posted, 0
	if l.posted%l.signalEvery == 0 || l.posted == l.limit {
		wr.Flags = qp.Signaled
	}
	if l.size <= l.inline && l.op != qp.Read && l.op != qp.FetchAdd && l.op != qp.CompareSwap {
		wr.Flags |= qp.Inline
	}
}

// post posts the next n requests in one call.
func (l *lane) post(n uint64) error {
	list := l.wr[:]
	if l.compose(); n > 1 {
		l.list, l.spans = slices.Grow(l.list[:0], int(n))[:n], slices.Grow(l.spans[:0], int(n))[:n]
		for i := range l.list {
			if i > 0 {
				l.compose()
			}
			l.list[i], l.spans[i] = l.wr[0], l.sgl[0]
			l.list[i].SGL = l.spans[i : i+1]
		}
		list = l.list
	}
	_, err := l.qp.PostSend(list...)
	return err
}

// fill posts requests until the queue is full, or the rate's limit is reached.
func (l *lane) fill() error {
	for {
		n := min(l.postList, l.limit-l.posted)
		if n == 0 || l.posted+n > l.done+l.depth || l.pacer != nil && !l.pacer.take(n) {
			return nil
		}
		if err := l.post(n); err != nil {
			return err
		}
	}
}

// retire handles a request's completion, and returns how many requests it stands for.
func (l *lane) retire(c *qp.Completion) (uint64, error) {
	first, end := l.done, c.ID&countMask
	l.done = end
	for n := first; l.verify && n < end; n++ {
		if err := l.checkFetched(n); err != nil {
			return 0, err
		}
	}
	return end - first, nil
}
