package engine

import (
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
)

// This file learns from ICMP that a hop on the way to a peer has a small MTU. The kernel believes
// any such message that names a socket's ports, so the sockets ignore what it has learned. As in
// section 14.2.1 of RFC 9000, a message counts only if it quotes something that a stranger cannot know.

const (
	pmtuTime = 10 * time.Minute // as long as Linux remembers one
	maxPMTUs = 1024
)

// pmtus has the IP MTUs that have been learned, by the peer's address without a zone.
type pmtus struct {
	byPeer   table[netip.Addr, int]
	count    atomic.Int64
	checking atomic.Bool
}

// lower returns an IP MTU, or the lower one that has been learned for a peer.
func (t *pmtus) lower(mtu int, peer netip.Addr) int {
	if t.count.Load() > 0 {
		if learned := t.byPeer.get(peer.WithZone("")); learned != nil {
			return min(mtu, *learned)
		}
	}
	return mtu
}

func (t *pmtus) learn(mtu int, peer netip.Addr) {
	if t.count.Load() >= maxPMTUs {
		return // its connections then fail when their retries have run out
	}
	peer = peer.WithZone("")
	t.count.Add(1)
	t.byPeer.put(peer, &mtu)
	time.AfterFunc(pmtuTime, func() {
		t.byPeer.removeIf(peer, &mtu)
		t.count.Add(-1)
	})
}

// checkPMTU refuses a batch that a hop is known to drop, as the kernel would.
func (e *Engine) checkPMTU(b *link.Batch) error {
	peer := b.Dst.Addr()
	length := path.HeadersLen(peer) + min(b.Size(), len(b.Buf)) + Overhead(e.TLS)
	if mtu := e.pmtus.lower(length, peer); mtu < length {
		return fmt.Errorf("%w, which a router reports as %d", link.ErrTooLarge, mtu)
	}
	return nil
}

// TooLarge takes the news that a datagram was too large for a hop. It may be called within a step,
// and so leaves the check to a goroutine, of which even a flood starts one at a time.
func (e *Engine) TooLarge(b link.ICMPError) {
	peer := b.Dst.Addr()
	fits := path.LargestMTU(peer, b.MTU-Overhead(e.TLS))
	isNews := fits != 0 && fits != path.MaxMTU && b.MTU < e.pmtus.lower(b.MTU+1, peer)
	if !isNews || len(b.Quote) < link.BTHLen || e.pmtus.checking.Swap(true) {
		return
	}
	b.Quote = slices.Clone(b.Quote)
	go func() {
		defer e.pmtus.checking.Store(false)
		if e.isTrue(b, 2*fits) {
			e.pmtus.learn(b.MTU, peer)
		}
	}()
}

// isTrue checks a bounce which says that a path MTU does not fit. Without encryption, whoever can
// quote a packet could end its connection in any case. With it, they must not be able to, so the
// bounce counts only if probes of that size then get no answer, while short ones do.
func (e *Engine) isTrue(b link.ICMPError, mtu int) bool {
	if e.Seal == nil {
		return slices.ContainsFunc(e.Owners(), func(o Owner) bool { return o.HasSent(b.Dst, b.Quote) })
	}
	s := e.Seal.Quoted(b.Quote)
	if s == nil || s.Route().Dst.Addr().WithZone("") != b.Dst.Addr().WithZone("") {
		return false
	}
	gauge := e.Paths.NewGauge(s.Route())
	defer gauge.Close()
	for gauge.Doubt(); ; {
		passes, retry := gauge.Settle(mtu)
		if retry == nil {
			return passes < mtu && gauge.IsProven()
		}
		select {
		case <-retry:
		case <-e.done:
			return false
		}
	}
}
