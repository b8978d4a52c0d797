package seal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file is the client's end of a handshake.

const (
	// Without progress the client sends again, at intervals that double.
	firstResend, lastResend = 100 * time.Millisecond, 800 * time.Millisecond

	// Anybody who sees a handshake can forge an unencrypted refusal, so a refusal does not end the handshake
	// at once. It becomes the handshake's error only if no progress follows for noticeTime plus two round
	// trips.
	noticeTime = 500 * time.Millisecond

	maxDialling = 1024
)

// ErrSilent means that a handshake has gone unanswered.
var ErrSilent = errors.New("the peer does not answer the encrypted handshake")

var errTooManyDials = errors.New("too many encrypted handshakes are under way")

// A dial is the part of a handshake that only a client has.
type dial struct {
	news     chan error // unauthenticated signs of failure: refusals and ICMP errors
	obstacle atomic.Pointer[error]
	done     chan struct{}
	err      error // set before done is closed

	knockedAt time.Time
	interval  time.Duration
	resend    *time.Timer
	giveUp    <-chan time.Time // after a notice

	// The endpoint's lock guards these.
	queue  []*link.Batch
	queued int // bytes
}

// Dial returns a session along route. Its peer has proved that it owns the configured ServerName or, without
// one, host. Dials for the same addresses and name share one session, while that is fresh, and one
// handshake. Dial keeps trying until ctx ends, unless the handshake fails for a reason other than a time-out.
func (e *Endpoint) Dial(ctx context.Context, route link.Envelope, host string) (*Session, error) {
	l := line{local: route.Src, remote: route.Dst, name: e.trust.nameFor(host, route.Dst.Addr())}
	for {
		s, h, err := e.findOrBegin(l)
		if s != nil || err != nil {
			return s, err
		}
		select {
		case <-h.done:
		case <-ctx.Done():
			return nil, h.unanswered()
		}
		if h.err != nil && !errors.Is(h.err, context.DeadlineExceeded) && !errors.Is(h.err, context.Canceled) {
			return nil, h.err
		}
	}
}

func (e *Endpoint) findOrBegin(l line) (*Session, *handshake, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	l, s := e.current(l)
	if s != nil {
		return s, nil, nil
	}
	h, err := e.begin(l, nil)
	return nil, h, err
}

// succeed starts or finds the handshake that would replace s. It returns nil if there can be none now.
func (e *Endpoint) succeed(s *Session) *handshake {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.lines[s.line] != s {
		return nil
	}
	h, _ := e.begin(s.line, s) // after an error, the watch tries again
	return h
}

// begin returns the handshake for a line, and starts one if there is none. The caller holds e.mu.
func (e *Endpoint) begin(l line, predecessor *Session) (*handshake, error) {
	switch h := e.dialling[l]; {
	case e.ctx.Err() != nil:
		return nil, net.ErrClosed
	case h != nil:
		return h, nil
	case len(e.dialling) >= maxDialling:
		return nil, errTooManyDials
	}
	h := e.newHandshake(e.newSession(l, newID(), 0))
	h.predecessor, h.news, h.done = predecessor, make(chan error, 1), make(chan struct{})
	e.dialling[l] = h
	e.running.Go(func() { h.endDial(h.call()) })
	return h, nil
}

// call runs the client's side of the handshake. It succeeds once the server has sent a packet in the session,
// which shows that the server has accepted this end.
func (h *handshake) call() (err error) {
	defer h.closeTLS()
	initial := &h.levels[Initial]
	initial.write, initial.read = initialKeys(h.id)
	h.interval, h.resend, h.knockedAt = firstResend, time.NewTimer(firstResend), time.Now()
	defer h.resend.Stop()
	for h.knock(); err == nil; {
		select {
		case datagram := <-h.inbox:
			err = h.takeFromServer(datagram)
		case news := <-h.news:
			err = h.takeNews(news)
		case <-h.resend.C:
			h.sendAgain()
		case <-h.giveUp:
			err = *h.obstacle.Load()
		case <-h.confirmed:
			return nil
		case <-h.ctx.Done():
			err = h.ctx.Err()
		}
	}
	return err
}

func (h *handshake) knock() {
	if err := h.sendFrame(Initial, h.predecessorID().append([]byte{knockFrame})); err != nil {
		h.tell(err)
	}
}

