package path

import (
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
)

// A writer is a [Writer] that puts one flow's packets in as few sends as their sizes allow: the datagrams of
// one must have one size, except that the last may be shorter. It holds a buffer only within a step.
type writer struct {
	flow     *Flow
	envelope link.Envelope
	batch    *link.Batch // whose length and segment size are set as it is sent
	mayHold  bool        // this step's short batches go to the outbox
	sent     bool        // this step has had packets
	apart    bool        // see [Writer]

	full, widest int // see [Flow.Pack]

	tail
	before tail // the latest Append
}

// A tail is where a batch ends.
type tail struct {
	datagram, packet, end int // offsets: of the last datagram, and of the last packet in that
	segment               int
	datagrams, packets    int
	open                  bool // the last datagram may take more packets, and padding
}

func (w *writer) Append(n, most int) []byte {
	if w.full = min(max(w.full, n), w.widest); n <= w.Spare() {
		return w.join(n)
	}
	if w.batch == nil {
		w.batch = link.NewBatch(link.MaxBytes)
		w.batch.Envelope, w.batch.Buf = w.envelope, w.batch.Buf[:link.MaxBytes]
	} else if !w.endDatagram(n) {
		w.send()
	}
	if w.before = w.tail; w.datagrams == 0 {
		w.segment = n
	}
	if n < w.segment {
		most = 1
	} else if most > 1 {
		most = min(most, w.flow.device.segments(n)-w.datagrams)
	}
	w.end += most * n
	w.datagram, w.packet = w.end-n, w.end-n
	w.datagrams, w.packets, w.open = w.datagrams+most, w.packets+most, w.full > 0 && !w.apart
	return w.batch.Buf[w.before.end:w.end]
}

func (w *writer) Apart(on bool) { w.apart = on }

func (w *writer) Spare() int {
	size := w.segment
	switch {
	case !w.open || w.apart:
		return 0
	case w.datagrams == 1:
		size = max(size, w.full)
	}
	return w.datagram + size - w.end + packing.ICRCLen
}

// join adds a packet to the last datagram.
func (w *writer) join(n int) []byte {
	w.before = w.tail
	packing.MarkFollowed(w.Last())
	w.packet = w.end - packing.ICRCLen
	w.end, w.packets = w.packet+n, w.packets+1
	if w.datagrams == 1 {
		w.segment = w.end
	}
	return w.Last()
}

// endDatagram reports whether the batch can go on with a datagram that begins with n bytes. It pads the last
// one if that is what it takes.
func (w *writer) endDatagram(n int) bool {
	used, size := w.end-w.datagram, w.segment
	if w.datagrams == 1 && w.open && used != n && used < w.full && packing.MayPad(w.full-used, w.full) {
		size = w.full
	}
	switch gap := size - used; {
	case n > size || !w.hasRoom(size):
		return false
	case w.open && n == w.full && n < size: // each Middle packet that follows would need padding
		return false
	case gap == 0:
		return true
	case !w.open || !packing.MayPad(gap, size):
		return false
	}
	packing.MarkFollowed(w.Last())
	clear(w.batch.Buf[w.end-packing.ICRCLen : w.datagram+size])
	w.end, w.segment, w.open = w.datagram+size, size, false
	return true
}

// hasRoom reports whether the batch can take another datagram. One with very many short packets had
// better leave, so that the peer works on those while the next are made.
func (w *writer) hasRoom(size int) bool {
	n := w.datagrams + 1
	return n <= link.MaxSegments && n*(size+w.flow.device.Overhead) <= link.MaxBytes && w.packets-w.datagrams < link.MaxSegments
}

func (w *writer) Undo() {
	if w.packet < w.before.end { // it had taken the place of the ICRC, which must not pass for a sum
		clear(w.batch.Buf[w.packet:w.before.end])
	}
	w.tail = w.before
}

func (w *writer) Last() []byte {
	if w.datagrams == 0 {
		return nil
	}
	return w.batch.Buf[w.packet:w.end]
}

func (w *writer) RepeatAsRxe() {
	again := w.batch.Clone(w.packet, w.end)
	defer again.Free()
	w.send()
	again.Segment, again.AsRxe = 0, true
	w.pass(again)
}

func (w *writer) IsFull() bool {
	if w.datagrams == 0 || !packing.MayPad(w.Spare(), w.segment) {
		return false
	}
	return !w.hasRoom(w.segment) || !w.open && w.end-w.datagram < w.segment
}

// flush passes on what is left, and lets go of the buffer.
func (w *writer) flush() {
	if w.batch != nil {
		w.send()
		w.batch.Free()
		w.batch = nil
	}
}

func (w *writer) send() {
	if b := w.batch; w.datagrams > 0 {
		b.Buf, b.Segment, b.Joined, b.Summed = b.Buf[:w.end], w.segment, w.packets-w.datagrams, true
		w.pass(b)
		b.Buf = b.Buf[:link.MaxBytes]
	}
	w.tail = tail{}
}

func (w *writer) pass(b *link.Batch) {
	f := w.flow
	w.sent = true
	f.packets.Add(uint64(b.Len() + b.Joined))
	f.bytes.Add(uint64(len(b.Buf)))
	if w.mayHold && isShort(b) {
		f.path.hold(f, b)
		return
	}
	f.SendHeld()
	if err := f.path.send(b); err != nil {
		f.noteFailure(err)
	}
}

// isShort reports whether b is better off sharing a send. A batch with rxe's ICRC
// cannot share, since all of a send gets its ICRCs in one way.
func isShort(b *link.Batch) bool {
	const headers = 1 << 10
	return len(b.Buf) <= ShortBytes+headers && !b.AsRxe
}
