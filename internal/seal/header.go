package seal

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file defines the format of packets on the wire, which docs/internals/extensions.md describes.

// An ID names a session at one of its ends. It is never 0.
type ID uint64

func newID() (id ID) {
	for id == 0 {
		var b [idLen]byte
		_, _ = rand.Read(b[:]) // never fails
		id = idAt(b[:])
	}
	return id
}

func idAt(b []byte) ID               { return ID(binary.BigEndian.Uint64(b)) }
func (id ID) append(b []byte) []byte { return binary.BigEndian.AppendUint64(b, uint64(id)) }

// String returns the ID in hexadecimal.
func (id ID) String() string { return fmt.Sprintf("%#016x", uint64(id)) }

// The first byte of a header is as in QUIC.
const (
	longForm   = 0x80
	shortFlags = 0x43 // with a packet number of four bytes
	longFlags  = longForm | shortFlags
	keyPhase   = 0x04
)

const (
	idLen   = 8
	version = "roc\x01"

	// These two header lengths exclude the packet number.
	shortHeaderLen = 1 + idLen
	longHeaderLen  = 1 + len(version) + 2*idLen

	shortWrapping = shortHeaderLen + numberLen + tagLen
	icrcLen       = packet.MinLen - link.BTHLen

	// Overhead is how much longer a sealed packet is than the standard packet, which includes an ICRC.
	Overhead = shortWrapping - icrcLen

	// NoticeLen is the length of a notice.
	NoticeLen = 1 + len(version) + link.BTHLen

	// maxLongLen limits the packets of a handshake to the size that QUIC expects every path to carry.
	maxLongLen = 1200
)

// A Kind is what a packet with a long header is for.
type Kind byte

// The kinds. The first two are also the levels of a handshake.
const (
	Initial   Kind = iota // under keys that anybody can derive
	Handshake             // under the keys of TLS
	Notice                // in the clear
)

// A Header is a long header.
type Header struct {
	Kind     Kind
	Dst, Src ID // Dst is 0 in a retry request, and a notice has neither
}

func (h Header) append(b []byte) []byte {
	return h.Src.append(h.Dst.append(appendStart(b, h.Kind)))
}

func appendStart(b []byte, kind Kind) []byte {
	return append(append(b, longFlags|byte(kind)<<4), version...)
}

// ParseHeader returns the long header at the start of a datagram, and reports whether there is one.
func ParseHeader(datagram []byte) (h Header, ok bool) {
	const start = 1 + len(version)
	if len(datagram) < NoticeLen || datagram[0]&0xc0 != 0xc0 || string(datagram[1:start]) != version {
		return h, false
	}
	if h.Kind = Kind(datagram[0] >> 4 & 3); h.Kind == Notice {
		return h, true
	}
	if h.Kind > Notice || len(datagram) < longHeaderLen {
		return h, false
	}
	h.Dst, h.Src = idAt(datagram[start:]), idAt(datagram[start+idLen:])
	return h, true
}

// SessionID returns the session ID in a datagram's short header. It reports false if the datagram cannot have
// a short header. A true result does not prove that it has one.
func SessionID(datagram []byte) (_ ID, ok bool) {
	if len(datagram) < shortWrapping || datagram[0]&0xc0 != 0x40 {
		return 0, false
	}
	return idAt(datagram[1:]), true
}

// NoticeOf returns the notice that answers a refused standard packet, which must be at least a BTH long.
func NoticeOf(refused []byte) []byte {
	return append(appendStart(nil, Notice), refused[:link.BTHLen]...)
}

// QuoteIn returns the BTH of the refused packet that a notice quotes. The result points into notice.
func QuoteIn(notice []byte) []byte { return notice[1+len(version):] }

// Under a long header, the payload is one frame. Its first byte is one of these types.
const (
	requestFrame byte = iota + 1
	retryFrame
	dataFrame
	alertFrame
)

// Under a short header, the payload is a RoCE packet or a control packet. A control packet has controlOpcode,
// with which no RoCE packet starts, then a signal, and then a 64-bit value.
const (
	controlOpcode = 0xff
	controlLen    = 10
)

type signal byte

const (
	ping signal = iota + 1
	pong        // repeats the value of a ping
	closing
	renew // the server takes no new connections in this session
)

// sealLong returns a packet with a long header.
func sealLong(k *keys, h Header, number uint64, payload []byte) []byte {
	return k.protect(new(scratch), nil, h.append(nil), number, payload)
}

// openLong returns the payload of a packet with a long header, or nil if it is not authentic. It modifies
// datagram.
func openLong(k *keys, datagram []byte) []byte {
	if k == nil || len(datagram) <= longHeaderLen+numberLen+tagLen {
		return nil
	}
	var s scratch
	number := k.toggleMask(&s, datagram, longHeaderLen)
	payload, _ := k.open(&s, nil, datagram, longHeaderLen, uint64(number))
	return payload
}
