package trunk

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
)

// This file is how a stream begins on a trunk that exists.

const (
	// A trunk on which nothing at all arrives for this long, and four round trips, may lead to
	// a peer that has restarted. Only the connection manager would reach its new life.
	silencePatience = 100 * time.Millisecond

	// backlogPatience is how long a dial waits on a trunk for a place in the backlog.
	backlogPatience = 30 * time.Second
)

// ErrElsewhere means that a trunk cannot serve a dial, and that another way may.
var ErrElsewhere = errors.New("the trunk cannot open the stream")

// Open opens a stream to a service port of the server, in one round trip.
func (t *Trunk) Open(ctx context.Context, port uint16, opts Options) (*Stream, error) {
	answered := make(chan struct{})
	if !t.way.MayBegin(0) {
		t.Retire()
	}
	t.mu.Lock()
	if t.retired || t.lastID == math.MaxUint32 {
		t.mu.Unlock()
		return nil, ErrElsewhere
	}
	local, remote := t.local, t.remote
	local.Port, remote.Port = ports.FirstDynamic+uint16((uint32(t.local.Port)+uint32(t.lastID))%ports.Dynamic), port
	addrs, err := pipe.TakeAddrs(t.eng, local, remote, true)
	if err != nil {
		t.mu.Unlock()
		return nil, err
	}
	s := t.newStream()
	s.configure(opts)
	s.addrs, s.answered = addrs, answered
	s.sendTerms(framing.Open, framing.Ports(port, addrs.Local.Port))
	position := t.queueEnd()
	t.advanceSoon()
	t.mu.Unlock()

	err = t.awaitAnswer(ctx, answered, position)
	t.mu.Lock()
	open := s.open
	t.mu.Unlock()
	if open {
		return s, nil
	}
	s.Release()
	return nil, err
}

// awaitAnswer waits for the answer to the request that ends at a position of the quick lane.
// It returns the error for the case that the stream is not open by then.
func (t *Trunk) awaitAnswer(ctx context.Context, answered <-chan struct{}, position uint64) error {
	t.mu.Lock()
	patience := silencePatience + 4*t.view().RTT
	t.mu.Unlock()
	tick := time.NewTicker(patience)
	defer tick.Stop()
	heard := t.quick.ch.QP.Stats().PacketsReceived
	for waited := time.Duration(0); waited < backlogPatience; waited += patience {
		select {
		case <-answered:
			return ErrElsewhere
		case <-ctx.Done():
			return t.explain(ctx.Err(), position)
		case <-tick.C:
		}
		before := heard
		if heard = t.quick.ch.QP.Stats().PacketsReceived; heard == before && !t.hasArrived(position) {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.retired = true
			break
		}
	}
	return ErrElsewhere
}

func (t *Trunk) hasArrived(position uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.advance()
	return t.quick.acked >= position
}

// explain says why a dial has run out of time, in the words of the connection manager.
func (t *Trunk) explain(err error, position uint64) error {
	switch {
	case !errors.Is(err, context.DeadlineExceeded):
		return err
	case t.hasArrived(position):
		return fmt.Errorf("%w (%w)", err, cm.ErrBusy)
	}
	return fmt.Errorf("%w: %w (%w)", transport.ErrUnreachable, err, cm.ErrSilent)
}

// receiveAnswer takes the server's Accept or Refer.
func (s *Stream) receiveAnswer(r framing.Record) error {
	if s.answered == nil {
		return framing.Violation("it answered a request that was not made")
	}
	if r.Kind == framing.Refer {
		s.stop(ErrElsewhere)
		return nil
	}
	if err := r.Terms().Check(); err != nil {
		return err
	}
	s.meet(r.Terms())
	s.open = true
	s.endDial()
	return nil
}

func (s *Stream) endDial() {
	if s.answered != nil {
		close(s.answered)
		s.answered = nil
	}
}

func (t *Trunk) receiveOpen(r framing.Record) (*Stream, error) {
	if t.door == nil || r.Stream == 0 || r.Stream != t.lastID+1 {
		return nil, framing.Violation("it opened stream %d out of turn", r.Stream)
	}
	s := t.newStream()
	s.addrs.Local, s.addrs.Remote = t.local, t.remote
	s.addrs.Local.Port, s.addrs.Remote.Port = r.Ports()
	if err := r.Terms().Check(); err != nil {
		s.failIf(err)
		return nil, t.noteRequest()
	}
	s.meet(r.Terms())
	return s, t.noteRequest()
}

// Accept opens a stream that has come to the door, and reports whether its client still
// wants it. It never waits.
func (s *Stream) Accept(opts Options) bool {
	t := s.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.failure != nil {
		return false
	}
	addrs, err := pipe.TakeAddrs(t.eng, s.addrs.Local, s.addrs.Remote, false)
	if err != nil {
		s.refer()
		return false
	}
	s.configure(opts)
	s.addrs, s.open = addrs, true
	s.sendTerms(framing.Accept, 0)
	t.advanceSoon()
	return true
}

// Refer sends the client of a stream that has come to the door to the connection manager,
// which will serve or refuse it. It never waits.
func (s *Stream) Refer() {
	s.trunk.mu.Lock()
	defer s.trunk.mu.Unlock()
	s.refer()
}

func (s *Stream) refer() {
	if t := s.trunk; s.failure == nil {
		t.send(framing.Record{Kind: framing.Refer, Stream: s.id})
		s.stop(ErrElsewhere)
		t.advanceSoon()
	}
}

// IsWithdrawn reports whether the client gave up before it learned that the stream was open.
func (s *Stream) IsWithdrawn() bool {
	s.trunk.mu.Lock()
	defer s.trunk.mu.Unlock()
	return s.withdrawn || !s.open && s.failure != nil
}

func (s *Stream) sendTerms(kind framing.Kind, b uint32) {
	terms := s.terms()
	s.trunk.send(framing.Record{Kind: kind, Flags: framing.FlagIf(terms.Assured, framing.Assured), Stream: s.id, A: uint32(terms.Window), B: b})
}
