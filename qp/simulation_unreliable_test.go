package qp

import (
	"slices"

	"github.com/goroce/roce/internal/path"
)

// An unreliableFlow sends numbered messages on UC or UD. Any may be lost, but each that arrives is whole.
type unreliableFlow struct {
	typ      Type
	from, to *simDriver
	messages [][]byte
	arrived  []int // how often each has
	buffers  []*localBuffer
	room     int // in each of those, for a message
}

func (s *simulation) connectUnreliably(a, b *simHost) {
	const most = 20
	w, mtu := s.world, path.MinMTU<<s.rand.IntN(5)
	f := &unreliableFlow{typ: oneOf(w, UC, UD), room: min(s.longest, 10_000)}
	f.from = a.newDriver(Config{Type: f.typ, SendCQ: a.newCQ(most), SendDepth: most})
	f.to = b.newDriver(Config{Type: f.typ, SendCQ: b.newCQ(2 * most), RecvDepth: 2 * most})
	var to *AddressHandle
	longest, header := f.room, 0
	if f.typ == UD { // some datagrams are too long for their receive
		f.room, longest, header = mtu/2, mtu, GRHLen
		succeed(f.from.q.Connect(Endpoint{}, Attr{}))
		succeed(f.to.q.Connect(Endpoint{}, Attr{}))
		to = result(f.from.q.NewAddressHandle(Destination{Addr: b.addr, QPN: f.to.q.QPN()}))
	} else {
		succeed(f.from.q.Connect(f.to.q.Endpoint(), Attr{MTU: mtu}))
		succeed(f.to.q.Connect(f.from.q.Endpoint(), Attr{MTU: mtu}))
	}
	for id := range uint64(2 * most) { // enough for the copies too
		f.buffers = append(f.buffers, b.newBuffer(header+f.room))
		result(f.to.q.PostRecv(RecvWR{ID: id, SGL: f.buffers[id].sgl}))
	}
	for n := w.rand.IntN(most); len(f.messages) < n; {
		var list []SendWR
		for range min(oneOf(w, 1, 5), n-len(f.messages)) {
			buffer := a.newBuffer(w.rand.IntN(longest + 1))
			list = append(list, SendWR{Op: SendImm, Imm: uint32(len(f.messages)), SGL: buffer.sgl, To: to})
			f.messages = append(f.messages, buffer.contents())
		}
		w.after(w.upTo(10*w.weather.delay), func() { result(f.from.q.PostSend(list...)) })
	}
	f.arrived = make([]int, len(f.messages))
	f.to.afterStep = func() {
		for _, c := range drainCQ(f.to.q.cfg.RecvCQ) {
			if c.Status != Success || !slices.Equal(f.buffers[c.ID].contents()[header:c.Len], f.messages[c.Imm]) {
				violate("%v message %d has arrived as %+v, or with other bytes", f.typ, c.Imm, c)
			}
			f.arrived[c.Imm]++
		}
	}
	s.unreliable = append(s.unreliable, f)
}

func (f *unreliableFlow) checkEnd(lossless bool) {
	if failed := drainCQ(f.from.q.cfg.SendCQ); len(failed) > 0 {
		violate("a %v send has failed: %v", f.typ, failed[0].Err)
	}
	for i, n := range f.arrived {
		if lossless && len(f.messages[i]) <= f.room && n != 1 {
			violate("%v message %d has arrived %d times on a calm network", f.typ, i, n)
		}
	}
}
