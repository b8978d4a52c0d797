package perftest

import (
	"context"
	"fmt"
	"math"
	"net/netip"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// qkey is the stock tools' key for datagrams. A UD queue pair accepts only datagrams that carry its key.
const qkey packet.QKey = 0x11111111

// keysRecord returns the keys of the queue pair with the given index. They are the real keys even when they
// serve only as a barrier, because a stock tool overwrites its copy each time.
func (s *Side) keysRecord(index int) []byte {
	local, buffer := s.Local[index], s.lanes[index].exposed.Remote()
	ours := keys{
		LID: uint32(handshake.LID(local.Addr.Port())), Outstanding: uint32(s.Config.Outstanding),
		QPN: uint32(local.QPN), PSN: uint32(local.PSN), GID: gid.FromAddr(local.Addr.Addr()),
		RKey: buffer.Key.Uint32(), Addr: buffer.Addr,
	}
	if s.group.IsValid() {
		ours.QPN, ours.GID = uint32(packet.MulticastQPN), gid.FromAddr(s.group)
	}
	if s.Config.overCM() {
		return ours.binary(s.version)
	}
	return ours.text()
}

func (s *Side) swapKeys(ctx context.Context, index int) (keys, error) {
	theirs, err := s.swap(ctx, s.keysRecord(index))
	switch {
	case err != nil:
		return keys{}, err
	case s.Config.overCM():
		return parseKeysBinary(theirs, s.version), nil
	}
	return parseKeysText(theirs)
}

// barrier returns once the peer has reached its matching barrier.
func (s *Side) barrier(ctx context.Context) error {
	_, err := s.swapKeys(ctx, 0)
	return err
}

// introduce exchanges the keys of every queue pair, and calls use with each of the peer's. The stock tools
// repeat this exchange, in a sequence that differs from test to test, so this end must repeat it too.
func (s *Side) introduce(ctx context.Context, use func(index int, theirs keys) error) error {
	all := make([]keys, len(s.lanes))
	swapAll := func(ctx context.Context) (err error) {
		for i := 0; i < len(all) && err == nil; i++ {
			all[i], err = s.swapKeys(ctx, i)
		}
		return err
	}
	useAll := func(context.Context) error {
		for i, k := range all {
			// The keys do not give the buffer's length, so it is left to the peer to refuse what does not
			// fit.
			s.lanes[i].remote = mr.Remote{Addr: k.Addr, Key: packet.RKeyFromUint32(k.RKey), Length: math.MaxUint64 - k.Addr}
			if err := use(i, k); err != nil {
				return err
			}
		}
		return nil
	}
	switch test := s.Config.Test; {
	case test.sends():
		return inOrder(ctx, swapAll, useAll, s.barrier, swapAll)
	case test.Latency():
		return inOrder(ctx, s.barrier, swapAll, useAll, swapAll, s.barrier)
	default:
		return inOrder(ctx, swapAll, useAll, swapAll, s.barrier)
	}
}

// connectByHand connects the queue pairs from their keys, without the connection manager.
func (s *Side) connectByHand(ctx context.Context) error {
	return s.introduce(ctx, func(index int, k keys) error {
		addr, err := s.peerIn(k)
		if err != nil {
			return err
		}
		l, source := s.lanes[index], s.Local[index].Addr.Addr()
		if addr.Addr().Is4() != source.Is4() {
			return fmt.Errorf("the peer is at %v and this end at %v: choose one family with --bind, or with -x at a stock tool", addr.Addr(), source)
		}
		peer := qp.Endpoint{Addr: addr, QPN: packet.QPN(k.QPN), PSN: packet.PSN(k.PSN)}
		s.Remote = append(s.Remote, peer)
		attr := s.Config.Attr
		attr.Source, attr.MTU = source, s.Config.MTU
		switch s.Config.Type {
		case qp.UD:
			return s.connectDatagrams(l, source, peer)
		case qp.UC:
			attr.Timeout, attr.Retries = nil, nil
		default:
			// A stock tool serves as many READs at once as its keys state, and issues as many as our keys
			// state.
			attr.ResponderDepth = new(s.Config.Outstanding)
			attr.InitiatorDepth = new(int(min(uint32(s.mostOutstanding), k.Outstanding)))
		}
		return l.qp.Connect(peer, attr)
	})
}

// peerIn returns the address in a peer's keys. The LID field holds a UDP port only if the peer is this
// package.
func (s *Side) peerIn(k keys) (netip.AddrPort, error) {
	if !s.ownPeer {
		k.LID = 0
	}
	if group := k.GID.Addr(); group.IsMulticast() && s.Config.Multicast {
		return netip.AddrPortFrom(group, link.PortInLID(uint16(k.LID))), nil
	}
	local, _ := s.channel.ends()
	return handshake.PeerAddr(local, k.GID, uint16(k.LID))
}

func (s *Side) connectDatagrams(l *lane, source netip.Addr, peer qp.Endpoint) error {
	err := s.openDatagrams(l, source)
	if err == nil && s.group.IsValid() {
		err = l.qp.Attach(s.group)
	}
	if err != nil {
		return err
	}
	return s.aimDatagrams(l, qp.Destination{Addr: peer.Addr, QPN: peer.QPN, Source: source})
}

// openDatagrams readies a UD queue pair to send and receive.
func (s *Side) openDatagrams(l *lane, source netip.Addr) error {
	key := qkey
	if s.Config.CM {
		key = transport.DatagramQKey
	}
	return l.qp.Connect(qp.Endpoint{}, qp.Attr{QKey: &key, Source: source})
}

// aimDatagrams sets where the lane's datagrams go.
func (s *Side) aimDatagrams(l *lane, to qp.Destination) (err error) {
	to.HopLimit = s.Config.Attr.HopLimit
	if s.Config.Attr.TrafficClass != nil {
		to.TrafficClass = *s.Config.Attr.TrafficClass
	}
	l.to, err = l.qp.NewAddressHandle(to)
	return err
}

// defaultGroup returns the multicast group for a receiver at source. It differs from the stock tools'
// default, whose packets would not leave the host.
func defaultGroup(source netip.Addr) netip.Addr {
	if source.Is4() {
		return netip.MustParseAddr("239.192.201.133")
	}
	return netip.MustParseAddr("ff05::c985")
}
