package cm

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

func expectErr(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func TestResendingBacksOffAndEnds(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		x := b.connect()
		b.wait(time.Second)
		if first := b.expect("REQ REQ REQ REQ")[1].at; first > 100*time.Millisecond {
			t.Errorf("first resend after %v", first)
		}
		b.wait(68 * time.Second)
		if n := len(b.sent); n < 20 || n > 32 || x.Err() != nil {
			t.Fatalf("%d more requests, error %v", n, x.Err())
		}
		b.wait(time.Second)
		expectErr(t, x.Err(), ErrSilent)
		b.sent = b.sent[len(b.sent)-1:]
		b.expectREJ(mad.ReasonTimeout)
		b.expectEmpty()
	})
}

func TestMRAExtendsTheWaitOnce(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		x := b.connect()
		for range 2 {
			b.wait(time.Minute)
			b.from(there, &mad.MRA{Header: to(x), Timeout: 31})
		}
		expectErr(t, x.Err(), nil)
		b.wait(10 * time.Second)
		expectErr(t, x.Err(), ErrBusy)
	})
}

func TestEveryRepeatedREPGetsAnRTU(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		x := b.connect()
		b.from(there, replyTo(x))
		b.from(there, replyTo(x))
		b.expect("REQ") // the queue pair is not ready yet
		expectErr(t, x.Confirm(), nil)
		b.from(there, replyTo(x))
		x.Disconnect(net.ErrClosed)
		b.from(there, replyTo(x))
		b.expect("RTU RTU DREQ RTU")
		b.from(there, &mad.DREP{Header: to(x)})
		b.from(there, replyTo(x))
		b.expectREJ(mad.ReasonCommID)
		b.expectEmpty()
	})
}

func TestRepeatedREQNeverMakesASecondRequest(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		l, req := b.listen(ListenConfig{}), request(peerID)
		req.LocalLID = 5000
		b.from(there, req)
		x := l.pop()
		b.from(there, req)
		b.expect("MRA")
		expectErr(t, x.Accept(mad.REP{Offer: mad.Offer{QPN: ourQPN}}), nil)
		expectErr(t, x.Reject(mad.ReasonConsumer, nil), errDecided)
		b.from(there, req)
		b.expect("REP REP")
		b.from(there, &mad.RTU{Header: to(x)})
		b.from(there, req)
		dreq := &mad.DREQ{Header: to(x), RemoteQPN: ourQPN}
		b.from(there, dreq)
		b.expect("") // the queue pair may still owe an ACK
		x.Disconnect(nil)
		b.from(there, req)
		b.from(there, dreq)
		for _, s := range b.expect("DREP DREP") {
			if s.to.Port() != 5000 {
				t.Errorf("%v went to %v, not to the port in the LID", s.msg, s.to)
			}
		}
		if l.pop() != nil {
			t.Error("a second request")
		}
		b.expectEmpty()
	})
}

func TestDREQBeforeRTU(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		x := b.accepted(b.listen(ListenConfig{}), request(peerID))
		b.from(there, &mad.DREQ{Header: to(x), RemoteQPN: ourQPN})
		if !x.IsReady() {
			t.Error("the connection never counted as established")
		}
		expectErr(t, x.Err(), ErrClosedByPeer)
	})
}

func TestUnconfirmedReplyAndDREQTimeOut(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		l := b.listen(ListenConfig{})
		x := b.accepted(l, request(peerID))
		b.expectEmpty()
		expectErr(t, x.Err(), ErrSilent)

		b.sent = nil
		x = b.accepted(l, request(peerID))
		x.Establish()
		x.Disconnect(net.ErrClosed)
		b.expectEmpty()
		if x.Confirmed() {
			t.Error("confirmed without a DREP")
		}
	})
}

