// Package protocol is the InfiniBand transport protocol of one queue pair, as plain state
// machines. It has no goroutine, lock, clock, log or socket. Its caller hands a [Machine] the time
// and the packets that have arrived, and pulls packets from it when the path allows. It reaches
// memory and queues through the interfaces in host.go.
//
// The [Requester] sends requests and completes them. The [Responder] carries out the peer's.
// Neither refers to the other.
//
// # When a packet is lost
//
// The responder finds a gap in the PSNs (gaps.go), and the requester finds that a later packet has
// arrived (flight.go). What they do about it depends on the peer: gobackn.go has standard RoCE's
// answer, and selective.go this module's extension. If nothing at all comes back, the requester
// probes, then retries, and at last fails (retry.go).
package protocol

import (
	"fmt"
	"math"
	"math/bits"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/selective"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A Seq is a packet's place in its direction of a connection: a PSN that starts at 0 and never
// wraps, since one message can span half the PSNs.
type Seq int64

const (
	// Never is the deadline of something that is not due.
	Never = time.Duration(math.MaxInt64)
	// MaxMessage is the length of the longest message.
	MaxMessage = 1 << 31
	// RNRForever is the number of RNR retries that never runs out.
	RNRForever = 7
	// WordSize is the size of an atomic operation's operand.
	WordSize = 8
)

// Settings are what the protocol needs of a queue pair's attributes, which qp.Attr describes.
type Settings struct {
	Transport packet.Transport
	PeerQPN   packet.QPN
	SendPSN   packet.PSN
	MTU       int
	Access    mr.Access
	QKey      packet.QKey

	Timeout, RNRDelay              time.Duration
	Retries, RNRRetries            int
	InitiatorDepth, ResponderDepth int

	FixedTimeout bool // Timeout is not the default, and so does not grow with the round trip
	KnownDepth   bool // the peer is known to serve InitiatorDepth requests at once
	CapsReads    bool // that depth also holds for READs that take no slot at the peer
	IsConnection bool // a handshake has connected the queue pair
	DelayedACK   bool // the two ends have agreed that short messages need not ask for an ACK
	CutsShort    bool // a message that would fit one packet may take two

	Extensions  bool // the device gives a meaning to reserved bits
	SharedRecv  bool // receives come from an SRQ
	SendDepth   int
	MaxInFlight int // bytes to one peer
}

// A Machine is the protocol of one queue pair, from one reset to the next. It must not be copied,
// and is not safe for concurrent use.
type Machine struct {
	common
	Requester Requester
	Responder Responder
}

// common is what the requester and the responder share.
type common struct {
	Settings // the caller may change them between calls

	host     Host
	recovery recovery
	now      time.Duration
	stopped  bool
	packs    bool
}

// A recovery is a way to repair loss, and the form of READ that goes with it. There are two:
// [goBackN] and [selectiveRepeat].
type recovery interface {
	// lose takes packet s, which a later one has overtaken by more than the reordering window.
	lose(r *Requester, s Seq)
	// reorderingWindow returns how long a packet may be overtaken before it is lost.
	reorderingWindow(path.Timing) time.Duration
	// probeAnswered takes a response which shows that the packets sent before a probe are missing.
	probeAnswered(r *Requester, response packet.Opcode)
	// keepsEarly reports whether a response from beyond a gap is of use, and
	// droppedEarly takes the news that such a response was not kept.
	keepsEarly(r *Requester) bool
	droppedEarly(r *Requester, s Seq, isACK bool)

	readLimits(*Settings) readLimits
	readFlags(r *Requester, s Seq) selective.Flags
	// rereadEnd returns the end of a repeated READ request that begins at s, and has room for n packets.
	rereadEnd(r *Requester, s, n Seq) Seq
	// mayEndRead reports whether the response that is due may be the last of its request, or not the last.
	mayEndRead(r *Requester, last bool) bool

	// gapLimits returns how many requests the responder keeps from beyond a gap, and for how long.
	gapLimits() (packets int, wait time.Duration)
	// noteEarly takes the news that the responder has kept such a request, or had no room for it.
	noteEarly(r *Responder, kept bool)
	// keptRanges returns what an ACK tells of those requests.
	keptRanges(r *Responder) []byte
}

// Reset makes m a new machine, whose first request has an index in the send queue. It must have been
// flushed, if it has been used.
func (m *Machine) Reset(host Host, first uint64) {
	*m = Machine{common: common{host: host, recovery: goBackN{}, now: m.now}}
	m.Requester = Requester{common: &m.common, head: first, cursor: first, started: first, posted: first}
	m.Responder = Responder{common: &m.common}
}

// SetTime tells the machine the time, which must not go back.
func (m *Machine) SetTime(now time.Duration) { m.now = now }

// UseSelectiveRepeat replaces go-back-N, once the peer has shown that it speaks the extension.
func (m *Machine) UseSelectiveRepeat() { m.recovery = selectiveRepeat{} }

// IsSelective reports whether the machine uses selective repeat.
func (m *Machine) IsSelective() bool { return m.recovery == selectiveRepeat{} }

// Stop makes the machine carry out nothing more, because its queue pair has failed.
func (m *Machine) Stop() { m.stopped = true }

// RunLimit returns how many packets Receive can take in one call, if p is the first and the others differ from
// it only in having the next PSNs. That is more than one only for the Middle packet which is expected.
func (m *Machine) RunLimit(p *packet.Packet) int {
	switch {
	case len(p.Payload) != m.MTU || p.PadCount != 0 || m.stopped:
	case p.Opcode == packet.RCReadResponseMiddle:
		return m.Requester.runLimit(p)
	case p.Opcode == packet.RCWriteMiddle || p.Opcode == packet.RCSendMiddle:
		return m.Responder.runLimit(p)
	}
	return 1
}

// Receive takes an RC or UC packet from the peer, both decoded and as it came, and the time at which it was
// read. The data is its payload, or that of the run which it begins. Receive keeps none of these. Call
// [Responder.ReceiveKept] afterwards.
func (m *Machine) Receive(p *packet.Packet, datagram []byte, data verbs.Payloads, arrived time.Duration) {
	switch {
	case m.Transport == packet.UC:
		m.Responder.receiveUnreliable(p, datagram, data)
	case p.Opcode.IsResponse():
		m.Requester.receive(p, datagram, data, arrived)
	default:
		m.Responder.receive(p, datagram, data)
	}
}

// Position changes whenever a packet in either direction gets through for the first time.
func (m *Machine) Position() Seq {
	return m.Requester.flight.unacked + Seq(m.Requester.flight.newest) + m.Responder.expected + Seq(m.Responder.gap.early.len())
}

// Sent tells the machine when the packets that were just pulled are leaving. That can be long after
// the time that it has, if they waited for the application's memory.
func (m *Machine) Sent(now time.Duration) {
	m.Requester.sent(now)
	m.Responder.activity.sent(now)
}

// Expire acts on the deadlines that have passed.
func (m *Machine) Expire() {
	m.Requester.expire()
	m.Responder.expire()
}

// Deadline returns when the machine next has something to do, even if nothing happens.
func (m *Machine) Deadline() time.Duration {
	return min(m.Requester.deadline(), m.Responder.gap.deadline(), m.Responder.ack.deadline(m.now))
}

// drop counts a packet as dropped. The evidence is formatted only if somebody will read it.
func drop[E, A any](host Host, reason packet.DropReason, expected E, actual A) {
	if host.WantsDetail(reason) {
		host.Drop(reason, fmt.Sprint(expected), fmt.Sprint(actual))
	} else {
		host.Drop(reason, "", "")
	}
}

// flagsOf returns the bits of a packet that selective repeat gives a meaning to. Without
// extensions they are reserved, and so ignored.
func (s *Settings) flagsOf(datagram []byte) selective.Flags {
	if !s.Extensions {
		return 0
	}
	return selective.FlagsOf(datagram)
}

// packetsFor returns how many packets carry length bytes, if the first has skew bytes less than the MTU.
func (s *Settings) packetsFor(length uint32, skew int) Seq {
	n := int64(length) + int64(skew)
	if n <= int64(s.MTU) {
		return 1
	}
	return Seq((n-1)>>bits.TrailingZeros(uint(s.MTU)) + 1)
}
