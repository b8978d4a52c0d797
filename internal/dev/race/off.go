//go:build !race

// Package race tells tests whether the race detector is watching, since it makes
// them ten times slower and empties pools at random.
package race

// Enabled reports whether the race detector is built in.
const Enabled = false
