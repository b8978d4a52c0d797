package packet

import (
	"fmt"
	"strconv"
)

// Port is the UDP port assigned to RoCEv2.
const Port = 4791

// DefaultPKey is the only partition key that RoCE devices use. A partition is InfiniBand's
// counterpart of a VLAN.
const DefaultPKey = 0xFFFF

const mask24 = 1<<24 - 1

// A PSN is a 24-bit packet sequence number. It wraps, so order two of them with
// [PSN.Sub], never with <.
type PSN uint32

// MaxPSN is the PSN after which the sequence wraps to zero.
const MaxPSN PSN = mask24

// Add returns the PSN n packets after p; n may be negative.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & mask24 }

// Sub returns how many packets p comes after q, from -2^23 to 2^23-1.
func (p PSN) Sub(q PSN) int { return int(int32(p-q) << 8 >> 8) }

// String returns p as six hexadecimal digits after "0x".
func (p PSN) String() string { return fmt.Sprintf("0x%06x", uint32(p)) }

// A QPN is a 24-bit queue pair number. It identifies a queue pair within its device, as a port does
// a socket.
type QPN uint32

// These queue pair numbers have a fixed meaning.
const (
	ManagementQPN QPN = 1      // receives connection-management messages
	MulticastQPN  QPN = mask24 // addresses every member of a group
)

// String returns n as six hexadecimal digits after "0x".
func (n QPN) String() string { return fmt.Sprintf("0x%06x", uint32(n)) }

// A QKey (Q_Key) is a number that a datagram must carry for a UD queue pair to accept it.
type QKey uint32

// String returns k as eight hexadecimal digits after "0x".
func (k QKey) String() string { return fmt.Sprintf("0x%08x", uint32(k)) }

// An RKey (remote key) lets a peer use a memory region or window. It is opaque so that it has no
// byte order to get wrong: it is big-endian on the wire, and converts only to and from the number
// that libibverbs shows. RKeys are comparable, and the zero RKey is never handed out.
type RKey struct{ n uint32 }

// RKeyFromUint32 returns the key that libibverbs shows as n, in ibv_mr.rkey.
func RKeyFromUint32(n uint32) RKey { return RKey{n} }

// Uint32 returns the number that libibverbs shows for k.
func (k RKey) Uint32() uint32 { return k.n }

// String returns k as eight hexadecimal digits after "0x".
func (k RKey) String() string { return fmt.Sprintf("0x%08x", k.n) }

// MarshalText returns the form of [RKey.String].
func (k RKey) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText parses a 32-bit number written as in Go source.
func (k *RKey) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 0, 32)
	if err != nil {
		return fmt.Errorf("packet: rkey: %w", err)
	}
	k.n = uint32(n)
	return nil
}
