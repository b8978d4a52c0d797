// Package prefetch asks the processor to load memory into its cache.
package prefetch

// Beyond so many bytes, the processor's own prefetcher has seen the pattern.
const most = 1024

// Block starts to load the beginning of b, and does not wait for it. Blocks that are scattered over memory then
// arrive side by side, instead of one after another. It cannot fault, and is no access for the race detector.
func Block(b []byte) {
	if len(b) > 0 {
		lines(&b[0], uintptr(min(len(b), most)))
	}
}
