package udp

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
)

// parkInterval is the longest that a reader polls without a break. While a
// goroutine polls, its processor never asks the runtime's network poller, so the
// host program's sockets wait for the next break.
const parkInterval = 250 * time.Microsecond

// A poller decides whether the reader tries again or parks. Waking a thread costs
// more than a trip through loopback, so after traffic the reader polls for a
// while. Other goroutines call only noteSend and after.
type poller struct {
	window    time.Duration // 0 for no polling
	takeBreak func()        // parks in the runtime's poller and comes straight back

	quietAt time.Duration // when the window ends, by clock
	parkAt  time.Duration // when the next break is due
	due     []link.Waker  // scratch for wake

	polling atomic.Bool // cleared only under mu
	sent    atomic.Bool // since the reader last looked
	waiting atomic.Bool // whether there are alarms
	mu      sync.Mutex
	alarms  []alarm
}

type alarm struct {
	at    time.Duration
	waker link.Waker
}

var epoch = time.Now()

// clock costs half as much as time.Now, which reads the wall clock too.
func clock() time.Duration { return time.Since(epoch) }

// noteRead opens the window. It comes before the handing over, so that whoever
// gets the datagrams finds the socket polling.
func (p *poller) noteRead() {
	if p.window <= 0 {
		return
	}
	now := clock()
	p.quietAt = now + p.window
	if !p.polling.Load() {
		p.parkAt = now + parkInterval
		p.polling.Store(true)
	}
}

// noteSend extends an open window, since an answer is likely.
func (p *poller) noteSend() {
	if p.polling.Load() && !p.sent.Load() {
		p.sent.Store(true)
	}
}

// keepPolling is asked when a read finds nothing. If it says no, the reader parks.
func (p *poller) keepPolling() bool {
	if !p.polling.Load() {
		return false
	}
	now := clock()
	if p.sent.Load() {
		p.sent.Store(false)
		p.quietAt = now + p.window
	}
	if now < p.quietAt {
		return true
	}
	p.stop()
	return false
}

// yield comes between two reads, and lets those run who were just handed work.
func (p *poller) yield() {
	if !p.polling.Load() {
		return
	}
	if clock() >= p.parkAt {
		p.stop() // on a busy host the break may be long
		p.takeBreak()
		p.parkAt = clock() + parkInterval
		p.polling.Store(true)
		return
	}
	if p.waiting.Load() {
		p.wake(false)
	}
	runtime.Gosched()
}

func (p *poller) stop() { p.wake(true) }

// wake rings the alarms that are due, which on stopping is all of them.
func (p *poller) wake(stopping bool) {
	p.mu.Lock()
	if stopping {
		p.polling.Store(false)
	}
	now, kept := clock(), p.alarms[:0]
	for _, a := range p.alarms {
		if stopping || a.at <= now {
			p.due = append(p.due, a.waker)
		} else {
			kept = append(kept, a)
		}
	}
	clear(p.alarms[len(kept):])
	p.alarms = kept
	p.waiting.Store(len(kept) > 0)
	p.mu.Unlock()

	for _, w := range p.due {
		w.Wake()
	}
	clear(p.due)
	p.due = p.due[:0]
}

// after implements [link.Socket.AfterPoll].
func (p *poller) after(d time.Duration, w link.Waker) bool {
	if !p.polling.Load() {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.polling.Load() {
		return false
	}
	p.alarms = append(p.alarms, alarm{clock() + d, w})
	p.waiting.Store(true)
	return true
}
