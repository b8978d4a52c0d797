package demo

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

// share registers memory that B's program uses at the same time as A.
func (d *Demo) share(size int) (*mr.Region, error) {
	return d.pd.Register(make([]byte, size), mr.Config{Access: mr.LocalWrite | mr.RemoteRead | mr.RemoteAtomic, Shared: true})
}

// count runs atomic operations from A on a new counter in B's memory, and returns the counter's last value.
// Given the current value, next returns a request and the value that the request should leave behind.
func (d *Demo) count(ctx context.Context, r *Result, next func(value uint64) (qp.SendWR, uint64)) (value uint64, err error) {
	region, err := d.share(r.Size)
	if err != nil {
		return 0, err
	}
	counter, err := region.Word(0)
	if err != nil {
		return 0, err
	}
	original := make([]byte, r.Size)
	for range d.singles() {
		wr, want := next(value)
		wr.SGL, wr.Remote = spanOf(original), region.Remote()
		if err := d.do(ctx, r, wr); err != nil {
			return 0, err
		}
		if before, after := binary.NativeEndian.Uint64(original), counter.Load(); before != value || after != want {
			return 0, fmt.Errorf("the counter went from %d to %d, not from %d to %d", before, after, value, want)
		}
		value = want
	}
	return value, nil
}

func (d *Demo) fetchAdd(ctx context.Context, r *Result) error {
	total, err := d.count(ctx, r, func(value uint64) (qp.SendWR, uint64) {
		return qp.SendWR{Op: qp.FetchAdd, Add: 1}, value + 1
	})
	r.Checked = fmt.Sprintf("B's counter went from 0 to %d", total)
	return err
}

func (d *Demo) compareSwap(ctx context.Context, r *Result) error {
	swaps, err := d.count(ctx, r, func(value uint64) (qp.SendWR, uint64) {
		if r.Count%2 == 1 {
			return qp.SendWR{Op: qp.CompareSwap, Compare: value - 1, Swap: 0}, value
		}
		return qp.SendWR{Op: qp.CompareSwap, Compare: value, Swap: value + 1}, value + 1
	})
	r.Checked = fmt.Sprintf("%d swapped, %d stale ones did not", swaps, uint64(r.Count)-swaps)
	return err
}

// firstVersion is large because Wireshark takes a payload that begins with a small
// number for an EtherType, and then calls the packet malformed.
const firstVersion = 1 << 16

// seqlock makes A read a record that B keeps replacing. A record has a version number (a seqlock), by which
// the reader detects an overlapping write and tries again. Here every word of the data also holds the
// version, so that a mix of two versions would be noticed.
func (d *Demo) seqlock(ctx context.Context, r *Result) error {
	region, err := d.share(mr.RecordHeaderLen + r.Size)
	if err != nil {
		return err
	}
	initial := binary.LittleEndian.AppendUint64(nil, 2*firstVersion)
	if _, err := region.WriteAt(append(initial, contents(firstVersion, r.Size)...), 0); err != nil {
		return err
	}
	record, err := region.Record(0, r.Size)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	var writer sync.WaitGroup
	writer.Go(func() { stop(rewrite(ctx, record, r.Size)) })
	defer writer.Wait()
	defer stop(nil)

	data, versions := make([]byte, r.Size), make(map[uint64]bool)
	for ; r.Count < d.singles() || len(versions) < 2; r.Count++ {
		start := time.Now()
		version, err := d.a.ReadRecord(ctx, record.Remote(), data)
		r.Elapsed += time.Since(start)
		if err != nil {
			return err
		}
		if !bytes.Equal(data, contents(version, r.Size)) {
			return errors.New("the record was torn")
		}
		versions[version] = true
	}
	r.Checked = fmt.Sprintf("%d versions seen, none torn", len(versions))
	return nil
}

func rewrite(ctx context.Context, record *mr.Record, size int) error {
	ticker := time.NewTicker(time.Millisecond)
	defer ticker.Stop()
	for version := uint64(firstVersion + 1); ; version++ {
		if _, err := record.Write(contents(version, size)); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

func contents(version uint64, size int) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, version), size/8)
}
