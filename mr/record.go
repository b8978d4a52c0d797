package mr

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/goroce/roce/internal/backoff"
	"github.com/goroce/roce/internal/memfault"
)

// RecordHeaderLen is the length of the counter that precedes a [Record]'s data.
const RecordHeaderLen = 8

// A Record is a value that peers can READ consistently even while it is being replaced. It is a
// seqlock. Its layout is a 64-bit counter, 8-byte aligned and little-endian on every host, followed
// at once by the data. The counter is odd during a write. A reader takes the counter, the data and
// the counter again, each only after the previous one has arrived, and trusts the data if it saw
// the same even value twice. Half that value is the version: the number of writes so far.
//
// Peers read a record with QP.ReadRecord or Conn.ReadRecord.
type Record struct {
	region       *Region
	offset, size int
	writing      sync.Mutex
}

// Record returns the record whose counter is at offset, a multiple of 8, with
// size bytes of data. The region must be Shared. Zeroed memory is a record at
// version 0. All writes must go through one Record.
func (r *Region) Record(offset, size int) (*Record, error) {
	switch {
	case !r.mem.shared:
		return nil, errors.New("mr: a record needs a Shared region")
	case offset < 0 || size < 0 || offset%wordSize != 0 || !within(uint64(offset), RecordHeaderLen+uint64(size), r.Len()):
		return nil, fmt.Errorf("mr: a record of %d bytes at offset %d is misaligned, or outside a region of %d", size, offset, r.Len())
	}
	return &Record{region: r, offset: offset, size: size}, nil
}

// Remote returns the descriptor of the record, counter included.
func (r *Record) Remote() Remote {
	return r.region.Remote().Slice(uint64(r.offset), RecordHeaderLen+uint64(r.size))
}

// Write replaces the data with p, which must have the record's size, and returns
// the new version.
func (r *Record) Write(p []byte) (version uint64, err error) {
	if err := r.checkSize(p); err != nil {
		return 0, err
	}
	r.writing.Lock()
	defer r.writing.Unlock()
	defer memfault.Catch(&err, memfault.Arm())
	memfault.Touch(p) // a later fault would leave the counter odd, and readers waiting
	odd := r.counter() | 1
	r.setCounter(odd)
	storeWords(r.region.buf, r.offset+RecordHeaderLen, p)
	r.setCounter(odd + 1)
	return (odd + 1) / 2, nil
}

// Read fills p, which must have the record's size, with one version of the data.
// It retries while a write is in the way, until ctx ends. After an error p holds
// nothing of use.
func (r *Record) Read(ctx context.Context, p []byte) (version uint64, err error) {
	if err := r.checkSize(p); err != nil {
		return 0, err
	}
	var before uint64
	err = backoff.Until(ctx, func() (_ bool, err error) {
		defer memfault.Catch(&err, memfault.Arm())
		before = r.counter()
		if before%2 != 0 {
			return false, nil
		}
		loadWords(p, r.region.buf, r.offset+RecordHeaderLen)
		return r.counter() == before, nil
	})
	if err != nil {
		return 0, fmt.Errorf("mr: read record: %w", err)
	}
	return before / 2, nil
}

func (r *Record) checkSize(p []byte) error {
	if len(p) != r.size {
		return fmt.Errorf("mr: the record holds %d bytes, not %d", r.size, len(p))
	}
	return nil
}

func (r *Record) counter() uint64 {
	var b [RecordHeaderLen]byte
	loadWords(b[:], r.region.buf, r.offset)
	return binary.LittleEndian.Uint64(b[:])
}

func (r *Record) setCounter(n uint64) {
	var b [RecordHeaderLen]byte
	binary.LittleEndian.PutUint64(b[:], n)
	storeWords(r.region.buf, r.offset, b[:])
}
