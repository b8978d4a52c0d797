// Package hello encodes and decodes the hello, the message by which two devices learn which of this
// module's extensions to RoCE the other has. Selective repeat resends only lost packets, packing lets
// packets share a datagram, and the roll call lets idle connections share a keepalive. A padded hello also
// serves as a probe of the path's MTU. docs/internals/extensions.md has the format.
//
// A hello is an unreliable datagram (a UD SEND) to queue pair 0, or QP 0. RoCE has no such queue
// pair, and a standard port must drop the packet silently (CA17-33 in Annex A17). That makes even a
// padded hello safe to send to any device. A long datagram for the connection manager's QP 1 would
// not be safe, since it would overrun a receive buffer there.
package hello

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/goroce/roce/packet"
)

const (
	// QPN is the queue pair that hellos are sent to and from.
	QPN packet.QPN = 0

	// MinLen is the length of the shortest hello. An answer is never longer than its
	// question, so this leaves room for the extensions of later versions.
	MinLen = 128

	magic   = "roce"
	version = 1

	// fixedLen is where the list of extensions begins.
	fixedLen = 64

	entryHeaderLen = 2

	// offersLen is the length of the entries that tell which extensions a device speaks.
	offersLen = 2 * (entryHeaderLen + 2)
)

// A hello is of one of these kinds.
const (
	kindQuestion = 1
	kindAnswer   = 2
)

// These are the types of the entries in the list of extensions.
const (
	endOfList       = 0
	selectiveRepeat = 1
	rollCall        = 2
	names           = 3
)

// These errors say why bytes are not a usable hello. [Parse] returns them unwrapped.
var (
	ErrShort     = errors.New("hello: shorter than 128 bytes")
	ErrVersion   = errors.New("hello: unknown version")
	ErrMalformed = errors.New("hello: unknown kind, or a broken list of extensions")
)

// An Instance identifies a device from its opening to its closing. It is chosen at random when the
// device opens, so a new Instance shows that the peer has restarted.
type Instance uint64

// Versions is the range of an extension's versions that a device speaks. The zero value has none.
type Versions struct{ Lowest, Highest uint8 }

// Has reports whether a version, counted from 1, is among v.
func (v Versions) Has(version uint8) bool { return v.Lowest <= version && version <= v.Highest }

// String returns a number, or a range.
func (v Versions) String() string {
	if v.Lowest == v.Highest {
		return fmt.Sprint(v.Lowest)
	}
	return fmt.Sprintf("%d-%d", v.Lowest, v.Highest)
}

// A Message is a question or an answer. Either kind describes its sender.
type Message struct {
	Answer bool
	Token  uint64 // chosen for a question, and repeated by its answer
	Len    int    // with the padding; at least MinLen

	Instance Instance
	Room     uint32         // bytes that the sender can take in a burst
	Src, Dst netip.AddrPort // as the sender saw them

	SelectiveRepeat, RollCall, Packing Versions

	// Roll lists the connections that a question asks about. In an answer it lists those that still
	// exist.
	Roll []Name
}

// ProbeLen returns the length of a hello whose packet is as long as the longest at a path MTU.
func ProbeLen(mtu int) int { return packet.RCWriteOnlyImm.Len(mtu) - packet.UDSendOnly.Len(0) }

// MTU returns the largest path MTU that the arrival of m proves to work, or 0 if m is too short for
// any.
func (m *Message) MTU() int {
	const least, most = 256, 4096
	for mtu := most; mtu >= least; mtu /= 2 {
		if m.Len >= ProbeLen(mtu) {
			return mtu
		}
	}
	return 0
}

// String describes m in one line.
func (m *Message) String() string {
	kind := "question"
	if m.Answer {
		kind = "answer"
	}
	s := fmt.Sprintf("%s token=%#016x instance=%#016x room=%d from=%v to=%v", kind, m.Token, uint64(m.Instance), m.Room, m.Src, m.Dst)
	if m.SelectiveRepeat != (Versions{}) {
		s += fmt.Sprintf(" selective-repeat=%v", m.SelectiveRepeat)
	}
	if m.RollCall != (Versions{}) {
		s += fmt.Sprintf(" roll-call=%v", m.RollCall)
	}
	if m.Packing != (Versions{}) {
		s += fmt.Sprintf(" packing=%v", m.Packing)
	}
	if len(m.Roll) > 0 {
		s += fmt.Sprintf(" connections=%d", len(m.Roll))
	} else if mtu := m.MTU(); mtu != 0 {
		s += fmt.Sprintf(" probe-mtu=%d", mtu)
	}
	return s
}

