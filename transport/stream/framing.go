package stream

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/goroce/roce/mr"
)

// ErrProtocol means that the peer is no stream, or has broken the framing.
var ErrProtocol = errors.New("peer broke the stream protocol")

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// The framing, version 1, as docs/stream.md defines it. None of this may change.
const (
	magic      = "STRM"
	version    = 1
	ringOffset = 8 // in the hello

	minWindow = 4 << 10
	maxWindow = 1 << 30

	// endFlag, in an immediate, says that no data follows. The rest is credit.
	endFlag uint32 = 1 << 31

	// solicitEvery is the longest run of frames that ends in a solicited one.
	solicitEvery = 32
)

// A hello is the private data of a request, and of its reply.
type hello struct {
	version uint8
	ring    mr.Remote
}

func (h hello) encode() []byte {
	b, _ := h.ring.AppendBinary(append([]byte(magic), h.version, 0, 0, 0)) // no ring is too long
	return b
}

func parseHello(b []byte) (h hello, err error) {
	if len(b) < ringOffset+mr.RemoteLen || !bytes.HasPrefix(b, []byte(magic)) || b[len(magic)] == 0 {
		return h, violation("its private data is not a stream's hello")
	}
	h.version = b[len(magic)]
	if err := h.ring.UnmarshalBinary(b[ringOffset:][:mr.RemoteLen]); err != nil {
		return h, violation("%v", err)
	}
	if n := h.ring.Length; n < minWindow || n > maxWindow || h.ring.Addr+n < n {
		return h, violation("it offers a ring of %d bytes at %#x", n, h.ring.Addr)
	}
	return h, nil
}
