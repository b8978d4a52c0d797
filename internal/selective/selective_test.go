package selective

import (
	"bytes"
	"slices"
	"testing"
)

func encode(ranges ...Range) (b []byte) {
	for _, r := range ranges {
		b = r.Append(b)
	}
	return b
}

func ascending(n int) (ranges []Range) {
	for i := range uint16(n) {
		ranges = append(ranges, Range{2*i + 1, 2*i + 2})
	}
	return ranges
}

func TestFlagsLeaveOtherBitsAlone(t *testing.T) {
	bth := make([]byte, 12)
	bth[8] = 0x81
	Extended.Set(bth)
	if bth[8] != 0xC1 || FlagsOf(bth) != Extended {
		t.Errorf("the byte is %#x, with flags %#x", bth[8], FlagsOf(bth))
	}
	Unordered.Set(bth)
	if bth[8] != 0xE1 || FlagsOf(bth) != Extended|Unordered {
		t.Errorf("the byte is %#x, with flags %#x", bth[8], FlagsOf(bth))
	}
}

func TestRangesAreBigEndian(t *testing.T) {
	if got := encode(Range{0x0102, 0x0304}); !bytes.Equal(got, []byte{1, 2, 3, 4}) {
		t.Errorf("got % x", got)
	}
}

var payloads = map[string]struct {
	payload []byte
	valid   bool
}{
	"the widest":          {encode(Range{1, MaxSpan}), true},
	"touching":            {encode(Range{1, 2}, Range{2, 3}), true},
	"the most":            {encode(ascending(MaxRanges)...), true},
	"too many":            {encode(ascending(MaxRanges + 1)...), false},
	"none":                {nil, false},
	"a stray byte":        {append(encode(Range{1, 2}), 0), false},
	"the expected packet": {encode(Range{0, 2}), false},
	"empty":               {encode(Range{1, 1}), false},
	"backward":            {encode(Range{2, 1}), false},
	"overlapping":         {encode(Range{1, 3}, Range{2, 4}), false},
	"descending":          {encode(Range{3, 4}, Range{1, 2}), false},
}

func TestValid(t *testing.T) {
	for name, c := range payloads {
		if got := Valid(c.payload); got != c.valid {
			t.Errorf("%s: valid is %t", name, got)
		}
	}
}

// A valid list encodes to the same bytes, and names each packet once and within its reach.
func FuzzRanges(f *testing.F) {
	for _, c := range payloads {
		f.Add(c.payload)
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		ranges := slices.Collect(Ranges(payload))
		if !Valid(payload) {
			return
		}
		if !bytes.Equal(encode(ranges...), payload) {
			t.Fatalf("% x gave %v", payload, ranges)
		}
		bounds := []uint16{1}
		for _, r := range ranges {
			if r.First == r.End {
				t.Fatalf("%v has an empty range", ranges)
			}
			bounds = append(bounds, r.First, r.End)
		}
		if !slices.IsSorted(bounds) || Reach(payload) != slices.Max(bounds) {
			t.Fatalf("%v is valid, with reach %d", ranges, Reach(payload))
		}
	})
}
