package qp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/backoff"
	"github.com/goroce/roce/mr"
)

// ReadRecord fills p with the start of one version of a peer's [mr.Record], and
// returns that version. It retries while a write is in the way, until ctx ends.
// After an error p holds nothing of use. It goes through [QP.Do], and needs a
// SendDepth of at least 3.
func (q *QP) ReadRecord(ctx context.Context, record mr.Remote, p []byte) (version uint64, err error) {
	if record.Length < mr.RecordHeaderLen+uint64(len(p)) {
		return 0, fmt.Errorf("qp: a descriptor of %d bytes has no room for a record's counter and %d bytes of data", record.Length, len(p))
	}
	var before, after [mr.RecordHeaderLen]byte
	counter, data := record.Slice(0, mr.RecordHeaderLen), record.Slice(mr.RecordHeaderLen, uint64(len(p)))

	// A READ that is retried runs again, and a late copy of its first response can
	// pass for the second. So only a fence puts the three in order.
	reads := []SendWR{
		{Op: Read, Remote: counter, SGL: []mr.Span{mr.Bytes(before[:])}},
		{Op: Read, Remote: data, SGL: []mr.Span{mr.Bytes(p)}, Flags: Fence},
		{Op: Read, Remote: counter, SGL: []mr.Span{mr.Bytes(after[:])}, Flags: Fence},
	}
	err = backoff.Until(ctx, func() (bool, error) {
		err := q.Do(ctx, reads...)
		return before == after && before[0]%2 == 0, err
	})
	if err == nil {
		return binary.LittleEndian.Uint64(before[:]) / 2, nil
	}
	if _, ok := errors.AsType[*Error](err); !ok && errors.Is(err, ctx.Err()) {
		err = &Error{Status: Flushed, Cause: err}
	}
	return 0, err
}
