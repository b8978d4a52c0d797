// Package transfer moves batches of scattered blocks to and from memory that servers have published
// under names. It uses standard RDMA READs and WRITEs, which access a server's memory without its
// program taking part. Package [transport] explains the terms of RDMA.
//
// A [Server] publishes slices, mapped files and stores. A [Client] opens one of them as a
// [Segment], and submits any number of operations on any number of segments as a [Batch]. A batch
// may include notices, which are short messages that tell a server's program that the data is in
// place:
//
//	seg, err := client.Open(ctx, "10.0.0.2:7471", "cache")
//	err = client.Submit(ctx, seg.Read(0, a), seg.Write(1<<20, b), seg.Notice([]byte("stored"))).Wait()
//
// Each operation has its own result. If a connection breaks, the client makes a new one and the
// batch carries on. Everything here is safe for concurrent use. See docs/transfer.md.
package transfer
