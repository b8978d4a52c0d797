package peer

import (
	"cmp"
	"math"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// This file sends a peer's questions, repeats them, and takes the answers.
//
// The questions are numbered, and a token is that number plus a secret. So an answer, or an ICMP error, proves
// that its sender sees the traffic, and tells when the question left. Whatever the question was for, the answer
// shows who the peer is, that it lives, and that packets of its length pass.

const (
	// This device speaks one version of each extension.
	version = 1

	// leastRoom keeps a peer's claim from stopping the traffic to it altogether.
	leastRoom = 4 * path.MaxMTU

	// A question is repeated after about two round trips, but on a long path well before its answer is due, so
	// that losing one costs a fraction of a round trip.
	longestFirstRepeat = 10 * time.Millisecond

	repeatFactor = 3
	mostRepeats  = 5
)

// Info is what one instance of a remote device has said of itself. The zero Info is a standard device.
type Info struct {
	Instance        hello.Instance
	SelectiveRepeat bool
	RollCall        bool
	Packing         bool // which needs selective repeat
	Room            int  // bytes that it can take in a burst; 0 if unknown, and otherwise at least 16 KiB
	Forwarded       bool // the address by which we know it is not its own
}

func (p *Peer) infoIn(m *hello.Message) Info {
	info := Info{
		Instance: m.Instance, SelectiveRepeat: m.SelectiveRepeat.Has(version), RollCall: m.RollCall.Has(version),
		Packing: m.Packing.Has(version) && m.SelectiveRepeat.Has(version), Forwarded: m.Src != withoutZone(p.key.Addr),
	}
	if m.Room != 0 {
		info.Room = int(min(max(m.Room, leastRoom), math.MaxInt32))
	}
	return info
}

func (i *Info) guid() mad.GUID { return cm.MarkedGUID(uint64(i.Instance)) }

// GUID returns the one that names this instance of the local device, or 0 if it has no extensions.
func (t *Table) GUID() mad.GUID {
	if !t.cfg.Extensions {
		return 0
	}
	return cm.MarkedGUID(uint64(t.instance))
}

// Said returns what the latest hello from the peer has said, which may be of an earlier instance.
func (p *Peer) Said() Info { return *cmp.Or(p.said.Load(), &standard) }

// A serial numbers a peer's questions from 1. Packets that leave together may share one.
type serial uint64

// An answer is what the peer said to one question. It never changes.
type answer struct {
	Info
	to serial
}

// questions is the part of a peer that this file keeps.
type questions struct {
	secret uint64
	asked  serial
	unsent []outgoing

	// A question is repeated while a search for the MTU is under way, or until one from wanted on is answered.
	wanted   serial
	route    link.Envelope
	repeater sched.Timer
	interval time.Duration // of the repeater, or 0 if nothing is being repeated
	repeats  int           // that are left
	mute     bool          // all repeats were spent, and no hello has come since
}

type outgoing struct {
	route link.Envelope
	hello.Message
}

// ask begins a question, whose packets the caller adds with put.
func (p *Peer) ask() serial {
	p.asked++
	return p.asked
}

// put adds a packet to a question. It leaves at unlock.
func (p *Peer) put(n serial, route link.Envelope, length int, names ...hello.Name) {
	p.unsent = append(p.unsent, outgoing{route, hello.Message{Token: p.secret + uint64(n), Len: length, Roll: names}})
}

// serialOf returns the question that has a token, or 0 if there is none.
func (p *Peer) serialOf(token uint64) serial {
	if n := serial(token - p.secret); n <= p.asked {
		return n
	}
	return 0
}

// unlock releases the peer's lock, and then sends the hellos that were made under it. A send may wait, and
// may bring an ICMP error that needs the lock.
func (p *Peer) unlock() {
	t, unsent := p.table, p.unsent
	p.unsent = nil
	if p.mu.Unlock(); len(unsent) == 0 || !t.beginSending() {
		return
	}
	defer t.sending.Done()
	for _, m := range unsent {
		ours := hello.Versions{Lowest: version, Highest: version}
		m.Instance, m.Room, m.Src, m.Dst = t.instance, uint32(t.MaxInFlight), m.route.Src, m.route.Dst
		m.SelectiveRepeat, m.RollCall, m.Packing = ours, ours, ours
		m.route.TrafficClass &^= link.ECNMask // nothing would answer a mark

		// A failure is counted, and is like any other loss.
		_ = p.path.Send(&link.Batch{Envelope: m.route, Buf: hello.AppendPacket(nil, &m.Message)})
	}
}

func (t *Table) beginSending() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed.Err() != nil {
		return false
	}
	t.sending.Add(1)
	return true
}

