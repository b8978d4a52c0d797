package qp_test

import (
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

var udConfig = endConfig{QP: qp.Config{Type: qp.UD}, Attr: qp.Attr{QKey: new(packet.QKey(0x11111111))}}

func datagram(from *end, to qp.Destination, n int) qp.SendWR {
	return qp.SendWR{Op: qp.Send, SGL: sgl(from, 0, n), To: must(from.QP.NewAddressHandle(to))}
}

func at(e *end) qp.Destination { return qp.Destination{Addr: e.Device.Addr(), QPN: e.QP.QPN()} }

func TestDatagramArrivesBehindItsIPHeader(t *testing.T) {
	for _, tc := range []struct{ a, b, header string }{
		{"10.0.0.1", "10.0.0.2", "0000000000000000000000000000000000000000" + "45a00040000040000911" + "5d0b" + "0a0000010a000002"},
		{"fd00::1", "fd00::2", "6a000000002c1109" + "fd000000000000000000000000000001" + "fd000000000000000000000000000002"},
	} {
		onNetwork(t, func(t *testing.T, n *rocetest.Network) {
			a, b := n.NewHost(tc.a).NewEnd(udConfig), n.NewHost(tc.b).NewEnd(udConfig)
			rocetest.Connect(a, b)
			copy(a.Buf, "hello")
			receive(a, 1)
			receive(b, 2)
			to := at(b)
			to.TrafficClass, to.HopLimit = 0xA0, 9
			wr := datagram(a, to, 5)
			wr.Op, wr.Imm = qp.SendImm, 7
			run(t, a, wr, qp.Success)

			c := b.NextRecv()
			equal(t, "completion", c, qp.Completion{ID: 2, QPN: b.QP.QPN(), SrcQP: a.QP.QPN(), Op: qp.CompletedRecv, Flags: qp.WithGRH | qp.WithImm, Imm: 7, Len: 45})
			equal(t, "header", hex.EncodeToString(b.Buf[:qp.GRHLen]), tc.header)
			equal(t, "payload", string(b.Buf[qp.GRHLen:c.Len]), "hello")

			back := must(qp.Sender(c, b.Buf))
			equal(t, "sender", back, qp.Destination{Addr: a.Device.Addr(), QPN: a.QP.QPN(), Source: b.Host.Addr(), TrafficClass: 0xA0})
			run(t, b, datagram(b, back, 0), qp.Success)
			equal(t, "reply", a.NextRecv().Len, qp.GRHLen)
		})
	}
}

func TestDatagramIsNeverSplit(t *testing.T) {
	onPair(t, udConfig, func(t *testing.T, a, b *end) {
		receive(b, 1)
		receive(b, 2)
		run(t, a, datagram(a, at(b), mtu), qp.Success)
		run(t, a, datagram(a, at(b), mtu+1), qp.LocalLengthError)
		wantOutcomes(t, b.RecvCQ, outcome{1, qp.Success})
		wantState(t, qp.SQE, a)
	})
}

func TestUndeliverableDatagramsStillSucceed(t *testing.T) {
	onPair(t, udConfig, func(t *testing.T, a, b *end) {
		run(t, a, datagram(a, at(b), 8), qp.Success)
		wantDrops(t, b, packet.DropNoReceive, 1)
		receive(b, 1)

		wrongQKey, wrongQP := at(b), at(b)
		wrongQKey.QKey, wrongQP.QPN = new(packet.QKey(1)), b.QP.QPN()^1
		run(t, a, datagram(a, wrongQKey, 8), qp.Success)
		run(t, a, datagram(a, wrongQP, 8), qp.Success)
		wantOutcomes(t, b.RecvCQ)
		wantDrops(t, b, packet.DropBadQKey, 1)
		wantDrops(t, b, packet.DropUnknownQP, 1)
	})
}

func TestALongDatagramLeavesTheReceiveForTheNext(t *testing.T) {
	onPair(t, udConfig, func(t *testing.T, a, b *end) {
		must(b.QP.PostRecv(qp.RecvWR{ID: 1, SGL: sgl(b, 0, 64)}))
		for _, n := range []int{200, 64 - qp.GRHLen + 1} {
			run(t, a, datagram(a, at(b), n), qp.Success)
		}
		wantOutcomes(t, b.RecvCQ)
		wantDrops(t, b, packet.DropBadReceive, 2)
		wantPrefix(t, b, 0)

		run(t, a, datagram(a, at(b), 8), qp.Success)
		c := wantStatus(t, b.NextRecv(), qp.Success)
		equal(t, "receive and length", [2]int{int(c.ID), c.Len}, [2]int{1, qp.GRHLen + 8})
	})
}

func TestALongDatagramFailsASharedReceive(t *testing.T) {
	onPair(t, udConfig, func(t *testing.T, a, b *end) {
		srq := must(b.Device.NewSRQ(b.PD, qp.SRQConfig{}))
		shared := sibling(b, qp.Config{Type: qp.UD, SRQ: srq})
		ok(t, shared.QP.Connect(qp.Endpoint{}, udConfig.Attr))
		must(srq.PostRecv(qp.RecvWR{ID: 1, SGL: sgl(b, 0, 64)}, qp.RecvWR{ID: 2, SGL: sgl(b, 0, 64)}))
		run(t, a, datagram(a, at(shared), 200), qp.Success)
		run(t, a, datagram(a, at(shared), 8), qp.Success)
		wantOutcomes(t, shared.RecvCQ, outcome{1, qp.LocalLengthError}, outcome{2, qp.Success})
	})
}

func TestTransportsKeepToTheirOperations(t *testing.T) {
	for typ, ops := range map[qp.Type][]qp.Opcode{
		qp.UD: {qp.Write, qp.WriteImm, qp.Read, qp.FetchAdd, qp.BindWindow},
		qp.UC: {qp.Read, qp.CompareSwap, qp.FetchAdd, qp.Flush, qp.AtomicWrite, qp.SendInvalidate},
	} {
		onPair(t, ofType(typ), func(t *testing.T, a, b *end) {
			for _, op := range ops {
				_, err := a.QP.PostSend(request(op, a, b, 8))
				wantError(t, err, "not an operation of "+typ.String())
			}
		})
	}
	onPair(t, endConfig{}, func(t *testing.T, a, b *end) {
		ud := sibling(a, qp.Config{Type: qp.UD})
		ok(t, ud.QP.Connect(qp.Endpoint{}, qp.Attr{}))
		receive(b, 1)
		run(t, ud, datagram(ud, at(b), 8), qp.Success)
		wantOutcomes(t, b.RecvCQ)
		wantDrops(t, b, packet.DropWrongTransport, 1)
	})
}

func TestUCLossCostsOneMessage(t *testing.T) {
	each(t, ofType(qp.UC), map[string]int{"first": 1, "middle": 2, "last": 3}, func(t *testing.T, lost int, a, b *end) {
		receive(b, 1)
		receive(b, 2)
		a.Network.Drop(rocetest.Match{Nth: lost})
		run(t, a, request(qp.Send, a, b, 3*mtu), qp.Success)
		run(t, a, request(qp.Send, a, b, 2*mtu+1), qp.Success)
		c := b.NextRecv()
		equal(t, "receive and length", [2]int{int(c.ID), c.Len}, [2]int{1, 2*mtu + 1})
		wantOutcomes(t, b.RecvCQ)
		wantPrefix(t, b, 2*mtu+1)
		equal(t, "packets back", b.QP.Stats().PacketsSent, 0)
	})
}

func TestUCSurvivesABadKey(t *testing.T) {
	onPair(t, ofType(qp.UC), func(t *testing.T, a, b *end) {
		run(t, a, qp.SendWR{Op: qp.Write, SGL: sgl(a, 0, 3*mtu), Remote: wrongKey(b.Region.Remote())}, qp.Success)
		run(t, a, request(qp.Write, a, b, 8), qp.Success)
		wantState(t, qp.RTS, b)
		wantPrefix(t, b, 8)
	})
}

func TestMulticastReachesEveryMember(t *testing.T) {
	onPair(t, udConfig, func(t *testing.T, a, b *end) {
		group := netip.MustParseAddr("239.1.2.3")
		starved, remote := b.Host.NewEnd(udConfig), a.Network.NewHost().NewEnd(udConfig)
		rocetest.Connect(starved, remote)
		wantError(t, b.QP.Attach(b.Host.Addr()), "multicast group")
		for _, member := range []*end{starved, b, b, remote} {
			ok(t, member.QP.Attach(group))
		}
		for id := range uint64(2) {
			receive(b, id)
			receive(remote, id)
		}
		send := datagram(a, qp.Destination{Addr: netip.AddrPortFrom(group, 0)}, 8)
		run(t, a, send, qp.Success)
		wantOutcomes(t, b.RecvCQ, outcome{0, qp.Success})
		wantDrops(t, b, packet.DropNoReceive, 1)

		ok(t, b.QP.Detach(group))
		wantError(t, b.QP.Detach(group), "not attached")
		run(t, a, send, qp.Success)
		wantOutcomes(t, b.RecvCQ)
		wantOutcomes(t, remote.RecvCQ, outcome{0, qp.Success}, outcome{1, qp.Success})
	})
}
