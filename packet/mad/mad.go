// Package mad encodes and decodes the management datagrams (MADs) of the RDMA connection manager,
// which is the protocol that connects two queue pairs (QPs) given an IP address and a port. Package
// [packet] explains the terms of RDMA. Each MAD is the payload of an unreliable datagram (UD) from
// QP 1 of one device to QP 1 of another.
//
// A connection is set up by [REQ], [REP] and [RTU], refused by [REJ], and ended by [DREQ] and
// [DREP]. A [SIDRREQ] and its [SIDRREP] look up a datagram service.
//
// In every message "local" means its sender. Fields that RoCE does not use (end-to-end contexts,
// the alternate path, vendor options) are skipped by [Parse] and written as zero by [Append].
//
// Private data is the room that a message has for the application's own bytes. It has no length on
// the wire, so a receiver sees it padded with zeros.
package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/goroce/roce/packet"
)

// Len is the length of every MAD.
const Len = 256

// QKey is the Q_Key of QP 1, which every packet with a MAD must carry.
const QKey packet.QKey = 0x80010000

const (
	attributeAt, headerLen = 16, 24

	// preamble starts every MAD. Its bytes stand for base version 1, the communication management
	// class, class version 2 and the Send method, which answers use too.
	preamble = "\x01\x07\x02\x03"
)

// These errors say why bytes are not a message. [Parse] returns them unwrapped.
var (
	ErrLength      = errors.New("mad: not 256 bytes long")
	ErrUnsupported = errors.New("mad: unsupported version, class, method or attribute")
)

// A Message is a *[REQ], *[MRA], *[REJ], *[REP], *[RTU], *[DREQ], *[DREP],
// *[SIDRREQ] or *[SIDRREP].
type Message interface {
	// String describes the message in one line.
	String() string

	// Head returns the identifiers that every message has.
	Head() *Header

	attribute() uint16
	layout(body codec)
}

// A Header ties a message to its exchange.
type Header struct {
	// Transaction is chosen for a REQ, DREQ or SIDRREQ and repeated by the
	// messages that follow it.
	Transaction uint64

	// Local and Remote are the sender's and the receiver's names for the
	// connection. A REQ has no Remote. The request ID of a datagram lookup is
	// Local in a SIDRREQ and Remote in a SIDRREP.
	Local, Remote CommID
}

// Head returns h.
func (h *Header) Head() *Header { return h }

func (h *Header) layoutIDs(c codec) {
	whole(c, 0, 4, &h.Local)
	whole(c, 4, 4, &h.Remote)
}

func (h *Header) ids() string { return fmt.Sprintf("local=%v remote=%v", h.Local, h.Remote) }

// kinds has a nil pointer to each kind of message.
var kinds = []Message{(*REQ)(nil), (*MRA)(nil), (*REJ)(nil), (*REP)(nil), (*RTU)(nil), (*DREQ)(nil), (*DREP)(nil), (*SIDRREQ)(nil), (*SIDRREP)(nil)}

// Parse decodes a MAD. The result does not point into b.
func Parse(b []byte) (Message, error) {
	if len(b) != Len {
		return nil, ErrLength
	}
	i := slices.IndexFunc(kinds, func(m Message) bool { return m.attribute() == binary.BigEndian.Uint16(b[attributeAt:]) })
	if i < 0 || string(b[:len(preamble)]) != preamble {
		return nil, ErrUnsupported
	}
	m := reflect.New(reflect.TypeOf(kinds[i]).Elem()).Interface().(Message)
	layout(codec{buf: b}, m)
	return m, nil
}

// Append appends the [Len] bytes of m to b. Of a number that is too wide for
// its field it writes the low bits.
func Append(b []byte, m Message) []byte {
	b = append(b, make([]byte, Len)...)
	c := codec{buf: b[len(b)-Len:], writing: true}
	copy(c.buf, preamble)
	binary.BigEndian.PutUint16(c.buf[attributeAt:], m.attribute())
	layout(c, m)
	return b
}

func layout(c codec, m Message) {
	whole(c, 8, 8, &m.Head().Transaction)
	m.layout(codec{buf: c.buf[headerLen:], writing: c.writing})
}
