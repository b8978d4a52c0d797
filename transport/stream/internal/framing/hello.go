// Package framing encodes what a stream puts on the wire, as docs/internals/framing.md defines it:
// the hello and the records. None of it may change.
package framing

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// ErrProtocol is stream.ErrProtocol.
var ErrProtocol = errors.New("peer broke the stream protocol")

// Violation returns an error that matches [ErrProtocol].
func Violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// Version is the version of the framing that this package speaks.
const Version = 2

// The bounds of a stream's window, in bytes.
const (
	MinWindow = 4 << 10
	MaxWindow = 1 << 30
)

// The layout of a hello.
const (
	magic        = "STRM"
	windowOffset = 20
	laneOffset   = windowOffset + 4
	laneLen      = 12
	helloLen     = laneOffset + 2*laneLen + 8
)

// A Hello is the private data of a request, and of its reply. It has what one end brings to a trunk.
type Hello struct {
	Version      uint8
	Terms        Terms      // of the stream that the handshake opens
	Quick, Bulk  mr.Remote  // what each lane writes to, of MaxFrame bytes
	QPN          packet.QPN // of the bulk lane
	PSN          packet.PSN // the first that the bulk lane will send
	TrafficClass uint8
}

// Terms say how much one end of a stream can take.
type Terms struct {
	Window  int  // the most unread bytes, until it grows
	Assured bool // all of that may be sent without an allowance
}

// Check returns a violation unless a stream can have these terms.
func (t Terms) Check() error {
	if t.Window < MinWindow || t.Window > MaxWindow {
		return Violation("it offers a window of %d bytes", t.Window)
	}
	return nil
}

// Encode returns the hello's bytes.
func (h Hello) Encode() []byte {
	b := make([]byte, windowOffset, helloLen)
	copy(b, append([]byte(magic), h.Version, byte(FlagIf(h.Terms.Assured, Assured)), h.TrafficClass))
	b = binary.BigEndian.AppendUint32(b, uint32(h.Terms.Window))
	for _, lane := range []mr.Remote{h.Quick, h.Bulk} {
		b = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, lane.Addr), lane.Key.Uint32())
	}
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, uint32(h.QPN)), uint32(h.PSN))
}

// IsHello reports whether private data begins as a hello of any version does.
func IsHello(b []byte) bool {
	return len(b) >= helloLen && bytes.HasPrefix(b, []byte(magic)) && b[len(magic)] != 0
}

// ParseHello decodes private data. The version is as it was sent, so it may be a later one.
func ParseHello(b []byte) (Hello, error) {
	if !IsHello(b) {
		return Hello{}, Violation("its private data is not a stream's hello")
	}
	numbers := b[laneOffset+2*laneLen:]
	h := Hello{
		Version: b[4], TrafficClass: b[6],
		Terms: Terms{Window: int(binary.BigEndian.Uint32(b[windowOffset:])), Assured: Flags(b[5])&Assured != 0},
		Quick: parseLane(b[laneOffset:]), Bulk: parseLane(b[laneOffset+laneLen:]),
		QPN: packet.QPN(binary.BigEndian.Uint32(numbers)), PSN: packet.PSN(binary.BigEndian.Uint32(numbers[4:])),
	}
	switch {
	case h.Version < Version:
		return h, Violation("it speaks only version %d of the framing, and this end needs %d; "+
			"upgrade it, or raise its limits so that it has room for a trunk", h.Version, Version)
	case h.QPN == 0 || h.QPN >= packet.MulticastQPN || h.PSN > packet.MaxPSN:
		return h, Violation("it offers queue pair %v with PSN %v", h.QPN, h.PSN)
	}
	return h, h.Terms.Check()
}

func parseLane(b []byte) mr.Remote {
	return mr.Remote{Addr: binary.BigEndian.Uint64(b), Key: packet.RKeyFromUint32(binary.BigEndian.Uint32(b[8:])), Length: MaxFrame}
}
