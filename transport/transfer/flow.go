package transfer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// This file moves a batch's data. Operations are cut into pieces. A load is a list of pieces that
// is posted in one call of Conn.Do, and a carrier is a goroutine that posts one load after another.

const (
	// A load is no longer than the longest request that can be cancelled without ending its
	// connection.
	loadBytes  = qp.MaxCancelCopy
	loadPieces = 256

	// Each carrier has one load under way. A flow has enough carriers to fill carriedWindows
	// congestion windows, which keeps data moving while a loss is repaired. More would only make
	// later batches wait.
	carriedWindows           = 2
	minCarriers, maxCarriers = 4, 64
)

// A flow is a batch's READs, or its WRITEs, in one session. The two are kept apart because Conn.Do
// makes each WRITE of a list wait for the READs before it.
type flow struct {
	batch    *Batch
	session  *session
	running  *sync.WaitGroup
	carriers atomic.Int64

	// The batch's lock guards these.
	ops     []int // the operations that are not yet wholly cut into pieces
	cut     int   // how many bytes of ops[0] are in pieces already
	failure error // if set, all remaining operations fail with it
}

// A piece is a part of an operation.
type piece struct{ op, from, to int }

// move returns when all READs and WRITEs have ended.
func (b *Batch) move(ctx context.Context) {
	type key struct {
		*session
		action
	}
	var running sync.WaitGroup
	flows := make(map[key]*flow)
	for i, op := range b.ops {
		if op.action == notifying || b.results[i] != nil || len(op.data) == 0 {
			continue
		}
		k := key{op.segment.session, op.action}
		if flows[k] == nil {
			flows[k] = &flow{batch: b, session: k.session, running: &running}
		}
		flows[k].ops = append(flows[k].ops, i)
	}
	for _, f := range flows {
		f.hire(ctx, minCarriers)
	}
	running.Wait()
}

// hire starts carriers until the flow has started the wanted number in all, or no load is left.
func (f *flow) hire(ctx context.Context, wanted int) {
	for f.carriers.Load() < int64(min(wanted, maxCarriers)) {
		load := f.next(nil)
		if len(load) == 0 {
			return
		}
		f.carriers.Add(1)
		f.running.Go(func() {
			for ; len(load) > 0; load = f.next(load[:0]) {
				f.carry(ctx, load)
			}
		})
	}
}

// next appends the pieces of the next load, if there is one.
func (f *flow) next(load []piece) []piece {
	b := f.batch
	b.mu.Lock()
	defer b.mu.Unlock()
	for room := loadBytes; len(f.ops) > 0 && room > 0 && len(load) < loadPieces; {
		i := f.ops[0]
		if b.results[i] = cmp.Or(b.results[i], f.failure); b.results[i] == nil {
			p := piece{i, f.cut, f.cut + min(len(b.ops[i].data)-f.cut, room)}
			load, f.cut, room = append(load, p), p.to, room-(p.to-p.from)
		}
		if b.results[i] != nil || f.cut == len(b.ops[i].data) {
			f.ops, f.cut = f.ops[1:], 0
		}
	}
	return load
}

// carry returns when each piece of a load has arrived or failed.
func (f *flow) carry(ctx context.Context, load []piece) {
	for load = f.viable(load); len(load) > 0; load = f.viable(load) {
		a, err := f.session.connection(ctx)
		if err != nil {
			f.giveUp(load, err)
			return
		}
		err = a.conn.Do(ctx, f.requests(load)...)
		if load = f.settle(load, err); len(load) == 0 {
			f.hire(ctx, carriedWindows*a.conn.Stats().Window/loadBytes)
			return
		}
		// Wait for the next connection. The server closes the old connection before it accepts a
		// new one, so no request of the old connection can take effect late.
		select {
		case <-a.retired:
		case <-ctx.Done():
		}
	}
}

// viable fails the pieces whose segments are gone, and returns the others.
func (f *flow) viable(load []piece) []piece {
	var known *Segment
	return slices.DeleteFunc(load, func(p piece) bool {
		segment := f.batch.ops[p.op].segment
		if segment == known {
			return false
		}
		err := segment.err()
		if f.batch.fail(p.op, err); err == nil {
			known = segment
		}
		return err != nil
	})
}

func (f *flow) requests(load []piece) []transport.Op {
	requests := make([]transport.Op, len(load))
	for i, p := range load {
		op := &f.batch.ops[p.op]
		remote, local := op.segment.memory.Slice(uint64(op.offset)+uint64(p.from), uint64(p.to-p.from)), op.data[p.from:p.to]
		if requests[i] = transport.ReadOp(remote, local); op.action == writing {
			requests[i] = transport.WriteOp(remote, local)
		}
	}
	return requests
}

// settle takes the result of posting a load, and returns the pieces that are to be posted again.
func (f *flow) settle(load []piece, err error) (again []piece) {
	failed, posted := errors.AsType[*qp.Error](err)
	switch {
	case err == nil:
		f.credit(load)
		return nil
	case !posted: // nothing was posted, as when the server allows no READs
		f.giveUp(load, err)
		return nil
	}
	f.credit(load[:failed.Index])
	again = load[failed.Index:]
	if failed.Status == qp.Flushed || failed.Status == qp.RetryExceeded {
		return again
	}
	// The client has checked bounds and rights, so only a revocation makes the server refuse a key.
	culprit := again[0].op
	if err = failed; failed.Status == qp.RemoteAccessError {
		segment := f.batch.ops[culprit].segment
		segment.lose(ErrRevoked)
		err = segment.err()
	}
	f.batch.fail(culprit, err)
	f.session.noteProgress()
	return again[1:]
}

func (f *flow) credit(arrived []piece) {
	if len(arrived) == 0 {
		return
	}
	f.session.noteProgress()
	f.batch.mu.Lock()
	defer f.batch.mu.Unlock()
	for _, p := range arrived {
		f.batch.moved += int64(p.to - p.from)
	}
}

// giveUp fails a load, and all of the flow that has not been posted.
func (f *flow) giveUp(load []piece, err error) {
	for _, p := range load {
		f.batch.fail(p.op, err)
	}
	f.batch.mu.Lock()
	defer f.batch.mu.Unlock()
	f.failure = cmp.Or(f.failure, err)
}
