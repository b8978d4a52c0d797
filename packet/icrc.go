package packet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/bits"
	"net/netip"
	"sync"

	"github.com/goroce/roce/internal/crc"
)

const (
	ipv4Len     = 20
	ipv6Len     = 40
	udpLen      = 8
	protocolUDP = 17
	flagDF      = 0x4000

	// afterOnes is the CRC register after the eight 0xFF bytes that stand in
	// for InfiniBand's link header.
	afterOnes = 0xDEBB20E3

	// afterIdent is the length of the IPv4 and UDP headers from the ID onwards.
	afterIdent = ipv4Len - 4 + udpLen
)

var (
	twoWordShift, bthShift, identShift = *crc.NewShift(8), *crc.NewShift(bthLen), *crc.NewShift(afterIdent)

	// mtuShifts are for the payloads of full packets, by the bit that is set in their length.
	mtuShifts = sync.OnceValue(func() *[bits.UintSize + 1]*crc.Shift {
		shifts := new([bits.UintSize + 1]*crc.Shift)
		for bit := 8; bit <= 12; bit++ {
			shifts[bit] = crc.NewShift(1 << bit)
		}
		return shifts
	})
)

var errNoFlow = errors.New("packet: computing an ICRC needs SetFlowForChecksum")

// ICRC returns the ICRC that a whole IPv4 or IPv6 packet should end with. It
// ignores bytes beyond the UDP length, such as Ethernet padding. The error
// matches [ErrTruncated] if the packet is cut short.
func ICRC(ip []byte) (uint32, error) {
	ipLen, err := ipHeaderLen(ip)
	if err != nil {
		return 0, err
	}
	end := ipLen + int(be.Uint16(ip[ipLen+4:]))
	if end > len(ip) || end < ipLen+udpLen+MinLen {
		return 0, ErrTruncated
	}
	var headers [60 + udpLen]byte
	n := copy(headers[:], ip[:ipLen+udpLen])
	return finish(startICRC(headers[:n]), ip[n:end]), nil
}

func ipHeaderLen(ip []byte) (n int, err error) {
	if len(ip) < ipv4Len {
		return 0, ErrTruncated
	}
	var protocol byte
	switch version := ip[0] >> 4; version {
	case 4:
		n, protocol = int(ip[0]&0xF)*4, ip[9]
	case 6:
		n, protocol = ipv6Len, ip[6]
	default:
		return 0, fmt.Errorf("packet: IP version %d", version)
	}
	switch {
	case n < ipv4Len:
		return 0, fmt.Errorf("packet: IPv4 header of %d bytes", n)
	case protocol != protocolUDP:
		return 0, fmt.Errorf("packet: IP protocol %d is not UDP", protocol)
	case len(ip) < n+udpLen:
		return 0, ErrTruncated
	}
	return n, nil
}

// startICRC returns the register after the IP and UDP headers. It overwrites
// the fields that routers may change.
func startICRC(h []byte) uint32 {
	if h[0]>>4 == 4 {
		h[1], h[8], h[10], h[11] = 0xFF, 0xFF, 0xFF, 0xFF
	} else {
		h[0] |= 0x0F
		h[1], h[2], h[3], h[7] = 0xFF, 0xFF, 0xFF, 0xFF
	}
	h[len(h)-2], h[len(h)-1] = 0xFF, 0xFF
	register := uint32(afterOnes)
	for ; len(h) > 0; h = h[4:] {
		register = crc.ShiftWord(register ^ binary.LittleEndian.Uint32(h))
	}
	return register
}

// finish runs the register over a packet up to its ICRC, and returns that.
func finish(register uint32, datagram []byte) uint32 {
	return ^crc.Update(afterBTH(register, datagram), datagram[bthLen:len(datagram)-icrcLen])
}

// afterBTH runs the register over a BTH word by word, for two reasons. That masks the congestion byte without
// writing to the packet. It also leaves a multiple of 16 bytes, which is all that vector code handles. Each word
// is shifted straight to the end of the BTH, so that the processor can work on all three at once.
func afterBTH(register uint32, datagram []byte) uint32 {
	le := binary.LittleEndian
	return bthShift.Apply(register^le.Uint32(datagram)) ^
		twoWordShift.Apply(le.Uint32(datagram[4:])|0xFF) ^ crc.ShiftWord(le.Uint32(datagram[8:]))
}

// An Ident is the part of an IPv4 header that the ICRC covers but a socket neither sets nor shows.
// IPv6 has none. The zero Ident is what Linux sends from an unconnected socket that forbids
// fragmentation. When the kernel splits one send into several datagrams (GSO), datagram k gets ID
// k.
type Ident struct {
	ID          uint16
	MayFragment bool // the DF flag is clear
}

// word returns the header's bytes 4 to 7, as the CRC register takes them.
func (i Ident) word() uint32 {
	return bits.ReverseBytes32(uint32(i.ID)<<16 | bit(!i.MayFragment, flagDF))
}

