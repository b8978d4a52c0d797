package engine

import (
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// Send seals and sends b, which the caller keeps. A failure is counted as a
// drop of each datagram.
func (h *Host) Send(b *link.Batch) error {
	if err := h.Wire.Socket(b.Src.Addr()).Send(b); err != nil {
		for range b.Len() {
			h.Drop(packet.Drop{Reason: packet.DropSendFailed, Peer: b.Dst, Actual: err.Error()})
		}
		return err
	}
	h.traffic.packetsSent.Add(uint64(b.Len()))
	h.traffic.bytesSent.Add(uint64(len(b.Buf)))
	if h.Tap != nil {
		for i, datagram := range b.All() {
			d := b.Datagram(datagram, b.Ident(i))
			d.Outbound = true
			h.Tap(d)
		}
	}
	return nil
}

// A Writer packs one queue pair's packets into as few sends as their sizes
// allow. It holds a buffer only between Add and Flush.
type Writer struct {
	Host           *Host
	Packets, Bytes uint64 // handed to the socket
	Err            error  // of the latest send that failed

	path  link.Path
	batch *link.Batch
	room  int // datagrams that the batch can still take
}

// SetPath addresses the packets that follow.
func (w *Writer) SetPath(path link.Path) {
	if path != w.path {
		w.Flush()
		w.path = path
	}
}

// Add returns n bytes for the next packet, valid until the next call on w.
func (w *Writer) Add(n int) []byte {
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

func (w *Writer) startBatch(size int) {
	if w.batch == nil {
		w.batch = link.NewBatch(link.MaxBytes)
		w.batch.Path = w.path
	} else {
		w.send()
	}
	w.batch.Size, w.room = size, link.Segments(size)
}

// Undo takes back the n bytes of the latest Add.
func (w *Writer) Undo(n int) { w.batch.Buf = w.batch.Buf[:len(w.batch.Buf)-n] }

// Last returns the latest packet, or nil if that has been sent.
func (w *Writer) Last() []byte {
	if w.batch == nil || len(w.batch.Buf) == 0 {
		return nil
	}
	return w.batch.Buf[(w.batch.Len()-1)*w.batch.Size:]
}

// RepeatAsRxe sends what is left, then the latest packet again with the ICRC that
// rxe expects.
func (w *Writer) RepeatAsRxe() {
	end := len(w.batch.Buf)
	again := w.batch.Clone(end-len(w.Last()), end)
	w.Flush()
	w.batch, again.AsRxe = again, true
	w.Flush()
}

// Full reports whether the next packet, whatever its size, starts another send.
func (w *Writer) Full() bool { return w.room == 0 }

// Pending reports whether packets await Flush.
func (w *Writer) Pending() bool { return w.batch != nil }

// Flush sends what is left, and lets go of the buffer.
func (w *Writer) Flush() {
	if w.batch != nil {
		w.send()
		w.batch.Free()
		w.batch, w.room = nil, 0
	}
}

func (w *Writer) send() {
	b := w.batch
	if len(b.Buf) == 0 {
		return
	}
	w.Packets += uint64(b.Len())
	w.Bytes += uint64(len(b.Buf))
	if err := w.Host.Send(b); err != nil {
		w.Err = err
	}
	b.Buf = b.Buf[:0]
}
