// Package pcap reads pcap and pcapng files in bounded memory.
//
// gopacket's readers will not do for files from any source: they cut link types to 8 bits, which
// loses Linux's SLL2, and they allocate whatever length a record claims.
package pcap

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"
)

// maxFrame is above the largest frame that Linux builds, even with BIG TCP.
const maxFrame = 1 << 20

// These errors say what is wrong with a file.
var (
	ErrNotCapture = errors.New("not a pcap or pcapng capture")
	ErrCutShort   = errors.New("the capture is cut short")
	ErrCorrupt    = errors.New("the capture is corrupt")
)

// A LinkType says what header a frame begins with.
type LinkType uint16

// These are the link types that carry RoCE (RDMA over UDP) in practice.
const (
	LinkNull      LinkType = 0 // loopback on BSD, macOS and Windows
	LinkEthernet  LinkType = 1
	LinkRawLegacy LinkType = 12
	LinkRaw       LinkType = 101
	LinkLoop      LinkType = 108
	LinkSLL       LinkType = 113
	LinkIPv4      LinkType = 228
	LinkIPv6      LinkType = 229
	LinkSLL2      LinkType = 276
)

// A Frame is one record of a capture.
type Frame struct {
	Number    int       // from 1, as Wireshark counts
	Time      time.Time // zero if the record has none
	Interface uint32
	Link      LinkType
	Data      []byte // valid until the next frame is read
}

// A Reader reads frames in order. It is not safe for concurrent use.
type Reader struct {
	in     *bufio.Reader
	format format
	buf    []byte
	frames int
}

// A format reads one record, and reports whether it was a frame.
type format interface {
	next(r *Reader) (Frame, bool, error)
}

// NewReader recognises a capture, which may be gzipped, by its first bytes.
func NewReader(in io.Reader) (*Reader, error) {
	const bufferSize = 1 << 16
	r := &Reader{in: bufio.NewReaderSize(in, bufferSize)}
	magic, err := r.in.Peek(4)
	if bytes.HasPrefix(magic, []byte("\x1f\x8b")) {
		var unzipped *gzip.Reader
		if unzipped, err = gzip.NewReader(r.in); err != nil {
			return nil, r.locate(err)
		}
		r.in = bufio.NewReaderSize(unzipped, bufferSize)
		magic, err = r.in.Peek(4)
	}
	switch {
	case errors.Is(err, io.EOF) && len(magic) == 0:
		return nil, fmt.Errorf("%w: it is empty", ErrNotCapture)
	case errors.Is(err, io.EOF):
		return nil, ErrNotCapture
	case err != nil:
		return nil, r.locate(err)
	case le.Uint32(magic) == BlockSection:
		r.format = new(section)
	default:
		if r.format = recogniseClassic(magic); r.format == nil {
			return nil, notCapture(magic)
		}
	}
	return r, nil
}

func notCapture(magic []byte) error {
	for prefix, tool := range map[string]string{
		"\x28\xb5\x2f\xfd": "zstd", "\x04\x22\x4d\x18": "lz4", "\xfd7zX": "xz", "BZh": "bzip2", "PK\x03\x04": "zip",
	} {
		if bytes.HasPrefix(magic, []byte(prefix)) {
			return fmt.Errorf("%w: it is compressed with %s, so unpack it first", ErrNotCapture, tool)
		}
	}
	return fmt.Errorf("%w: it begins with %q", ErrNotCapture, magic)
}

// Next returns the next frame, or io.EOF after the last.
func (r *Reader) Next() (Frame, error) {
	for {
		if _, err := r.in.Peek(1); err == io.EOF {
			return Frame{}, io.EOF
		} else if err != nil {
			return Frame{}, r.locate(err)
		}
		frame, ok, err := r.format.next(r)
		if err != nil {
			return Frame{}, r.locate(err)
		}
		if ok {
			r.frames++
			frame.Number = r.frames
			return frame, nil
		}
	}
}

// locate says where an error inside a record happened.
func (r *Reader) locate(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = ErrCutShort
	}
	if r.frames == 0 {
		return err
	}
	return fmt.Errorf("after frame %d: %w", r.frames, err)
}

// read returns the next n bytes, which are valid until it is called again.
func (r *Reader) read(n uint32) ([]byte, error) {
	if n > maxFrame {
		return nil, absurd(n)
	}
	r.buf = slices.Grow(r.buf[:0], int(n))[:n]
	_, err := io.ReadFull(r.in, r.buf)
	return r.buf, err
}

func absurd(length uint32) error {
	return fmt.Errorf("%w: a record claims a length of %d bytes", ErrCorrupt, length)
}