func TestStaleConnection(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		l := b.listen(ListenConfig{})
		old := b.accepted(l, request(peerID))
		old.Establish()
		b.from(there, request(2))
		if rej := b.expect("DREQ REJ")[1].msg.(*mad.REJ); rej.Reason != mad.ReasonStale {
			t.Errorf("sent %v", rej)
		}
		expectErr(t, old.Err(), errStale)

		// The next try succeeds, and a REP is checked in the same way.
		old = b.accepted(l, request(3))
		old.Establish()
		x := b.connect()
		b.from(there, replyTo(x))
		b.expect("REQ DREQ REJ")
		expectErr(t, old.Err(), errStale)
		b.expectEmpty()
	})
}

func TestWrongSenderChangesNothing(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		l := b.listen(ListenConfig{})
		passive, active := b.accepted(l, request(peerID)), b.connect()
		b.expect("REQ")
		for _, x := range []*Exchange{passive, active} {
			for _, msg := range []mad.Message{
				replyTo(x), &mad.RTU{Header: to(x)}, &mad.REJ{Header: to(x)}, &mad.MRA{Header: to(x)},
				&mad.DREQ{Header: to(x), RemoteQPN: ourQPN}, &mad.DREP{Header: to(x)},
				&mad.REJ{Header: mad.Header{Local: peerID}, Reason: mad.ReasonTimeout, Info: [72]byte{7: 5}},
			} {
				b.from(stranger, msg)
			}
		}
		b.from(there, &mad.DREQ{Header: to(passive), RemoteQPN: ourQPN + 1})
		b.from(there, &mad.RTU{Header: mad.Header{Local: peerID + 1, Remote: passive.id}})
		b.expect("")
		sameQP := request(2)
		sameQP.LocalGID = stranger.Addr()
		b.from(stranger, sameQP)
		if passive.state != replied || active.state != requesting || active.acknowledged {
			t.Errorf("states are %d and %d", passive.state, active.state)
		}
	})
}

func TestUnacceptableRequests(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*mad.REQ)
		listen ListenConfig
		want   mad.Reason
	}{
		"unused port":    {change: func(r *mad.REQ) { r.Service++ }, want: mad.ReasonServiceID},
		"other address":  {listen: ListenConfig{IP: stranger.Addr()}, want: mad.ReasonServiceID},
		"not allowed":    {listen: ListenConfig{Allow: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}}, want: mad.ReasonServiceID},
		"datagram space": {change: func(r *mad.REQ) { r.Service = mad.SpaceUDP + 1 }, listen: ListenConfig{Service: mad.SpaceUDP + 1}, want: mad.ReasonServiceID},
		"partition":      {change: func(r *mad.REQ) { r.PKey = 1 }, want: mad.ReasonGID},
		"foreign GID":    {change: func(r *mad.REQ) { r.LocalGID = stranger.Addr() }, want: mad.ReasonGID},
		"transport":      {change: func(r *mad.REQ) { r.Transport = 3 }, want: mad.ReasonTransport},
		"QP 1":           {change: func(r *mad.REQ) { r.QPN = 1 }, want: mad.ReasonNoQP},
		"IP version":     {change: func(r *mad.REQ) { r.Private[1] = 0 }, want: mad.ReasonUnsupported},
		"large MTU":      {change: func(r *mad.REQ) { r.MTU = 4096 }, want: mad.ReasonMTU},
		"no MTU":         {change: func(r *mad.REQ) { r.MTU = 0 }, want: mad.ReasonMTU},
	} {
		t.Run(name, func(t *testing.T) {
			onBench(t, func(t *testing.T, b *bench) {
				req := request(peerID)
				b.listen(c.listen)
				if c.change != nil {
					c.change(req)
				}
				b.from(there, req)
				if rej := b.expectREJ(c.want); rej.Remote != peerID || c.want == mad.ReasonMTU && rej.MTU() != 2048 || len(b.exchanges) > 0 {
					t.Errorf("sent %v; %d exchanges", rej, len(b.exchanges))
				}
			})
		})
	}
}

