// Package mr holds the memory that remote direct memory access (RDMA) operations use.
//
// A program registers a byte slice as a [Region], which gets a base address and a key (the rkey).
// The address is only a number, and never a pointer. A peer that knows both can READ, WRITE and
// atomically update the memory, as far as the region's [Access] allows, without the program taking
// part. A FLUSH makes the peer's earlier WRITEs visible or durable. A [Window] opens part of a
// region under another key. Regions and windows belong to a protection domain ([PD]), which decides
// through which connections their keys work.
//
// The endpoint of a connection is a queue pair (see package qp). A program posts (queues) a work
// request there, and later gets a completion that tells how the request ended. In a request, a
// [Span] names local memory, and a [Remote], also called a descriptor, names a peer's. "The engine"
// is this module's code that moves the data, as a NIC would. Numbers and names follow libibverbs,
// which is the standard C library for RDMA.
//
// The network orders nothing in Go's memory model. A completion orders the engine's accesses before
// the application's, and so does a call on the region, such as [Region.Do]. For memory that both
// sides touch at once, register it with [Config.Shared]; [Record] builds a seqlock on such memory.
// The rules are in docs/memory-model.md.
//
// Everything here is safe for concurrent use unless it says otherwise.
package mr
