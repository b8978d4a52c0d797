package path

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/congestion"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
)

// Burst is how many bytes one turn may send: four full batches, which is little
// enough to stay responsive.
const Burst = 240 << 10

// A Waker gets a queue pair a step. It is a sched.Task, and never blocks.
type Waker interface {
	Wake(bytes int)
}

// A Requester is the half of a reliable queue pair whose packets count in the window.
type Requester interface {
	// Report tells where it stands, and what it has learned since the last call.
	Report(*Report)

	// Pull adds as many packets to a turn as it has and the turn allows.
	Pull(*Turn)
}

// A Report is what a requester tells its path. Amounts are sums of [Weight].
type Report struct {
	InFlight int // sent or asked for, and not yet acknowledged
	Want     int // what it would send now if the window allowed

	// Pieces, unless it is 0, is the most grants that the requester can have in flight, so
	// that smaller ones than this part of the window would leave the path idle.
	Pieces int
	// Least is the weight of its next piece, if that has its bounds already.
	Least int

	// Announced says that its poster calls [Path.NoteShortMessage] for the messages that matter.
	Announced bool

	News
}

// News is what a requester has learned since its last report.
type News struct {
	congestion.Signals

	Carried   int           // the bytes that are newly done with, by the [Weight] of their own packets
	TimedFrom time.Duration // when the packet left that gave the sample
	Resent    bool          // that packet was a copy, so the answer may have been to the original
	Late      time.Duration // the longest that a packet has come after one that overtook it
	Overdue   time.Duration // a round trip that could not be timed took at least this, which is over the probe time-out
	TimedOut  bool          // it is sending everything again because of silence
}

// A Flow is one queue pair's handle on its path. Only that queue pair's step may use
// it, except for Sent.
type Flow struct {
	device   *Device
	waker    Waker
	path     *Path         // nil until Aim
	aim      link.Envelope // from the listening port
	port     uint16        // that it sends from instead, or 0
	tunnel   link.Tunnel   // that it sends through, or nil
	reliable bool          // it has a share of the path's window
	active   bool          // it holds or awaits some of that
	report   Report
	timing   Timing
	turn     Turn
	writer   writer

	peerRoom int // see [Flow.SetPeerRoom]

	share  share // guarded by the path's lock
	heldIn span  // guarded by the outbox's lock

	packets, bytes atomic.Uint64
	failure        atomic.Pointer[error] // of the latest send that failed
	connected      atomic.Bool           // it is reliable, and so has one peer and one path MTU
	tooLarge       atomic.Bool
	held           atomic.Bool // some of its packets are in the outbox
}

// NewFlow returns a flow that has no path yet.
func (d *Device) NewFlow(waker Waker) *Flow {
	f := &Flow{device: d, waker: waker}
	f.writer.flow = f
	f.share.waiting.member, f.share.holding.member = f, f
	return f
}

// Aim addresses the packets that follow, and moves the flow to their path. A reliable
// flow keeps its peer.
func (f *Flow) Aim(e link.Envelope) {
	if e == f.aim {
		return
	}
	f.aim = e
	f.address()
	if key := KeyOf(e); f.path == nil || f.path.key != key {
		f.releasePath()
		f.path = f.device.Open(key)
	}
}

// SetPeerRoom tells the flow how many bytes its peer can take in a burst, or 0 if that is unknown. That
// holds until Close.
func (f *Flow) SetPeerRoom(room int) { f.peerRoom = room }

// Pack lets packets share datagrams of up to full bytes until Close. It begins with safe bytes, and goes beyond
// that only as far as the flow's packets do.
func (f *Flow) Pack(full, safe int) { f.writer.widest, f.writer.full = full, safe }

// SetTunnel has the flow's packets sent through a tunnel until Close.
func (f *Flow) SetTunnel(t link.Tunnel) {
	f.tunnel = t
	f.address()
}

// Path returns the flow's path, or nil if it has none. The caller may keep the path,
// whose figures can still be read after the flow has closed.
func (f *Flow) Path() *Path { return f.path }

// JoinWindow gives the flow a share of its path's window, for [Flow.SendRequests].
func (f *Flow) JoinWindow(mtu int) {
	p := f.path
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cc == nil {
		p.cc = congestion.New(f.device.MaxInFlight, p.now())
		p.cc.HostPause = f.device.HostPause
	}
	p.reliable++
	f.timing = p.timing()
	f.connected.Store(true)
	p.cc.Packet, f.reliable = max(p.cc.Packet, Weight(mtu)), true
}

// LeaveWindow takes the last report of a requester that has failed, and gives back all
// that the flow holds of the window.
func (f *Flow) LeaveWindow(r Requester) {
	if f.reliable {
		r.Report(&f.report)
		f.path.leave(f, &f.report)
		f.reliable, f.active = false, false
	}
}

// Close lets go of the path, once the flow has left the window and its packets have
// left. The flow may be aimed again.
func (f *Flow) Close() {
	f.releasePath()
	f.aim, f.port, f.writer.envelope = link.Envelope{}, 0, link.Envelope{}
	f.failure.Store(nil)
	f.connected.Store(false)
	f.tooLarge.Store(false)
	f.tunnel, f.peerRoom = nil, 0
	f.Pack(0, 0)
}

