// Package ports chooses the clients' ports of connections, so that no two connections of a device
// have the same pair of addresses.
package ports

import (
	"errors"
	"math/bits"
	"net/netip"
	"sync"
)

// Ports are chosen from the dynamic ones of RFC 6335, and when those run out, from the other
// unprivileged ones.
const (
	FirstDynamic = 49152
	Dynamic      = 16384

	firstUnprivileged, lastPort = 1024, 65535
)

// ErrExhausted means that a client has as many connections to one listener as there are ports.
var ErrExhausted = errors.New("all 64,512 ports for connections between these two addresses are in use")

// An Addr is a transport.Addr.
type Addr struct {
	Device netip.AddrPort
	Port   uint16
}

// A Pair is the addresses of a connection.
type Pair struct {
	Client, Server Addr
	Dialled        bool // this end is the client
}

// A set is a bitmap of ports, which has only the words that are not zero.
type set map[uint16]uint64

const wordLen = 64

// from returns the bits of port and of those after it in its word.
func (s set) from(port uint16) uint64 { return s[port/wordLen] >> (port % wordLen) }

// key returns what p has in common with the other connections from its client to its listener.
func (p Pair) key() Pair {
	p.Client.Port = 0
	return p
}

// A Table has the pairs that are in use. The zero Table is empty. It is safe for concurrent use.
type Table struct {
	mu   sync.Mutex
	used map[Pair]set
}

// Take marks p as in use and returns it. If it is in use already, Take gives the client the next
// free port instead.
func (t *Table) Take(p Pair) (Pair, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	used := t.used[p.key()]
	for _, first := range []int{int(p.Client.Port), FirstDynamic, firstUnprivileged} {
		for port := first; port <= lastPort; port++ {
			p.Client.Port = uint16(port)
			if run := bits.TrailingZeros64(^used.from(p.Client.Port)); run > 0 {
				port += run - 1
			} else if !t.has(Pair{p.Server, p.Client, !p.Dialled}) { // the same addresses, dialled the other way
				t.add(p)
				return p, nil
			}
		}
	}
	return Pair{}, ErrExhausted
}

func (t *Table) has(p Pair) bool { return t.used[p.key()].from(p.Client.Port)&1 != 0 }

func (t *Table) add(p Pair) {
	if t.used == nil {
		t.used = make(map[Pair]set)
	}
	if t.used[p.key()] == nil {
		t.used[p.key()] = make(set)
	}
	t.used[p.key()][p.Client.Port/wordLen] |= 1 << (p.Client.Port % wordLen)
}

// Release undoes the Take that returned p. It does nothing with the zero Pair.
func (t *Table) Release(p Pair) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.has(p) {
		return
	}
	used, word := t.used[p.key()], p.Client.Port/wordLen
	if used[word] &^= 1 << (p.Client.Port % wordLen); used[word] == 0 {
		delete(used, word)
	}
	if len(used) == 0 {
		delete(t.used, p.key())
	}
}
