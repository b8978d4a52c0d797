package path

import "time"

// This file notices short messages beside bulk. They wait in the same queues as the bulk, in the network
// and in the peer's socket, so the congestion control then keeps those short.

// bulkMemory is how long a flow counts as bulk after it last had more than a short message. The end of
// a long message then does not pass for a short one.
const bulkMemory = 100 * time.Millisecond

func (p *Path) noteLength(f *Flow, r *Report, now time.Duration) {
	switch s := &f.share; {
	case r.Announced:
	case r.InFlight+r.Want > ShortBytes:
		s.bulkUntil = now + bulkMemory
		p.bulkUntil.Store(int64(s.bulkUntil))
	case r.Want > 0 && s.bulkUntil <= now:
		p.noteShortMessage(now)
	}
}

// NoteShortMessage tells of one that a flow will not report. That is for a flow which also has messages
// that nobody waits for.
func (p *Path) NoteShortMessage() {
	if p.bulkUntil.Load() != 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.noteShortMessage(p.now())
	}
}

func (p *Path) noteShortMessage(now time.Duration) {
	switch until := time.Duration(p.bulkUntil.Load()); {
	case now < until:
		p.cc.Hurry(now)
	case until != 0:
		p.bulkUntil.Store(0)
	}
}
