package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/goroce/roce/internal/link"
)

var (
	errNotGroup  = errors.New("not a multicast group of the socket's family")
	errJoined    = errors.New("already joined")
	errNotJoined = errors.New("not joined")
)

type groupKey struct{ group, local netip.Addr }

// A membership is one group joined on one interface.
type membership struct {
	group   netip.Addr
	ifindex int

	// A socket bound to a unicast address hears no multicast, so each of its
	// memberships has an endpoint of its own. A wildcard's have none.
	own *endpoint
}

// covers reports whether a datagram is for m. Some systems show a socket every group
// that the host has joined, on every interface.
func (m *membership) covers(a arrival) bool {
	return a.dst == m.group && (a.ifindex == m.ifindex || a.ifindex == 0)
}

// groups holds a socket's memberships.
type groups struct {
	mu           sync.Mutex // guards what follows
	joined       map[groupKey]membership
	pastOverflow uint64 // of endpoints that are gone
}

func (s *socket) Join(group, local netip.Addr) (link.Receiver, error) {
	m, err := s.join(groupKey{group.WithZone(""), local})
	switch {
	case err != nil:
		return nil, fmt.Errorf("join %v on %v: %w", group, local, err)
	case m.own == nil:
		return nil, nil
	}
	return &singleReader{socket: s, from: m.own, group: &m}, nil
}

func (s *socket) Leave(group, local netip.Addr) error {
	if err := s.leave(groupKey{group.WithZone(""), local}); err != nil {
		return fmt.Errorf("leave %v on %v: %w", group, local, err)
	}
	return nil
}

func (s *socket) join(key groupKey) (m membership, err error) {
	g := &s.groups
	g.mu.Lock()
	defer g.mu.Unlock()
	switch _, joined := g.joined[key]; {
	case s.closed.Load():
		return m, net.ErrClosed
	case joined:
		return m, errJoined
	case !key.group.IsMulticast() || !s.carries(key.group):
		return m, errNotGroup
	}
	owner, err := new(addressCache).owner(key.local)
	if err != nil {
		return m, err
	}
	m = membership{group: key.group, ifindex: owner.Index}
	if s.wildcard() {
		err = s.membership(joiner.JoinGroup, m)
	} else {
		m.own, err = s.openGroup(m)
	}
	if err != nil {
		return m, cause(err)
	}
	if g.joined == nil {
		g.joined = make(map[groupKey]membership)
	}
	g.joined[key] = m
	return m, nil
}

func (s *socket) openGroup(m membership) (*endpoint, error) {
	addr := netip.AddrPortFrom(m.group, s.addr.Port())
	conn, err := bindGroup(addr, m.ifindex)
	if err != nil {
		return nil, err
	}
	e, err := newEndpoint(conn, addr, s.granted.ReceiveBuffer, true)
	if err == nil {
		err = e.membership(joiner.JoinGroup, m)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return e, nil
}

func (s *socket) leave(key groupKey) error {
	g := &s.groups
	g.mu.Lock()
	defer g.mu.Unlock()
	m, joined := g.joined[key]
	switch {
	case s.closed.Load():
		return net.ErrClosed
	case !joined:
		return errNotJoined
	}
	delete(g.joined, key)
	if m.own == nil {
		return s.membership(joiner.LeaveGroup, m)
	}
	g.pastOverflow += m.own.overflows()
	return m.own.conn.Close()
}

// A joiner is what x/net's two families have in common.
type joiner interface {
	JoinGroup(*net.Interface, net.Addr) error
	LeaveGroup(*net.Interface, net.Addr) error
}

// membership joins or leaves m's group.
func (e *endpoint) membership(change func(joiner, *net.Interface, net.Addr) error, m membership) error {
	var conn net.PacketConn = e.conn
	if e.conn == nil {
		second, err := net.FilePacketConn(e.file) // another descriptor of the same socket
		if err != nil {
			return err
		}
		defer func() { _ = second.Close() }()
		conn = second
	}
	var j joiner = ipv6.NewPacketConn(conn)
	if e.is4() {
		j = ipv4.NewPacketConn(conn)
	}
	return change(j, &net.Interface{Index: m.ifindex}, udpAddr(m.group, 0))
}

func (g *groups) overflows() uint64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	n := g.pastOverflow
	for _, m := range g.joined {
		if m.own != nil {
			n += m.own.overflows()
		}
	}
	return n
}

func (g *groups) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, m := range g.joined {
		if m.own != nil {
			_ = m.own.conn.Close()
		}
	}
	g.joined = nil
}