// askWho sees to it that a further question will leave and be repeated, and returns its serial.
func (p *Peer) askWho(route link.Envelope) serial {
	if p.wanted, p.repeats = p.asked+1, mostRepeats; p.mute {
		p.repeats = 0
	}

	// Queue pairs that come in a crowd share the next question, if that is due soon.
	first := min(p.path.ProbeTimeout(), longestFirstRepeat)
	if p.search == nil {
		if p.route = route; p.interval == 0 || p.interval > repeatFactor*first {
			p.askAndRepeatAfter(first)
		}
	}
	return p.wanted
}

// askAndRepeatAfter sends a short question, behind the probes of a search if there is one.
func (p *Peer) askAndRepeatAfter(interval time.Duration) {
	p.interval = interval
	p.setTimer(&p.repeater, interval, p.repeat)
	n := p.ask()
	if p.search != nil {
		p.putProbes(n)
	}
	p.put(n, p.route, hello.MinLen)
}

func (p *Peer) setTimer(timer *sched.Timer, after time.Duration, f func()) {
	if *timer == nil {
		*timer = p.table.Clock.AfterFunc(after, f)
	} else {
		(*timer).Reset(after)
	}
}

func (p *Peer) repeat() {
	p.mu.Lock()
	defer p.unlock()
	p.askOn()
}

// askOn sends the next question, or stops. An answer that comes after the last repeat still counts.
func (p *Peer) askOn() {
	switch {
	case p.interval == 0:
	case p.search != nil:
		p.askAndRepeatAfter(p.interval * repeatFactor)
	case len(p.members) == 0 || !p.awaitsAnswer():
		p.interval = 0
	case p.wanted > p.asked:
		p.askAndRepeatAfter(p.interval)
	case p.repeats > 0:
		p.repeats--
		p.askAndRepeatAfter(p.interval * repeatFactor)
	default:
		p.interval, p.mute = 0, true
	}
}

func (p *Peer) awaitsAnswer() bool {
	a := p.answer.Load()
	return p.wanted != 0 && (a == nil || a.to < p.wanted)
}

// ReceiveHello takes a hello that has arrived, and returns the reason to count it as dropped, if any.
func (t *Table) ReceiveHello(arrived link.Envelope, m *hello.Message) packet.DropReason {
	if !arrived.CanAnswer() {
		return packet.DropWrongAddress
	}
	p := t.Open(arrived.Back()) // unlike rxe, a device that sends hellos does so from the port at which it listens
	defer p.Release()
	p.mu.Lock()
	defer p.unlock()
	n := p.serialOf(m.Token)
	if m.Answer && n == 0 {
		return packet.DropStaleResponse
	}
	if p.Said().Instance != m.Instance { // an instance never changes its mind
		p.said.Store(new(p.infoIn(m)))
	}
	if p.mute { // our questions are worth repeating again
		p.mute, p.repeats = false, mostRepeats
	}
	if m.Answer {
		p.takeAnswer(&arrived, m, n)
	} else {
		p.takeQuestion(&arrived, m)
	}
	return ""
}

func (p *Peer) takeQuestion(arrived *link.Envelope, m *hello.Message) {
	p.arrived.raise(m.MTU(), p.now(), arrivalTime)
	var present []hello.Name
	for _, name := range m.Roll {
		if member := p.members[hello.Name{Asker: name.Asked, Asked: name.Asker}]; member != nil && member.Route.Hears(arrived) {
			present = append(present, name)
		}
	}

	// One answer of the question's length gives a forger no more traffic than it has sent.
	// That is rounded down to whole words, or the packet's padding could make it longer.
	roll := present[:min(len(present), hello.MostNames(m.Len))]
	p.unsent = append(p.unsent, outgoing{arrived.Back(), hello.Message{Answer: true, Token: m.Token, Len: m.Len &^ 3, Roll: roll}})
}

func (p *Peer) takeAnswer(arrived *link.Envelope, m *hello.Message, n serial) {
	a := &answer{p.infoIn(m), n}
	if latest := p.answer.Load(); latest == nil || n > latest.to {
		p.answer.Store(a)
	}
	p.notePassed(n, m.MTU())
	p.checkMembers(arrived, a, m.Roll)
	if p.search == nil && (!p.awaitsAnswer() || p.wanted > p.asked) {
		p.askOn()
	}
}
