package mr

import (
	"encoding/binary"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/goroce/roce/packet"
)

// RemoteLen is the length of a [Remote] in its binary form.
const RemoteLen = 16

// A Remote is a descriptor: it holds what a peer needs in order to READ or WRITE a buffer. The
// buffer's owner gets it from [Region.Remote], and sends it to the peer by any means.
type Remote struct {
	Addr   uint64
	Key    packet.RKey
	Length uint64
}

// Slice returns the length bytes at offset. If they do not lie inside r it
// returns the zero Remote, which no request with data accepts.
func (r Remote) Slice(offset, length uint64) Remote {
	if offset > r.Length || length > r.Length-offset || offset > math.MaxUint64-r.Addr {
		return Remote{}
	}
	return Remote{Addr: r.Addr + offset, Key: r.Key, Length: length}
}

// AppendBinary appends the address (8 bytes), the key (4) and the length (4), each big-endian.
// Linux's test tool rping uses the same layout. It fails if the length needs more than 32 bits.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	if r.Length > math.MaxUint32 {
		return b, fmt.Errorf("mr: length %d does not fit a descriptor's 32 bits; slice it or use the text form", r.Length)
	}
	be := binary.BigEndian
	return be.AppendUint32(be.AppendUint32(be.AppendUint64(b, r.Addr), r.Key.Uint32()), uint32(r.Length)), nil
}

// MarshalBinary returns the form of [Remote.AppendBinary].
func (r Remote) MarshalBinary() ([]byte, error) { return r.AppendBinary(nil) }

// UnmarshalBinary parses the form of [Remote.AppendBinary].
func (r *Remote) UnmarshalBinary(b []byte) error {
	if len(b) != RemoteLen {
		return fmt.Errorf("mr: a descriptor has %d bytes, not %d", RemoteLen, len(b))
	}
	be := binary.BigEndian
	*r = Remote{Addr: be.Uint64(b), Key: packet.RKeyFromUint32(be.Uint32(b[8:])), Length: uint64(be.Uint32(b[12:]))}
	return nil
}

// String returns ADDRESS:KEY:LENGTH, such as "0x7f0000001000:0x000012a4:4096".
func (r Remote) String() string { return fmt.Sprintf("%#x:%v:%d", r.Addr, r.Key, r.Length) }

// MarshalText returns the form of [Remote.String].
func (r Remote) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText parses the form of [Remote.String].
func (r *Remote) UnmarshalText(text []byte) error {
	fields := strings.SplitN(string(text), ":", 4)
	if len(fields) != 3 {
		return fmt.Errorf("mr: descriptor %q is not ADDRESS:KEY:LENGTH", text)
	}
	var numbers [3]uint64
	for i, bits := range []int{64, 32, 64} {
		var err error
		if numbers[i], err = strconv.ParseUint(fields[i], 0, bits); err != nil {
			return fmt.Errorf("mr: descriptor %q: %w", text, err)
		}
	}
	*r = Remote{Addr: numbers[0], Key: packet.RKeyFromUint32(uint32(numbers[1])), Length: numbers[2]}
	return nil
}
