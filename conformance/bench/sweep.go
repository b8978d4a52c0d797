//go:build linux

package main

import (
	"fmt"
	"io"

	"github.com/goroce/roce/cmd/internal/perftest"
)

var sweepSizes = []int{64, 256, kib, 4 * kib, 16 * kib, 64 * kib, 256 * kib, mib}

// The two things that a sweep measures.
const (
	goodput   = "goodput"
	roundTrip = "rtt"
)

func sweepName(transport, kind string, size int) string {
	return fmt.Sprintf("sweep-%s-%s-%d", transport, kind, size)
}

func sweepTrials() []trial {
	var benches []bench
	for _, size := range sweepSizes {
		benches = append(benches,
			newPerf(perftest.WriteBW, size).bench(sweepName("roce", goodput, size), gbits),
			newPerf(perftest.SendLat, size).bench(sweepName("roce", roundTrip, size), usecs))
		for _, c := range peers {
			benches = append(benches, c.bulk(sweepName(c.name, goodput, size), size), c.pingPong(sweepName(c.name, roundTrip, size), size))
		}
	}
	return plain(benches...)
}

func chartTrials() (names []string) {
	for _, t := range sweepTrials() {
		names = append(names, t.name)
	}
	return names
}

// bulk is the baselines' bulk transfer, at any size of write.
func (c carrier) bulk(name string, size int) bench {
	return bench{name, gbits, func() { drain(c.accept()) }, func(addr string) float64 {
		return writes(c.dial(addr), size) * float64(size) * 8 / 1e9
	}}
}

// pingPong is the baselines' round trip, at any size of message.
func (c carrier) pingPong(name string, size int) bench {
	server := func() {
		conn := c.accept()
		for msg := make([]byte, size); ; must(conn.Write(msg)) {
			if _, err := io.ReadFull(conn, msg); err != nil {
				return
			}
		}
	}
	return bench{name, usecs, server, func(addr string) float64 {
		conn, msg := c.dial(addr), make([]byte, size)
		return medianRTT(func() { must(conn.Write(msg)); must(io.ReadFull(conn, msg)) })
	}}
}
