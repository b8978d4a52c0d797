package transfer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// This file moves a batch's data. Operations are cut into pieces, and the pieces are posted in
// lists, each by one call of Conn.Do.

const (
	// A list is no longer than the longest request that can be cancelled without ending its
	// connection.
	listBytes  = qp.MaxCancelCopy
	listPieces = 256

	// Enough lists are under way to fill two congestion windows, which keeps data moving while a
	// loss is repaired. More would only make later batches wait.
	windowsUnderWay    = 2
	minLists, maxLists = 4, 64
)

// A piece is a part of an operation.
type piece struct{ op, from, to int }

// A direction is a batch's READs, or its WRITEs, at one server. The two are kept apart because
// Conn.Do makes each WRITE of a list wait for the READs before it.
type direction struct {
	server *association
	action action
}

// move returns when all READs and WRITEs have ended.
func (b *Batch) move(ctx context.Context) {
	directions := make(map[direction][]int)
	for i, op := range b.ops {
		if op.action != notifying && b.results[i] == nil && len(op.data) > 0 {
			d := direction{op.segment.server, op.action}
			directions[d] = append(directions[d], i)
		}
	}
	var running sync.WaitGroup
	for d, ops := range directions {
		running.Go(func() { b.postAll(ctx, d.server, b.cut(ops)) })
	}
	running.Wait()
}

// cut divides operations into lists of pieces.
func (b *Batch) cut(ops []int) (lists [][]piece) {
	list, room := make([]piece, 0, len(ops)), listBytes
	for _, i := range ops {
		for from, size := 0, len(b.ops[i].data); from < size; {
			if room == 0 || len(list) == listPieces {
				lists, list, room = append(lists, list), list[len(list):], listBytes
			}
			n := min(size-from, room)
			list, from, room = append(list, piece{i, from, from + n}), from+n, room-n
		}
	}
	return append(lists, list)
}

// postAll posts the lists of one direction, several at a time.
func (b *Batch) postAll(ctx context.Context, server *association, lists [][]piece) {
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	ended, underWay := make(chan struct{}, min(len(lists), maxLists)), 0
	for i, list := range lists {
		for ; underWay >= server.listsUnderWay(); underWay-- {
			<-ended
		}
		if i == len(lists)-1 { // which spares a small batch a goroutine
			b.post(ctx, giveUp, server, list)
			break
		}
		underWay++
		go func() {
			b.post(ctx, giveUp, server, list)
			ended <- struct{}{}
		}()
	}
	for range underWay {
		<-ended
	}
}

func (a *association) listsUnderWay() int {
	return min(max(minLists, windowsUnderWay*int(a.window.Load())/listBytes), maxLists)
}

// post returns when each piece of a list has arrived or failed. If no connection can be had, it calls
// giveUp, so that the other lists do not try again.
func (b *Batch) post(ctx context.Context, giveUp func(error), server *association, list []piece) {
	for list = b.viable(list, nil); len(list) > 0; list = b.viable(list, nil) {
		try, err := server.connection(ctx)
		if err != nil {
			giveUp(err)
			b.viable(list, err)
			break
		}
		err = try.conn.Do(ctx, b.requests(list)...)
		failed, posted := errors.AsType[*qp.Error](err)
		switch {
		case err == nil:
			b.credit(server, list)
			server.window.Store(int64(try.conn.Stats().Window))
			return
		case !posted: // as when the server allows no READs
			b.viable(list, err)
			return
		}
		b.credit(server, list[:failed.Index])
		if list = list[failed.Index:]; failed.Status != qp.Flushed && failed.Status != qp.RetryExceeded {
			// The client has checked bounds and rights, so only a revocation makes the server refuse a key.
			if culprit := list[0].op; failed.Status == qp.RemoteAccessError {
				b.ops[culprit].segment.revoked.Store(true)
			} else {
				b.fail(culprit, failed)
			}
			server.noteProgress()
		}
		// Wait for the next connection, if anything is left. The server closes the old connection before
		// it accepts a new one, so no request of the old connection can take effect late.
		if list = b.viable(list, nil); len(list) > 0 {
			select {
			case <-try.retired:
			case <-ctx.Done():
			}
		}
	}
}

// viable fails the pieces whose segments are gone, or all if err is set. It returns those whose
// operations have not failed.
func (b *Batch) viable(list []piece, err error) []piece {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(list, func(p piece) bool {
		b.results[p.op] = cmp.Or(b.results[p.op], err, b.ops[p.op].segment.err())
		return b.results[p.op] != nil
	})
}

func (b *Batch) requests(list []piece) []transport.Op {
	requests := make([]transport.Op, len(list))
	for i, p := range list {
		op := &b.ops[p.op]
		remote, local := op.segment.memory.Slice(uint64(op.offset)+uint64(p.from), uint64(p.to-p.from)), op.data[p.from:p.to]
		if requests[i] = transport.ReadOp(remote, local); op.action == writing {
			requests[i] = transport.WriteOp(remote, local)
		}
	}
	return requests
}

func (b *Batch) credit(server *association, arrived []piece) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, p := range arrived {
		b.moved += int64(p.to - p.from)
	}
	if len(arrived) > 0 {
		server.noteProgress()
	}
}
