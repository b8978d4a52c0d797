package main

import (
	"context"
	"io"
	"log/slog"
	"sync"
)

const (
	namespaceID   = 1
	allNamespaces = 0xffffffff

	blockShift = 12
	blockSize  = 1 << blockShift

	maxTransferShift = 8 // log2 of the largest transfer, in pages of 4 KiB
	maxTransfer      = 4096 << maxTransferShift
)

// A disk holds the blocks. An [os.File] is one.
type disk interface {
	io.ReaderAt
	io.WriterAt
	Sync() error
}

// A namespace carries out I/O commands, any number at once. The operating
// system's page cache is its volatile write cache.
type namespace struct {
	disk   disk
	blocks uint64
	log    *slog.Logger

	flushing sync.Mutex
	lostData bool // a flush has failed
}

func (ns *namespace) execute(ctx context.Context, r *request) error {
	switch {
	case r.Opcode != opFlush && r.Opcode != opWrite && r.Opcode != opRead:
		return invalidOpcode
	case r.Opcode == opFlush && (r.NSID == namespaceID || r.NSID == allNamespaces):
		return ns.flush()
	case r.NSID != namespaceID:
		return invalidNamespace
	}

	first, count := uint64(r.CDW11)<<32|uint64(r.CDW10), uint64(uint16(r.CDW12))+1
	switch {
	case first >= ns.blocks || count > ns.blocks-first:
		return outOfRange
	case count*blockSize > maxTransfer:
		return invalidField
	case r.Opcode == opRead:
		return ns.read(r, int64(first*blockSize), int(count*blockSize))
	default:
		return ns.write(ctx, r, int64(first*blockSize), int(count*blockSize))
	}
}

// forcesUnitAccess reports whether a read or write must bypass the volatile write cache.
func (c *command) forcesUnitAccess() bool { return c.CDW12&(1<<30) != 0 }

func (ns *namespace) read(r *request, offset int64, n int) error {
	data, err := r.buffer(n)
	if err != nil {
		return err
	}
	if r.forcesUnitAccess() {
		if err := ns.flush(); err != nil {
			return err
		}
	}
	if got, err := ns.disk.ReadAt(data, offset); got < n {
		ns.log.Error("read failed", "offset", offset, "err", err)
		return readError
	}
	return r.deliver(data)
}

func (ns *namespace) write(ctx context.Context, r *request, offset int64, n int) error {
	data, err := r.fetch(ctx, n)
	if err != nil {
		return err
	}
	if _, err := ns.disk.WriteAt(data, offset); err != nil {
		ns.log.Error("write failed", "offset", offset, "err", err)
		return writeFault
	}
	if r.forcesUnitAccess() {
		return ns.flush()
	}
	return nil
}

// flush makes every completed write durable. Linux reports a failed write-back
// to only one fsync and then forgets the data, so one failure fails all later
// flushes too.
func (ns *namespace) flush() error {
	ns.flushing.Lock()
	defer ns.flushing.Unlock()
	if err := ns.disk.Sync(); err != nil {
		ns.log.Error("flush failed", "err", err)
		ns.lostData = true
	}
	if ns.lostData {
		return writeFault
	}
	return nil
}
