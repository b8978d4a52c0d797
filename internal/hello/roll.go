package hello

import (
	"encoding/binary"
	"slices"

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

func appendRoll(b []byte, roll []Name) []byte {
	for some := range slices.Chunk(roll, namesPerEntry) {
		b = append(b, names, byte(len(some)*nameLen))
		for _, n := range some {
			b = binary.BigEndian.AppendUint32(b, uint32(n.Asker)<<8|uint32(n.Asked)>>16)
			b = binary.BigEndian.AppendUint16(b, uint16(n.Asked))
		}
	}
	return b
}

func parseName(b []byte) Name {
	return Name{packet.QPN(binary.BigEndian.Uint32(b) >> 8), packet.QPN(binary.BigEndian.Uint32(b[2:]) & (1<<24 - 1))}
}
