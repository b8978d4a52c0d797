package transfer

import (
	"maps"
	"net/netip"

	"github.com/goroce/roce/mr"
)

// Usage counts what clients have done with segments.
type Usage struct {
	_ struct{} // keyed literals only

	mr.Traffic
	Opened uint64 // segments, in all
	Open   int    // those that are neither closed nor revoked
}

func (u Usage) plus(v Usage) Usage {
	u.BytesRead += v.BytesRead
	u.BytesWritten += v.BytesWritten
	u.Opened += v.Opened
	u.Open += v.Open
	return u
}

// ServerStats is a snapshot of a server's counters. The caller may keep and change its maps.
type ServerStats struct {
	_ struct{} // keyed literals only

	// Total is since the server's start.
	Total Usage

	// A name is listed from its first opening, for as long as it is published or open, and an address for as long
	// as it has a client. After that its counters are forgotten, so these maps do not grow with time.
	Names   map[string]Usage
	Clients map[netip.Addr]Usage
}

// Stats returns the server's counters. Its cost grows with the number of open segments.
func (s *Server) Stats() ServerStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := ServerStats{Total: s.past.Total, Names: maps.Clone(s.past.Names), Clients: maps.Clone(s.past.Clients)}
	for _, grants := range s.grants {
		for g := range grants {
			if g.region != nil {
				s.count(&stats, g, 1)
			}
		}
	}
	return stats
}

// count adds a grant that has a region to stats. The caller holds the lock.
func (s *Server) count(stats *ServerStats, g *grant, open int) {
	u := Usage{Traffic: g.region.Traffic(), Opened: 1, Open: open}
	stats.Total, stats.Names[g.name] = stats.Total.plus(u), stats.Names[g.name].plus(u)
	if addr := g.to.Addr; s.perPeer[addr] > 0 {
		stats.Clients[addr] = stats.Clients[addr].plus(u)
	}
}

// forgetIfGone drops the counters of a name that is neither published nor open. The caller holds the lock.
func (s *Server) forgetIfGone(name string) {
	if s.published[name] == nil && !s.grants.anyOpen(name) {
		delete(s.past.Names, name)
	}
}