func TestRequestsExpireOrAreWithdrawn(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		l := b.listen(ListenConfig{})
		b.from(there, request(peerID))
		x := l.pop()
		b.wait(30 * time.Second)
		b.expectREJ(mad.ReasonNoResources)
		expectErr(t, x.Accept(mad.REP{}), errExpired)

		b.from(there, request(2))
		b.from(there, &mad.REJ{Header: mad.Header{Local: 2}, Reason: mad.ReasonTimeout, Info: [72]byte{7: 5}})
		if l.pop() != nil {
			t.Error("a withdrawn request is still queued")
		}
		b.expectEmpty()
	})
}

func TestFloodIsHeldInBoundedMemory(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		first, second := b.listen(ListenConfig{}), b.listen(ListenConfig{Service: service + 1})
		flood := func(from int, each func()) {
			for i := from; i < from+3*maxTimewait; i++ {
				req := request(mad.CommID(i))
				req.QPN, req.Service = packet.QPN(i), service+mad.ServiceID(i/100%2)
				b.from(there, req)
				each()
			}
		}
		flood(2, func() {})
		if len(first.queue) != 4 || len(second.queue) != 2 || len(b.exchanges) != 6 {
			t.Fatalf("backlogs of %d and %d, %d exchanges", len(first.queue), len(second.queue), len(b.exchanges))
		}
		flood(10000, func() {
			if x := first.pop(); x != nil {
				expectErr(t, x.Reject(mad.ReasonConsumer, nil), nil)
			}
		})
		if n := len(b.timewait); n != maxTimewait {
			t.Errorf("%d requests in timewait, want %d", n, maxTimewait)
		}
		b.expectEmpty()
	})
}

func TestOnlyALIDThatCanBeOursIsAPort(t *testing.T) {
	for _, c := range []struct{ lid, source, port uint16 }{
		{0, 55555, 4791}, {1, 55555, 4791}, {443, 55555, 4791}, {0xFFFF, 55555, 4791}, {5000, 5000, 5000}, {443, 443, 443}, {1, 1, 1},
	} {
		onBench(t, func(t *testing.T, b *bench) {
			req := request(peerID)
			req.LocalLID = c.lid
			b.Receive(link.Envelope{Src: netip.AddrPortFrom(there.Addr(), c.source), Dst: here}, req)
			if to := b.expect("REJ")[0].to; to.Port() != c.port {
				t.Errorf("%+v: the answer goes to %v", c, to)
			}
		})
	}
}

func TestRepliesKeepTheTrafficClass(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		l, req, arrived := b.listen(ListenConfig{}), request(peerID), link.Envelope{Src: there, Dst: here, TrafficClass: 104 | link.ECNCongestion}
		req.TrafficClass = 106
		b.from(there, req)
		expectErr(t, l.pop().Accept(mad.REP{Offer: mad.Offer{QPN: ourQPN}}), nil)
		b.Receive(arrived, &mad.DREQ{})
		b.Receive(arrived, &mad.SIDRREQ{})
		for _, s := range b.expect("REP DREP SIDRREP") {
			if s.class != 104 {
				t.Errorf("%v has class %d", s.msg, s.class)
			}
		}
	})
}

// Linux takes an MRA's time-out for each of its retries, in place of its own, which is code 20.
func TestAFullBacklogDoesNotShortenThePeersTimeout(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		b.listen(ListenConfig{})
		for i := range 5 {
			req := request(mad.CommID(i + 1))
			req.QPN += packet.QPN(i)
			b.from(there, req)
		}
		if mra := b.expect("MRA")[0].msg.(*mad.MRA); mra.Timeout < 20 {
			t.Errorf("got %v", mra)
		}
	})
}