// Describe returns one line for the payload of a packet for which [Is] holds.
func Describe(payload []byte) string {
	m, err := Parse(payload)
	if err != nil {
		return "unusable: " + strings.TrimPrefix(err.Error(), "hello: ")
	}
	return m.String()
}

// Is reports whether p is meant as a hello, usable or not.
func Is(p *packet.Packet) bool {
	return p.Opcode == packet.UDSendOnly && p.DestQP == QPN && bytes.HasPrefix(p.Payload, []byte(magic))
}

// AppendPacket appends the packet that carries m to b, with room for its checksum, the ICRC.
func AppendPacket(b []byte, m *Message) []byte {
	p := packet.Packet{Payload: m.payload()}
	p.Opcode, p.PKey, p.DestQP = packet.UDSendOnly, packet.DefaultPKey, QPN
	return p.Append(b)
}

func (m *Message) payload() []byte {
	kind := byte(kindQuestion)
	if m.Answer {
		kind = kindAnswer
	}
	length := max(m.Len, MinLen)
	b := append(make([]byte, 0, length), magic...)
	b = append(b, version, kind, m.Packing.Lowest, m.Packing.Highest) // an entry would take room that an asker has left for names
	b = binary.BigEndian.AppendUint64(b, m.Token)
	b = binary.BigEndian.AppendUint64(b, uint64(m.Instance))
	b = binary.BigEndian.AppendUint32(b, m.Room)
	b = appendAddr(appendAddr(b, m.Src), m.Dst)
	b = m.RollCall.appendEntry(m.SelectiveRepeat.appendEntry(b, selectiveRepeat), rollCall)
	b = appendRoll(b, m.Roll)
	return append(b, make([]byte, max(length-len(b), 0))...)
}

func (v Versions) appendEntry(b []byte, entry byte) []byte {
	if v == (Versions{}) {
		return b
	}
	return append(b, entry, 2, v.Lowest, v.Highest)
}

func parseVersions(value []byte) (_ Versions, ok bool) {
	if len(value) < 2 || value[0] == 0 || value[0] > value[1] {
		return Versions{}, false
	}
	return Versions{Lowest: value[0], Highest: value[1]}, true
}

func appendAddr(b []byte, addr netip.AddrPort) []byte {
	ip := addr.Addr().As16()
	return binary.BigEndian.AppendUint16(append(b, ip[:]...), addr.Port())
}

func parseAddr(b []byte) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
}

// Parse decodes the payload of a packet for which [Is] holds. The result does not point into b.
func Parse(b []byte) (Message, error) {
	switch {
	case len(b) < MinLen:
		return Message{}, ErrShort
	case b[4] != version:
		return Message{}, ErrVersion
	case b[5] != kindQuestion && b[5] != kindAnswer:
		return Message{}, ErrMalformed
	}
	m := Message{
		Answer: b[5] == kindAnswer, Token: binary.BigEndian.Uint64(b[8:]), Len: len(b),
		Instance: Instance(binary.BigEndian.Uint64(b[16:])), Room: binary.BigEndian.Uint32(b[24:]),
		Src: parseAddr(b[28:]), Dst: parseAddr(b[46:]),
	}
	m.Packing, _ = parseVersions(b[6:8])
	if !m.parseList(b[fixedLen:]) {
		return Message{}, ErrMalformed
	}
	return m, nil
}

// parseList parses the list of extensions. So that later versions can add to it, it skips unknown
// entries, and any extra bytes at the end of an entry of versions.
func (m *Message) parseList(list []byte) (ok bool) {
	for ok = true; ok && len(list) > 0 && list[0] != endOfList; {
		if len(list) < entryHeaderLen || len(list) < entryHeaderLen+int(list[1]) {
			return false
		}
		entry, value := list[0], list[entryHeaderLen:][:list[1]]
		list = list[entryHeaderLen+len(value):]
		switch entry {
		case selectiveRepeat:
			m.SelectiveRepeat, ok = parseVersions(value)
		case rollCall:
			m.RollCall, ok = parseVersions(value)
		case names:
			for ok = len(value)%nameLen == 0; ok && len(value) > 0; value = value[nameLen:] {
				m.Roll = append(m.Roll, parseName(value))
			}
		}
	}
	return ok
}

// ParseQuote returns the token and the source of a question, given the start of its packet as an ICMP
// error quotes it.
func ParseQuote(datagram []byte) (token uint64, src netip.AddrPort, ok bool) {
	const headers, srcEnd = 20, 46 // the BTH and the DETH
	if len(datagram) < headers+srcEnd || datagram[headers+5] != kindQuestion {
		return 0, src, false
	}
	return binary.BigEndian.Uint64(datagram[headers+8:]), parseAddr(datagram[headers+28:]), true
}