func (f *Flow) releasePath() {
	if f.path != nil {
		f.path.release()
		f.path = nil
	}
}

// SendRequests grants r a turn within the window, and pulls its packets. It reports
// whether r stopped only because the turn was over. If r stopped for want of window,
// it is woken when there is some, or by the answer to what it has in flight.
func (f *Flow) SendRequests(r Requester, now time.Duration) (more bool) {
	t, report := &f.turn, &f.report
	*t = f.newTurn(Burst, 0)
	t.smallSocket = f.device.MaxInFlight < 2*Burst && f.path.coalesces.Load()
	r.Report(report)
	if f.active || *report != (Report{}) {
		f.path.grant(f, report, now)
	}
	granted := t.room
	r.Pull(t) // even without room, since probes and local requests need none

	// Most often the turn was used exactly, and the accounts are right as they stand.
	expected := report.InFlight + granted
	r.Report(report)
	if report.InFlight != expected || report.Want != 0 || report.News != (News{}) {
		// A requester that could not use its grant is waiting for a response. If it
		// queued again, it would be woken again and again with the same bytes.
		used := t.room < granted
		f.path.settle(f, report, used && !t.Over(), now)
	}
	return t.Over()
}

func (f *Flow) newTurn(budget, window int) Turn {
	t := NewTurn(&f.writer, budget, window)
	t.sums = !f.device.NoICRC
	return t
}

// IsIdle reports whether the flow neither holds nor awaits any of the window.
func (f *Flow) IsIdle() bool { return !f.active }

// SendFreely pulls about budget bytes of packets that no window governs: responses,
// which the peer's window has paid for, and unreliable requests. It reports whether
// the turn was used up.
func (f *Flow) SendFreely(budget int, pull func(*Turn)) (usedUp bool) {
	t := &f.turn
	*t = f.newTurn(budget, maxRoom)
	pull(t)
	return t.Over()
}

// SendReplies is SendFreely for the responses to READs and atomics, which count as the path's traffic.
func (f *Flow) SendReplies(budget int, pull func(*Turn), now time.Duration) {
	f.SendFreely(budget, pull)
	p := f.path
	p.mu.Lock()
	defer p.mu.Unlock()
	p.carried.add(budget-f.turn.budget, now)
}

// Room returns how much more the turn that is under way may put in flight.
func (f *Flow) Room() int { return f.turn.room }

// Pulled reports whether this step has had packets.
func (f *Flow) Pulled() bool { return f.writer.batch != nil || f.writer.sent }

// Begin comes before a step's packets. With mayHold its short batches go to the outbox, to share a
// send with other flows'.
func (f *Flow) Begin(mayHold bool) { f.writer.mayHold = mayHold }

// End ends a step by passing on its last batch, and reports whether the step had any
// packets. If some of them wait in the outbox, it returns the path for the caller to flush.
func (f *Flow) End() (held sched.Outbox, sent bool) {
	w := &f.writer
	w.flush()
	sent, w.sent, w.mayHold = w.sent, false, false
	if f.held.Load() {
		return f.path, sent
	}
	return nil, sent
}

// SendHeld flushes the outbox if it has packets of this flow, so that nothing overtakes them.
func (f *Flow) SendHeld() {
	if f.held.Load() {
		f.path.Flush()
	}
}

// NoteArrival tells the path of a batch from its peer.
func (f *Flow) NoteArrival(b *link.Batch) {
	if len(b.Buf) > link.MaxBytes/2 && !f.path.coalesces.Load() {
		f.path.coalesces.Store(true)
	}
}

// Timing is what a requester needs to know of its path to tell a loss from a delay.
type Timing struct {
	ProbeTimeout     time.Duration // after which an answer is overdue
	ReorderingWindow time.Duration // that a packet may still take once it has been overtaken
	LeastRTT         time.Duration // before which no answer comes: a little under the shortest of late
}

// Timing returns the path's figures as they were in the flow's latest turn.
func (f *Flow) Timing() Timing { return f.timing }

// Err returns why the latest of the flow's sends to fail did so, or nil.
func (f *Flow) Err() error {
	if err := f.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// TooLarge reports whether the route has refused a packet of the flow for its size. That
// does not mend by itself, so the flow's queue pair is woken to learn of it.
func (f *Flow) TooLarge() bool { return f.tooLarge.Load() }

func (f *Flow) noteFailure(err error) {
	if f.tooLarge.Load() {
		return // which is the error to keep
	}
	f.failure.Store(&err)
	if errors.Is(err, link.ErrTooLarge) && f.connected.Load() {
		f.tooLarge.Store(true)
		f.waker.Wake(0)
	}
}

// Sent returns how much the flow has handed to its paths. It is safe for concurrent use.
func (f *Flow) Sent() (packets, bytes uint64) { return f.packets.Load(), f.bytes.Load() }
