package responder

import (
	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive,staticcheck // the vocabulary of timelines
	"github.com/goroce/roce/packet"
)

var framing = []Scenario{
	{Name: "padding is never delivered", Play: func(s *Stage) {
		dirty := Edit(func(b []byte) []byte {
			copy(b[len(b)-7:], "pad")
			return b
		})
		s.PostRecv(0, 5)
		s.Inject(packet.RCSendOnly, 0, Data(0, 5), dirty, AckReq)
		s.ack(0, ACK)
		s.received(5)
		s.holds(Pattern(0, 5))

		for length := 1; length <= 4; length++ {
			s.Inject(packet.RCReadRequest, length, s.Region.Range(0, length))
			f := s.Expect(packet.RCReadResponseOnly, length, Data(0, length), Pad(uint8(4-length)))
			if pad := f.Raw[len(f.Raw)-8+length : len(f.Raw)-4]; string(pad) != "\x00\x00\x00"[length-1:] {
				s.T.Errorf("padding is %x", pad)
			}
		}
	}},

	Ignored("an unknown version", Set(func(f *Frame) { f.Version = 1 })),
	Ignored("another partition", Set(func(f *Frame) { f.PKey = 0x8001 })),
	Ignored("an unknown QP", Set(func(f *Frame) { f.DestQP ^= 0x400000 })),
	Ignored("another transport", Set(func(f *Frame) { f.Opcode = packet.UCWriteOnly })),
	Ignored("an unknown opcode", Edit(func(b []byte) []byte { b[0] = 0x1F; return b })),
	Ignored("a packet cut inside its RETH", Edit(func(b []byte) []byte { return b[:24] })),
	Ignored("a packet cut inside its BTH", Edit(func(b []byte) []byte { return b[:8] })),

	Accepted("MigReq", Set(func(f *Frame) { f.MigReq = true })),
	Accepted("limited membership of the partition", Set(func(f *Frame) { f.PKey = 0x7FFF })),
	Accepted("reserved bits", Edit(func(b []byte) []byte { b[4], b[8] = 0x3F, b[8]|0x7F; return b })),
	Accepted("a DSCP", TrafficClass(26<<2)),
}

// Ignored returns the scenario in which a WRITE with this flaw gets no answer and
// changes nothing.
func Ignored(name string, flaw Field) Scenario {
	return Scenario{Name: name + " is ignored", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(8, 8), Data(0, 8), AckReq, flaw)
		s.Silence()
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 8), AckReq)
		s.ack(0, ACK, MSN(1))
		s.holds(Pattern(0, 8))
	}}
}

// Accepted returns the scenario in which a WRITE with this quirk works.
func Accepted(name string, quirk Field) Scenario {
	return Scenario{Name: name + " is accepted", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 8), AckReq, quirk)
		s.ack(0, ACK, MSN(1))
		s.holds(Pattern(0, 8))
	}}
}
