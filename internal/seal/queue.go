package seal

import (
	"errors"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file sends the packets of queue pairs that are connected by hand, and so have no session. The first
// packet for a peer starts a handshake, and packets wait in a queue until that handshake ends.

const (
	// These limit the bytes that may wait for handshakes: with all peers together, and with one peer.
	maxWaiting, maxWaitingForOne = 32 << 20, 2 << 20

	// failurePause keeps a stream of datagrams from starting one doomed handshake after another.
	failurePause = time.Second
)

// ErrMulticast is the error for using multicast on a device that encrypts. A session has only two ends.
var ErrMulticast = errors.New("a device that encrypts cannot use multicast")

var errQueueFull = errors.New("too many packets wait for encrypted handshakes")

// Send seals b and sends it in b.Session. If b names no session, Send uses the session for its destination,
// whose peer must own the configured ServerName or, without one, the destination's IP address. If that
// session does not exist yet, Send queues a copy of b and does not wait for the handshake. The caller keeps
// b.
func (e *Endpoint) Send(b *link.Batch) (err error) {
	s, _ := b.Session.(*Session)
	if s == nil {
		if s, err = e.sessionOrQueue(b); s == nil {
			return err
		}
		s.awaitFlush()
	}
	return s.send(b)
}

func (e *Endpoint) sessionOrQueue(b *link.Batch) (*Session, error) {
	l := e.byHand(&b.Envelope)
	e.mu.RLock()
	_, s := e.find(l)
	e.mu.RUnlock()
	if s != nil {
		return s, nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	bridge := e.latest[l]
	if l, s = e.find(l); s != nil {
		return s, nil
	}
	if err := e.failures[l]; err != nil {
		return nil, err
	}
	h, err := e.begin(l, nil)
	if err != nil {
		return nil, err
	}
	if bridge != nil && bridge.mayBridge() {
		return bridge, nil
	}
	waits := b.Clone(0, len(b.Buf))
	if e.waiting+cost(waits) > maxWaiting || h.queued+cost(waits) > maxWaitingForOne {
		waits.Free()
		return nil, errQueueFull
	}
	h.queue, h.queued, e.waiting = append(h.queue, waits), h.queued+cost(waits), e.waiting+cost(waits)
	return nil, nil
}

// find returns the line and the session, if any, for a route's packets. The caller holds e.mu.
func (e *Endpoint) find(l line) (line, *Session) {
	if l.epoch == 0 {
		return e.current(l)
	}
	return l, e.lines[l]
}

func cost(b *link.Batch) int {
	const bookkeeping = 256
	return cap(b.Buf) + bookkeeping
}

var errOtherHolder = errors.New("the peer has another certificate than before")

// leeway returns for how long a queue pair may have heard from another holder than the one that h has found.
// A peer that has just renewed its certificate still sends in a session with the old one, and the queue
// pair's first answer is what starts this handshake. A device with a shared key never changes its own.
func (h *handshake) leeway() time.Duration {
	if h.predecessor != nil || h.name == sharedName {
		return 0
	}
	return handshakeTime
}

// settle sends or drops the packets that have waited for a handshake that is now over, and reports whether
// there were any.
func (h *handshake) settle() (hadQueue bool) {
	e, err := h.endpoint, h.err
	if err == nil && h.doubt == nil && e.cfg.Introduce(h.remote, h.epoch, h.holder, h.leeway()) {
		err = errOtherHolder // some of the packets may have been meant for the former holder
	} else if err != nil && !errors.Is(err, link.ErrEncryption) {
		err = h.unanswered()
	}
	h.flush.Lock()
	defer h.flush.Unlock()
	h.flushing.Store(true)
	defer h.flushing.Store(false)
	queue := h.conclude()
	for _, b := range queue {
		failure := err
		if failure == nil {
			failure = h.send(b)
		}
		for i := 0; failure != nil && i < b.Len(); i++ {
			e.drop(packet.DropSendFailed, h.remote, failure.Error())
		}
		b.Free()
	}
	return len(queue) > 0
}

// awaitFlush keeps a sender from overtaking the packets that have waited.
func (s *Session) awaitFlush() {
	if s.flushing.Load() {
		s.flush.Lock()
		defer s.flush.Unlock()
	}
}

// conclude puts the session in the place of the handshake, and returns the packets that have waited.
func (h *handshake) conclude() (queue []*link.Batch) {
	e := h.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.handshakes, h.id)
	delete(e.dialling, h.line)
	queue, h.queue, e.waiting = h.queue, nil, e.waiting-h.queued
	switch {
	case h.err == nil && h.Err() == nil:
		e.lines[h.line], e.latest[h.inAnyEpoch()] = h.Session, h.Session
	case (len(queue) > 0 || e.latest[h.inAnyEpoch()] != nil) && errors.Is(h.err, link.ErrEncryption):
		e.failures[h.line] = h.err
		time.AfterFunc(failurePause, func() {
			e.mu.Lock()
			defer e.mu.Unlock()
			delete(e.failures, h.line)
		})
	}
	return queue
}
