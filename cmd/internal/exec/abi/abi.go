// Package abi declares the structures that the RDMA libraries of a C program exchange with Linux. The
// libraries are libibverbs, its provider (user-space driver) for the software device rxe, and librdmacm,
// which sets up connections. The structures have the kernel's layout on 64-bit little-endian machines, with
// all padding written out. Fields that nothing here reads or sets are blank.
//
// The names use RDMA's abbreviations:
//   - QP: a queue pair, which is an endpoint with a send queue and a receive queue. A QPN is its number.
//   - WR: a work request, which is an entry of such a queue. Its SGEs each name a range of local memory.
//   - CQ: a completion queue, which reports finished work requests.
//   - SRQ: a receive queue that several queue pairs share.
//   - MR: a memory region, which is memory registered with the device. Local requests name it by its LKey,
//     and the peer's requests by its RKey.
//   - MW: a memory window, which opens a part of a region to the peer under a key of its own.
//   - PD: a protection domain, which groups the objects that may be used together.
//   - UD: the unreliable datagram transport. An AH (address handle) is a datagram's destination, and the QKey
//     is a number that the datagram must carry to be accepted.
//   - PSN: a packet sequence number.
//   - RNR: receiver not ready, the answer to a message that finds no receive buffer.
//   - CM: the connection manager. An ID is its counterpart of a socket.
package abi

import (
	"encoding/binary"
	"net/netip"
	"unsafe"
)

// Bytes returns the memory of one of this package's structures, none of which holds a pointer.
func Bytes[T any](v *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)) }

// Len returns the length of a structure.
func Len[T any]() int { return int(unsafe.Sizeof(*new(T))) }

// Read copies the start of b into a structure. If b is too short, the rest is zero and whole is false.
func Read[T any](b []byte) (v T, whole bool) {
	whole = copy(Bytes(&v), b) == Len[T]()
	return v, whole
}

// An Address is a place in the program's memory.
type Address uint64

// A Handle names an object within one open device file.
type Handle uint32

// A Tag is a value that the program attaches to an object. The object's events carry it back to the program.
type Tag uint64

// A GID (global identifier) is a device's address. In RoCEv2 it is an IP address, with IPv4 mapped into IPv6.
type GID [16]byte

// Addr returns the IP address.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// GIDs is the size of a device's address table, and the first UsedGIDs entries all hold its one address. Real rxe
// has a link-local address at index 0 and its IPv4 address at index 1, and users' command lines may name either.
const (
	GIDs     = 16
	UsedGIDs = 2
)

// An MTU is a code for a path MTU, from 1 for 256 bytes to 5 for 4096.
type MTU uint8

// MTUOf returns the code for an MTU that is given in bytes.
func MTUOf(bytes int) (code MTU) {
	for ; bytes >= 256; bytes /= 2 {
		code++
	}
	return code
}

// Bytes returns the MTU in bytes, or 0 if m is not a valid code.
func (m MTU) Bytes() int {
	if m < 1 || m > 5 {
		return 0
	}
	return 128 << m
}

// The address families, with Linux's numbers.
const (
	familyIPv4 = 2
	familyIPv6 = 10
)

// A Sockaddr is a sockaddr_in6, or a sockaddr_in with room to spare.
type Sockaddr [28]byte

// SockaddrOf returns the structure for addr. If addr is invalid, the result has no address family.
func SockaddrOf(addr netip.AddrPort) (s Sockaddr) {
	switch ip := addr.Addr(); {
	case ip.Is4():
		s[0] = familyIPv4
		*(*[4]byte)(s[4:]) = ip.As4()
	case ip.Is6():
		s[0] = familyIPv6
		*(*[16]byte)(s[8:]) = ip.As16()
	}
	binary.BigEndian.PutUint16(s[2:], addr.Port())
	return s
}

// AddrPort returns the address in s. The result is invalid unless the family is IPv4 or IPv6.
func (s Sockaddr) AddrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(s[2:])
	switch binary.LittleEndian.Uint16(s[:]) {
	case familyIPv4:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port)
	case familyIPv6:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(s[8:])), port)
	}
	return netip.AddrPort{}
}