// A Flow computes ICRCs for the packets from one UDP address to another,
// without their IP headers. The zero Flow is ready for [Flow.Reset].
type Flow struct {
	src, dst netip.AddrPort
	isIPv4   bool

	// The register after the IP and UDP headers depends only on the packet's length. Packets come
	// in runs of one length, or alternate with their ACKs, so the registers for the latest two
	// lengths are kept.
	starts [2]start
}

// A start is the register after the headers of a packet, with a zero ID-and-flags word.
type start struct {
	length   int
	register uint32
}

// Reset makes f compute the ICRCs of packets from src to dst, which must have the same IP version.
func (f *Flow) Reset(src, dst netip.AddrPort) {
	if f.src != src || f.dst != dst {
		*f = Flow{src: src, dst: dst, isIPv4: dst.Addr().Unmap().Is4()}
	}
}

// afterUDP returns the register after the headers before datagram.
func (f *Flow) afterUDP(datagram []byte, ident Ident) uint32 {
	if f.starts[0].length != len(datagram) {
		f.switchLength(datagram)
	}
	register := f.starts[0].register
	if f.isIPv4 {
		register ^= identShift.Apply(ident.word())
	}
	return register
}

// switchLength puts the start for datagram's length first.
func (f *Flow) switchLength(datagram []byte) {
	f.starts[0], f.starts[1] = f.starts[1], f.starts[0]
	if f.starts[0].length != len(datagram) {
		var headers [ipv6Len + udpLen]byte
		d := Datagram{Src: f.src, Dst: f.dst, Ident: Ident{MayFragment: true}, Payload: datagram}
		f.starts[0] = start{len(datagram), startICRC(d.AppendHeaders(headers[:0]))}
	}
}

// Seal writes the ICRC into the last four bytes of datagram, and returns the ICRC. It leaves a
// datagram shorter than [MinLen] alone.
func (f *Flow) Seal(datagram []byte, ident Ident) uint32 {
	if len(datagram) < MinLen {
		return 0
	}
	icrc := finish(f.afterUDP(datagram, ident), datagram)
	binary.LittleEndian.PutUint32(datagram[len(datagram)-icrcLen:], icrc)
	return icrc
}

// SealWith is [Flow.Seal] for a caller who has summed the bytes between the BTH and the ICRC, as [crc32.ChecksumIEEE]
// does. If those are as many as a path MTU, they are not read again.
func (f *Flow) SealWith(datagram []byte, ident Ident, sum uint32) uint32 {
	n := uint(len(datagram) - MinLen)
	shift := mtuShifts()[bits.TrailingZeros(n)]
	if shift == nil || n&(n-1) != 0 {
		return f.Seal(datagram, ident)
	}
	icrc := shift.Apply(^afterBTH(f.afterUDP(datagram, ident), datagram)) ^ sum
	binary.LittleEndian.PutUint32(datagram[len(datagram)-icrcLen:], icrc)
	return icrc
}

func isFlush(datagram []byte) bool {
	return len(datagram) == RCFlush.Len(0) && Opcode(datagram[0]) == RCFlush
}

// Verify reports whether datagram is intact, and returns the Ident with which it was sent. A socket
// does not show the Ident, so over IPv4 any Ident is accepted, which leaves 15 of the ICRC's 32
// bits as a check. The guess is tried first and only saves time. A FLUSH may have either its
// standard ICRC or that of rxe, which runs the CRC over the headers twice.
func (f *Flow) Verify(datagram []byte, guess Ident) (Ident, bool) {
	if len(datagram) < MinLen {
		return guess, false
	}
	end := len(datagram) - icrcLen
	sum, icrc := finish(f.afterUDP(datagram, guess), datagram), binary.LittleEndian.Uint32(datagram[end:])
	if sum == icrc {
		return guess, true
	}
	ident, ok := f.correct(guess, sum^icrc, end)
	if !ok && isFlush(datagram) {
		return f.correct(guess, crc32.Update(sum, crc32.IEEETable, datagram[:end])^icrc, 2*end)
	}
	return ident, ok
}

// correct finds the Ident that accounts for diff, the error in an ICRC that was
// computed with guess and n bytes after the UDP header.
func (f *Flow) correct(guess Ident, diff uint32, n int) (Ident, bool) {
	if diff == 0 || !f.isIPv4 {
		return guess, diff == 0
	}
	// A CRC is linear, so running the difference backwards to the guessed word gives the only
	// change to that word that makes the ICRC right.
	word := bits.ReverseBytes32(guess.word() ^ crc.Unshift(diff, afterIdent+n))
	if uint16(word)&^flagDF != 0 {
		return guess, false
	}
	return Ident{ID: uint16(word >> 16), MayFragment: word&flagDF == 0}, true
}
