package script

import (
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// management is what every connection-management packet has in its DETH.
var management = all(
	Is("DETH.QKey", mad.QKey, func(f *Frame) *packet.QKey { return &f.DETH.QKey }),
	Is("DETH.SrcQP", packet.ManagementQPN, func(f *Frame) *packet.QPN { return &f.DETH.SrcQP }),
)

// InjectCM sends a connection-management message to the subject.
func (p *Peer) InjectCM(m mad.Message, fields ...Field) {
	p.t.Helper()
	toQP1 := Set(func(f *Frame) { f.DestQP = packet.ManagementQPN })
	p.Inject(packet.UDSendOnly, 0, management, toQP1, Payload(mad.Append(nil, m)), all(fields...))
}

// ExpectCM requires the subject's next packet to be a connection-management
// message of type M.
func ExpectCM[M mad.Message](p *Peer) M {
	p.t.Helper()
	return AwaitCM[M](p, p.cfg.Timeout)
}

// AwaitCM is like [ExpectCM], but waits for the given time. It suits a message that the subject sends on a
// timer.
func AwaitCM[M mad.Message](p *Peer, within time.Duration) (want M) {
	p.t.Helper()
	f, _ := p.Next(within)
	if f == nil {
		p.t.Fatalf("silence for %v, want a %T", within, want)
	}
	p.check(f, management)
	m, err := mad.Parse(f.Payload)
	if err != nil {
		p.t.Fatalf("%v: %v, want a %T", f.Opcode, err, want)
	}
	want, ok := m.(M)
	if !ok {
		p.t.Fatalf("received %v, want a %T", m, want)
	}
	return want
}
