// Package framing encodes what a stream puts on the wire, as docs/framing.md defines it:
// the hello of every version, and the records of version 2. None of it may change.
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

// A Version is a version of the framing.
type Version uint8

// The versions.
const (
	Ring   Version = 1 // each stream has a queue pair of its own
	Shared Version = 2 // streams share a trunk
)

// The bounds of a stream's window, in bytes.
const (
	MinWindow = 4 << 10
	MaxWindow = 1 << 30
)

// The layout of a hello.
const (
	magic       = "STRM"
	ringOffset  = 8
	trunkOffset = ringOffset + mr.RemoteLen
	laneLen     = 12
	helloLen    = trunkOffset + 2*laneLen + 8
)

// A Hello is the private data of a request, and of its reply.
type Hello struct {
	Version Version
	Ring    mr.Remote  // whose length is the stream's window
	Trunk   TrunkOffer // from version 2
}

// A TrunkOffer is what one end brings to a trunk.
type TrunkOffer struct {
	Quick, Bulk  mr.Remote  // what each lane writes to, of MaxFrame bytes
	QPN          packet.QPN // of the bulk lane
	PSN          packet.PSN // the first that the bulk lane will send
	TrafficClass uint8
	Assured      bool // as in the Terms of the stream that the handshake opens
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

// Terms returns those of the stream that the handshake opens.
func (h Hello) Terms() Terms { return Terms{Window: int(h.Ring.Length), Assured: h.Trunk.Assured} }

// OffersTrunk reports whether the sender can speak version 2.
func (h Hello) OffersTrunk() bool { return h.Version >= Shared && h.Trunk.QPN != 0 }

// Encode returns the hello's bytes.
func (h Hello) Encode() []byte {
	t := &h.Trunk
	b := append([]byte(magic), byte(h.Version), byte(FlagIf(t.Assured, Assured)), t.TrafficClass, 0)
	b, _ = h.Ring.AppendBinary(b) // no ring is too long
	for _, lane := range []mr.Remote{t.Quick, t.Bulk} {
		b = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, lane.Addr), lane.Key.Uint32())
	}
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, uint32(t.QPN)), uint32(t.PSN))
}

// IsHello reports whether private data begins as a hello of any version does.
func IsHello(b []byte) bool {
	return len(b) >= helloLen && bytes.HasPrefix(b, []byte(magic)) && b[len(magic)] != 0
}

// ParseHello decodes private data. The version is as it was sent, so it may be one that
// this package does not know.
func ParseHello(b []byte) (h Hello, err error) {
	if !IsHello(b) {
		return h, Violation("its private data is not a stream's hello")
	}
	h.Version = Version(b[len(magic)])
	if err := h.Ring.UnmarshalBinary(b[ringOffset:trunkOffset]); err != nil {
		return h, Violation("%v", err)
	}
	if n := h.Ring.Length; n < MinWindow || n > MaxWindow || h.Ring.Addr+n < n {
		return h, Violation("it offers a ring of %d bytes at %#x", n, h.Ring.Addr)
	}
	if h.Version < Shared {
		return h, nil
	}
	numbers := b[trunkOffset+2*laneLen:]
	h.Trunk = TrunkOffer{
		Assured: Flags(b[5])&Assured != 0, TrafficClass: b[6],
		Quick: parseLane(b[trunkOffset:]), Bulk: parseLane(b[trunkOffset+laneLen:]),
		QPN: packet.QPN(binary.BigEndian.Uint32(numbers)), PSN: packet.PSN(binary.BigEndian.Uint32(numbers[4:])),
	}
	if h.Trunk.QPN >= packet.MulticastQPN || h.Trunk.PSN > packet.MaxPSN {
		return h, Violation("it offers queue pair %v with PSN %v", h.Trunk.QPN, h.Trunk.PSN)
	}
	return h, nil
}

func parseLane(b []byte) mr.Remote {
	return mr.Remote{Addr: binary.BigEndian.Uint64(b), Key: packet.RKeyFromUint32(binary.BigEndian.Uint32(b[8:])), Length: MaxFrame}
}
