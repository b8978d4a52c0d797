package transfer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/goroce/roce/qp"
)

// This file moves a batch's data. Operations are cut into pieces, and the pieces are posted in
// lists, each by one call of Conn.Do.

// A direction is a batch's READs, or its WRITEs, at one server or one set of replicas. The two are kept
// apart because Conn.Do makes each WRITE of a list wait for the READs before it.
type direction struct {
	server   *association
	replicas *replicas
	action   action
}

// move returns when all READs and WRITEs have ended.
func (b *Batch) move(ctx context.Context) {
	var directions []direction // in the order of the operations, so that a batch runs alike each time
	backlogs := make(map[direction]*backlog)
	var latest direction
	var q *backlog // of that direction, which most operations share with the one before
	for i := range b.ops {
		op := &b.ops[i]
		if op.action == notifying || b.left[i] == 0 {
			continue
		}
		if d := (direction{op.segment.server, op.segment.replicas, op.action}); d != latest {
			if latest, q = d, backlogs[d]; q == nil {
				q = &backlog{pieces: make([]piece, 0, min(len(b.ops)-i, listPieces))}
				backlogs[d], directions = q, append(directions, d)
			}
		}
		q.pieces = append(q.pieces, piece{op: i, to: len(op.data)})
	}
	var others sync.WaitGroup
	for i, d := range directions {
		if i == len(directions)-1 { // which spares most batches a goroutine
			b.moveOne(ctx, d, backlogs[d])
		} else {
			others.Go(func() { b.moveOne(ctx, d, backlogs[d]) })
		}
	}
	others.Wait()
}

func (b *Batch) moveOne(ctx context.Context, d direction, q *backlog) {
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	var err error
	if d.replicas != nil {
		err = d.replicas.read(ctx, b, q)
	} else {
		err = d.server.postAll(ctx, q, func(list []piece) { b.post(ctx, giveUp, d.server, list) })
	}
	b.viable(q.pieces, err)
}

// post returns when each piece of a list has arrived or failed. If no connection can be had, it calls
// giveUp, so that the other lists do not try again.
func (b *Batch) post(ctx context.Context, giveUp func(error), server *association, list []piece) {
	for list = b.viable(list, nil); len(list) > 0; list = b.viable(list, nil) {
		try, err := server.connection(ctx)
		if err != nil {
			giveUp(err)
			b.viable(list, err)
			return
		}
		list, err = b.do(ctx, try.conn, server, nil, list)
		failed, posted := errors.AsType[*qp.Error](err)
		if !posted { // all is done, or nothing can be, as when the server allows no READs
			b.viable(list, err)
			return
		}
		if failed.Status != qp.Flushed && failed.Status != qp.RetryExceeded {
			// The client has checked bounds and rights, so only a revocation makes the server refuse a key.
			if failed.Status == qp.RemoteAccessError {
				b.ops[list[0].op].segment.revoked.Store(true)
			} else {
				b.viable(list[:1], failed)
				list = list[1:]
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
		if b.results[p.op] = cmp.Or(b.results[p.op], err, b.ops[p.op].segment.err()); b.results[p.op] != nil {
			b.settle(p.op, p.to-p.from)
		}
		return b.results[p.op] != nil
	})
}
