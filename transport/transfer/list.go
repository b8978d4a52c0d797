package transfer

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/prefetch"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/indirect"
)

// This file turns a list into requests. A request costs as much as moving a few kilobytes, so short pieces
// share theirs, through the server's indirect region.

// A list goes through that region if it has this many pieces, and they are no longer than this on average.
const fewestIndirect, longestIndirect = 4, 32 << 10

// do posts a list once, and returns the pieces that have not arrived. They are for their operations' segments, or
// else all for one replica. An error that is a request's own fault is that of the first of them.
func (b *Batch) do(ctx context.Context, conn *transport.Conn, server *association, replica *Segment, list []piece) (rest []piece, _ error) {
	var arrived int
	var err error
	if key, table, ok := b.takeTable(server, replica, list); ok {
		arrived, err = b.doIndirect(ctx, conn, server, replica, list, key, table)
	} else {
		requests := make([]transport.Op, len(list))
		for i := range list {
			requests[i] = b.ops[list[i].op].action.request(b.places(&list[i], replica))
		}
		arrived, err = post(ctx, conn, requests)
	}
	if arrived > 0 {
		server.noteProgress()
	}
	if err == nil {
		server.gate.arrived(conn.Stats())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, p := range list[:arrived] {
		b.moved += int64(p.to - p.from)
		b.settle(p.op, p.to-p.from)
	}
	return list[arrived:], err
}

// post returns how many requests have succeeded.
func post(ctx context.Context, conn *transport.Conn, requests []transport.Op) (int, error) {
	err := conn.Do(ctx, requests...)
	if failed, posted := errors.AsType[*qp.Error](err); posted {
		return failed.Index, err
	} else if err != nil {
		return 0, err
	}
	return len(requests), nil
}

func (b *Batch) places(p *piece, replica *Segment) (remote mr.Remote, local []byte) {
	op := &b.ops[p.op]
	return cmp.Or(replica, op.segment).memory.Slice(uint64(op.offset)+uint64(p.from), uint64(p.to-p.from)), op.data[p.from:p.to]
}

func (a action) request(remote mr.Remote, local []byte) transport.Op {
	if a == writing {
		return transport.WriteOp(remote, local)
	}
	return transport.ReadOp(remote, local)
}

// takeTable returns a table of the server's indirect region, if the list gains by one and one is free.
func (b *Batch) takeTable(server *association, replica *Segment, list []piece) (key packet.RKey, _ indirect.Table, ok bool) {
	if len(list) < fewestIndirect || bytesIn(list) > len(list)*longestIndirect || b.direct.Load() {
		return key, 0, false
	}
	// A READ that follows a WRITE, such as the table's, waits for every lost request before it.
	if b.ops[list[0].op].action == reading && server.gate.lossy.Load() > 0 {
		return key, 0, false
	}
	for i := range list {
		if key = cmp.Or(replica, b.ops[list[i].op].segment).indirect; key == (packet.RKey{}) {
			return key, 0, false
		}
	}
	select {
	case table := <-server.tables:
		return key, table, true
	default:
		return key, 0, false
	}
}

// doIndirect writes a list to a table, and moves its view in as few requests as can hold the local buffers. It
// gives the table back, and returns how many pieces have arrived.
func (b *Batch) doIndirect(ctx context.Context, conn *transport.Conn, server *association, replica *Segment, list []piece, key packet.RKey, table indirect.Table) (int, error) {
	entries, spans := make([]byte, 0, len(list)*indirect.EntryLen), make([]mr.Span, len(list))
	for i := range list {
		remote, local := b.places(&list[i], replica)
		entries, spans[i] = indirect.AppendEntry(entries, remote), mr.Bytes(local)
		prefetch.Block(local)
	}
	each := engineOf(server.client.dev).Limits.SGEs
	to, view := table.In(key)
	requests := append(make([]transport.Op, 0, 2+len(list)/each), transport.WriteOp(to, entries))
	for part := range slices.Chunk(list, each) {
		n := uint64(bytesIn(part))
		request := b.ops[part[0].op].action.request(view.Slice(0, n), nil)
		*engine.Reveal(&request), spans = spans[:len(part)], spans[len(part):]
		requests, view = append(requests, request), view.Slice(n, view.Length-n)
	}
	done, err := post(ctx, conn, requests)
	if failed, ok := errors.AsType[*qp.Error](err); ok && failed.Sent && ctx.Err() != nil {
		// Cancelled requests go on, and need their table until a later one has completed.
		server.client.workers.Go(func() {
			_ = conn.Do(server.over, transport.Op{})
			server.tables <- table
		})
	} else {
		server.tables <- table
	}
	arrived := min(max(done-1, 0)*each, len(list))
	if err != nil {
		err = b.blame(server, list[arrived:min(arrived+each, len(list))], err)
	}
	return arrived, err
}

// blame returns the error of a request that pieces have shared, if it holds for the first of them. Otherwise it has
// them tried again, each with a request of its own. That goes for any failure, since a refusal can get lost.
func (b *Batch) blame(server *association, pieces []piece, err error) error {
	b.direct.Store(true)
	own, _ := errors.AsType[qp.Status](err)
	oneSegment := !slices.ContainsFunc(pieces, func(p piece) bool { return b.ops[p.op].segment != b.ops[pieces[0].op].segment })
	if !isBadRequest(own) || own == qp.RemoteAccessError && oneSegment {
		return err
	}
	server.noteProgress()
	return &qp.Error{Status: qp.Flushed, Cause: err}
}
