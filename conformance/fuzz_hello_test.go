package conformance

import (
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/packet"
)

// Whatever comes to QP 0 is either counted as dropped, or answered once and at no greater length.
func FuzzHello(f *testing.F) {
	addRandomTapes(f, 40)
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			v := newVictim(t, input)
			for len(v.tape) > 0 {
				before := v.dev.Stats()
				v.inject(v.addrs.peer, v.strangeHello())
				if v.tape.next() > 200 {
					v.pause()
				}
				after := v.dev.Stats()
				answers, drops := after.PacketsSent-before.PacketsSent, sum(after.Drops)-sum(before.Drops)
				if answers+drops != after.PacketsReceived-before.PacketsReceived {
					t.Fatalf("one packet drew %d answers and %d drops", answers, drops)
				}
				if out, in := after.BytesSent-before.BytesSent, after.BytesReceived-before.BytesReceived; out > in {
					t.Fatalf("%d bytes drew %d", in, out)
				}
			}
		})
	})
}

func sum(drops map[packet.DropReason]uint64) (n uint64) {
	for _, count := range drops {
		n += count
	}
	return n
}

// strangeHello returns a hello, mostly with some of its bytes changed.
func (v *victim) strangeHello() *packet.Packet {
	m := hello.Message{
		Answer: v.tape.next() > 200, Token: v.tape.number(1), Instance: hello.Instance(v.tape.number(1)), Room: uint32(v.tape.number(4)),
		Len: pick(&v.tape, hello.MinLen, hello.MinLen+1, hello.ProbeLen(1024), hello.ProbeLen(4096), 8000),
		Src: netip.AddrPortFrom(v.addrs.peer, packet.Port), Dst: v.dev.Addr(),
	}
	p := new(packet.Packet)
	v.check(p.DecodeFromBytes(hello.AppendPacket(nil, &m), nil))
	for range v.tape.next() % 8 {
		p.Payload[int(v.tape.next())%hello.MinLen] = v.tape.next()
	}
	p.Payload = p.Payload[:min(v.tape.mostly(uint64(m.Len), 1), uint64(m.Len))]
	return p
}
