package path

import (
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
)

// This file is how hellos come and go. inquiry.go and survey.go decide when to ask.

// A Self is what a device says of itself in hellos.
type Self struct {
	Extensions bool // without it the device sends no hello, and the rest is unused
	Instance   hello.Instance
	Room       int           // bytes that it can take in a burst
	Random     func() uint64 // for tokens; safe for concurrent use
}

// ReceiveHello takes a hello that arrived in an envelope, and returns the reason to count
// it as dropped, if any. The roll of a question is repeated in its answer.
func (t *Table) ReceiveHello(arrived link.Envelope, m *hello.Message) packet.DropReason {
	// Unlike rxe, a device that sends hellos sends from the port at which it listens.
	back := link.Envelope{Src: arrived.Dst, Dst: arrived.Src, TrafficClass: arrived.TrafficClass, Translated: arrived.Translated, Session: arrived.Session}
	if ip := back.Dst.Addr(); ip.IsMulticast() || ip.IsUnspecified() || back.Dst.Port() == 0 {
		return packet.DropWrongAddress
	}
	if m.Answer {
		p := t.find(back)
		if p == nil || !p.takeAnswer(m) && !p.survey.takeAnswer(m, p.now()) {
			return packet.DropStaleResponse
		}
		p.noteLife(m)
		return ""
	}
	p := t.open(peerOf(back))
	defer t.release(p)
	p.inquiry.noteQuestion()
	p.survey.noteQuestion(m, p.now())
	p.noteLife(m)

	// One answer of the question's length gives a forger no more traffic than it has sent.
	// That is rounded down to whole words, or the packet's padding could make it longer.
	p.sendHello(back, hello.Message{Answer: true, Token: m.Token, Len: m.Len &^ 3, Roll: m.Roll})
	return ""
}

// noteLife keeps the first that each life of the peer says, since a life never changes its mind.
func (p *Path) noteLife(m *hello.Message) {
	if said := p.said.Load(); said == nil || said.Instance != m.Instance {
		p.said.Store(new(p.peerIn(m)))
	}
}

// LastSaid returns what the latest hello from the peer that e leads to has said, or nil. That
// may come from an earlier life, so check the Instance. The caller must not change the result.
func (t *Table) LastSaid(e link.Envelope) *Peer {
	if p := t.find(e); p != nil {
		return p.said.Load()
	}
	return nil
}

// Instance returns the ID of this life of the device.
func (t *Table) Instance() hello.Instance { return t.cfg.Instance }

// sendHello completes m and sends it. A failure is counted, and is like any other loss.
func (p *Path) sendHello(e link.Envelope, m hello.Message) {
	self := &p.table.cfg.Self
	m.Instance, m.Room, m.Src, m.Dst = self.Instance, uint32(self.Room), e.Src, e.Dst
	m.SelectiveRepeat = hello.Versions{Lowest: selectiveRepeatVersion, Highest: selectiveRepeatVersion}
	m.RollCall = hello.Versions{Lowest: rollCallVersion, Highest: rollCallVersion}
	e.TrafficClass &^= link.ECNMask // nothing would answer a mark
	datagram := hello.AppendPacket(nil, &m)
	_ = p.send(&link.Batch{Envelope: e, Buf: datagram})
}

// Ask sends a question whose answer is not for the path, unless the table has closed.
func (t *Table) Ask(e link.Envelope, m hello.Message) {
	t.unlessClosed(func() {
		p := t.open(peerOf(e))
		defer t.release(p)
		p.sendHello(e, m)
	})
}

// find returns the path that e leads along, or nil if there is none.
func (t *Table) find(e link.Envelope) *Path {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.paths[peerOf(e)]
}

func (p *Path) isInUse() bool {
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	return p.users > 0
}

// afterFunc starts a timer whose function may send.
func (p *Path) afterFunc(d time.Duration, f func()) sched.Timer {
	return p.table.cfg.Clock.AfterFunc(d, func() { p.table.unlessClosed(f) })
}

// unlessClosed calls f, which may send. Close waits for it, so the tap is shown nothing afterwards.
func (t *Table) unlessClosed(f func()) {
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		return
	}
	t.firing.Add(1)
	t.mu.Unlock()
	defer t.firing.Done()
	f()
}
