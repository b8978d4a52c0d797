package seal

import (
	"encoding/binary"
	"fmt"
	"slices"
)

const (
	// maxFlight limits the bytes of TLS that each level carries in each direction. Nearly all of them are
	// certificates.
	maxFlight = 32 << 10

	dataHeaderLen = 3 // the frame's type and its offset
	fragmentLen   = maxLongLen - longHeaderLen - numberLen - tagLen - dataHeaderLen
	mostFragments = 32
)

var errLongFlight = fmt.Errorf("the certificates take more than %d KiB", maxFlight>>10)

// A level is one stage of the handshake, Initial or Handshake, and carries the bytes of TLS under one pair of
// keys. Nothing is acknowledged. A client that makes no progress sends all its frames again, which prompts
// the server to do the same.
type level struct {
	read, write *keys
	number      uint64 // of the next packet

	frames  [][]byte
	sent    int // how many of those have left at least once
	written int // their bytes of TLS

	received int            // bytes that have come in order
	early    map[int][]byte // fragments that have come out of order, by offset
}

// add cuts what TLS has written into frames.
func (l *level) add(data []byte) error {
	if l.written+len(data) > maxFlight {
		return errLongFlight
	}
	for fragment := range slices.Chunk(data, fragmentLen) {
		l.frames = append(l.frames, append(binary.BigEndian.AppendUint16([]byte{dataFrame}, uint16(l.written)), fragment...))
		l.written += len(fragment)
	}
	return nil
}

// take stores a data frame, and returns the bytes that are now in order.
func (l *level) take(frame []byte) (data []byte) {
	offset, fragment := int(binary.BigEndian.Uint16(frame[1:])), frame[dataHeaderLen:]
	if offset < l.received || offset+len(fragment) > maxFlight || offset > l.received && len(l.early) >= mostFragments {
		return nil
	}
	if l.early == nil {
		l.early = make(map[int][]byte)
	}
	for l.early[offset] = fragment; len(l.early[l.received]) > 0; {
		fragment := l.early[l.received]
		delete(l.early, l.received)
		data, l.received = append(data, fragment...), l.received+len(fragment)
	}
	return data
}
