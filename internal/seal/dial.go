package seal

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
)

// This file is the client's end of a handshake.

const (
	// Without progress the client sends again, at intervals that double.
	firstResend, lastResend = 100 * time.Millisecond, 800 * time.Millisecond

	// Anybody who sees a handshake can forge an unencrypted refusal, so a refusal does not end the handshake
	// at once. It becomes the handshake's error only if no progress follows for refusalTime plus two round
	// trips.
	refusalTime = 500 * time.Millisecond
)

// ErrSilent means that a handshake has gone unanswered.
var ErrSilent = errors.New("the peer does not answer the encrypted handshake")

// A dial is the handshake of a client.
type dial struct {
	*handshake
	obstacle atomic.Pointer[error] // the latest sign of failure, unless there has been progress since
	retried  atomic.Bool           // the server has answered the first packet, and no other
	done     chan struct{}
	err      error // set before done is closed

	heardBefore uint64 // how far the predecessor's packet numbers had come when the dial began
	requestedAt time.Time
	stalled     bool // the timer has fired since the last progress
	interval    time.Duration
	resend      *time.Timer
	giveUp      <-chan time.Time // after a refusal
}

// newDial registers a handshake. The caller holds the endpoint's lock.
func (t *Tunnel) newDial(predecessor *Session) *dial {
	d := &dial{handshake: t.endpoint.newHandshake(t.target, newID(), 0), done: make(chan struct{}), interval: firstResend}
	d.tunnel, d.predecessor, d.signs = t, predecessor, make(chan error, 1)
	if predecessor != nil {
		d.heardBefore = predecessor.in.expected.Load()
	}
	return d
}

// run succeeds once the server has sent a packet in the session, which shows that it has accepted this end.
// It returns context.Canceled if the handshake is of no more use, although another may be.
func (d *dial) run() (err error) {
	defer d.unregister()
	initial := &d.levels[Initial]
	initial.write, initial.read = initialKeys(d.id)
	d.resend = time.NewTimer(d.interval)
	defer d.resend.Stop()
	for d.requestRetry(); err == nil; {
		select {
		case datagram := <-d.inbox:
			err = d.takeFromServer(datagram)
		case sign := <-d.signs:
			err = d.takeSign(sign)
		case <-d.resend.C:
			err = d.sendAgain()
		case <-d.giveUp:
			err = *d.obstacle.Load()
		case <-d.confirmed:
			return nil
		case <-d.ctx.Done():
			err = d.ctx.Err()
		}
	}
	if d.finished {
		d.discard(errIdle)
	}
	return err
}

// requestRetry sends the handshake's first packet.
func (d *dial) requestRetry() {
	d.requestedAt = time.Now()
	if err := d.sendFrame(Initial, 0, d.predecessorID().append([]byte{requestFrame})); err != nil {
		d.tell(err)
	}
}

// sendAgain always asks for another retry, since that shows whether the server still honours the first.
func (d *dial) sendAgain() error {
	if old := d.predecessor; old != nil && old.Err() == nil && old.in.expected.Load() != d.heardBefore {
		return context.Canceled // the server has the old session after all
	}
	if d.giveUp == nil { // after a refusal there is time for only a few tries
		d.interval = max(d.interval, min(2*d.interval, lastResend))
	}
	d.resend.Reset(d.interval)
	d.stalled = true
	if d.requestRetry(); d.conn == nil {
		d.endpoint.cfg.Unanswered(link.Envelope{Src: d.local, Dst: d.remote}, d.id)
	} else if d.sendFrames(true); d.finished {
		d.ping() // in case only the server's first packet was lost
	}
	return nil
}

func (d *dial) takeFromServer(datagram []byte) error {
	header, frame := d.receive(datagram)
	switch {
	case frame == nil:
		return nil
	case frame[0] == retryFrame:
		return d.takeRetry(header.Src)
	}
	before := d.levels[header.Kind].received
	err := d.take(header.Kind, frame)
	if d.levels[header.Kind].received > before {
		d.noteProgress()
	}
	if err != nil && frame[0] == alertFrame && header.Kind == Initial {
		return d.takeSign(err)
	}
	return err
}

