package conn

import (
	"iter"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/memfault"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
)

const pageSize = 32 << 10

type page [pageSize]byte

// Pages are not cleared, since no byte is shown that was not written.
var pool = sync.Pool{New: func() any { return new(page) }}

// Pages is a queue of bytes in memory from a pool, so that a connection with nothing queued holds
// none. The bytes stay in place until they are discarded. The zero Pages is empty. It is not safe
// for concurrent use.
type Pages struct {
	// Account, if set, is charged for the pages that the queue holds.
	Account *Account

	pages  []*page
	start  int // in the first page
	length int
}

// Len returns how many bytes are queued.
func (q *Pages) Len() int { return q.length }

// Append adds a copy of the parts to the end. If one has a memory fault, it adds nothing.
func (q *Pages) Append(parts ...[]byte) (err error) {
	defer func() {
		if err != nil {
			q.Truncate(q.length) // which frees the pages that were taken in vain
		}
	}()
	defer memfault.Catch(&err, memfault.Arm())
	n := 0
	for _, p := range parts {
		n += q.write(n, p)
	}
	q.length += n
	return nil
}

// Put is Append for the engine's memory, which cannot fault.
func (q *Pages) Put(p verbs.Payloads) {
	for part := range p.All() {
		q.length += q.write(0, part)
	}
}

// write copies p to an offset beyond the end, and returns its length.
func (q *Pages) write(offset int, p []byte) (n int) {
	for n < len(p) {
		at := q.start + q.length + offset + n
		if at/pageSize == len(q.pages) {
			q.pages = append(q.pages, pool.Get().(*page))
			q.Account.charge(pageSize)
		}
		n += copy(q.pages[at/pageSize][at%pageSize:], p[n:])
	}
	return n
}

// Gather appends the memory of the n bytes at offset to sgl, as far as they fit in so many
// entries, and returns how many bytes that was.
func (q *Pages) Gather(sgl []mr.Span, entries, offset, n int) (_ []mr.Span, listed int) {
	for part := range q.Slices(offset, n) {
		if entries--; entries < 0 {
			break
		}
		sgl, listed = append(sgl, mr.Bytes(part)), listed+len(part)
	}
	return sgl, listed
}

// Slices yields the memory of the n bytes at offset, which must all be queued.
func (q *Pages) Slices(offset, n int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for at, end := q.start+offset, q.start+offset+n; at < end; {
			part := q.pages[at/pageSize][at%pageSize:]
			part = part[:min(len(part), end-at)]
			at += len(part)
			if !yield(part) {
				return
			}
		}
	}
}

// copyTo fills p with the bytes at offset, as far as there are any, and returns how many.
func (q *Pages) copyTo(p []byte, offset int) (n int) {
	for part := range q.Slices(offset, min(len(p), q.length-offset)) {
		n += copy(p[n:], part)
	}
	return n
}

// Discard drops the oldest n bytes, which must all be queued.
func (q *Pages) Discard(n int) {
	q.start, q.length = q.start+n, q.length-n
	if q.length == 0 {
		q.Truncate(0)
		return
	}
	q.free(0, q.start/pageSize)
	q.start %= pageSize
}

// Truncate keeps only the oldest n bytes.
func (q *Pages) Truncate(n int) {
	if q.length = n; n == 0 {
		q.start = 0
	}
	q.free((q.start+n+pageSize-1)/pageSize, len(q.pages))
}

func (q *Pages) free(from, to int) {
	for _, p := range q.pages[from:to] {
		pool.Put(p)
	}
	q.pages = slices.Delete(q.pages, from, to)
	q.Account.charge((from - to) * pageSize)
}