func TestListenPorts(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		l := b.listen(ListenConfig{IP: here.Addr()})
		b.listen(ListenConfig{IP: stranger.Addr()})
		for _, ip := range []netip.Addr{{}, here.Addr()} {
			_, err := b.Listen(ListenConfig{Service: service, IP: ip})
			expectErr(t, err, link.ErrAddrInUse)
		}
		b.from(there, request(peerID))
		l.Close()
		b.expectREJ(mad.ReasonServiceID)
		b.listen(ListenConfig{IP: here.Addr()})
		for range ports.Dynamic {
			if port := b.listen(ListenConfig{Service: mad.SpaceUDP}).Port(); port < ports.FirstDynamic {
				t.Fatalf("picked port %d", port)
			}
		}
		if _, err := b.Listen(ListenConfig{Service: mad.SpaceUDP}); err == nil {
			t.Error("picked a port twice")
		}
	})
}

// FuzzManager interleaves a peer's messages, the application's calls and time.
func FuzzManager(f *testing.F) {
	f.Add([]byte{0, 0, 9, 0, 2, 0, 3, 0, 11, 0})
	f.Add([]byte{8, 0, 1, 0, 10, 0, 0, 1, 13, 200, 7, 0, 9, 1, 5, 1, 4, 0, 6, 0, 12, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		onBench(t, func(t *testing.T, b *bench) {
			l := b.listen(ListenConfig{})
			known := []*Exchange{b.connect()}
			for ; len(script) >= 2; script = script[2:] {
				if x := b.step(l, known[len(known)-1-int(script[1])%len(known)], script[0], script[1]); x != nil {
					known = append(known, x)
				}
			}
			b.Retire()
			for _, x := range known {
				x.Abandon(net.ErrClosed)
				x.Disconnect(net.ErrClosed)
			}
			b.expectEmpty()
			for _, x := range known {
				if x.Err() == nil || !chans.IsReady(x.gone) {
					t.Errorf("an exchange is left in state %d with error %v", x.state, x.Err())
				}
			}
		})
	})
}

func (b *bench) step(l *Listener, x *Exchange, op, arg byte) *Exchange {
	h := mad.Header{Local: x.remoteID, Remote: x.id}
	messages := []mad.Message{
		request(mad.CommID(arg % 4)), replyTo(x), &mad.RTU{Header: h}, &mad.DREQ{Header: h, RemoteQPN: x.qpn},
		&mad.DREP{Header: h}, &mad.REJ{Header: h}, &mad.MRA{Header: h, Subject: mad.Subject(arg % 2), Timeout: 24},
		&mad.SIDRREP{Header: h, QPN: peerQPN},
	}
	switch op %= 15; op {
	case 8:
		return b.connect()
	case 9:
		_ = x.Accept(mad.REP{})
	case 10:
		_ = x.Confirm()
	case 11:
		x.Disconnect(net.ErrClosed)
	case 12:
		x.Abandon(net.ErrClosed)
	case 13:
		b.wait(time.Duration(arg) * 200 * time.Millisecond)
	case 14:
		return b.Lookup(Call{Path: link.Envelope{Src: here, Dst: there}, Timeout: time.Second})
	default:
		b.from(there, messages[op])
	}
	return l.pop()
}

func TestRequestsForOneServiceWaitTheirTurn(t *testing.T) {
	onBench(t, func(t *testing.T, b *bench) {
		var calls []*Exchange
		for range maxCalls + 3 {
			calls = append(calls, b.connect())
		}
		b.expect(strings.TrimSpace(strings.Repeat("REQ ", maxCalls)))
		calls[maxCalls].Abandon(net.ErrClosed)
		b.expect("REJ")
		b.from(there, replyTo(calls[7]))
		if next := b.expect("REQ")[0].msg; next != calls[maxCalls+1].Request {
			t.Errorf("sent %v", next)
		}
		b.wait(firstResend)
		if len(b.sent) != maxCalls+1 { // each again, and the last for the first time
			t.Errorf("sent %d more", len(b.sent))
		}
		calls[7].Abandon(net.ErrClosed)
		b.expectEmpty()
	})
}
