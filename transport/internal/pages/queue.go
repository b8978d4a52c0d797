// Package pages queues bytes in memory from a pool, so that a connection with
// nothing queued holds none.
package pages

import (
	"iter"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/memfault"
	"github.com/goroce/roce/mr"
)

// Size is the length of a page in bytes.
const Size = 32 << 10

type page [Size]byte

// Pages are not cleared: a Queue never shows a byte that was not written to it.
var pool = sync.Pool{New: func() any { return new(page) }}

// A Queue is a first-in, first-out run of bytes, which stay in place until they
// are read or discarded. The zero Queue is empty. It is not safe for concurrent use.
type Queue struct {
	// Account, if set, is charged for the pages that the queue holds.
	Account *engine.Account

	pages  []*page
	start  int // in the first page
	length int
}

// Len returns how many bytes are queued.
func (q *Queue) Len() int { return q.length }

// Pages returns how many pages are held.
func (q *Queue) Pages() int { return len(q.pages) }

// Append adds a copy of the parts to the end. If one has a memory fault, it adds nothing.
func (q *Queue) Append(parts ...[]byte) error {
	end, err := q.fill(q.start+q.length, parts)
	if err != nil {
		q.Discard(0) // which frees the pages of a queue that is still empty
		return err
	}
	q.length = end - q.start
	return nil
}

func (q *Queue) fill(at int, parts [][]byte) (end int, err error) {
	defer memfault.Catch(&err, memfault.Arm())
	for _, p := range parts {
		for len(p) > 0 {
			if at/Size == len(q.pages) {
				q.pages = append(q.pages, pool.Get().(*page))
				q.charge(1)
			}
			n := copy(q.pages[at/Size][at%Size:], p)
			p, at = p[n:], at+n
		}
	}
	return at, nil
}

// Gather appends the memory of the n bytes at offset to sgl, as far as they fit in so many
// entries, and returns how many bytes that was.
func (q *Queue) Gather(sgl []mr.Span, entries, offset, n int) (_ []mr.Span, listed int) {
	for part := range q.Slices(offset, n) {
		if entries--; entries < 0 {
			break
		}
		sgl, listed = append(sgl, mr.Bytes(part)), listed+len(part)
	}
	return sgl, listed
}

// Slices yields the memory of the n bytes at offset, which must all be queued.
func (q *Queue) Slices(offset, n int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for at, end := q.start+offset, q.start+offset+n; at < end; {
			part := q.pages[at/Size][at%Size:]
			part = part[:min(len(part), end-at)]
			at += len(part)
			if !yield(part) {
				return
			}
		}
	}
}

// Take moves the oldest bytes into p, and returns how many. If p has a memory fault,
// they stay queued.
func (q *Queue) Take(p []byte) (_ int, err error) {
	defer memfault.Catch(&err, memfault.Arm())
	n := 0
	for part := range q.Slices(0, min(len(p), q.length)) {
		n += copy(p[n:], part)
	}
	q.Discard(n)
	return n, nil
}

// Discard drops the oldest n bytes, which must all be queued.
func (q *Queue) Discard(n int) {
	q.start, q.length = q.start+n, q.length-n
	spent := q.start / Size
	q.start %= Size
	if q.length == 0 {
		spent, q.start = len(q.pages), 0
	}
	for _, p := range q.pages[:spent] {
		pool.Put(p)
	}
	q.pages = slices.Delete(q.pages, 0, spent)
	q.charge(-spent)
}

// Truncate keeps only the oldest n bytes.
func (q *Queue) Truncate(n int) {
	q.length = n
	kept := min(len(q.pages), (q.start+n+Size-1)/Size)
	for _, p := range q.pages[kept:] {
		pool.Put(p)
	}
	q.charge(kept - len(q.pages))
	q.pages = slices.Delete(q.pages, kept, len(q.pages))
	q.Discard(0) // which frees the last page of a queue that is now empty
}

func (q *Queue) charge(pages int) {
	if q.Account != nil && pages != 0 {
		q.Account.Add(pages * Size)
	}
}
