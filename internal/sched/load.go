package sched

import "runtime/metrics"

// A Load is how busy the process is.
type Load struct {
	Runnable   int // goroutines that wait for a processor
	Running    int // goroutines that have one
	Processors int
}

// A Gauge tells the load. One goroutine at a time may call it.
type Gauge func() Load

// NewGauge returns one that asks the runtime, which takes the lock of its scheduler, and so is too
// costly for every read.
func NewGauge() Gauge {
	samples := []metrics.Sample{
		{Name: "/sched/goroutines/runnable:goroutines"}, {Name: "/sched/goroutines/running:goroutines"}, {Name: "/sched/gomaxprocs:threads"},
	}
	return func() Load {
		metrics.Read(samples)
		return Load{int(samples[0].Value.Uint64()), int(samples[1].Value.Uint64()), int(samples[2].Value.Uint64())}
	}
}