func (h *handshake) sendAgain() {
	if h.giveUp == nil { // after a notice there is time for only a few tries
		h.interval = max(h.interval, min(2*h.interval, lastResend))
	}
	h.resend.Reset(h.interval)
	if h.conn == nil {
		h.knock()
		h.endpoint.cfg.Unanswered(link.Envelope{Src: h.local, Dst: h.remote}, h.id)
		h.knockedAt = time.Now()
		return
	}
	if h.sendFrames(true); h.finished {
		h.ping() // in case only the server's first packet was lost
	}
}

func (h *handshake) takeFromServer(datagram []byte) error {
	header, frame := h.receive(datagram)
	if frame == nil || frame[0] == retryFrame && h.conn != nil {
		return nil
	}
	if frame[0] == retryFrame {
		// After several knocks, the retry may answer an earlier one, and the measured round trip is then too
		// short. The resend interval gives a floor for it.
		h.peerID, h.roundTrip = header.Src, time.Since(h.knockedAt)
		if h.levels[Initial].number > 1 {
			h.roundTrip = max(h.roundTrip, min(h.interval/2, firstResend))
		}
		h.noteProgress()
		return h.startTLS()
	}
	before := h.levels[header.Kind].received
	err := h.take(header.Kind, frame)
	if h.levels[header.Kind].received > before {
		h.noteProgress()
	}
	if err != nil && frame[0] == alertFrame && header.Kind == Initial {
		return h.takeNews(err)
	}
	return err
}

func (h *handshake) noteProgress() {
	h.interval, h.giveUp = firstResend+2*h.roundTrip, nil
	h.resend.Reset(h.interval)
	h.obstacle.Store(nil)
}

// takeNews handles a sign of failure that anybody could have forged. It returns an error only if the
// handshake must end now.
func (h *handshake) takeNews(news error) error {
	isNotice := errors.Is(news, link.ErrEncryption)
	isBounce := errors.Is(news, link.ErrPortClosed) || errors.Is(news, link.ErrHostUnreachable) || errors.Is(news, link.ErrBlocked)
	if h.giveUp != nil || h.levels[Handshake].read != nil {
		return nil
	}
	h.obstacle.Store(&news)
	switch {
	case isNotice:
		h.giveUp = time.After(noticeTime + 2*h.roundTrip)
	case isBounce && h.endpoint.cfg.FailFast && h.conn == nil:
		return h.unanswered()
	case errors.Is(news, link.ErrPortClosed): // the server is probably starting
		h.interval = firstResend
	}
	return nil
}

func (h *handshake) unanswered() error {
	if obstacle := h.obstacle.Load(); obstacle != nil {
		return fmt.Errorf("%w: %w", ErrSilent, *obstacle)
	}
	return ErrSilent
}

func (h *handshake) tell(news error) {
	select {
	case h.news <- news:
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

// Bounced passes an ICMP error to the handshake whose packet it quotes. Established sessions do not need
// them, because they probe a silent peer in any case (watch.go).
func (e *Endpoint) Bounced(b link.ICMPError) {
	if header, ok := ParseHeader(b.Quote); ok {
		e.Explain(header.Src, b.Cause)
	}
}

// Quoted returns the session whose packet an ICMP error quotes, or nil.
func (e *Endpoint) Quoted(quote []byte) *Session {
	if len(quote) < shortHeaderLen || quote[0]&longForm != 0 {
		return nil
	}
	for _, s := range e.all() {
		if s.peerID == idAt(quote[1:]) && s.Err() == nil {
			return s
		}
	}
	return nil
}

func (h *handshake) endDial(err error) {
	e := h.endpoint
	h.cancel()
	if err != nil && h.finished {
		h.close()
		e.forget(h.Session)
	}
	switch {
	case h.predecessor == nil:
	case err == nil:
		h.predecessor.end(errForgotten)
	case errors.Is(err, link.ErrEncryption): // may be forged, so the old session's connections stay
		e.unlist(h.predecessor)
	}
	h.err = cmp.Or(err, h.Err())
	hadQueue := h.settle()
	if errors.Is(err, link.ErrEncryption) {
		e.drop(packet.DropHandshake, h.remote, err.Error())
		if hadQueue {
			e.cfg.Failed(h.remote, h.epoch, err)
		}
	}
	close(h.done)
}

// byHand returns the line for the packets of a queue pair that is connected by hand.
func (e *Endpoint) byHand(route *link.Envelope) line {
	return line{netip.AddrPortFrom(route.Src.Addr(), e.cfg.Port), route.Dst, e.trust.nameFor("", route.Dst.Addr()), route.Epoch}
}