func (d *dial) takeRetry(serverID ID) error {
	switch {
	case d.conn != nil && d.stalled && serverID != d.peerID:
		return context.Canceled // the server has probably restarted, and drops all that has its former ID
	case d.conn != nil:
		return nil
	}

	// After several requests, the retry may answer an earlier one, and the measured round trip is then too
	// short. The resend interval gives a floor for it.
	if d.peerID, d.roundTrip = serverID, time.Since(d.requestedAt); d.stalled {
		d.roundTrip = max(d.roundTrip, min(d.interval/2, firstResend))
	}
	d.noteProgress()
	d.retried.Store(true)
	return d.startTLS()
}

func (d *dial) noteProgress() {
	d.interval, d.giveUp, d.stalled = firstResend+2*d.roundTrip, nil, false
	d.resend.Reset(d.interval)
	d.obstacle.Store(nil)
	d.retried.Store(false)
}

// takeSign handles a sign of failure that anybody could have forged. It returns an error only if the
// handshake must end now.
func (d *dial) takeSign(sign error) error {
	if d.giveUp != nil || d.levels[Handshake].read != nil {
		return nil
	}
	d.obstacle.Store(&sign)
	switch closed := errors.Is(sign, link.ErrPortClosed); {
	case errors.Is(sign, link.ErrTooLarge) && d.endpoint.cfg.FailFast:
		return d.unanswered()
	case errors.Is(sign, link.ErrEncryption):
		d.giveUp = time.After(refusalTime + 2*d.roundTrip)
	case d.endpoint.cfg.FailFast && d.conn == nil && (closed || errors.Is(sign, link.ErrHostUnreachable) || errors.Is(sign, link.ErrBlocked)):
		return d.unanswered()
	case closed: // the server is probably starting
		d.interval = firstResend
	}
	return nil
}

func (d *dial) unanswered() error {
	switch obstacle := d.obstacle.Load(); {
	case obstacle != nil && errors.Is(*obstacle, link.ErrTooLarge):
		return tooSmallError{*obstacle}
	case obstacle != nil:
		return fmt.Errorf("%w: %w", ErrSilent, *obstacle)
	case d.retried.Load():
		return fmt.Errorf("%w after its first, short packet; a link on the path may be too small for the others, of %d bytes", ErrSilent, maxLongLen)
	}
	return ErrSilent
}

// A tooSmallError is ErrSilent where the peer is not to blame.
type tooSmallError struct{ cause error }

func (e tooSmallError) Unwrap() []error { return []error{ErrSilent, e.cause} }

func (e tooSmallError) Error() string {
	return fmt.Sprintf("the link is too small for an encrypted handshake, whose datagrams have %d bytes: %v", maxLongLen, e.cause)
}

// leeway returns for how long a queue pair may have heard from another holder than the one that d has found.
// A peer that has just renewed its certificate still sends in a session with the old one, and the queue
// pair's first answer is what starts this handshake. A device with a shared key never changes its own.
func (d *dial) leeway() time.Duration {
	if d.predecessor != nil || d.name == sharedName {
		return 0
	}
	return handshakeTime
}

func (h *handshake) tell(sign error) {
	select {
	case h.signs <- sign:
	default:
	}
}

// Explain passes an unauthenticated reason for failure to the handshake with the given ID, and reports
// whether that handshake exists. If why matches link.ErrEncryption, the handshake gives up soon unless it
// makes progress.
func (e *Endpoint) Explain(id ID, why error) bool {
	e.mu.RLock()
	defer e.mu.RUnlock()
	h := e.handshakes[id]
	if h != nil {
		h.tell(why)
	}
	return h != nil
}
