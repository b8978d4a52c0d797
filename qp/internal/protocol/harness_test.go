package protocol

import (
	"bytes"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

const (
	mtu   = 256
	micro = time.Microsecond
	delay = 50 * micro // one way
)

// An end is a machine with plain slices for its host. Requests move data between the two ends'
// memories, at the same address in each.
type end struct {
	Machine
	Host // for the methods that no test needs

	memory   []byte
	requests []*Request
	done     []*Error
	receives int
	received []Message
	counts   [verbs.Incidents]uint64
	kept     int
	out      [][]byte
	spare    int // what the last datagram always has room for
}

func (e *end) post(w Request) {
	if w.Kind = ReadOrAtomic; w.Opcode.Has(packet.PartPayload) {
		w.Kind = SendOrWrite
	}
	e.requests = append(e.requests, &w)
	e.Post(uint64(len(e.requests)))
}

func (e *end) Request(i uint64) *Request { return e.requests[i] }
func (*end) Start(*Request) bool         { return true }

func (e *end) Gather(w *Request, p verbs.Payloads, offset int) bool {
	p.Fill(e.memory[w.Addr:][offset:])
	return true
}

func (e *end) Scatter(w *Request, p verbs.Payloads, offset int) error {
	p.CopyTo(e.memory[w.Addr:][offset:])
	return nil
}

func (e *end) Complete(_ *Request, err *Error) bool {
	if e.done = append(e.done, err); err != nil {
		e.Stop()
	}
	return err == nil
}

func (e *end) TakeRecv() (int64, bool)                      { return int64(len(e.memory)), e.receives > 0 }
func (*end) Place(verbs.Payloads, int, bool) *verbs.Refusal { return nil }
func (e *end) Deliver(m Message)                            { e.receives, e.received = e.receives-1, append(e.received, m) }
func (*end) Drop(packet.DropReason, string, string)         {}
func (*end) WantsDetail(packet.DropReason) bool             { return false }
func (e *end) Count(kind verbs.Incident, n uint64)          { e.counts[kind] += n }
func (e *end) Keep(n int, _ int64) bool                     { e.kept += n; return true }
func (e *end) Release(n int)                                { e.kept -= n }
func (e *end) PullReplies()                                 { e.Responder.PullReplies(e.turn()) }

func (e *end) Write(at mr.Remote, p verbs.Payloads, _ int, _ bool) *verbs.Refusal {
	p.CopyTo(e.memory[at.Addr:])
	return nil
}

func (e *end) Read(at mr.Remote, p verbs.Payloads, _ bool) *verbs.Refusal {
	p.Fill(e.memory[at.Addr:])
	return nil
}

// Atomic works on one byte, which is enough to count with.
func (e *end) Atomic(at mr.Remote, _ mr.Access, change verbs.Change) (uint64, *verbs.Refusal) {
	old := uint64(e.memory[at.Addr])
	e.memory[at.Addr] = byte(change.Apply(old))
	return old, nil
}

// A writer is an end as a [path.Writer].
type writer struct {
	path.Writer
	*end
}

func (w writer) Append(n, _ int) []byte {
	w.out = append(w.out, make([]byte, n))
	return w.Last()
}

func (writer) Apart(bool)     {}
func (w writer) Spare() int   { return w.spare }
func (w writer) Last() []byte { return w.out[len(w.out)-1] }

func (e *end) turn() *path.Turn { return new(path.NewTurn(writer{end: e}, path.MaxWindow, 1<<20)) }

// send pulls all that the end has to send.
func (e *end) send() (packets [][]byte) {
	if e.Responder.HasReplies() {
		e.PullReplies()
	}
	if !e.stopped {
		e.Requester.Pull(e.turn())
	}
	if e.Responder.ACKIsDue(len(e.out) > 0, true) {
		e.Responder.PullACK(e.turn())
	}
	packets, e.out = e.out, nil
	return packets
}

func decode(datagram []byte) *packet.Packet {
	var p packet.Packet
	if err := p.DecodeFromBytes(datagram, nil); err != nil {
		panic(err)
	}
	return &p
}

func (e *end) receive(packets ...[]byte) {
	for _, datagram := range packets {
		p := decode(datagram)
		e.Receive(p, datagram, verbs.Payload(p.Payload), e.now)
		for e.Responder.ReceiveKept() {
		}
	}
}

// A pair is two ends on a link that takes a fixed time.
type pair struct {
	a, b *end
	now  time.Duration
	drop func(from *end, p *packet.Packet) bool
}

// recoveries has the two ways to repair loss, by name.
var recoveries = map[string]recovery{"go-back-N": goBackN{}, "selective repeat": selectiveRepeat{}}

func newPair(way recovery) *pair {
	p := &pair{a: new(end), b: new(end), drop: func(*end, *packet.Packet) bool { return false }}
	for i, e := range []*end{p.a, p.b} {
		e.Reset(e, 0)
		e.Settings = Settings{
			MTU: mtu, SendPSN: packet.MaxPSN - 3, Access: mr.RemoteRead | mr.RemoteWrite | mr.RemoteAtomic,
			Timeout: time.Second, RNRDelay: time.Millisecond, Retries: 7, RNRRetries: RNRForever, InitiatorDepth: 4, ResponderDepth: 4,
			Extensions: true, SendDepth: 1000, MaxInFlight: 1 << 20,
		}
		e.recovery, e.memory = way, bytes.Repeat([]byte{byte(i)}, 64*mtu)
		e.Requester.Timing = path.Timing{ProbeTimeout: time.Millisecond, LeastRTT: 2 * delay}
		e.Responder.Expect(e.SendPSN)
	}
	return p
}

func (p *pair) wait(d time.Duration) {
	p.now += d
	p.a.SetTime(p.now)
	p.b.SetTime(p.now)
}

// run goes on until nothing is left to happen.
func (p *pair) run() {
	for {
		fromA, fromB := p.a.send(), p.b.send()
		switch deadline := min(p.a.Deadline(), p.b.Deadline()); {
		case fromA != nil || fromB != nil:
			p.wait(delay)
		case deadline == Never:
			return
		default:
			p.wait(max(0, deadline-p.now))
		}
		p.carry(p.a, p.b, fromA)
		p.carry(p.b, p.a, fromB)
	}
}

func (p *pair) carry(from, to *end, packets [][]byte) {
	for _, datagram := range packets {
		if !p.drop(from, decode(datagram)) {
			to.receive(datagram)
		}
	}
	to.Expire()
}

// dropOnce loses the nth packet that an end sends, counted from 0.
func (p *pair) dropOnce(sender *end, n int) {
	p.drop = func(from *end, _ *packet.Packet) bool {
		if from == sender {
			n--
		}
		return from == sender && n == -1
	}
}
