// Package abi declares the structures that libibverbs, its rxe provider and librdmacm exchange with
// Linux. They have the kernel's layout on 64-bit little-endian machines, with all padding written
// out. Fields that nothing here reads or sets are blank.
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

// A Tag is the program's own word for an object, which comes back in its events.
type Tag uint64

// A GID is an IP address, with IPv4 mapped into IPv6.
type GID [16]byte

// Addr returns the IP address.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// An MTU is a code for a path MTU, from 1 for 256 bytes to 5 for 4096.
type MTU uint8

// MTUOf returns the code for so many bytes.
func MTUOf(bytes int) (code MTU) {
	for ; bytes >= 256; bytes /= 2 {
		code++
	}
	return code
}

// Bytes returns the MTU, or 0 if the code is none.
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

// SockaddrOf returns the structure for an address, which is empty if that is invalid.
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

// AddrPort returns the address, which is invalid for any other family.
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
