package path

import "github.com/goroce/roce/internal/link"

// A writer is a [Writer] that packs one flow's packets into as few sends as their sizes allow. It holds a
// buffer only within a step.
type writer struct {
	flow     *Flow
	envelope link.Envelope
	batch    *link.Batch
	room     int // datagrams that the batch can still take
	before   int
	mayHold  bool // this step's short batches go to the outbox
	sent     bool // this step has had packets
}

// Append first sends the batch if the packets cannot join it: all must have one size, except that the last
// may be shorter.
func (w *writer) Append(n, most int) []byte {
	if w.room == 0 || n > w.batch.Segment {
		w.startBatch(n)
	}
	b := w.batch
	if n < b.Segment {
		w.room = 1
	}
	most = min(most, w.room)
	w.room -= most
	w.before = len(b.Buf)
	b.Buf = b.Buf[:w.before+most*n]
	return b.Buf[w.before:]
}

func (w *writer) startBatch(size int) {
	if w.batch == nil {
		w.batch = link.NewBatch(link.MaxBytes)
		w.batch.Envelope = w.envelope
	} else {
		w.send()
	}
	w.batch.Segment, w.room = size, w.flow.device.segments(size)
}

func (w *writer) Undo() { w.batch.Buf = w.batch.Buf[:w.before] }

func (w *writer) Last() []byte {
	if w.batch == nil || len(w.batch.Buf) == 0 {
		return nil
	}
	return w.batch.Buf[(w.batch.Len()-1)*w.batch.Segment:]
}

func (w *writer) RepeatAsRxe() {
	end := len(w.batch.Buf)
	again := w.batch.Clone(end-len(w.Last()), end)
	w.flush()
	w.batch, again.AsRxe = again, true
	w.flush()
}

func (w *writer) IsFull() bool { return w.batch != nil && w.room == 0 }

// flush passes on what is left, and lets go of the buffer.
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
	f := w.flow
	w.sent = true
	f.packets.Add(uint64(b.Len()))
	f.bytes.Add(uint64(len(b.Buf)))
	if w.mayHold && isShort(b) {
		f.path.hold(f, b)
	} else {
		f.SendHeld()
		if err := f.path.send(b); err != nil {
			f.noteFailure(err)
		}
	}
	b.Buf = b.Buf[:0]
}

// isShort reports whether b is better off sharing a send. A batch with rxe's ICRC
// cannot share, since all of a send gets its ICRCs in one way.
func isShort(b *link.Batch) bool {
	const headers = 1 << 10
	return len(b.Buf) <= ShortBytes+headers && !b.AsRxe
}
