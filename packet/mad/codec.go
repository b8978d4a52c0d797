package mad

import "net/netip"

// A codec moves fields to or from a buffer, so that each message states its
// layout once for both directions. A buffer being written starts out zeroed.
type codec struct {
	buf     []byte
	writing bool
}

type unsigned interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

// whole moves a big-endian number of n bytes.
func whole[T unsigned](c codec, offset, n int, v *T) {
	var read uint64
	for i := range n {
		if c.writing {
			c.buf[offset+i] = byte(uint64(*v) >> (8 * (n - 1 - i)))
		}
		read = read<<8 | uint64(c.buf[offset+i])
	}
	if !c.writing {
		*v = T(read)
	}
}

// bits moves bits high to low, inclusive, of one byte.
func bits[T ~uint8](c codec, offset, high, low int, v *T) {
	mask := byte(1<<(high-low+1) - 1)
	if c.writing {
		c.buf[offset] |= byte(*v) & mask << low
	} else {
		*v = T(c.buf[offset] >> low & mask)
	}
}

func (c codec) flag(offset, bit int, v *bool) {
	switch {
	case !c.writing:
		*v = c.buf[offset]>>bit&1 != 0
	case *v:
		c.buf[offset] |= 1 << bit
	}
}

func (c codec) bytes(offset int, v []byte) {
	if c.writing {
		copy(c.buf[offset:], v)
	} else {
		copy(v, c.buf[offset:])
	}
}

// gid moves an IP address in the form of a GID, which is 16 bytes with IPv4 mapped into IPv6.
func (c codec) gid(offset int, v *netip.Addr) {
	gid := v.As16()
	c.bytes(offset, gid[:])
	if !c.writing {
		*v = netip.AddrFrom16(gid).Unmap()
	}
}

// mtu moves an MTU in bytes as a code in the top half of a byte. Codes 1 to 5
// mean 256 to 4096; any other is read as 0.
func (c codec) mtu(offset int, v *int) {
	var code uint8
	for n := uint8(1); n <= 5; n++ {
		if *v == 128<<n {
			code = n
		}
	}
	bits(c, offset, 7, 4, &code)
	if !c.writing && code >= 1 && code <= 5 {
		*v = 128 << code
	}
}
