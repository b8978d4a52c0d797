package qp

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp/internal/protocol"
)

// inlineData holds the data of a post's Inline requests, by their index, where that had to
// be read ahead. Most posts have none.
type inlineData [][]byte

func (d inlineData) at(index int) []byte {
	if d == nil {
		return nil
	}
	return d[index]
}

// prepareInline copies the data of wr into w. The send queue is locked, so it does not wait
// for a region or call a Store, whose code may be posting too. It fails with
// verbs.ErrWouldWait instead, and the poster then tries again with [QP.readInline].
func (q *QP) prepareInline(w *sendWQE, wr *SendWR, readAhead []byte) error {
	if w.Kind != protocol.SendOrWrite && wr.Op != AtomicWrite {
		return fmt.Errorf("%v cannot be inline", wr.Op)
	}
	if int(w.Length) > q.cfg.MaxInline {
		return fmt.Errorf("%d bytes inline, but MaxInline is %d", w.Length, q.cfg.MaxInline)
	}
	if w.inline == nil {
		w.inline = new([]byte)
	}
	*w.inline = slices.Grow((*w.inline)[:0], int(w.Length))
	data := (*w.inline)[:w.Length]
	if readAhead != nil {
		copy(data, readAhead)
	} else if err := q.dma.Inline(data, wr.SGL, verbs.NoWait); err != nil {
		return err
	}
	w.sgl.set([]mr.Span{mr.Bytes(data)})
	return nil
}

// needsReadInline reports whether a post failed only because prepareInline could not wait.
func needsReadInline(err error) bool { return err != nil && errors.Is(err, verbs.ErrWouldWait) }

// readInline reads the inline data of wrs, and waits for it if it must. If that of one
// cannot be read, the result ends before that one.
func (q *QP) readInline(wrs []SendWR) (inlineData, error) {
	data := make(inlineData, len(wrs))
	for i := range wrs {
		wr := &wrs[i]
		length, err := measure(wr.SGL, q.cfg.MaxSGE)
		if wr.Flags&Inline == 0 || err != nil || length > int64(q.cfg.MaxInline) {
			continue // prepare refuses one that is invalid
		}
		data[i] = make([]byte, length)
		if err := q.dma.Inline(data[i], wr.SGL, verbs.MayWait); err != nil {
			return data[:i], postError("send", i, err)
		}
	}
	return data, nil
}
