package mr

import (
	"errors"
	"fmt"

	"github.com/goroce/roce/internal/verbs"
)

// A Span names local memory for a work request. A request takes a list of spans (a scatter/gather
// list), and treats them as one buffer. From the post to the completion, that memory belongs to the
// engine. The zero Span is empty.
type Span struct {
	mem            *memory // nil for a plain slice
	buf            []byte
	offset, length int
}

// Bytes returns a span over a plain slice. Unlike a NIC, the engine needs no
// registration for local memory; use [Region.Span] to have its rights checked as
// libibverbs would, or to be able to revoke it in mid-transfer.
func Bytes(buf []byte) Span { return Span{buf: buf, length: len(buf)} }

// Len returns the length of the span in bytes.
func (s Span) Len() int { return s.length }

// check returns an error if s cannot be used through pd with the rights in need. A nil pd matches
// any domain. The span's region must be locked.
func (s *Span) check(pd *PD, need Access) error {
	switch m := s.mem; {
	case m.pd == nil:
		return fmt.Errorf("no region of the protection domain has the key %v", m.key)
	case m.gone:
		return errors.New("its region is deregistered")
	case pd != nil && m.pd != pd:
		return errors.New("its region is in another protection domain")
	case s.offset < 0 || s.length < 0 || !within(uint64(s.offset), uint64(s.length), m.size):
		return fmt.Errorf("%d bytes at offset %d are outside its region of %d", s.length, s.offset, m.size)
	case !m.access.has(need):
		return fmt.Errorf("its region lacks %v", need)
	}
	return nil
}

// A transfer says how spans are to be used.
type transfer struct {
	pd      *PD    // the domain that their regions must be in, or nil for any
	need    Access // LocalWrite to copy into them, and otherwise nothing
	waiting verbs.Waiting
}

// move copies between a portion of p and s at offset, and returns the length of that portion.
func (s *Span) move(t transfer, p verbs.Payloads, offset int) (int, error) {
	m := s.mem
	switch {
	case m == nil && t.need == LocalWrite:
		return p.Len(), writeSlice(s.buf, offset, p, false)
	case m == nil:
		return p.Len(), readSlice(p, s.buf, offset, false)
	case t.waiting == verbs.MayWait:
		m.lock()
	case !m.tryLock():
		return 0, verbs.ErrWouldWait
	}
	defer m.unlock()
	p, _ = m.portion(p)
	switch err := s.check(t.pd, t.need); {
	case err != nil || p.Len() == 0:
		return 0, err
	case m.store != nil && t.waiting == verbs.NoWait:
		return 0, verbs.ErrWouldWait
	case t.need == LocalWrite:
		return p.Len(), m.write(p, s.offset+offset)
	}
	return p.Len(), m.read(p, s.offset+offset)
}

// moveList copies between p and a list of spans, which must have as many bytes from offset on.
func moveList(t transfer, p verbs.Payloads, list []Span, offset int) error {
	for i := 0; p.Len() > 0; {
		s := &list[i]
		if offset >= s.length {
			i, offset = i+1, offset-s.length
			continue
		}
		inSpan, _ := p.Cut(s.length - offset)
		n, err := s.move(t, inSpan, offset)
		if err != nil {
			return spanError(i, err)
		}
		_, p = p.Cut(n)
		offset += n
	}
	return nil
}

// spanError names the entry of a list that err is about, if there is an error.
func spanError(index int, err error) error {
	if err == nil {
		return nil
	}
	return nameEntry(index, err)
}

func nameEntry(index int, err error) error {
	if errors.Is(err, verbs.ErrWouldWait) {
		return err // this error is routine, so it must not allocate
	}
	return fmt.Errorf("local buffer %d: %w", index, err)
}
