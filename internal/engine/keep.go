package engine

// Keep charges n bytes of packets that arrived early to the device's receive memory, and
// reports whether there was room for them and for spare bytes more. They may take half of it,
// and none of its last quarter, so that the packets which they wait for can still be received.
func (e *Engine) Keep(n int, spare int64) bool {
	limit := int64(e.Limits.ReceiveMemory)
	kept, queued := e.kept.Add(int64(n)), e.queued.Add(int64(n))
	if kept+spare > limit/2 || queued > limit/4*3 {
		e.Release(n)
		return false
	}
	return true
}

// Release undoes Keep.
func (e *Engine) Release(n int) {
	e.kept.Add(-int64(n))
	e.queued.Add(-int64(n))
}
