package pcap

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"time"
)

// These are pcapng's numbers for block types, and for the options that blocks may have.
const (
	BlockSection      = 0x0A0D0D0A
	BlockInterface    = 1
	blockOldPacket    = 2
	blockSimplePacket = 3
	BlockStatistics   = 5
	BlockPacket       = 6
	blockJournal      = 9
	blockCustom       = 0x00000BAD
	blockCustomNoCopy = 0x40000BAD

	ByteOrderMagic = 0x1A2B3C4D

	OptionEnd         = 0
	OptionComment     = 1
	OptionFlags       = 2 // of a packet
	OptionApplication = 4 // of a section
	OptionDropped     = 5 // of statistics
	OptionResolution  = 9 // of an interface, like the next
	optionOffset      = 14
)

const (
	blockOverhead = 12 // the type, and the length before and after the body
	maxSkipped    = 16 << 20
	maxInterfaces = 1 << 16
)

// minBody has the block types that are read and not skipped, with the length of
// their fixed fields.
var minBody = map[uint32]uint32{
	BlockSection: 16, BlockInterface: 8, blockOldPacket: 20, blockSimplePacket: 4, BlockPacket: 20,
}

// A section is the state of the current section of a pcapng file.
type section struct {
	order      binary.ByteOrder
	interfaces []iface
}

type iface struct {
	link      LinkType
	snap      uint32
	perSecond uint64 // ticks of its clock
	offset    int64  // seconds
}

func (s *section) next(r *Reader) (Frame, bool, error) {
	kind, body, err := s.readBlock(r)
	if err != nil {
		return Frame{}, false, err
	}
	switch kind {
	case BlockInterface:
		return Frame{}, false, s.addInterface(body)
	case BlockPacket, blockOldPacket, blockSimplePacket:
		frame, err := s.packet(kind, body)
		return frame, true, err
	case blockJournal, blockCustom, blockCustomNoCopy:
		r.frames++ // Wireshark numbers these too
	}
	return Frame{}, false, nil
}

// readBlock reads the next block. It returns no body for a block that it skips.
func (s *section) readBlock(r *Reader) (kind uint32, body []byte, err error) {
	head, err := r.in.Peek(blockOverhead)
	if err != nil {
		return 0, nil, err
	}
	if le.Uint32(head) == BlockSection {
		if err := s.begin(head[8:]); err != nil {
			return 0, nil, err
		}
	}
	kind, length := s.order.Uint32(head), s.order.Uint32(head[4:])
	fixed, wanted := minBody[kind]
	if length%4 != 0 || length < blockOverhead+fixed || length > maxSkipped {
		return 0, nil, absurd(length)
	}
	if !wanted {
		_, err = r.in.Discard(int(length))
		return kind, nil, err
	}
	block, err := r.read(length)
	if err != nil {
		return 0, nil, err
	}
	if s.order.Uint32(block[length-4:]) != length {
		return 0, nil, fmt.Errorf("%w: the two lengths of a block differ", ErrCorrupt)
	}
	return kind, block[8 : length-4], nil
}

func (s *section) begin(magic []byte) error {
	for _, order := range byteOrders {
		if order.Uint32(magic) == ByteOrderMagic {
			*s = section{order: order}
			return nil
		}
	}
	if s.order == nil {
		return ErrNotCapture
	}
	return fmt.Errorf("%w: a section has no byte order", ErrCorrupt)
}

func (s *section) addInterface(body []byte) error {
	if len(s.interfaces) == maxInterfaces {
		return fmt.Errorf("%w: it has over %d interfaces", ErrCorrupt, maxInterfaces)
	}
	in := iface{link: LinkType(s.order.Uint16(body)), snap: s.order.Uint32(body[4:]), perSecond: 1e6}
	for options := body[8:]; len(options) > 0; {
		code, length := s.order.Uint16(options), int(s.order.Uint16(options[2:]))
		if code == OptionEnd || 4+length > len(options) {
			break
		}
		switch {
		case code == OptionResolution && length == 1:
			in.perSecond = ticksPerSecond(options[4])
		case code == optionOffset && length == 8:
			in.offset = int64(s.order.Uint64(options[4:]))
		}
		options = options[4+(length+3)&^3:]
	}
	s.interfaces = append(s.interfaces, in)
	return nil
}

// ticksPerSecond decodes a power of 10, or with the top bit a power of 2.
func ticksPerSecond(resolution byte) uint64 {
	if resolution&0x80 != 0 {
		return 1 << min(resolution&0x7F, 63)
	}
	ticks := uint64(1)
	for range min(resolution, 19) {
		ticks *= 10
	}
	return ticks
}

func (in iface) time(ticks uint64) time.Time {
	high, low := bits.Mul64(ticks%in.perSecond, 1e9)
	nanos, _ := bits.Div64(high, low, in.perSecond)
	return time.Unix(int64(ticks/in.perSecond)+in.offset, int64(nanos))
}

func (s *section) packet(kind uint32, body []byte) (Frame, error) {
	var id uint32
	switch kind {
	case BlockPacket:
		id = s.order.Uint32(body)
	case blockOldPacket:
		id = uint32(s.order.Uint16(body))
	}
	if id >= uint32(len(s.interfaces)) {
		return Frame{}, fmt.Errorf("%w: a packet is from interface %d, which is not described", ErrCorrupt, id)
	}
	in, data := s.interfaces[id], body[minBody[kind]:]
	frame := Frame{Interface: id, Link: in.link}
	var length uint32
	if kind == blockSimplePacket {
		if length = s.order.Uint32(body); in.snap != 0 {
			length = min(length, in.snap)
		}
	} else {
		frame.Time = in.time(uint64(s.order.Uint32(body[4:]))<<32 | uint64(s.order.Uint32(body[8:])))
		length = s.order.Uint32(body[12:])
	}
	if length > uint32(len(data)) {
		return Frame{}, absurd(length)
	}
	frame.Data = data[:length]
	return frame, nil
}
