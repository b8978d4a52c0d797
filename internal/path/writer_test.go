package path

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/packing"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// unpack checks the datagrams of b, and returns the payload of each packet in them.
func unpack(t *testing.T, b *link.Batch, longest int) (payloads [][]byte) {
	var flow packet.Flow
	b.Prepare(&flow)
	for i, datagram := range b.All() {
		if ident, intact := flow.Verify(datagram, b.Ident(i)); !intact || ident != b.Ident(i) || len(datagram) > longest {
			t.Fatalf("datagram %d has %d bytes; intact: %t", i, len(datagram), intact)
		}
		used := 0
		for d := range packing.Unpack(b.Datagram(datagram, b.Ident(i))) {
			var p packet.Packet
			if err := p.DecodeFromBytes(d.Payload, nil); err != nil {
				t.Fatal(err)
			}
			payloads, used = append(payloads, slices.Clone(p.Payload)), used+len(d.Payload)-packing.ICRCLen
		}
		if padding := datagram[used : len(datagram)-packing.ICRCLen]; !packing.MayPad(len(padding), len(datagram)) || len(bytes.Trim(padding, "\x00")) > 0 {
			t.Fatalf("a datagram of %d bytes is padded with % x", len(datagram), padding)
		}
	}
	if len(payloads) != b.Len()+b.Joined {
		t.Fatalf("%d packets count as %d", len(payloads), b.Len()+b.Joined)
	}
	return payloads
}

// Packets of any size are added, taken back and kept apart at random.
func TestPackedPacketsLeaveWholeAndInOrder(t *testing.T) {
	for seed := range 300 {
		source := rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)})
		dice, noise := rand.New(source), make([]byte, link.MaxBytes)
		_, _ = source.Read(noise)
		mtu, longest := MinMTU<<dice.IntN(5), packet.RCWriteMiddle.Len(MinMTU)
		var want, got [][]byte
		device, exit := newDevice()
		exit.refuse = func(b *link.Batch) error {
			got = append(got, unpack(t, b, longest)...)
			return nil
		}
		f, most := aimed(device, towards(1)), []int{20, mtu / 2, mtu}[seed%3]
		f.Pack(packet.RCWriteMiddle.Len(mtu), longest)
		f.SendFreely(MaxWindow, func(turn *Turn) {
			for range 200 {
				turn.Apart(dice.IntN(10) == 0)
				p, n := packet.Packet{BTH: packet.BTH{Opcode: packet.RCWriteOnly, PKey: packet.DefaultPKey}}, dice.IntN(most+1)
				var data verbs.Payloads
				if dice.IntN(mtu*8/most) > 0 {
					data = verbs.Payload(p.Frame(turn.Add(p.Opcode.Len(n), n), n))
				} else {
					p.Opcode, n = packet.RCWriteMiddle, mtu
					data = turn.AddMiddles(&p, mtu, 1+dice.IntN(80))
				}
				from := noise[dice.IntN(len(noise)-data.Len()):][:data.Len()]
				data.Fill(from)
				switch longest = max(longest, p.Opcode.Len(n)); {
				case dice.IntN(10) == 0:
					turn.Undo()
				case n == 0:
					want = append(want, nil)
				default:
					want = slices.AppendSeq(want, slices.Chunk(from, n))
				}
			}
		})
		if f.End(); !slices.EqualFunc(got, want, bytes.Equal) {
			t.Fatalf("seed %d: the %d packets that left are not the %d that were added", seed, len(got), len(want))
		}
	}
}
