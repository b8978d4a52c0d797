package pcap

import (
	"encoding/binary"
	"time"
)

var le = binary.LittleEndian

var byteOrders = [...]binary.ByteOrder{binary.LittleEndian, binary.BigEndian}

// classic is the original pcap format.
type classic struct {
	order     binary.ByteOrder
	tick      time.Duration
	recordLen uint32
	link      LinkType
	begun     bool
}

func recogniseClassic(magic []byte) format {
	for _, order := range byteOrders {
		switch order.Uint32(magic) {
		case 0xA1B2C3D4:
			return &classic{order: order, tick: time.Microsecond, recordLen: 16}
		case 0xA1B23C4D:
			return &classic{order: order, tick: time.Nanosecond, recordLen: 16}
		case 0xA1B2CD34: // "modified" pcap, which some routers still write
			return &classic{order: order, tick: time.Microsecond, recordLen: 24}
		}
	}
	return nil
}

func (c *classic) next(r *Reader) (Frame, bool, error) {
	if !c.begun {
		header, err := r.read(24)
		// The high half of the link type says whether frames end with a checksum (FCS). It is
		// ignored, since the length in the IP header excludes the FCS.
		c.link, c.begun = LinkType(c.order.Uint32(header[20:])), true
		return Frame{}, false, err
	}
	header, err := r.read(c.recordLen)
	if err != nil {
		return Frame{}, false, err
	}
	seconds, ticks := c.order.Uint32(header), c.order.Uint32(header[4:])
	frame := Frame{Time: time.Unix(int64(seconds), int64(ticks)*int64(c.tick)), Link: c.link}
	frame.Data, err = r.read(c.order.Uint32(header[8:]))
	return frame, true, err
}
