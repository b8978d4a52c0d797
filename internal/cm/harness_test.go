package cm

import (
	"math/rand/v2"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
)

var (
	here     = netip.MustParseAddrPort("10.0.0.1:4791")
	there    = netip.MustParseAddrPort("10.0.0.2:4791")
	stranger = netip.MustParseAddrPort("10.0.0.3:4791")
)

const (
	service = mad.SpaceTCP + 7471
	peerID  = 0x1111
	peerQPN = 0x22
	ourQPN  = 0x33
)

type sent struct {
	to    netip.AddrPort
	msg   mad.Message
	at    time.Duration
	class uint8
}

// A bench is a manager whose peer is the test.
type bench struct {
	*Manager
	t    *testing.T
	sent []sent
}

// onBench runs a test in virtual time.
func onBench(t *testing.T, test func(*testing.T, *bench)) {
	synctest.Test(t, func(t *testing.T) {
		b, start := &bench{t: t}, time.Now()
		b.Manager = Start(Config{
			Send: func(p link.Envelope, msg mad.Message) {
				b.sent = append(b.sent, sent{p.Dst, msg, time.Since(start), p.TrafficClass})
			},
			MTU:     func(_, _ netip.Addr) (int, error) { return 2048, nil },
			Refused: func(netip.AddrPort, mad.Message, string) {},
			Rand:    rand.New(rand.NewPCG(1, 2)).Uint64, MaxPending: 6,
		})
		defer b.Close(0)
		test(t, b)
	})
}

func (b *bench) listen(cfg ListenConfig) *Listener {
	b.t.Helper()
	if cfg.Service == 0 {
		cfg.Service = service
	}
	cfg.MTU, cfg.Backlog, cfg.Expiry = 4096, 4, 30*time.Second
	l, err := b.Listen(cfg)
	if err != nil {
		b.t.Fatal(err)
	}
	return l
}

// from delivers msg from an arbitrary source port, as rxe would.
func (b *bench) from(peer netip.AddrPort, msg mad.Message) {
	b.Receive(link.Envelope{Src: netip.AddrPortFrom(peer.Addr(), 55555), Dst: here}, msg)
}

func (b *bench) Receive(arrived link.Envelope, msg mad.Message) {
	b.Deliver(arrived, msg)
	synctest.Wait()
}

func (b *bench) wait(d time.Duration) {
	b.mu.Lock()
	wake := time.After(d)
	b.mu.Unlock() // which orders all that the test has read before the timers
	<-wake
	synctest.Wait()
}

// expect checks the kinds of message sent since it was last called.
func (b *bench) expect(kinds string) []sent {
	b.t.Helper()
	var got []string
	for _, s := range b.sent {
		got = append(got, reflect.TypeOf(s.msg).Elem().Name())
	}
	if strings.Join(got, " ") != kinds {
		b.t.Fatalf("sent %v, want %q", got, kinds)
	}
	all := b.sent
	b.sent = nil
	return all
}

func (b *bench) expectREJ(reason mad.Reason) *mad.REJ {
	b.t.Helper()
	rej := b.expect("REJ")[0].msg.(*mad.REJ)
	if rej.Reason != reason {
		b.t.Fatalf("sent %v, want reason %v", rej, reason)
	}
	return rej
}

// expectEmpty checks that the manager holds nothing once its timers have run.
func (b *bench) expectEmpty() {
	b.t.Helper()
	b.wait(5 * time.Minute)
	held := []int{len(b.exchanges), len(b.requests), len(b.claims), len(b.calls), b.pending, len(b.timewait)}
	if !reflect.DeepEqual(held, make([]int, len(held))) {
		b.t.Fatalf("manager still holds %v", held)
	}
}

func request(id mad.CommID) *mad.REQ {
	req := &mad.REQ{
		Header: mad.Header{Transaction: 9, Local: id}, Offer: mad.Offer{GUID: 5, QPN: peerQPN},
		Service: service, PKey: 0xFFFF, MTU: 1024, LocalGID: there.Addr(), RemoteGID: here.Addr(),
	}
	mad.IPHeader{Src: there, Dst: here.Addr()}.Append(req.Private[:0])
	return req
}

func to(x *Exchange) mad.Header { return mad.Header{Local: peerID, Remote: x.id} }

func replyTo(x *Exchange) *mad.REP {
	return &mad.REP{Header: to(x), Offer: mad.Offer{GUID: 5, QPN: peerQPN}}
}

func (b *bench) connect() *Exchange {
	call := Call{Path: link.Envelope{Src: here, Dst: there}, Port: 7471, Timeout: RequestTimeout}
	return b.Connect(call, mad.REQ{Offer: mad.Offer{QPN: ourQPN}, MTU: 1024})
}

// accepted returns an exchange that waits for its RTU.
func (b *bench) accepted(l *Listener, req *mad.REQ) *Exchange {
	b.t.Helper()
	b.from(there, req)
	x := l.pop()
	if err := x.Accept(mad.REP{Offer: mad.Offer{QPN: ourQPN}}); err != nil {
		b.t.Fatal(err)
	}
	b.expect("REP")
	return x
}
