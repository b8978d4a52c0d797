//go:build amd64 || arm64

package prefetch

// lines prefetches each cache line that has any of the n bytes at p.
//
//go:noescape
func lines(p *byte, n uintptr)
