// Package control encodes and decodes the messages that a transfer client and its server exchange
// apart from the data. An association is one client's state at a server, and lasts across connections.
// docs/internals/transfer.md has the formats.
package control

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

const (
	magic   = "rtfr"
	version = 1

	// Window is the most requests that a client may have unanswered. A connection can hold that
	// many unread messages, so a slow server never holds up the data that follows them.
	Window = 64

	// MaxName bounds a name and a token.
	MaxName = 1024

	// MaxBody bounds a notice and the text of a refusal.
	MaxBody = 4096

	headerLen, keyLen = 40, 4

	// MaxLen is the length of the longest message.
	MaxLen = headerLen + MaxName + MaxBody
)

// These errors say why bytes cannot be used.
var (
	ErrForeign   = errors.New("the peer does not speak the transfer protocol")
	ErrVersion   = errors.New("the peer speaks another version of the transfer protocol")
	ErrMalformed = errors.New("the peer has broken the transfer protocol")
)

// An ID is 16 random bytes that name an association, or one instance of a server, from its start to its end.
type ID [16]byte

// A Purpose is what a greeting asks for, or how it answers.
type Purpose uint8

// A client sends the first two purposes, and a server the other three.
const (
	Begin Purpose = 1 + iota
	Resume
	Welcome
	Unknown
	NotNow // the server is draining
)

// A Greeting is the private data (the application's own bytes) of a connection request, of its
// reply, or of its rejection.
type Greeting struct {
	Purpose Purpose
	ID      ID // a client sends its association's ID, and a server its instance's
}

// Encode returns the wire form of g.
func (g Greeting) Encode() []byte {
	return append(append([]byte(magic), version, byte(g.Purpose), 0, 0), g.ID[:]...)
}

// ParseGreeting decodes private data, which may be padded.
func ParseGreeting(b []byte) (Greeting, error) {
	switch {
	case len(b) < 8+len(ID{}) || string(b[:len(magic)]) != magic:
		return Greeting{}, ErrForeign
	case b[4] != version:
		return Greeting{}, ErrVersion
	}
	return Greeting{Purpose: Purpose(b[5]), ID: ID(b[8:])}, nil
}

// A Kind says what a message is.
type Kind uint8

// A client sends the first five, and a server the other two.
const (
	Skip Kind = 1 + iota // stands in for a request that has been given up
	Open
	Close
	Notify
	Goodbye
	Answer
	Draining
)

// A Status is how a request has ended.
type Status uint8

// An answer has one of these statuses.
const (
	Done Status = iota
	NotFound
	Denied
	Revoked
	Full
	Failed // the server's program has refused a notice
)

// A Serial numbers an association's requests from 1. The serial of an Open also names the segment that
// it opens.
type Serial uint64

// A Message is a request, an answer or an announcement, and travels as one message of a connection.
// The fields that its kind has no use for are zero.
type Message struct {
	Kind     Kind
	Status   Status
	Writable bool
	Serial   Serial
	Segment  Serial      // of Close and Notify
	Memory   mr.Remote   // in the answer to an Open
	Indirect packet.RKey // likewise, if the server's indirect region may name that memory
	Name     string
	Body     []byte // the token of an Open, a notice, the version of an opened segment, or the text of a refusal
}

// Encode returns the wire form of m. Its name and body must be within their limits.
func (m *Message) Encode() []byte {
	var flags byte
	if m.Writable {
		flags = 1
	}
	b := append(make([]byte, 0, headerLen+len(m.Name)+len(m.Body)+keyLen), byte(m.Kind), byte(m.Status), flags, 0)
	b = binary.BigEndian.AppendUint32(b, m.Memory.Key.Uint32())
	b = binary.BigEndian.AppendUint64(b, uint64(m.Serial))
	b = binary.BigEndian.AppendUint64(b, uint64(m.Segment)|m.Memory.Addr) // no kind has both
	b = binary.BigEndian.AppendUint64(b, m.Memory.Length)
	b = binary.BigEndian.AppendUint32(b, uint32(len(m.Name)))
	b = binary.BigEndian.AppendUint32(b, uint32(len(m.Body)))
	if b = append(append(b, m.Name...), m.Body...); m.Indirect != (packet.RKey{}) {
		b = binary.BigEndian.AppendUint32(b, m.Indirect.Uint32())
	}
	return b
}

// Parse decodes a message, and ignores bytes beyond it. The result does not point into b.
func Parse(b []byte) (Message, error) {
	if len(b) < headerLen {
		return Message{}, ErrMalformed
	}
	m := Message{Kind: Kind(b[0]), Status: Status(b[1]), Writable: b[2]&1 != 0, Serial: Serial(binary.BigEndian.Uint64(b[8:]))}
	if where := binary.BigEndian.Uint64(b[16:]); m.Kind == Answer {
		m.Memory = mr.Remote{Addr: where, Key: packet.RKeyFromUint32(binary.BigEndian.Uint32(b[4:])), Length: binary.BigEndian.Uint64(b[24:])}
	} else {
		m.Segment = Serial(where)
	}
	name, body, rest := binary.BigEndian.Uint32(b[32:]), binary.BigEndian.Uint32(b[36:]), b[headerLen:]
	if m.Kind < Skip || m.Kind > Draining || name > MaxName || body > MaxBody || int(name+body) > len(rest) || int64(m.Memory.Length) < 0 {
		return Message{}, ErrMalformed
	}
	m.Name, m.Body = string(rest[:name]), bytes.Clone(rest[name:name+body])
	if rest = rest[name+body:]; len(rest) >= keyLen {
		m.Indirect = packet.RKeyFromUint32(binary.BigEndian.Uint32(rest))
	}
	return m, nil
}
