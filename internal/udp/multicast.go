package udp

import (
	"errors"
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/goroce/roce/internal/link"
)

var (
	errNotGroup  = errors.New("not a multicast group of the socket's family")
	errJoined    = errors.New("already joined")
	errNotJoined = errors.New("not joined")
)

// A membership is one group joined on one interface.
type membership struct {
	group   netip.Addr
	ifindex int

	// A socket bound to a unicast address hears no multicast, so each of its
	// memberships has a socket of its own. A wildcard's have none.
	own *socket
}

func (s *socket) Join(group, local netip.Addr) (_ link.Receiver, err error) {
	defer wrap(&err, "join %v on %v", group, local)
	owner, err := new(addressCache).owner(local)
	m := membership{group: group.WithZone(""), ifindex: owner.Index}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch _, joined := s.joined[m.group]; {
	case s.closed.Load():
		return nil, net.ErrClosed
	case err != nil:
		return nil, err
	case joined:
		return nil, errJoined
	case !group.IsMulticast() || !s.carries(group):
		return nil, errNotGroup
	case s.wildcard():
		if err = s.change(joiner.JoinGroup, m); err == nil {
			s.joined[m.group] = m
		}
		return nil, err
	}
	conn, err := bindGroup(netip.AddrPortFrom(m.group, s.addr.Port()), m.ifindex)
	if err != nil {
		return nil, err
	}
	if m.own, err = newSocket(conn, m.group, s.granted.ReceiveBuffer); err != nil {
		return nil, err
	}
	if err := m.own.change(joiner.JoinGroup, m); err != nil {
		return nil, errors.Join(err, m.own.Close())
	}
	s.joined[m.group] = m
	return &singleReader{socket: m.own, only: &m}, nil
}

func (s *socket) Leave(group, local netip.Addr) (err error) {
	defer wrap(&err, "leave %v on %v", group, local)
	s.mu.Lock()
	defer s.mu.Unlock()
	m, joined := s.joined[group.WithZone("")]
	switch delete(s.joined, m.group); {
	case !joined:
		return errNotJoined
	case m.own == nil:
		return s.change(joiner.LeaveGroup, m)
	}
	s.pastOverflows += m.own.overflows()
	return m.own.Close()
}

// A joiner is what x/net's two families have in common.
type joiner interface {
	JoinGroup(*net.Interface, net.Addr) error
	LeaveGroup(*net.Interface, net.Addr) error
}

// change joins or leaves m's group.
func (s *socket) change(how func(joiner, *net.Interface, net.Addr) error, m membership) (err error) {
	var conn net.PacketConn = s.conn
	if s.conn == nil {
		if conn, err = net.FilePacketConn(s.file); err != nil { // another descriptor of the same socket
			return err
		}
		defer conn.Close()
	}
	var j joiner = ipv6.NewPacketConn(conn)
	if s.is4() {
		j = ipv4.NewPacketConn(conn)
	}
	return how(j, &net.Interface{Index: m.ifindex}, udpAddr(m.group, 0))
}
