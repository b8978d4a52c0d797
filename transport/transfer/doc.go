// Package transfer moves batches of scattered blocks to and from memory that servers have published
// under names. It uses standard READs and WRITEs, so a server's program takes no part in them.
//
// A [Server] publishes slices, mapped files and stores. A [Client] opens one as a [Segment], and
// submits any number of operations on any number of segments as a [Batch]:
//
//	seg, err := client.Open(ctx, "10.0.0.2:7471", "cache")
//	err = client.Submit(ctx, seg.Read(0, a), seg.Write(1<<20, b), seg.Notice([]byte("stored"))).Wait()
//
// Each operation has its own result. A connection that breaks is made again, and the batch carries on.
// Everything here is safe for concurrent use. See docs/transfer.md.
package transfer
