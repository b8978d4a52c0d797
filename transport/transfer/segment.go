package transfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// A Segment is published memory that a client has opened. Its methods Read, Write and Notice only
// describe operations, for [Client.Submit].
type Segment struct {
	client   *Client
	server   *association // nil if it has replicas
	replicas *replicas
	version  string
	name     string
	serial   control.Serial
	memory   mr.Remote
	indirect packet.RKey // of the server's indirect region, if that may name the segment
	writable bool

	closed, revoked atomic.Bool
}

// Size returns the segment's length in bytes.
func (s *Segment) Size() int64 { return int64(s.memory.Length) }

// Version returns the [Offer.Version] that the server has given.
func (s *Segment) Version() string { return s.version }

// ReadAt implements [io.ReaderAt] by a batch of one operation, which only closing the client cancels.
func (s *Segment) ReadAt(p []byte, offset int64) (n int, err error) {
	if n = len(p); s.isOpened() && offset >= 0 && offset > s.Size()-int64(n) {
		n, offset, err = int(max(s.Size()-offset, 0)), min(offset, s.Size()), io.EOF
	}
	if failure := s.do(s.Read(offset, p[:n])); failure != nil {
		return 0, failure
	}
	return n, err
}

// WriteAt implements [io.WriterAt] likewise. A segment cannot grow, so a write beyond its end fails whole.
func (s *Segment) WriteAt(p []byte, offset int64) (int, error) {
	if err := s.do(s.Write(offset, p)); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (s *Segment) do(op Op) error {
	if !s.isOpened() {
		return errors.New("transfer: the segment has not been opened")
	}
	return s.client.Submit(context.Background(), op).Wait()
}

// Writable reports whether the server lets this client write to the segment.
func (s *Segment) Writable() bool { return s.writable }

// Close gives the segment back, without waiting. Its operations that have not ended may fail with
// [net.ErrClosed]. It always returns nil.
func (s *Segment) Close() error {
	switch {
	case !s.isOpened() || s.closed.Swap(true):
	case s.replicas != nil:
		s.replicas.end()
	default:
		s.server.update(func() {
			// The last user's goodbye closes all.
			if s.server.users--; s.server.users+s.server.batches > 0 {
				s.server.enqueue(&request{message: &control.Message{Kind: control.Close, Segment: s.serial}})
			}
		})
	}
	return nil
}

// isOpened reports whether s comes from [Client.Open] or [Client.OpenReplicas], and so is neither nil nor zero.
func (s *Segment) isOpened() bool { return s != nil && s.client != nil }

// Read returns an operation that fills buf from an offset of the segment.
func (s *Segment) Read(offset int64, buf []byte) Op { return Op{s, reading, offset, buf} }

// Write returns an operation that places data at an offset of the segment.
func (s *Segment) Write(offset int64, data []byte) Op { return Op{s, writing, offset, data} }

// Notice returns an operation that hands a copy of data, up to 4,096 bytes, to the server's
// OnNotice. The notice is delivered after all READs and WRITEs of its batch have succeeded, at all
// servers, and never twice. If the operation fails with any error but [ErrIncomplete] or
// [ErrRejected], the notice may have been delivered all the same.
func (s *Segment) Notice(data []byte) Op { return Op{s, notifying, 0, bytes.Clone(data)} }

type action uint8

const (
	reading action = iota
	writing
	notifying
)

// An Op is one operation of a batch, made by a method of a [Segment].
type Op struct {
	segment *Segment
	action  action
	offset  int64
	data    []byte
}

// check returns why op cannot succeed, as far as the client knows.
func (op *Op) check(c *Client) error {
	switch s := op.segment; {
	case !s.isOpened() || s.client != c:
		return errors.New("this client has not opened its segment")
	case op.action == notifying && len(op.data) > control.MaxBody:
		return fmt.Errorf("a notice may have at most %d bytes", control.MaxBody)
	case op.action == notifying && s.replicas != nil:
		return fmt.Errorf("%w: replicas take no notices", ErrDenied)
	case op.action == notifying:
	case op.offset < 0 || op.offset > s.Size()-int64(len(op.data)):
		return fmt.Errorf("it lies outside the segment's %d bytes", s.Size())
	case op.action == writing && !s.writable:
		return fmt.Errorf("%w: the segment is read-only", ErrDenied)
	}
	return op.segment.err()
}

// err returns why the segment can no longer be used, or nil.
func (s *Segment) err() error {
	switch {
	case s.closed.Load():
		return errSegmentClosed
	case s.revoked.Load():
		return ErrRevoked
	}
	return nil
}

func (op *Op) describe() string {
	if !op.segment.isOpened() {
		return "the zero Op"
	}
	what := "notice"
	if op.action != notifying {
		what = fmt.Sprintf("%s of %d bytes at %d", [...]string{reading: "READ", writing: "WRITE"}[op.action], len(op.data), op.offset)
	}
	if op.segment.replicas != nil {
		return fmt.Sprintf("%s in %q at its replicas", what, op.segment.name)
	}
	return fmt.Sprintf("%s in %q at %s", what, op.segment.name, op.segment.server.addr)
}
