//go:build !linux

package udp

import (
	"errors"
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/goroce/roce/internal/link"
)

// Only Linux has the batched path, polling, drop counts and netlink.

const bufferFactor = 1

func batched(s *socket, _ link.Options) (link.Socket, error) { return s, nil }
func (*socket) overflows() uint64                            { return 0 }
func subscribe(func()) (stop func(), err error)              { return nil, errors.ErrUnsupported }

func listInterfaces() ([]iface, error) {
	interfaces, err := net.Interfaces()
	all := make([]iface, len(interfaces))
	for i := 0; i < len(all) && err == nil; i++ {
		if all[i].Interface = interfaces[i]; all[i].Flags&net.FlagUp != 0 {
			all[i].addrs, err = interfaces[i].Addrs()
		}
	}
	return all, err
}

func pathMTU(_ *net.UDPConn, src, _ netip.Addr) (int, error) { return interfaceMTU(src) }

// growBuffers asks for less until it is granted, since these systems refuse a
// size above their limit.
func (s *socket) growBuffers(size int) {
	for _, set := range []func(int) error{s.conn.SetReadBuffer, s.conn.SetWriteBuffer} {
		for n := size; set(n) != nil && n > readSize; {
			n -= n / 8
		}
	}
}

// bindGroup leaves it to package net, which binds a shareable wildcard.
func bindGroup(group netip.AddrPort, _ int) (*net.UDPConn, error) {
	return bind(group.Addr(), group.Port())
}

// defaultHopLimit is what a socket goes back to after a path that set its own.
const defaultHopLimit = 64

// A marking is what the socket's options were last set to. Not every system takes
// these as control messages, and here sends take turns anyway.
type marking struct {
	trafficClass, hopLimit uint8
	multicastExit          int
}

// mark makes the next datagram travel on p, and returns its control messages.
// Traffic class and hop limit are hints, which Windows in particular may refuse.
// The caller holds s.writer.
func (s *socket) mark(p link.Envelope, ifindex int) ([]byte, error) {
	m := &s.marking
	if m.trafficClass != p.TrafficClass || m.hopLimit != p.HopLimit {
		m.trafficClass, m.hopLimit = p.TrafficClass, p.HopLimit
		s.setHeader(int(p.TrafficClass), int(p.HopLimit))
	}
	if p.Dst.Addr().IsMulticast() && m.multicastExit != ifindex {
		if err := s.setMulticastExit(ifindex); err != nil {
			return nil, err
		}
		m.multicastExit = ifindex
	}
	if !s.wildcard() {
		return nil, nil
	}
	return sourceControl(p.Src.Addr(), ifindex), nil
}

func (s *socket) setHeader(class, hops int) {
	groupHops := max(hops, 1)
	if hops == 0 {
		hops = defaultHopLimit
	}
	if s.is4() {
		c := ipv4.NewPacketConn(s.conn)
		_, _, _ = c.SetTOS(class), c.SetTTL(hops), c.SetMulticastTTL(groupHops)
	} else {
		c := ipv6.NewPacketConn(s.conn)
		_, _, _ = c.SetTrafficClass(class), c.SetHopLimit(hops), c.SetMulticastHopLimit(groupHops)
	}
}

func (s *socket) setMulticastExit(ifindex int) error {
	ifi, err := net.InterfaceByIndex(ifindex)
	if err != nil {
		return link.ErrNoSource
	}
	if s.is4() {
		return ipv4.NewPacketConn(s.conn).SetMulticastInterface(ifi)
	}
	return ipv6.NewPacketConn(s.conn).SetMulticastInterface(ifi)
}
