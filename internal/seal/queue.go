package seal

import (
	"errors"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file sends the packets of queue pairs that no dial has given a session. The first of them
// starts a handshake, and waits for it.

const (
	maxWaiting = 16 << 20 // bytes, for all peers

	// failurePause keeps a stream of datagrams from starting one doomed handshake after another.
	failurePause = time.Second
)

// ErrMulticast is why a sealed device has no groups.
var ErrMulticast = errors.New("a device that encrypts cannot use multicast")

var errQueueFull = errors.New("too many packets wait for encrypted handshakes")

// Send seals b and sends it, in its session or else in one whose peer is verified as that of a queue
// pair which is connected by hand. It does not wait for a handshake. The caller keeps b.
func (e *Endpoint) Send(b *link.Batch) (err error) {
	s, _ := b.Session.(*Session)
	if s == nil {
		if s, err = e.sessionOrQueue(b); s == nil {
			return err
		}
	}
	return s.send(b)
}

func (e *Endpoint) sessionOrQueue(b *link.Batch) (*Session, error) {
	l := e.byHand(&b.Envelope)
	e.mu.RLock()
	s := e.lines[l]
	e.mu.RUnlock()
	if s != nil {
		return s, nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if s := e.lines[l]; s != nil {
		return s, nil
	}
	if err := e.failures[l]; err != nil {
		return nil, err
	}
	h, err := e.begin(l, nil)
	if err != nil {
		return nil, err
	}
	waits := b.Clone(0, len(b.Buf))
	if e.waiting+cost(waits) > maxWaiting {
		waits.Free()
		return nil, errQueueFull
	}
	h.queue, e.waiting = append(h.queue, waits), e.waiting+cost(waits)
	return nil, nil
}

func cost(b *link.Batch) int {
	const bookkeeping = 256
	return cap(b.Buf) + bookkeeping
}

// settle sends or drops what has waited for a handshake that is over, and reports whether there was
// any. Only then can others find the session, so that nothing overtakes those packets.
func (h *handshake) settle() (hadQueue bool) {
	e := h.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	for len(h.queue) > 0 {
		queue := h.queue
		h.queue, hadQueue = nil, true
		e.mu.Unlock()
		freed := h.flush(queue)
		e.mu.Lock()
		e.waiting -= freed
	}
	delete(e.handshakes, h.id)
	delete(e.dialling, h.line)
	switch {
	case h.err == nil && h.Err() == nil:
		e.lines[h.line] = h.Session
	case hadQueue && errors.Is(h.err, link.ErrEncryption):
		e.failures[h.line] = h.err
		time.AfterFunc(failurePause, func() {
			e.mu.Lock()
			defer e.mu.Unlock()
			delete(e.failures, h.line)
		})
	}
	return hadQueue
}

func (h *handshake) flush(queue []*link.Batch) (freed int) {
	for _, b := range queue {
		err := h.err
		if err == nil {
			err = h.send(b)
		} else if !errors.Is(err, link.ErrEncryption) {
			err = h.unanswered()
		}
		for i := 0; err != nil && i < b.Len(); i++ {
			h.endpoint.drop(packet.DropSendFailed, h.remote, err.Error())
		}
		freed += cost(b)
		b.Free()
	}
	return freed
}
