package cm

import (
	"container/heap"
	"errors"
	"fmt"
	"net/netip"
	"time"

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

	// RequestPatience is the usual wait for the answer to a request. It is
	// Linux's, and also the most that an MRA can add to any wait.
	RequestPatience = 70 * time.Second

	// A REP ties up a queue pair, and the peer answers both a REP and a DREQ without asking its
	// application, so their waits are shorter.
	replyPatience      = 20 * time.Second
	disconnectPatience = 10 * time.Second

	// Through NAT an RTU is repeated for this long, which is five times.
	confirmationTime = 2 * time.Second

	// The timewait period covers three of Linux's resends. Past maxTimewait
	// the oldest exchange is forgotten early. Its request may then reach the
	// application again, but cannot connect, because the peer rejects the reply.
	timewaitPeriod = 20 * time.Second
	maxTimewait    = 1024
)

// These are the time-outs and the retry count that our messages tell the peer.
const (
	ourResponseTime  mad.Timeout = 18 // 1.07 s: Linux resends its REP and DREQ at this pace
	peerResponseTime mad.Timeout = 20 // 4.3 s

	// Linux waits backlogTime for each of its 15 retries, so an MRA with this value does not make
	// it give up sooner.
	backlogTime  mad.Timeout = 20
	decisionTime mad.Timeout = 24 // 69 s
	peerRetries              = 15
)

// A timer is what an exchange is waiting for.
type timer struct {
	outgoing mad.Message // sent until answered; nil if there is only a deadline
	interval time.Duration
	deadline time.Time
	due      time.Time
	index    int // in the heap, or -1
}

// insist enters s and sends msg until the state changes or patience runs out.
func (m *Machine) insist(x *Exchange, s state, msg mad.Message, patience time.Duration) {
	m.prepare(x, s, msg, patience)
	m.transmit(x)
}

// prepare is insist without the first transmission.
func (m *Machine) prepare(x *Exchange, s state, msg mad.Message, patience time.Duration) {
	m.enter(x, s)
	x.outgoing, x.interval, x.deadline = msg, firstResend, m.now.Add(patience)
}

// isRationed reports whether the REPs of x are limited by sparePerRequest. That is so through NAT
// without an encrypted session: the client's address has yet to show that it receives our packets,
// and is one that a standard peer would not answer.
func (x *Exchange) isRationed() bool { return x.Path.Translated && x.Path.Session == nil }

func (m *Machine) noteAnswer(x *Exchange) {
	if x.roundTrip == 0 {
		x.roundTrip = max(1, m.now.Sub(x.sentAt))
	}
}

func (m *Machine) transmit(x *Exchange) {
	if x.sentAt.IsZero() {
		x.sentAt = m.now
	}
	if limited := x.state == replied && x.isRationed(); !limited || x.spare > 0 {
		x.spare--
		m.cfg.Send(x.Path, x.outgoing)
	}
	// Jitter spreads out the exchanges that lost their messages in one burst.
	jitter := time.Duration(m.cfg.Rand() % uint64(x.interval/4))
	m.wakeAfter(x, min(x.interval-jitter, x.deadline.Sub(m.now)))
	if x.interval = min(2*x.interval, lastResend); errors.Is(x.obstacle, link.ErrPortClosed) {
		x.interval = closedPortResend
	}
}

func (m *Machine) wakeAfter(x *Exchange, d time.Duration) {
	x.due = m.now.Add(d)
	heap.Push(&m.timers, x)
}

// receiveMRA extends a wait, once. Resending goes on, since nothing else would
// recover a lost REJ.
func (m *Machine) receiveMRA(x *Exchange, mra *mad.MRA) {
	ofRequest := x.state == requesting && mra.Subject == mad.SubjectREQ
	ofReply := x.state == replied && mra.Subject == mad.SubjectREP && mra.Local == x.remoteID
	if ofRequest {
		x.obstacle = nil
	}
	if x.acknowledged || !ofRequest && !ofReply {
		return
	}
	m.noteAnswer(x)
	x.acknowledged = true
	more := RequestPatience // a caller's shorter patience applies only to a silent peer
	if ofReply {
		more = min(mra.Timeout.Duration(), more)
	}
	if until := m.now.Add(more); until.After(x.deadline) {
		x.deadline = until
	}
}

func (m *Machine) timeOut(x *Exchange) {
	switch x.state {
	case established:
		x.outgoing = nil
	case disconnecting:
		x.unconfirmed = true
		m.finish(x, nil, nil)
	case pending:
		m.Abandon(x, ErrExpired)
	default:
		m.Abandon(x, m.Unanswered(x))
	}
}

// Unanswered returns the error for giving up on x now.
func (m *Machine) Unanswered(x *Exchange) error {
	switch {
	case x.obstacle != nil:
		return fmt.Errorf("%w: %w", ErrSilent, x.obstacle)
	case x.acknowledged:
		return ErrBusy
	case x.state == requesting && !x.Path.Translated && x.Path.Session == nil:
		return fmt.Errorf("%w; if it is up, suspect a firewall, or NAT, which a standard peer cannot cross", ErrSilent)
	}
	return ErrSilent
}

// Undelivered handles the news that a message of ours has not arrived. The random ID in the message
// shows that the news is not forged.
func (m *Machine) Undelivered(to netip.AddrPort, msg mad.Message, why error) {
	x := m.exchanges[msg.Head().Local]
	switch {
	case x == nil || x.outgoing == nil || !sameHost(x.Path.Dst, to) || msg.Head().Transaction != x.outgoing.Head().Transaction:
	case x.state == requesting || x.state == lookingUp:
		if x.obstacle = why; m.cfg.FailFast || link.IsFinal(why) {
			m.finish(x, m.Unanswered(x), nil)
		}
	case x.state == disconnecting && (errors.Is(why, link.ErrPortClosed) || link.IsFinal(why)):
		m.timeOut(x)
	}
}

type timerHeap []*Exchange

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].due.Before(h[j].due) }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *timerHeap) Push(v any) {
	x := v.(*Exchange)
	x.index, *h = len(*h), append(*h, x)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	x := (*h)[last]
	(*h)[last], *h, x.index = nil, (*h)[:last], -1
	return x
}

// A remnant is what it takes to answer the late messages of a finished exchange.
type remnant struct {
	id      mad.CommID
	key     requestKey
	peer    netip.AddrPort
	verdict mad.Message
	until   time.Time
}

type timewait struct {
	queue     []*remnant // oldest first
	byID      map[mad.CommID]*remnant
	byRequest map[requestKey]*remnant
}

func (t *timewait) add(r *remnant) {
	if len(t.queue) == maxTimewait {
		t.dropOldest()
	}
	t.queue, t.byID[r.id] = append(t.queue, r), r
	if r.key != (requestKey{}) {
		t.byRequest[r.key] = r
	}
}

func (t *timewait) expire(now time.Time) {
	for len(t.queue) > 0 && !t.queue[0].until.After(now) {
		t.dropOldest()
	}
}

func (t *timewait) dropOldest() {
	delete(t.byID, t.queue[0].id)
	delete(t.byRequest, t.queue[0].key)
	t.queue[0], t.queue = nil, t.queue[1:]
}

func (t *timewait) next() (time.Time, bool) {
	if len(t.queue) == 0 {
		return time.Time{}, false
	}
	return t.queue[0].until, true
}
