package perftest

import (
	"math"
	"math/bits"
	"time"
)

// A Result holds the figures for one size. In a bidirectional test the rates are
// the sum of both directions.
type Result struct {
	Size     int
	Iters    int64   // messages completed, over all queue pairs
	Rate     float64 // messages a second
	PeakRate float64 // the same over the best interval of at least peakInterval

	// Slowest shows how fairly the queue pairs were served. It is the fewest messages that any of them had
	// completed when the time was up, divided by their mean. It is set only with a Duration.
	Slowest float64

	// Own and Other are the message rates that make up Rate in a bidirectional test.
	Own, Other float64

	RTT *Latencies // whole round trips; nil in a bandwidth test
}

const peakInterval = 50 * time.Millisecond

// Gbits returns the payload's rate in Gbit/s.
func (r Result) Gbits() float64 { return r.Bandwidth(r.Rate, true) }

// Bandwidth converts a rate of r's messages to the stock tools' units: Gbit/s, or else MiB/s.
func (r Result) Bandwidth(rate float64, gbits bool) float64 {
	if gbits {
		return rate * float64(r.Size) * 8 / 1e9
	}
	return rate * float64(r.Size) / (1 << 20)
}

func newResult(size int, iters int64, elapsed time.Duration) Result {
	// A coarse clock may not have moved.
	rate := float64(iters) / max(elapsed, time.Microsecond).Seconds()
	return Result{Size: size, Iters: iters, Rate: rate, PeakRate: rate}
}

// Progress is how far the current size has come.
type Progress struct {
	Size    int
	Iters   int64
	Elapsed time.Duration
}

// Latencies is a distribution of times, in bounded memory. Its percentiles are accurate to 0.05%, and its
// other figures are exact.
type Latencies struct {
	Min, Max time.Duration
	Samples  []time.Duration // all of them in order, only with Config.KeepSamples

	count        uint64
	sum, squares float64
	buckets      [(longestBits - precisionBits + 1) << precisionBits]uint64
}

// A bucket holds the times, in nanoseconds, that have the same highest set bit and the same precisionBits
// bits after it.
const (
	precisionBits = 10
	longestBits   = 40 // 18 minutes
)

func (l *Latencies) add(d time.Duration) {
	if l.count == 0 || d < l.Min {
		l.Min = d
	}
	l.Max = max(l.Max, d)
	l.count++
	l.sum += float64(d)
	l.squares += float64(d) * float64(d)
	ns := uint64(min(d, 1<<longestBits-1))
	dropped := max(bits.Len64(ns)-precisionBits-1, 0)
	l.buckets[dropped<<precisionBits+int(ns>>dropped)]++
}

// Percentile returns the shortest time that p percent of the recorded times do not exceed.
func (l *Latencies) Percentile(p float64) time.Duration {
	rank, seen := uint64(math.Ceil(p*float64(l.count)/100)), uint64(0)
	for i, n := range l.buckets[:] {
		if seen += n; seen >= rank {
			dropped := max(i>>precisionBits-1, 0)
			middle := time.Duration(i-dropped<<precisionBits)<<dropped + time.Duration(1)<<dropped/2
			return min(max(middle, l.Min), l.Max)
		}
	}
	return l.Max
}

// Mean returns the average.
func (l *Latencies) Mean() time.Duration { return time.Duration(l.mean()) }

func (l *Latencies) mean() float64 { return l.sum / float64(max(l.count, 1)) }

// Deviation returns the standard deviation.
func (l *Latencies) Deviation() time.Duration {
	return time.Duration(math.Sqrt(max(l.squares/float64(max(l.count, 1))-l.mean()*l.mean(), 0)))
}
