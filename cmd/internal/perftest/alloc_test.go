//go:build !race

package perftest

import (
	"runtime"
	"testing"
)

// TestLoopsDoNotAllocate counts over both ends, whose set-up allocates a little.
func TestLoopsDoNotAllocate(t *testing.T) {
	const iters = 3000
	for _, test := range Tests {
		cfg := short(test, func(c *Config) { c.Iters, c.Size = iters, wordSize })
		client, server := meet(t, cfg, cfg)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		runBoth(t, client, server)
		runtime.ReadMemStats(&after)
		if n := after.Mallocs - before.Mallocs; n >= iters/2 || client.err != nil {
			t.Errorf("%s: %d allocations for %d messages, and error %v", test, n, iters, client.err)
		}
	}
}
