package mr

import (
	"errors"
	"fmt"
)

// A Span is one entry of a scatter/gather list: local memory for a work request.
// From the post to the completion, that memory belongs to the engine. The zero
// Span is empty.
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

// check returns why s, whose region is locked, cannot be used with the rights
// need through pd. A nil pd matches any.
func (s *Span) check(pd *PD, need Access) error {
	switch m := s.mem; {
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

// move copies between p and s at offset: into s if need is LocalWrite.
func (s *Span) move(pd *PD, need Access, p []byte, offset int) error {
	m := s.mem
	if m == nil {
		if need == LocalWrite {
			copyPayload(s.buf[offset:][:len(p)], p)
		} else {
			copyPayload(p, s.buf[offset:])
		}
		return nil
	}
	m.mu.Lock()
	err := s.check(pd, need)
	switch {
	case err != nil || len(p) == 0:
	case need == LocalWrite:
		err = m.write(p, s.offset+offset)
	default:
		err = m.read(p, s.offset+offset)
	}
	m.mu.Unlock()
	return err
}

// moveList is move for a list of spans that is long enough.
func moveList(pd *PD, need Access, p []byte, list []Span, offset int) error {
	for i := 0; len(p) > 0; i++ {
		s := &list[i]
		if offset >= s.length {
			offset -= s.length
			continue
		}
		n := min(len(p), s.length-offset)
		if err := s.move(pd, need, p[:n], offset); err != nil {
			return spanError(i, err)
		}
		p, offset = p[n:], 0
	}
	return nil
}

func spanError(index int, err error) error { return fmt.Errorf("local buffer %d: %w", index, err) }
