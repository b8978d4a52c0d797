// Package mr holds the memory that RDMA operations use: protection domains,
// the regions registered in them, windows onto regions, and the descriptors
// that tell a peer where to read and write.
//
// A [Region] is a byte slice with a virtual base address and a key. Addresses on
// the wire are never pointers. A [Span] names local memory in a work request,
// and a [Remote] names a peer's.
//
// The network orders nothing in Go's memory model. A completion orders the
// engine's accesses before the application's, and so does a call on the region,
// such as [Region.Do]. For memory that both sides touch at once, register it
// with [Config.Shared]; [Record] builds a seqlock on that. The rules are in
// docs/memory-model.md.
//
// Everything here is safe for concurrent use unless it says otherwise.
package mr
