// Package pages queues bytes in memory from a pool, so that a connection with
// nothing queued holds none.
package pages

import (
	"iter"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/memfault"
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

// Append adds a copy of p to the end. If p has a memory fault, it adds nothing.
func (q *Queue) Append(p []byte) error {
	end := q.start + q.length
	for len(q.pages)*Size < end+len(p) {
		q.pages = append(q.pages, pool.Get().(*page))
		q.charge(1)
	}
	if err := q.fill(end, p); err != nil {
		q.Discard(0) // which frees the pages of a queue that is still empty
		return err
	}
	q.length += len(p)
	return nil
}

func (q *Queue) fill(at int, p []byte) (err error) {
	defer memfault.Catch(&err, memfault.Arm())
	for len(p) > 0 {
		n := copy(q.pages[at/Size][at%Size:], p)
		p, at = p[n:], at+n
	}
	return nil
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

func (q *Queue) charge(pages int) {
	if q.Account != nil && pages != 0 {
		q.Account.Add(pages * Size)
	}
}
