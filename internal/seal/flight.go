package seal

import (
	"encoding/binary"
	"fmt"
	"slices"
)

const (
	// maxFlight is how many bytes of TLS each level carries each way. Nearly all are certificates.
	maxFlight = 32 << 10

	dataHeaderLen = 3 // the frame's type and its offset
	fragmentLen   = maxLongLen - longHeaderLen - numberLen - tagLen - dataHeaderLen
	mostFragments = 32
)

var errLongFlight = fmt.Errorf("the certificates take more than %d KiB", maxFlight>>10)

// A level carries the bytes of TLS under one pair of keys. Nothing is acknowledged: a client that
// makes no progress sends all its frames again, and so has the server do the same.
type level struct {
	read, write *keys
	number      uint64 // of the next packet

	frames  [][]byte
	sent    int // how many of those have left at least once
	written int // their bytes of TLS

	received int            // bytes that have come in order
	early    map[int][]byte // by offset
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

// take keeps a data frame, and returns the bytes that are now in order. It reports whether the
// frame was the level's first, and had come before.
func (l *level) take(frame []byte) (data []byte, startsAgain bool) {
	offset, fragment := int(binary.BigEndian.Uint16(frame[1:])), frame[dataHeaderLen:]
	if offset < l.received || offset+len(fragment) > maxFlight || offset > l.received && len(l.early) >= mostFragments {
		return nil, offset == 0
	}
	if l.early == nil {
		l.early = make(map[int][]byte)
	}
	for l.early[offset] = fragment; len(l.early[l.received]) > 0; {
		fragment := l.early[l.received]
		delete(l.early, l.received)
		data, l.received = append(data, fragment...), l.received+len(fragment)
	}
	return data, false
}
