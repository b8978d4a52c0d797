package stream

import "github.com/goroce/roce/internal/chans"

// This file is when frames are posted and reaped. All but onSent runs with the trunk's lock held.

const (
	// With busyFrames outstanding, writes come faster than they can travel singly.
	busyFrames = 4

	// worthASend is about what one trip through the kernel carries.
	worthASend = 48 << 10
)

// advanceSoon is advance, unless other writes are likely to follow at once. Then they all
// share a send, which serve makes when the goroutines that can run now have had their turn.
func (t *trunk) advanceSoon() {
	if t.unframed() < worthASend && (t.woken.Load() > 0 || t.quick.outstanding() >= busyFrames) {
		t.wakeServe()
	} else {
		t.advance()
	}
}

func (t *trunk) wakeServe() { chans.Signal(t.wakeup) }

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
	if t.postAgain {
		t.wakeServe()
	}
}

// onSent runs within the step that has taken an acknowledgement, and so does not wait for the lock.
// It wakes serve only if there is more to post, so a ping-pong wakes nobody.
func (t *trunk) onSent() {
	if t.copying.Load() {
		return
	}
	if !t.mu.TryLock() {
		t.wakeServe()
		return
	}
	defer t.mu.Unlock()
	if t.reap(); len(t.turns)+t.unframed() > 0 {
		t.wakeServe()
	}
}

// reap frees what has been acknowledged.
func (t *trunk) reap() {
	if acked := t.quick.reap((*Conn).settleQuick); acked > 0 {
		t.queue.Discard(acked)
	}
	t.bulk.reap((*Conn).settleBulk)
}
