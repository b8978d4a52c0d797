//go:build linux

package main

import (
	"io"
	"time"

	"github.com/goroce/roce/cmd/internal/perftest"
)

const pace = time.Millisecond // 1,000 requests a second

// peers are the transports that a Go program would use instead of ours.
var peers = []carrier{{"tcp", acceptTCP, dialTCP}, {"quic", acceptQUIC, dialQUIC}}

func pacedTrials() []trial {
	benches := []bench{newPerf(perftest.SendLat, small, func(p *perf) { p.Interval = pace }).bench("send-paced", usecs)}
	for _, c := range append([]carrier{ourConn, ourStream}, peers...) {
		benches = append(benches, c.paced())
	}
	return plain(benches...)
}

// paced returns a bench of round trips at a fixed rate.
func (c carrier) paced() bench {
	return bench{c.name + "-paced", usecs, func() { mirror(c.accept()) }, func(addr string) float64 {
		conn, msg := c.dial(addr), make([]byte, small)
		return pacedRTT(func() { must(conn.Write(msg)); must(io.ReadFull(conn, msg)) })
	}}
}

// pacedRTT is medianRTT at a fixed rate. It keeps to a schedule, so that a late round trip does not lower
// the rate.
func pacedRTT(roundTrip func()) float64 {
	took := make([]time.Duration, 0, *span/pace)
	for begin := time.Now(); time.Since(begin) < *span; {
		time.Sleep(time.Duration(len(took))*pace - time.Since(begin))
		start := time.Now()
		roundTrip()
		took = append(took, time.Since(start))
	}
	return noteTimes(took)
}
