//go:build !race

// Package race tells tests whether the race detector is on. They need to know because it makes them ten times
// slower, and makes a sync.Pool drop items at random.
package race

// Enabled reports whether the race detector is built in.
const Enabled = false
