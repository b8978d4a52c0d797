package link

import (
	"reflect"
	"testing"

	"github.com/goroce/roce/packet"
)

func TestNewBatchHasRoomAndAlignsPayloads(t *testing.T) {
	header := packet.RCWriteMiddle.Len(0) - 4 // without the ICRC
	for class := smallestClass; class <= largestClass; class++ {
		for size := 1<<class - 2*lead; size <= min(1<<class, MaxBuffer); size++ {
			b := NewBatch(size)
			if address := reflect.ValueOf(b.Buf).Pointer(); cap(b.Buf) < size || (address+uintptr(header))%16 != 0 {
				t.Errorf("for %d bytes: room for %d at %#x", size, cap(b.Buf), address)
			}
			b.Free()
		}
	}
}

func TestTheShortLastDatagramOnItsOwn(t *testing.T) {
	last := (&Batch{Buf: make([]byte, 1020), Segment: 1000}).Clone(1000, 1020)
	if last.Size() != 20 || last.Len() != 1 {
		t.Errorf("got %d datagrams of %d bytes, want one of 20", last.Len(), last.Size())
	}
}
