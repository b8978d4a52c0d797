//go:build linux || windows

package udp

import (
	"encoding/binary"
	"iter"
	"math/bits"
)

// On Linux and Windows a control message is a length of one machine word, a
// 32-bit level and type, and data padded to whole words. These functions, unlike
// x/net's, allocate nothing.
const (
	wordSize       = bits.UintSize / 8
	cmsgHeaderSize = wordSize + 8
)

// A cmsgKind says what a control message holds.
type cmsgKind struct{ level, typ int }

func alignUp(n, to int) int { return (n + to - 1) &^ (to - 1) }

func appendCmsg(control []byte, kind cmsgKind, data []byte) []byte {
	if size := cmsgHeaderSize + len(data); wordSize == 8 {
		control = binary.NativeEndian.AppendUint64(control, uint64(size))
	} else {
		control = binary.NativeEndian.AppendUint32(control, uint32(size))
	}
	control = binary.NativeEndian.AppendUint32(control, uint32(kind.level))
	control = binary.NativeEndian.AppendUint32(control, uint32(kind.typ))
	var padding [wordSize]byte
	return append(append(control, data...), padding[:alignUp(len(data), wordSize)-len(data)]...)
}

// cmsgs yields the kind and data of each whole message in control.
func cmsgs(control []byte) iter.Seq2[cmsgKind, []byte] {
	return func(yield func(cmsgKind, []byte) bool) {
		for rest := control; len(rest) >= cmsgHeaderSize; {
			size := nativeInt(rest[:wordSize])
			if size < cmsgHeaderSize || size > len(rest) {
				return
			}
			kind := cmsgKind{int(binary.NativeEndian.Uint32(rest[wordSize:])), int(binary.NativeEndian.Uint32(rest[wordSize+4:]))}
			if !yield(kind, rest[cmsgHeaderSize:size]) {
				return
			}
			rest = rest[min(alignUp(size, wordSize), len(rest)):]
		}
	}
}

// nativeInt reads a native integer of whatever width data has. It returns 0 for one that is missing.
func nativeInt(data []byte) int {
	switch len(data) {
	case 1:
		return int(data[0])
	case 4:
		return int(binary.NativeEndian.Uint32(data))
	case 8:
		return int(binary.NativeEndian.Uint64(data))
	}
	return 0
}

// putAddrAndIndex lays out in6_pktinfo, and Windows' in_pktinfo.
func putAddrAndIndex(buf *[20]byte, addr []byte, ifindex int) []byte {
	return binary.NativeEndian.AppendUint32(append(buf[:0], addr...), uint32(ifindex))
}
