package protocol

import (
	"slices"

	"github.com/goroce/roce/internal/congestion"
	"github.com/goroce/roce/internal/fifo"
	"github.com/goroce/roce/internal/selective"
)

// reads are the requester's outstanding READs, atomics and FLUSHes. A long READ is asked for in
// pieces that fit the window.
type reads struct {
	ends       fifo.Queue[Seq] // of each piece, in ascending order
	oldestFrom Seq             // the end of the piece before those
	started    int             // requests that have started and not completed

	limit pieceLimit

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
	if i, _ := slices.BinarySearch(rs.ends.All(), s+1); i < rs.ends.Len() {
		return rs.ends.All()[i]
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
	return r.reads.ends.Len() < limits.allPieces && (limits.pieces > 1 || r.flight.high <= max(w.first, r.flight.unacked))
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
	n = min(n, r.reads.limit.packets())
	switch {
	case Seq(n) >= w.end-s:
		return w.end
	case r.opensPath():
		return s + 1 // it takes several pieces in any case
	}
	return s + Seq(t.Responses(n, r.MTU))
}

// finishPiece notes that the oldest piece has been answered whole.
func (rs *reads) finishPiece() {
	n := uint64(rs.ends.Len())
	rs.limit.age += max(1, piecesPerRise/(roundsPerPiece*n*n)) // a round has n of them
	rs.oldestFrom = rs.ends.First()
	rs.ends.Drop(1)
}

// A pieceLimit keeps pieces short enough for the bottleneck's queue. A standard responder sends a piece in
// one burst and keeps to its bounds, so one that overflows does so each time that it is asked for.
type pieceLimit struct {
	passed int    // how many responses of a burst have last passed, or 0 if all have
	age    uint64 // pieces since then, which count for more if few are outstanding
}

// Each outstanding piece that is too long costs a round trip. So the limit rises after roundsPerPiece
// rounds for each of them, or after piecesPerRise pieces if that is sooner.
const (
	roundsPerPiece = 16
	piecesPerRise  = 4096
)

// packets returns the limit, which rises with the cube of its age as a bound on the window does.
func (l pieceLimit) packets() int {
	if l.passed == 0 {
		return selective.MaxSpan
	}
	rises := int(min(l.age/piecesPerRise, 64))
	return l.passed + rises*rises*rises
}

// shortenPieces follows the loss of the oldest packet. A queue that is too short for a piece lets its
// first responses pass and drops the last, which chance seldom does.
func (r *Requester) shortenPieces() {
	rs, f, w := &r.reads, &r.flight, r.host.Request(r.head)
	if !w.isRead() || rs.ends.Len() == 0 || rs.ends.First() > f.next {
		return
	}
	passed := int(f.unacked - max(w.first, rs.oldestFrom))
	if last := f.at(rs.ends.First() - 1); passed > 0 && last.fate != arrived && last.serial.before(f.newest) {
		// If fewer have passed than fit a shallow queue, the piece has met another one there.
		rs.limit = pieceLimit{passed: min(rs.limit.packets(), max(passed, congestion.ShallowQueue/r.MTU))}
	}
}
