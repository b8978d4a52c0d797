package simnet

import (
	"math/rand/v2"
	"net/netip"

	"github.com/goroce/roce/internal/link"
)

// A tuple is the addresses of a datagram.
type tuple struct{ src, dst netip.AddrPort }

func (t tuple) reversed() tuple { return tuple{t.dst, t.src} }

// A nat translates as Linux's connection tracking does, but never lets a mapping expire. The
// network's lock guards it.
type nat struct {
	public   map[*Host]netip.Addr
	services map[netip.AddrPort]*service
	mappings map[tuple]tuple // in both directions
	random   *rand.Rand
}

type service struct {
	servers []netip.AddrPort
	turn    int
}

func (n *Network) ownNAT() *nat {
	if n.nat == nil {
		n.nat = &nat{
			public: map[*Host]netip.Addr{}, services: map[netip.AddrPort]*service{}, mappings: map[tuple]tuple{},
			random: rand.New(n.stream(natStream, 0, 0)),
		}
	}
	return n.nat
}

// Masquerade puts h behind NAT: the flows that it begins with other hosts come from a random port
// of public.
func (h *Host) Masquerade(public netip.Addr) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.net.ownNAT().public[h] = public
}

// Forward sends each new flow for addr to the next of the servers in turn.
func (n *Network) Forward(addr netip.AddrPort, servers []netip.AddrPort) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ownNAT().services[addr] = &service{servers: servers}
}

// ForgetMappings drops all NAT mappings, so that every flow counts as new.
func (n *Network) ForgetMappings() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.ownNAT().mappings)
}

// translate returns b as its receiver is to see it.
func (n *Network) translate(from *Host, b *link.Batch) *link.Batch {
	if n.nat == nil {
		return b
	}
	sent := tuple{b.Src, b.Dst}
	mapped, known := n.nat.mappings[sent]
	if !known {
		mapped = n.nat.mapAnew(from, sent)
	}
	translated := *b
	translated.Src, translated.Dst = mapped.src, mapped.dst
	return &translated
}

func (t *nat) mapAnew(from *Host, sent tuple) tuple {
	const firstPort, ports, tries = 1024, 1<<16 - 1024, 1000
	mapped := sent
	if s := t.services[sent.dst]; s != nil {
		mapped.dst, s.turn = s.servers[s.turn], (s.turn+1)%len(s.servers)
	}
	source := sent.src.Addr()
	public, masquerades := t.public[from]
	if masquerades = masquerades && !from.has(mapped.dst.Addr()) && public.Is4() == source.Is4(); masquerades {
		source = public
	}
	for i := range tries {
		if _, taken := t.mappings[mapped.reversed()]; !taken && (i > 0 || !masquerades) {
			break
		}
		mapped.src = netip.AddrPortFrom(source, uint16(firstPort+t.random.IntN(ports)))
	}
	t.mappings[sent], t.mappings[mapped.reversed()] = mapped, sent.reversed()
	return mapped
}
