package qp_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// The causes that concern keys and receives are tested beside those.

func TestSilenceIsExplained(t *testing.T) {
	each(t, endConfig{}, map[string]bool{"never answered": false, "stopped answering": true}, func(t *testing.T, heard bool, a, b *end) {
		want := "the peer never answered"
		if heard {
			run(t, a, request(qp.Write, a, b, 8), qp.Success)
			want = "the peer stopped answering"
		}
		b.Host.Crash()
		wantError(t, run(t, a, request(qp.Write, a, b, 2*mtu), qp.RetryExceeded).Err, want, b.Host.Addr().String(), "7 retries")
	})
}

func TestPathThatLosesLargePacketsIsExplained(t *testing.T) {
	for _, warm := range []bool{false, true} {
		for _, size := range []int{mtu, 2*mtu + 1} {
			each(t, endConfig{}, map[string]qp.Opcode{"write": qp.Write, "read": qp.Read}, func(t *testing.T, op qp.Opcode, a, b *end) {
				a.Network.Drop(rocetest.Match{Count: rocetest.All, If: func(p *packet.Packet) bool { return len(p.Payload) > 1400 }})
				if warm {
					run(t, a, request(qp.Write, a, b, 8), qp.Success)
				}
				wantError(t, run(t, a, request(op, a, b, size), qp.RetryExceeded).Err, "small packets pass", "path MTU 4096")
			})
		}
	}
}

func TestARouteThatRefusesOurPacketsEndsTheConnectionAtOnce(t *testing.T) {
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		reader, responder := otherPair(b, a)
		small, _ := otherPair(a, b)
		a.Network.SetLink(a.Host, b.Host, rocetest.Link{MTU: 1500})
		equal(t, "failing took", timed(func() {
			wantError(t, run(t, a, request(qp.Write, a, b, 2*mtu), qp.RetryExceeded).Err, "no longer fit the route", "path MTU 4096")
			must(reader.QP.PostSend(request(qp.Read, b, a, mtu)))
			<-responder.QP.Failed()
			wantError(t, responder.QP.Err(), "no longer fit the route")
		}), 0)
		run(t, small, request(qp.Write, a, b, 1000), qp.Success)
	})
}

func TestDifferentPathMTUsAreExplained(t *testing.T) {
	for _, mtus := range [][2]int{{1024, 4096}, {4096, 1024}} {
		for op, status := range map[qp.Opcode]qp.Status{qp.Write: qp.RemoteInvalidRequest, qp.Read: qp.BadResponse} {
			onNetwork(t, func(t *testing.T, n *rocetest.Network) {
				a, b := unconnected(n)
				ofA, ofB := a.QP.Endpoint(), b.QP.Endpoint()
				ok(t, a.QP.Connect(ofB, qp.Attr{MTU: mtus[0]}))
				ok(t, b.QP.Connect(ofA, qp.Attr{MTU: mtus[1]}))
				wantError(t, run(t, a, request(op, a, b, 2*mtu), status).Err, "different path MTUs", fmt.Sprint(mtus[0]))
				if op == qp.Write {
					wantError(t, b.QP.Err(), "different path MTUs", "1024", "4096")
				}
			})
		}
	}
}

func TestWrongFirstPSNIsExplained(t *testing.T) {
	for _, off := range []int{-1000, -1, 1, 1000} {
		onNetwork(t, func(t *testing.T, n *rocetest.Network) {
			a, b := unconnected(n)
			ofA := a.QP.Endpoint()
			ofA.PSN = ofA.PSN.Add(off)
			ok(t, a.QP.Connect(b.QP.Endpoint(), qp.Attr{}))
			ok(t, b.QP.Connect(ofA, qp.Attr{}))
			wantError(t, run(t, a, request(qp.Write, a, b, 8), qp.RetryExceeded).Err, "first PSN is wrong", ofA.PSN.String())
		})
	}
}

func TestUnexpectedAddressIsExplained(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a := n.NewHost("10.0.0.1").NewEnd(endConfig{})
		b := n.NewHost("10.0.0.2", "10.0.0.3").NewEnd(endConfig{Device: transport.Config{Addr: "0.0.0.0"}})
		ok(t, b.QP.Connect(a.QP.Endpoint(), qp.Attr{}))
		ofB := b.QP.Endpoint()
		ofB.Addr = netip.MustParseAddrPort("10.0.0.3:4791")
		ok(t, a.QP.Connect(ofB, qp.Attr{}))
		must(b.QP.PostSend(request(qp.Write, b, a, 8)))
		wantError(t, run(t, a, request(qp.Write, a, b, 8), qp.RetryExceeded).Err, "unexpected address, 10.0.0.2 to 10.0.0.1")
		wantError(t, b.NextSend().Err, "unexpected address, 10.0.0.1 to 10.0.0.3")
	})
}
