package transport_test

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A udEnd is a UD queue pair on a real device, with receives posted.
type udEnd struct {
	*qp.QP
	t    *testing.T
	ctx  context.Context
	cq   *qp.CQ
	bufs [8][qp.GRHLen + 16]byte
}

func openUD(t *testing.T, cfg transport.Config, source string) *udEnd {
	dev := must(transport.Open(cfg))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(func() { cancel(); _ = dev.Close() })
	e := &udEnd{t: t, ctx: ctx, cq: must(dev.NewCQ(16))}
	e.QP = must(dev.NewQP(dev.NewPD(), qp.Config{Type: qp.UD, SendCQ: e.cq}))
	e.ok(e.Connect(qp.Endpoint{}, qp.Attr{Source: netip.MustParseAddr(source)}))
	for i := range e.bufs {
		must(e.PostRecv(qp.RecvWR{ID: uint64(i), SGL: []mr.Span{mr.Bytes(e.bufs[i][:])}}))
	}
	return e
}

func (e *udEnd) ok(err error) {
	e.t.Helper()
	if err != nil {
		e.t.Fatal(err)
	}
}

// say sends texts in one batch.
func (e *udEnd) say(to qp.Destination, texts ...string) {
	e.t.Helper()
	handle, err := e.NewAddressHandle(to)
	e.ok(err)
	var wrs []qp.SendWR
	for _, text := range texts {
		wrs = append(wrs, qp.SendWR{Op: qp.Send, To: handle, SGL: []mr.Span{mr.Bytes([]byte(text))}})
	}
	e.ok(e.Do(e.ctx, wrs...))
}

// hear returns the sender of the last of texts.
func (e *udEnd) hear(texts ...string) (sender qp.Destination) {
	e.t.Helper()
	for _, text := range texts {
		var c [1]qp.Completion
		_, err := e.cq.Wait(e.ctx, c[:])
		e.ok(err)
		buf := e.bufs[c[0].ID][:c[0].Len]
		sender, err = qp.Sender(c[0], buf)
		if e.ok(err); string(buf[qp.GRHLen:]) != text {
			e.t.Fatalf("heard %q, want %q", buf[qp.GRHLen:], text)
		}
	}
	return sender
}

func TestMulticastOverUDP(t *testing.T) {
	if !netnstest.EnterVeth(t) {
		return
	}
	for name, c := range map[string]struct {
		asker, member, group string
		wildcard             bool
	}{
		"IPv4":                {"10.1.0.1", "10.1.0.2", "239.1.2.3", false},
		"IPv6":                {"fd01::1", "fd01::2", "ff0e::123", false},
		"link-local":          {"fe80::1%near", "fe80::2%far", "ff02::123", false},
		"IPv4 wildcard":       {"10.1.0.1", "10.1.0.2", "239.1.2.3", true},
		"IPv6 wildcard":       {"fd01::1", "fd01::2", "ff0e::123", true},
		"link-local wildcard": {"fe80::1%near", "fe80::2%far", "ff02::123", true},
	} {
		for mode, portable := range map[string]bool{"batched": false, "portable": true} {
			t.Run(name+"/"+mode, func(t *testing.T) {
				const askerPort = 5000
				cfg := transport.Config{Addr: c.member, Portable: portable}
				if c.wildcard {
					cfg.Addr = ""
				}
				member := openUD(t, cfg, c.member)
				cfg.Addr = netip.AddrPortFrom(netip.MustParseAddr(c.asker), askerPort).String()
				asker, group := openUD(t, cfg, c.asker), netip.MustParseAddr(c.group)
				everyone := qp.Destination{Addr: netip.AddrPortFrom(group, packet.Port)}
				member.ok(member.Attach(group))

				asker.say(everyone, "one", "two", "six")
				back := member.hear("one", "two", "six")
				back.Addr = netip.AddrPortFrom(back.Addr.Addr(), askerPort)
				member.say(back, "here")
				direct := asker.hear("here")

				member.ok(member.Detach(group))
				asker.say(everyone, "unheard")
				asker.say(direct, "just you")
				back = member.hear("just you")
				back.Addr = netip.AddrPortFrom(back.Addr.Addr(), askerPort)
				member.say(back, "still here")
				asker.hear("still here")
			})
		}
	}
}

func TestUDFailsWithItsSource(t *testing.T) {
	if !netnstest.EnterVeth(t) {
		return
	}
	e := openUD(t, transport.Config{}, "10.1.0.2")
	netnstest.IP(t, "addr del 10.1.0.2/24 dev near")
	select {
	case <-e.Failed():
	case <-e.ctx.Done():
	}
	if err := e.Err(); err == nil || !strings.Contains(err.Error(), "10.1.0.2 is gone") {
		t.Errorf("the queue pair's error is %v", err)
	}
}

// The zone in a peer's endpoint names an interface of the peer's host.
func TestEndpointsConnectOverLinkLocal(t *testing.T) {
	if !netnstest.EnterVeth(t) {
		return
	}
	for _, portable := range []bool{false, true} {
		a := openEnd(t, transport.Config{Addr: "[fe80::1%near]:0", Portable: portable}, 8)
		b := openEnd(t, transport.Config{Addr: "[fe80::2%far]:0", Portable: portable}, 8)
		err := errors.Join(a.qp.Connect(b.qp.Endpoint(), qp.Attr{}), b.qp.Connect(a.qp.Endpoint(), qp.Attr{}))
		if err = errors.Join(err, a.qp.Do(t.Context(), qp.SendWR{Op: qp.Write})); err != nil {
			t.Error(err)
		}
	}
}
