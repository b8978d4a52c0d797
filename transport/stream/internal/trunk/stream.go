package trunk

import (
	"crypto/tls"
	"net"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
)

// Options are the settings of one end of a stream.
type Options struct {
	Window int

	// Fixed says that the user has chosen the window. It then never grows, and the device's
	// default limit on unread data does not apply.
	Fixed bool
}

// A Stream is one end of a stream. It has no goroutine, and no buffer while it is idle.
// It is safe for concurrent use.
type Stream struct {
	trunk *Trunk
	id    framing.StreamID
	addrs pipe.Addrs // final once the stream is open
	opts  Options
	in    pipe.Inbox
	out   pipe.Gate

	// The trunk's lock guards the rest, except where it says otherwise.
	sender
	receiver

	answered  chan struct{} // while the client waits for the server's answer
	open      bool
	withdrawn bool
	failure   error // why the trunk has forgotten it, if so

	ending     bool          // no more may be written
	ends       int           // records that tell of that, and are not acknowledged
	closing    bool          // Flush has been called
	flushed    chan struct{} // while that waits
	peerClosed bool          // the stream is over once the rest of the peer's data has come
}

// newStream adds the next stream.
func (t *Trunk) newStream() *Stream {
	t.lastID++
	s := &Stream{trunk: t, id: t.lastID}
	s.in.Init()
	s.out.Init()
	s.in.Woken = &t.woken
	t.streams[s.id] = s
	return s
}

// receive takes any record for s but data.
func (s *Stream) receive(r framing.Record) error {
	switch {
	case r.Kind == framing.Abort:
		s.withdrawn = r.Flags&framing.Withdrawn != 0
		s.noteReceived(r.B)
		s.stop(transport.ErrClosedByPeer)
	case r.Kind == framing.Accept || r.Kind == framing.Refer:
		return s.receiveAnswer(r)
	case !s.open && s.id > 1: // the first can hear from its peer before the handshake has returned
		return framing.Violation("it used a stream that is not open")
	case r.Kind == framing.Credit:
		return s.receiveCredit(r)
	default:
		if r.Kind == framing.Close {
			s.peerClosed = true
			s.noteReceived(r.B)
		}
		s.noteEnd(s.in.End(framing.Widen(r.A, s.reported)))
	}
	return nil
}

// noteEnd takes what the inbox has said of an end, or of data.
func (s *Stream) noteEnd(complete bool, fault error) {
	switch {
	case fault != nil:
		s.failIf(framing.Violation("%v", fault))
	case s.peerClosed && (complete || s.in.IsClosed()):
		s.stop(transport.ErrClosedByPeer)
	}
}

// failIf aborts the stream if there is an error, and spares the trunk.
func (s *Stream) failIf(err error) {
	if err != nil && s.failure == nil {
		s.sendAbort()
		s.stop(err)
		s.trunk.ring()
	}
}

func (s *Stream) sendAbort() {
	placed, _ := s.in.Progress()
	s.trunk.send(framing.Record{Kind: framing.Abort, Flags: framing.FlagIf(s.answered != nil, framing.Withdrawn), Stream: s.id, B: uint32(placed)})
}

// stop ends the stream's part in the trunk. What has arrived can still be read.
func (s *Stream) stop(cause error) {
	if s.failure != nil {
		return
	}
	s.trunk.reap()
	s.known, s.failure = s.delivered(), cause
	s.dropUnposted()
	_ = s.in.Fail(cause)
	s.feedWriter()
	s.endDial()
	s.endFlush()
	s.trunk.forget(s)
}

// CloseWrite sends the end after what has been written.
func (s *Stream) CloseWrite() error {
	s.trunk.mu.Lock()
	defer s.trunk.mu.Unlock()
	if s.ending {
		return nil
	}
	s.sendEnd(framing.End)
	return s.failure
}

// Flush tells the peer that this end has closed, and returns a channel that is closed once
// that and all data are acknowledged, or never will be.
func (s *Stream) Flush() <-chan struct{} {
	s.in.Discard()
	t := s.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	if !s.closing && s.failure == nil {
		s.closing, s.flushed = true, make(chan struct{})
		t.watchers++
		s.sendEnd(framing.Close)
	}
	if s.flushed == nil {
		done := make(chan struct{})
		close(done)
		return done
	}
	return s.flushed
}

func (s *Stream) sendEnd(kind framing.Kind) {
	t := s.trunk
	s.ending = true
	s.out.Wake()
	if s.failure != nil {
		return
	}
	placed, _ := s.in.Progress()
	t.send(framing.Record{Kind: kind, Stream: s.id, A: uint32(s.written), B: uint32(placed)})
	t.expect(s, 0)
	s.ends++
	t.lineUp(s) // data no longer waits to fill a frame
	t.advanceSoon()
}

func (s *Stream) isFlushed() bool { return s.closing && s.ends == 0 && s.delivered() == s.written }

func (s *Stream) endFlush() {
	if s.flushed != nil {
		close(s.flushed)
		s.flushed = nil
		s.trunk.watchers--
	}
}

// Undelivered returns how many written bytes the peer is not known to have, and why the
// stream has ended, if it has.
func (s *Stream) Undelivered() (uint64, error) {
	s.trunk.mu.Lock()
	defer s.trunk.mu.Unlock()
	return s.written - s.delivered(), s.failure
}

// Progress counts the packets that get through, be they the stream's own or those that it has to
// wait behind.
func (s *Stream) Progress() engine.Progress {
	t := s.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	p := engine.Progress{Count: s.delivered()}
	if s.onQuick > 0 || s.ends > 0 {
		p = p.Plus(t.quick.ch.Progress())
	}
	if s.queue.Len() > s.unposted || s.unposted > 0 && max(t.allowed, s.assuredRoom()) > 0 {
		p = p.Plus(t.bulk.ch.Progress())
	}
	return p
}

// Release aborts the stream unless all has been delivered, and frees everything. It may be called again.
func (s *Stream) Release() {
	s.in.Close()
	t := s.trunk
	t.mu.Lock()
	if s.failure == nil && !s.isFlushed() {
		s.sendAbort()
		t.ring()
	}
	s.stop(net.ErrClosed)
	s.addrs.Release()
	t.mu.Unlock()
	s.in.Discard()
	s.in.Account.Close()
}

// Gates returns those of Read and Write.
func (s *Stream) Gates() (read, write *pipe.Gate) { return &s.in.Gate, &s.out }

// Addrs returns this end's address and the peer's.
func (s *Stream) Addrs() (local, remote transport.Addr) { return s.addrs.Local, s.addrs.Remote }

// TLS returns the handshake of the trunk, or nil.
func (s *Stream) TLS() *tls.ConnectionState { return s.trunk.tls }

// Stats returns the sum of the two lanes'.
func (s *Stream) Stats() qp.Stats {
	sum, bulk := s.trunk.quick.ch.QP.Stats(), s.trunk.bulk.ch.QP.Stats()
	(*engine.Counters)(&sum.Counters).Add(engine.Counters(bulk.Counters))
	sum.InFlight += bulk.InFlight
	return sum
}
