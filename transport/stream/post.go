package stream

import "github.com/goroce/roce/transport/internal/conn"

// This file is when frames are posted and reaped. All here runs with the trunk's lock held.

const (
	// With busyFrames outstanding, writes come faster than they can travel singly.
	busyFrames = 4

	// worthASend is about what one trip through the kernel carries.
	worthASend = 48 << 10
)

// advanceSoon is advance, unless other writes are likely to follow at once. Then they all
// share a send, which serve makes when the goroutines that can run now have had their turn.
func (t *trunk) advanceSoon() {
	if t.unframed() < worthASend && (t.woken.Load() > 0 || t.quick.frames >= busyFrames) {
		t.wakeServe()
	} else {
		t.advance()
	}
}

func (t *trunk) wakeServe() { conn.Signal(t.wakeup) }

// advance posts all that it can. It releases the lock meanwhile, since a post may send.
func (t *trunk) advance() {
	if t.postAgain = t.posting; t.posting || t.conn == nil || t.err != nil {
		return
	}
	t.reap()
	t.frameBulk()
	t.frameQuick()
	if len(t.quick.ready)+len(t.bulk.ready) > 0 {
		t.posting = true
		t.mu.Unlock()
		t.quick.post()
		t.bulk.post()
		t.mu.Lock()
		t.posting = false
	}
	if t.err == nil && (t.watch() || t.postAgain) {
		t.wakeServe()
	}
}

// watch sees to it that the frames will be reaped, and reports whether some just were. While
// nothing hangs on them the next write does that, so a ping-pong wakes nobody.
func (t *trunk) watch() (reaped bool) {
	quick := t.quick.frames > 0 && (t.watchers > 0 || t.quick.frames == maxFrames)
	bulk := t.bulk.frames > 0 && (t.watchers > 0 || t.unposted > 0)
	if quick {
		t.quick.CQ.Arm()
	}
	if bulk {
		t.bulk.CQ.Arm()
	}
	if !t.reaperSet && t.quick.frames+t.bulk.frames > 0 {
		t.reaperSet = true
		t.reaper.Reset(reapDelay)
	}
	return (quick || bulk) && t.reap()
}

func (t *trunk) onReaper() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.reaperSet = false
	t.advance()
}

// reap frees what has been acknowledged, and reports whether there was any.
func (t *trunk) reap() bool {
	quick := t.quick.reap(t.done[:], (*Conn).settleQuick)
	if quick > 0 {
		t.queue.Discard(quick)
	}
	return quick+t.bulk.reap(t.done[:], (*Conn).settleBulk) > 0
}

// dropFrames frees what the lanes were sending, once their queue pairs are gone.
func (t *trunk) dropFrames() {
	for _, r := range t.bulk.receipts {
		r.stream.settleBulk(r.bytes)
	}
	t.queue.Discard(t.queue.Len())
	t.quick.frames, t.bulk.frames = 0, 0
	t.quick.receipts, t.bulk.receipts, t.turns, t.starved = nil, nil, nil, nil
}
