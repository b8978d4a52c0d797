package cm

import (
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
)

const (
	// An unanswered message goes out again after firstResend, then at doubling
	// intervals up to lastResend, which is about where Linux starts.
	firstResend = 100 * time.Millisecond
	lastResend  = 3200 * time.Millisecond

	// A peer whose port is closed is probably starting. Long intervals would delay the connection
	// to it, so they are replaced by closedPortResend.
	closedPortResend = 250 * time.Millisecond

	// RequestTimeout is the usual wait for the answer to a request. It is Linux's, and also the
	// most that an MRA can add to any wait.
	RequestTimeout = 70 * time.Second

	// A REP ties up a queue pair, and the peer answers both a REP and a DREQ without asking its
	// application, so their waits are shorter.
	replyTimeout      = 20 * time.Second
	disconnectTimeout = 10 * time.Second

	// CloseTimeout is the usual wait of Close, which is long enough to send a DREQ three times.
	CloseTimeout = 500 * time.Millisecond

	// An RTU that is repeated at all is repeated for this long, which is five times.
	confirmationTime = 2 * time.Second

	// The timewait period covers three of Linux's resends. Past maxTimewait
	// the oldest exchange is forgotten early. Its request may then reach the
	// application again, but cannot connect, because the peer rejects the reply.
	timewaitPeriod = 20 * time.Second
	maxTimewait    = 1024
)

// A resender is what an exchange is waiting for, and its one timer.
type resender struct {
	outgoing     mad.Message // sent until answered; nil if there is only a deadline
	sentAt       time.Time   // of the first copy of our request or reply
	interval     time.Duration
	deadline     time.Time
	acknowledged bool  // an MRA came
	obstacle     error // why a request has not arrived, if that is known

	timer *time.Timer
	due   time.Time // zero while the timer is stopped
}

// insist enters s and sends msg until the state changes or the time is up.
func (x *Exchange) insist(s state, msg mad.Message, timeout time.Duration) {
	x.prepare(s, msg, timeout)
	x.transmit()
}

// prepare is insist without the first transmission.
func (x *Exchange) prepare(s state, msg mad.Message, timeout time.Duration) {
	x.enter(s)
	x.outgoing, x.interval = msg, firstResend
	x.expireAfter(timeout)
}

func (x *Exchange) transmit() {
	if x.sentAt.IsZero() {
		x.sentAt = time.Now()
	}
	if x.state != replied || !x.Path.IsUnproven() || x.spare > 0 {
		x.spare--
		x.send(x.outgoing)
	}
	// Jitter spreads out the exchanges that lost their messages in one burst.
	jitter := time.Duration(x.m.cfg.Rand() % uint64(x.interval/4))
	x.setTimer(min(x.interval-jitter, time.Until(x.deadline)))
	if x.interval = min(2*x.interval, lastResend); errors.Is(x.obstacle, link.ErrPortClosed) {
		x.interval = closedPortResend
	}
}

func (x *Exchange) expireAfter(d time.Duration) {
	x.deadline = time.Now().Add(d)
	x.setTimer(d)
}

func (x *Exchange) setTimer(d time.Duration) {
	// Under testing/synctest, Go 1.26 runs a timer that is already due on the goroutine that sets it.
	// Two such runs at once crash the race detector (https://go.dev/issue/78156).
	d = max(d, 1)
	switch x.due = time.Now().Add(d); {
	case chans.IsReady(x.m.closed):
		x.stopTimer()
	case x.timer == nil:
		x.timer = time.AfterFunc(d, x.fire)
	default:
		x.timer.Reset(d)
	}
}

func (x *Exchange) stopTimer() {
	if x.due = (time.Time{}); x.timer != nil {
		x.timer.Stop()
	}
}

func (x *Exchange) fire() {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	switch now := time.Now(); {
	case x.due.IsZero() || now.Before(x.due): // the timer was changed while this call waited for the lock
	case now.Before(x.deadline):
		x.leaveCalls()
		x.transmit()
	default:
		x.timeOut()
	}
}

func (x *Exchange) timeOut() {
	switch x.state {
	case established:
		x.enter(established)
	case disconnecting:
		x.unconfirmed = true
		x.finish(nil, nil)
	case finished:
		x.m.forgetOldest()
	case pending:
		x.abandon(errExpired)
	default:
		x.abandon(x.unanswered())
	}
}

func (x *Exchange) noteAnswer() {
	if x.roundTrip == 0 {
		x.roundTrip = max(1, time.Since(x.sentAt))
	}
}

// receiveMRA extends a wait, once. Resending goes on, since nothing else would
// recover a lost REJ.
func (x *Exchange) receiveMRA(mra *mad.MRA) {
	more := RequestTimeout // a caller's shorter time-out applies only to a silent peer
	switch {
	case x.state == requesting && mra.Subject == mad.SubjectREQ:
		x.obstacle = nil
	case x.state == replied && mra.Subject == mad.SubjectREP && mra.Local == x.remoteID:
		more = min(mra.Timeout.Duration(), more)
	default:
		return
	}
	if !x.acknowledged && more > time.Until(x.deadline) {
		x.deadline = time.Now().Add(more)
	}
	x.noteAnswer()
	x.acknowledged = true
}

func (x *Exchange) noteUndelivered(why error) {
	switch {
	case x.isAsking():
		if x.obstacle = why; x.m.cfg.FailFast || link.IsFinal(why) {
			x.finish(x.unanswered(), nil)
		}
	case x.state == disconnecting && (errors.Is(why, link.ErrPortClosed) || link.IsFinal(why)):
		x.timeOut()
	}
}

// unanswered returns the error for giving up on x now.
func (x *Exchange) unanswered() error {
	switch {
	case x.obstacle != nil:
		return fmt.Errorf("%w: %w", ErrSilent, x.obstacle)
	case x.acknowledged:
		return ErrBusy
	case x.state == requesting && x.Path.IsStandard():
		return fmt.Errorf("%w; if it is up, suspect a firewall, or NAT, which a standard peer cannot cross", ErrSilent)
	}
	return ErrSilent
}
