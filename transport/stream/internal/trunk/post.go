package trunk

// This file is when frames are posted and reaped. All here runs with the trunk's lock held.

const (
	// With busyFrames outstanding, writes come faster than they can travel singly.
	busyFrames = 4

	// worthASend is about what one trip through the kernel carries.
	worthASend = 48 << 10
)

// advanceSoon is advance, unless other writes are likely to follow at once. Then they all
// share a send, which serve makes when the goroutines that can run now have had their turn.
func (t *Trunk) advanceSoon() {
	if t.unframed() < worthASend && (t.woken.Load() > 0 || t.quick.frames >= busyFrames) {
		t.ring()
	} else {
		t.advance()
	}
}

func (t *Trunk) ring() {
	select {
	case t.bell <- struct{}{}:
	default:
	}
}

// advance posts all that it can. It releases the lock meanwhile, since a post may send.
func (t *Trunk) advance() {
	if t.postAgain = t.posting; t.posting || !t.started || t.err != nil {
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
		t.ring()
	}
}

// watch sees to it that the frames will be reaped, and reports whether some just were. While
// nothing hangs on them the next write does that, so a ping-pong wakes nobody.
func (t *Trunk) watch() (reaped bool) {
	quick := t.quick.frames > 0 && (t.watchers > 0 || t.quick.frames == maxFrames)
	bulk := t.bulk.frames > 0 && (t.watchers > 0 || t.unposted > 0)
	if quick {
		t.quick.ch.SendCQ.Arm()
	}
	if bulk {
		t.bulk.ch.SendCQ.Arm()
	}
	if !t.reaperSet && t.quick.frames+t.bulk.frames > 0 {
		t.reaperSet = true
		t.reaper.reset(reapDelay)
	}
	return (quick || bulk) && t.reap()
}

func (t *Trunk) onReaper() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.reaperSet = false
	t.advance()
}

// reap frees what has been acknowledged, and reports whether there was any.
func (t *Trunk) reap() bool {
	quick := t.quick.reap(t.done[:], (*Stream).settleQuick)
	if quick > 0 {
		t.queue.Discard(quick)
	}
	return quick+t.bulk.reap(t.done[:], (*Stream).settleBulk) > 0
}

// dropFrames frees what the lanes were sending, once their queue pairs are gone.
func (t *Trunk) dropFrames() {
	for _, r := range t.bulk.receipts {
		r.stream.settleBulk(r.bytes)
	}
	t.queue.Discard(t.queue.Len())
	t.quick.frames, t.bulk.frames = 0, 0
	t.quick.receipts, t.bulk.receipts, t.line, t.starved = nil, nil, nil, nil
}
