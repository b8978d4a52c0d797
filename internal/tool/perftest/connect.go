package perftest

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/netip"

	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/tool/handshake"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// qkey is the stock tools' key for datagrams.
const qkey packet.QKey = 0x11111111

// swapKeys trades the keys of the queue pair with that index. It always sends
// the real ones, since a stock tool overwrites those that it had.
func (s *Session) swapKeys(ctx context.Context, index int) (keys, error) {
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
		theirs, err := s.swap(ctx, ours.binary(s.version))
		return parseKeysBinary(theirs, s.version), err
	}
	theirs, err := s.swap(ctx, ours.text())
	if err != nil {
		return keys{}, err
	}
	return parseKeysText(theirs)
}

// barrier returns once the peer has reached its own.
func (s *Session) barrier(ctx context.Context) error {
	_, err := s.swapKeys(ctx, 0)
	return err
}

// introduce swaps the keys of every queue pair, and passes each of the peer's to
// use. The stock tools repeat themselves, each test in its own way.
func (s *Session) introduce(ctx context.Context, use func(index int, theirs keys) error) error {
	all := make([]keys, len(s.lanes))
	swapAll := func(ctx context.Context) (err error) {
		for i := 0; i < len(all) && err == nil; i++ {
			all[i], err = s.swapKeys(ctx, i)
		}
		return err
	}
	useAll := func(context.Context) error {
		for i, k := range all {
			// A record has no length, so it is for the peer to refuse what does not fit.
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
func (s *Session) connectByHand(ctx context.Context) error {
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
			// A stock tool serves as many READs as it states, and issues as many as we do.
			attr.ResponderDepth = new(s.Config.Outstanding)
			attr.InitiatorDepth = new(int(min(uint32(s.mostOutstanding), k.Outstanding)))
		}
		return l.qp.Connect(peer, attr)
	})
}

// peerIn returns the address in a peer's keys. Only our own ends mean a port by their LID.
func (s *Session) peerIn(k keys) (netip.AddrPort, error) {
	if !s.ownPeer {
		k.LID = 0
	}
	if group := k.GID.Addr(); group.IsMulticast() && s.Config.Multicast {
		return netip.AddrPortFrom(group, link.PortInLID(uint16(k.LID))), nil
	}
	local, _ := s.channel.ends()
	return handshake.PeerAddr(local, k.GID, uint16(k.LID))
}

func (s *Session) connectDatagrams(l *lane, source netip.Addr, peer qp.Endpoint) error {
	err := l.qp.Connect(qp.Endpoint{}, qp.Attr{QKey: new(qkey), Source: source})
	if err == nil && s.group.IsValid() {
		err = l.qp.Attach(s.group)
	}
	if attr := s.Config.Attr; err == nil {
		l.to, err = l.qp.NewAddressHandle(qp.Destination{
			Addr: peer.Addr, QPN: peer.QPN, Source: source, TrafficClass: *cmp.Or(attr.TrafficClass, new(uint8)), HopLimit: attr.HopLimit,
		})
	}
	return err
}

// defaultGroup returns the multicast group for a receiver at an address. The stock tools' own would not leave the host.
func defaultGroup(source netip.Addr) netip.Addr {
	if source.Is4() {
		return netip.MustParseAddr("239.192.201.133")
	}
	return netip.MustParseAddr("ff05::c985")
}
