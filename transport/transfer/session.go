package transfer

import (
	"cmp"
	"context"
	"crypto/rand"
	"net"
	"sync"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// A session is a client's state for one life of one server. A life lasts from a server's start to
// its end, and has a random ID. A session outlasts its connections (reconnect.go), and each of its
// requests takes effect once, on whichever connection (requests.go).
type session struct {
	client *Client
	addr   string
	id     control.ID

	over context.Context // ends with the session, and its cause says why
	end  context.CancelCauseFunc

	// These belong to the goroutine of run.
	life      control.ID // of the server, once it has answered
	hasLife   bool
	hasLeft   bool
	latest    *transport.Conn // nil until there has been a connection
	fruitless int             // connections in a row that have ended without progress

	mu       sync.Mutex // guards what follows
	users    int        // open segments, calls of Open, and batches
	batches  int
	draining bool
	attempt  *attempt // the next or the present connection
	progress bool     // an operation has ended on the present connection
	requests
}

// newSession returns a session with one user.
func newSession(c *Client, addr string) *session {
	s := &session{client: c, addr: addr, users: 1, attempt: newAttempt()}
	s.over, s.end = context.WithCancelCause(c.closed)
	_, _ = rand.Read(s.id[:]) // never fails
	return s
}

// join adds a user and returns true, unless the session is draining or over.
func (s *session) join() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining || s.over.Err() != nil {
		return false
	}
	s.users++
	return true
}

func (s *session) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users--
	s.endIfIdle()
}

func (s *session) endIfIdle() {
	switch {
	case s.users == 0:
		s.end(net.ErrClosed)
	case s.draining && s.batches == 0:
		s.end(ErrDraining)
	}
}

// beginBatch counts a new batch, or returns why the session takes none. After a nil result the
// caller must call endBatch.
func (s *session) beginBatch() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := context.Cause(s.over); err != nil || s.draining {
		return cmp.Or(err, ErrDraining)
	}
	s.users++
	s.batches++
	return nil
}

func (s *session) endBatch() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users--
	s.batches--
	s.endIfIdle()
}

func (s *session) noteProgress() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.progress = true
}

// open opens a name. The segment takes over the caller's place among the session's users.
func (s *session) open(ctx context.Context, name string) (*Segment, error) {
	request := &control.Message{Kind: control.Open, Name: name, Body: []byte(s.client.cfg.Token)}
	answer, err := s.call(ctx, request)
	if err != nil {
		return nil, err
	}
	return &Segment{session: s, name: name, serial: answer.Serial, memory: answer.Memory, writable: answer.Writable}, nil
}

func (s *session) closeSegment(seg *Segment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if seg.gone == errSegmentClosed { //nolint:errorlint // it is never wrapped here
		return
	}
	seg.gone = errSegmentClosed
	s.users--
	s.endIfIdle()
	s.enqueue(&request{message: &control.Message{Kind: control.Close, Segment: seg.serial}})
}

// take handles a message from the server.
func (s *session) take(m *control.Message) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m.Kind == control.Draining {
		s.draining = true
		s.endIfIdle()
		return nil
	}
	s.progress = true
	return s.takeAnswer(m)
}
