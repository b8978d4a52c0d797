package mr_test

import (
	"encoding/hex"
	"fmt"
	"math"
	"testing"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

var sample = mr.Remote{Addr: 0x0102030405060708, Key: packet.RKeyFromUint32(0x090a0b0c), Length: 0x0d0e0f10}

func TestRemoteFormsAreTheSameOnEveryHost(t *testing.T) {
	binary, text := must(sample.MarshalBinary()), must(sample.MarshalText())
	if got := hex.EncodeToString(binary); got != "0102030405060708090a0b0c0d0e0f10" {
		t.Errorf("binary form %s", got)
	}
	if string(text) != "0x102030405060708:0x090a0b0c:219025168" {
		t.Errorf("text form %s", text)
	}
	var a, b mr.Remote
	if a.UnmarshalBinary(binary) != nil || b.UnmarshalText(text) != nil || a != sample || b != sample {
		t.Errorf("came back as %v and %v", a, b)
	}
}

func TestRemoteRefusesBadForms(t *testing.T) {
	if b, err := (mr.Remote{Length: 1 << 32}).MarshalBinary(); err == nil {
		t.Errorf("a length of 2^32 was marshalled to %x", b)
	}
	r := sample
	for _, n := range []int{0, 15, 17} {
		if r.UnmarshalBinary(make([]byte, n)) == nil {
			t.Errorf("took %d bytes", n)
		}
	}
	for _, text := range []string{"", "1:2", "1:2:3:4", "1:0x100000000:3", "1:2:-3", "x:2:3"} {
		if r.UnmarshalText([]byte(text)) == nil {
			t.Errorf("took %q", text)
		}
	}
	if r != sample {
		t.Errorf("a failure changed the value to %v", r)
	}
}

func TestRemoteSlice(t *testing.T) {
	r := mr.Remote{Addr: 100, Key: sample.Key, Length: 10}
	for _, tc := range []struct {
		offset, length uint64
		want           mr.Remote
	}{
		{0, 10, r},
		{4, 6, mr.Remote{Addr: 104, Key: r.Key, Length: 6}},
		{10, 0, mr.Remote{Addr: 110, Key: r.Key}},
		{4, 7, mr.Remote{}},
		{11, 0, mr.Remote{}},
		{2, math.MaxUint64, mr.Remote{}},
		{math.MaxUint64, 2, mr.Remote{}},
	} {
		if got := r.Slice(tc.offset, tc.length); got != tc.want {
			t.Errorf("Slice(%d, %d) = %v, want %v", tc.offset, tc.length, got, tc.want)
		}
	}
}

// A C peer prints its buffer's address and ibv_mr.rkey. Those numbers go in as
// they are, with no byte swapping on any host.
func ExampleRemote() {
	buffer := mr.Remote{Addr: 0x7f0000001000, Key: packet.RKeyFromUint32(0x12a4), Length: 4096}
	fmt.Println(buffer.Slice(1024, 64))
	// Output: 0x7f0000001400:0x000012a4:64
}
