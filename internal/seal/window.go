package seal

// windowSize is how many later packets may overtake a packet before it is dropped as too old. It is large
// because senders on several processors take their numbers before they send, and one of them may be held up
// for milliseconds.
const windowSize = 1 << 15

const wordBits = 64

// A window remembers which packet numbers have arrived, in order to reject replays. It is the ring of RFC
// 6479.
type window struct {
	next  uint64 // the highest number seen, plus one
	words [windowSize/wordBits + 1]uint64
}

// admit reports whether a number is new and recent enough, and remembers it.
func (w *window) admit(number uint64) bool {
	const size = uint64(len(w.words))
	if number+windowSize < w.next {
		return false
	}
	if number >= w.next {
		first, last := (w.next+wordBits-1)/wordBits, number/wordBits
		for i := first; i <= last && i < first+size; i++ {
			w.words[i%size] = 0
		}
		w.next = number + 1
	}
	word, bit := &w.words[number/wordBits%size], uint64(1)<<(number%wordBits)
	isNew := *word&bit == 0
	*word |= bit
	return isNew
}
