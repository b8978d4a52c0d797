package path

import "time"

// This file tells congestion from the loss and the jitter of a merely bad link.

const (
	// With a queue standing in the network, more than one loss in fifty means that it
	// overflows. A shallow queue does not show in the round trip, so a loss rate that no
	// usable link has by chance means the same.
	lossWithQueue = 0.02
	lossAlone     = 0.15

	// chanceLosses is how many packets chance may add in a small sample. With a queue
	// as further evidence, half as many are excused.
	chanceLosses = 2

	// samplePackets is about how many packets a loss rate is taken over, unless a round has more.
	samplePackets = 128
)

// A lossJudge decides whether a path loses more than chance explains.
type lossJudge struct {
	recent tally // over about samplePackets
	fresh  tally // since the last verdict of congestion, with each burst as two packets at most
	round  int   // lost in this round

	rewound bool
}

// A tally is the weight of the packets that were lost, and of all whose fate is known.
type tally struct{ lost, total int }

func (t *tally) add(lost int, s *signals) {
	t.lost, t.total = max(0, t.lost+lost-s.Found), t.total+s.Lost+s.Delivered
}

func (t *tally) exceeds(share, chance float64, packet int) bool {
	return float64(t.lost) > share*float64(t.total)+chance*float64(packet)
}

func (j *lossJudge) add(s *signals) {
	j.recent.add(s.Lost, s)
	j.fresh.add(s.Lost-s.InBursts, s)
	j.round += s.Lost - s.Found
	j.rewound = j.rewound || s.Rewound
}

// isHigh reports whether the path has lately lost as much as an overflowing queue does.
func (j *lossJudge) isHigh(packet int) bool {
	return j.recent.exceeds(lossWithQueue, chanceLosses/2, packet)
}

// judge gives the verdict at the end of a round. Under go-back-N one loss hides all that
// follow it and wastes a window, so with a queue it is enough.
func (j *lossJudge) judge(queued, crowded bool, packet int) (congested bool) {
	congested = j.fresh.exceeds(lossAlone, chanceLosses, packet) ||
		queued && (j.rewound || j.round > 0 && (crowded || j.isHigh(packet)))
	j.round, j.rewound = 0, false
	if congested || j.fresh.total >= samplePackets/2*packet {
		j.fresh = tally{}
	}
	if most := samplePackets * packet; j.recent.total > most {
		j.recent = tally{int(int64(j.recent.lost) * int64(most) / int64(j.recent.total)), most}
	}
	return congested
}

// A queueWatch tells whether packets wait in the network.
type queueWatch struct {
	waited   bool // even the fastest packet of the latest round has
	standing bool // and so it was in the round before, which is too long for jitter
	absent   int  // rounds since a queue last stood
}

// observe takes a round, the least round trip that the path has ever had, and how much
// longer a packet may take without a queue.
func (q *queueWatch) observe(r round, least, excused time.Duration) {
	if !r.timed {
		return
	}
	waited := r.leastRTT > least+least/20+excused
	q.waited, q.standing = waited, waited && q.waited
	if q.absent++; q.standing {
		q.absent = 0
	}
}
