package hello

import (
	"encoding/binary"
	"iter"

	"github.com/goroce/roce/packet"
)

const (
	nameLen = 6

	// An entry's length is one byte, so a long roll takes several.
	namesPerEntry = 255 / nameLen
)

// A Name stands for a connection in a roll call, by the numbers of its two queue pairs. Both a
// question and its answer name the connection as the asker sees it.
type Name struct{ Asker, Asked packet.QPN }

// A Roll is a list of names in their wire form.
type Roll string

// RollOf returns the roll that has these names.
func RollOf(names []Name) Roll {
	b := make([]byte, 0, len(names)*nameLen)
	for _, n := range names {
		b = binary.BigEndian.AppendUint32(b, uint32(n.Asker)<<8|uint32(n.Asked)>>16)
		b = binary.BigEndian.AppendUint16(b, uint16(n.Asked))
	}
	return Roll(b)
}

// Len returns the number of names.
func (r Roll) Len() int { return len(r) / nameLen }

// All yields the names.
func (r Roll) All() iter.Seq[Name] {
	qpn := func(b Roll) packet.QPN { return packet.QPN(b[0])<<16 | packet.QPN(b[1])<<8 | packet.QPN(b[2]) }
	return func(yield func(Name) bool) {
		for rest := r; len(rest) > 0 && yield(Name{Asker: qpn(rest), Asked: qpn(rest[nameLen/2:])}); {
			rest = rest[nameLen:]
		}
	}
}

// MostNames returns how many names fit in a hello of at most n bytes, whatever else it says.
func MostNames(n int) int {
	const fullEntry = entryHeaderLen + namesPerEntry*nameLen
	room := max(n&^3, MinLen) - fixedLen - offersLen
	return room/fullEntry*namesPerEntry + max(room%fullEntry-entryHeaderLen, 0)/nameLen
}

// LenFor returns the length of the shortest hello that holds so many names.
func LenFor(names int) int {
	entries := (names + namesPerEntry - 1) / namesPerEntry
	return max(MinLen, (fixedLen+offersLen+entries*entryHeaderLen+names*nameLen+3)&^3)
}

func (r Roll) appendEntries(b []byte) []byte {
	for len(r) > 0 {
		n := min(len(r), namesPerEntry*nameLen)
		b, r = append(append(b, names, byte(n)), r[:n]...), r[n:]
	}
	return b
}
