package protocol

import (
	"slices"

	"github.com/goroce/roce/internal/selective"
)

// reads are the requester's outstanding READs, atomics and FLUSHes. A long READ is asked for in
// pieces that fit the window.
type reads struct {
	ends    []Seq // of each piece, in ascending order
	started int   // requests that have started and not completed

	orderedEnd Seq            // the end of the latest packet that was sent and is no READ's
	word       [WordSize]byte // the result of an atomic, on its way to the host
}

// readLimits are how much the peer lets be outstanding.
type readLimits struct {
	requests  int // READs
	pieces    int // of one READ
	allPieces int
}

// pieceEnd returns the end of the outstanding piece that covers s.
func (rs *reads) pieceEnd(s Seq) Seq {
	if i, _ := slices.BinarySearch(rs.ends, s+1); i < len(rs.ends) {
		return rs.ends[i]
	}
	return s
}

func (r *Requester) readLimits() readLimits { return r.recovery.readLimits(&r.Settings) }

// depthFor returns how many READs and atomics may be outstanding, with w.
func (r *Requester) depthFor(w *Request) int {
	if w.isRead() {
		return max(1, r.readLimits().requests)
	}
	return max(1, r.InitiatorDepth)
}

// mayAsk reports whether another piece of w, which has started, may be asked for now.
func (r *Requester) mayAsk(w *Request) bool {
	limits := r.readLimits()
	return len(r.reads.ends) < limits.allPieces && (limits.pieces > 1 || r.flight.high <= max(w.first, r.flight.unacked))
}

// nextPieceEnd returns the end of the piece of w that starts at the next packet, or that packet
// itself if none may be asked for yet.
func (r *Requester) nextPieceEnd(t *turn, w *Request) Seq {
	s, weight := r.flight.next, int(w.weight)
	switch {
	case s < r.flight.high:
		return r.recovery.rereadEnd(r, s, Seq(max(1, t.Room()/weight)))
	case !r.mayAsk(w):
		return s
	}
	n := max(1, min(t.RequestSize(r.readLimits().pieces), r.window(t), selective.MaxSpan/2*weight)/weight)
	switch {
	case Seq(n) >= w.end-s:
		return w.end
	case r.opensPath():
		return s + 1 // it takes several pieces in any case
	}
	return s + Seq(t.Responses(n, r.MTU))
}
