// Package gid holds the addresses of an RDMA port. RDMA calls an address a global identifier
// ([GID]), and a port is a device's attachment to the network, not a UDP port. In RoCEv2, which
// carries RDMA over UDP, a GID is an IP address. A [Table] lists the GIDs of one port, and the
// packet path reads it without taking a lock.
//
// Numbers and names follow libibverbs, which is the standard C library for RDMA.
package gid

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/enum"
)

// A GID is a global identifier in network byte order. In RoCEv2 it is an IPv6
// address, or an IPv4 address a.b.c.d in the form ::ffff:a.b.c.d. The zero GID
// is no address.
type GID [16]byte

// FromAddr returns the GID of an IP address. It drops any zone, and gives the
// zero GID for the zero Addr.
func FromAddr(addr netip.Addr) GID { return addr.As16() }

// Addr returns the IP address that g stands for. It is never IPv4-mapped.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// SubnetPrefix returns the first eight bytes of g as a big-endian number. It is
// zero for an IPv4 address.
func (g GID) SubnetPrefix() uint64 { return binary.BigEndian.Uint64(g[:8]) }

func (g GID) interfaceID() uint64 { return binary.BigEndian.Uint64(g[8:]) }

// String returns g in IPv6 notation, such as "fe80::1" or "::ffff:10.0.0.1".
func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText returns the same text as String.
func (g GID) MarshalText() ([]byte, error) { return netip.AddrFrom16(g).MarshalText() }

// UnmarshalText accepts an IPv4 or IPv6 address without a zone, which includes
// the long form that Linux shows in sysfs.
func (g *GID) UnmarshalText(text []byte) error {
	addr, err := netip.ParseAddr(string(text))
	if err != nil {
		return fmt.Errorf("gid: %w", err)
	}
	if addr.Zone() != "" {
		return fmt.Errorf("gid: %q has a zone, which a GID cannot hold", text)
	}
	*g = FromAddr(addr)
	return nil
}

// A Type is the protocol that a GID is used with, numbered as in libibverbs.
type Type uint8

// These are the types of GID. Only RoCEv2 carries traffic here; RoCEv1 runs directly on Ethernet.
const (
	RoCEv1 Type = 1
	RoCEv2 Type = 2
)

var typeNames = map[Type]string{RoCEv1: "RoCE v1", RoCEv2: "RoCE v2"}

// String returns the name that Linux shows for t.
func (t Type) String() string { return enum.Name(t, typeNames, "Type") }
