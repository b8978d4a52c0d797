package decode

import (
	"slices"

	"github.com/goroce/roce/packet"
)

// Selective repeat leaves many gaps open at once. To bound memory, the flows divide sharedGaps equally among
// themselves, but a sequence may always remember minGaps, and never more than maxGaps.
const (
	minGaps    = 32
	maxGaps    = 4096
	sharedGaps = 1 << 16
)

// A sequence remembers which PSNs have been seen. Its positions count PSNs
// without wrapping.
type sequence struct {
	begun    bool
	highest  packet.PSN
	position int64       // of highest
	read     packet.RETH // the remote address and length, if highest is a READ request's PSN
	gaps     []gap
}

// A gap is a run of positions that were skipped: lost before the capture point,
// or taken by the responses to a READ.
type gap struct {
	from, to  int64 // to is excluded
	afterRead bool
}

// lookBack is how far before the first PSN seen a retransmission may begin.
// Anything earlier is a new connection that reuses the queue pair's number.
const lookBack = 1 << 12

// see records p. The result resent is true if p is a retransmission, and fresh is true if p is the first copy
// in the capture. Both are true if the original was lost before the capture point. The argument extended says
// whether p has the flag of selective repeat.
func (s *sequence) see(p *packet.Packet, extended bool) (resent, fresh bool) {
	isRead := p.Opcode == packet.RCReadRequest
	at := s.position + int64(p.PSN.Sub(s.highest))
	if !s.begun || at < 0 {
		*s, at = sequence{begun: true, position: -1}, lookBack
	}
	if at <= s.position {
		return true, s.fill(at, isRead)
	}
	if isRead && s.resumes(p.RETH, at, extended) {
		return true, false
	}
	s.insert(len(s.gaps), gap{s.position + 1, at, s.read.Length > 0})
	s.highest, s.position, s.read = p.PSN, at, packet.RETH{}
	if isRead {
		s.read = p.RETH
	}
	return false, true
}

// resumes reports whether a READ request asks again for a later part of the last READ. Such a request skips
// one packet's payload (the path MTU) for each PSN that it is ahead, and ends at the same address as the
// original. Under selective repeat (extended), it may end anywhere.
func (s *sequence) resumes(read packet.RETH, at int64, extended bool) bool {
	skipped, length := read.Addr-s.read.Addr, uint64(s.read.Length)
	if read.RKey != s.read.RKey || read.Length == 0 || skipped >= length || !extended && skipped+uint64(read.Length) != length {
		return false
	}
	for mtu := int64(256); mtu <= maxPayload; mtu *= 2 {
		if int64(skipped) == mtu*(at-s.position) {
			return true
		}
	}
	return false
}

func (s *sequence) fill(at int64, isRead bool) (fresh bool) {
	i := slices.IndexFunc(s.gaps, func(g gap) bool { return g.from <= at && at < g.to })
	if i < 0 || isRead && s.gaps[i].afterRead { // a READ resumed part-way is not a new one
		return false
	}
	g := s.gaps[i]
	s.gaps = slices.Delete(s.gaps, i, i+1)
	s.insert(i, gap{at + 1, g.to, isRead})
	s.insert(i, gap{g.from, at, g.afterRead})
	return true
}

func (s *sequence) insert(i int, g gap) {
	if g.from != g.to {
		s.gaps = slices.Insert(s.gaps, i, g)
	}
}

// forget drops the oldest gaps beyond a limit.
func (s *sequence) forget(limit int) { s.gaps = s.gaps[max(0, len(s.gaps)-limit):] }
