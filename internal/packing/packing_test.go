package packing_test

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/packet"
)

func send(payload string) []byte {
	return (&packet.Packet{BTH: packet.BTH{Opcode: packet.RCSendOnly, PKey: packet.DefaultPKey, DestQP: 7}, Payload: []byte(payload)}).Append(nil)
}

// join returns p with more in the place of its ICRC.
func join(p, more []byte) []byte {
	packing.MarkFollowed(p)
	return append(p[:len(p)-packing.ICRCLen], more...)
}

func TestUnpackedPacketsKeepTheFormOfTheirICRC(t *testing.T) {
	for _, translated := range []bool{false, true} {
		e := link.Envelope{Src: netip.MustParseAddrPort("10.0.0.1:5"), Dst: netip.MustParseAddrPort("10.0.0.2:4791"), Translated: translated}
		sealed := func(datagram []byte) []byte {
			(&link.Batch{Envelope: e, Buf: datagram}).SetICRC(false)
			return datagram
		}
		var got [][]byte
		for d := range packing.Unpack(e.Datagram(sealed(join(send("first"), join(send(""), make([]byte, 40)))), packet.Ident{})) {
			got = append(got, d.Payload)
		}
		if want := [][]byte{sealed(send("first")), sealed(send(""))}; !slices.EqualFunc(got, want, bytes.Equal) {
			t.Errorf("translated %t: got % x, want % x", translated, got, want)
		}
	}
}

// FuzzCut requires that any datagram falls into packets which follow one another within it.
func FuzzCut(f *testing.F) {
	f.Add(join(send("first"), send("second")))
	f.Add(join(send("first"), make([]byte, 8)))
	f.Add(join(send("first"), nil))
	f.Fuzz(func(t *testing.T, datagram []byte) {
		for rest := datagram; rest != nil; {
			first, next, marked := packing.Cut(rest)
			switch {
			case !bytes.HasPrefix(rest, first), !marked && (len(first) != len(rest) || next != nil), marked && len(first) < packet.MinLen:
				t.Fatalf("% x begins with % x", rest, first)
			case next != nil && len(first)-packing.ICRCLen+len(next) != len(rest):
				t.Fatalf("% x goes on with % x", rest, next)
			}
			rest = next
		}
	})
}
