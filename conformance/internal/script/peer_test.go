package script

import (
	"fmt"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// A recorder keeps the complaint that would have ended a test.
type recorder struct {
	testing.TB
	complaint string
}

func (w *recorder) Fatalf(format string, args ...any) {
	w.complaint = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

// mirror returns a peer that receives what it injects.
func mirror(t testing.TB) *Peer {
	addr := netip.MustParseAddrPort("[fd00::1]:4791")
	host, err := simnet.New(simnet.Config{}).NewHost(addr.Addr())
	if err != nil {
		t.Fatal(err)
	}
	socket, err := host.Listen(addr, link.Options{})
	if err != nil {
		t.Fatal(err)
	}
	p := NewPeer(t, Config{Socket: socket, Send: host.Inject, Timeout: time.Second, Quiet: time.Second})
	p.Self.QPN, p.Self.PSN = 9, packet.MaxPSN
	p.Subject = p.Self
	return p
}

func TestEveryCheckCanFail(t *testing.T) {
	const op = packet.RCReadResponseOnly
	expect := func(fields ...Field) func(*Peer) { return func(p *Peer) { p.Expect(op, 1, fields...) } }
	after := func(flaw Field) func(*Peer) {
		return func(p *Peer) {
			p.Expect(op, 1)
			p.Inject(op, 1, flaw)
			p.Expect(op, 1)
		}
	}
	for want, step := range map[string]func(*Peer){
		"": expect(ACK, MSN(3), Data(0, 5), Pad(3)),

		"RC_READ_RESPONSE_ONLY: AETH.MSN is 3, want 4":                    expect(ACK, MSN(4)),
		"RC_READ_RESPONSE_ONLY: AckReq is false, want true":               expect(AckReq),
		"RC_READ_RESPONSE_ONLY: payload has 5 bytes, want 6":              expect(Data(0, 6)),
		"RC_READ_RESPONSE_ONLY: payload byte 0 is 0x01, want 0x02":        expect(Data(1, 5)),
		"RC_READ_RESPONSE_ONLY: PSN is #1, want #2":                       func(p *Peer) { p.Expect(op, 2) },
		"opcode is RC_READ_RESPONSE_ONLY (#1), want RC_SEND_ONLY #1":      func(p *Peer) { p.Expect(packet.RCSendOnly, 1) },
		"received RC_READ_RESPONSE_ONLY #1, want silence for 1s":          (*Peer).Silence,
		"RC_READ_RESPONSE_ONLY #1 came after 0s, want 1ms to 1s":          func(p *Peer) { p.ExpectAfter(time.Millisecond, time.Second, op, 1) },
		"silence for 1s, want RC_READ_RESPONSE_ONLY #1":                   after(Set(func(f *Frame) { f.Dst = netip.AddrPortFrom(f.Dst.Addr(), 9) })),
		"RC_READ_RESPONSE_ONLY has a wrong ICRC":                          after(Damage(func(b []byte) []byte { b[len(b)-1]++; return b })),
		"RC_READ_RESPONSE_ONLY: DestQP is 0x00000a, want 0x000009":        after(Set(func(f *Frame) { f.DestQP++ })),
		"RC_READ_RESPONSE_ONLY: DETH.QKey is 0x00000000, want 0x80010000": func(p *Peer) { ExpectCM[*mad.RTU](p) },
	} {
		synctest.Test(t, func(t *testing.T) {
			w := &recorder{TB: t}
			p := mirror(w)
			p.Inject(op, 1, MSN(3), Data(0, 5))
			var script sync.WaitGroup
			script.Go(func() { step(p) })
			script.Wait()
			if w.complaint != want {
				t.Errorf("the complaint is %q, want %q", w.complaint, want)
			}
		})
	}
}
