package path

import "github.com/goroce/roce/internal/link"

// A writer packs one flow's packets into as few sends as their sizes allow. It holds a
// buffer only within a step.
type writer struct {
	flow     *Flow
	envelope link.Envelope
	batch    *link.Batch
	room     int  // datagrams that the batch can still take
	sent     bool // this step has had packets
}

// add returns n bytes at the end of the batch. It first sends the batch if the packet
// cannot join it: all must have one size, except that the last may be shorter.
func (w *writer) add(n int) []byte {
	if w.room == 0 || n > w.batch.Size {
		w.startBatch(n)
	}
	b := w.batch
	w.room--
	if n < b.Size {
		w.room = 0
	}
	at := len(b.Buf)
	b.Buf = b.Buf[:at+n]
	return b.Buf[at:]
}

func (w *writer) startBatch(size int) {
	if w.batch == nil {
		w.batch = link.NewBatch(link.MaxBytes)
		w.batch.Envelope = w.envelope
	} else {
		w.send()
	}
	w.batch.Size, w.room = size, link.Segments(size)
}

func (w *writer) undo(n int) { w.batch.Buf = w.batch.Buf[:len(w.batch.Buf)-n] }

func (w *writer) last() []byte {
	if w.batch == nil || len(w.batch.Buf) == 0 {
		return nil
	}
	return w.batch.Buf[(w.batch.Len()-1)*w.batch.Size:]
}

func (w *writer) repeatAsRxe() {
	end := len(w.batch.Buf)
	again := w.batch.Clone(end-len(w.last()), end)
	w.flush()
	w.batch, again.AsRxe = again, true
	w.flush()
}

// isFull reports whether the next packet, whatever its size, starts another send.
func (w *writer) isFull() bool { return w.batch != nil && w.room == 0 }

// isShort reports whether the batch has packets, but few enough to share a send.
func (w *writer) isShort() bool {
	const headers = 1 << 10
	return w.batch != nil && len(w.batch.Buf) > 0 && len(w.batch.Buf) <= ShortBytes+headers
}

// hold moves the batch's packets to the outbox.
func (w *writer) hold() {
	w.count()
	w.flow.path.hold(w.flow, w.batch)
	w.batch.Buf = w.batch.Buf[:0]
}

// flush sends what is left, and lets go of the buffer.
func (w *writer) flush() {
	if w.batch != nil {
		w.send()
		w.batch.Free()
		w.batch, w.room = nil, 0
	}
}

func (w *writer) send() {
	b := w.batch
	if len(b.Buf) == 0 {
		return
	}
	w.count()
	if err := w.flow.path.send(b); err != nil {
		w.flow.noteFailure(err)
	}
	b.Buf = b.Buf[:0]
}

func (w *writer) count() {
	w.sent = true
	w.flow.packets.Add(uint64(w.batch.Len()))
	w.flow.bytes.Add(uint64(len(w.batch.Buf)))
}
