package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// This file spreads a batch's READs over replicas. Each takes a list whenever it has room for one, and so the
// faster ones take more. What fails at one goes back for the others.

const (
	// A replica is given up after a silence of this long, which takes up to twice that to notice.
	replicaSilence = 1400 * time.Millisecond

	// At the end of a read, a replica is given up if an idle one could have done its work, and this much time more.
	stragglerGrace = 250 * time.Millisecond
)

var (
	errSilent = fmt.Errorf("%w: it has fallen silent", transport.ErrUnreachable)
	errSlow   = errors.New("it is far slower than another")
)

// read empties a backlog, unless it fails.
func (rs *replicas) read(ctx context.Context, b *Batch, q *backlog) error {
	began, reading, ended := time.Now(), make(map[*opening]bool), make(chan *opening)
	var overdue <-chan time.Time
	for len(reading) > 0 || q.size() > 0 {
		var changed <-chan struct{}
		if left := q.size(); left > 0 && (len(reading) == 0 || ctx.Err() == nil) {
			open, next, err := rs.await(ctx, 1-len(reading), began)
			if err = cmp.Or(context.Cause(ctx), err); err != nil && len(reading) == 0 {
				return err
			}
			for _, o := range open {
				if !reading[o] && (left > shortestList || len(reading) == 0) {
					reading[o] = true
					go func() { rs.readFrom(ctx, o, b, q); ended <- o }()
				}
			}
			changed, overdue = next, nil
		}
		select {
		case <-changed:
		case idle := <-ended:
			if delete(reading, idle); overdue == nil && len(reading) > 0 && idle.works.Err() == nil {
				overdue = time.After(stragglerGrace + idle.timeFor(reading))
			}
		case <-overdue:
			for o := range reading {
				rs.giveUpFor(o, errSlow)
			}
		}
	}
	return nil
}

// timeFor returns about how long o would take for what others have under way.
func (o *opening) timeFor(others map[*opening]bool) time.Duration {
	stats, bytes := o.conn.Stats(), int64(0)
	for other := range others {
		bytes += other.server.gate.underWay.Load()
	}
	return stats.RTT * time.Duration(windowsUnderWay*(1+bytes/int64(max(stats.Window, 1))))
}

// readFrom returns when the backlog is empty or the replica is given up.
func (rs *replicas) readFrom(batch context.Context, o *opening, b *Batch, q *backlog) {
	o.server.update(func() { o.server.batches++ }) // so that a server that drains waits for this one
	defer o.server.update(func() { o.server.batches-- })
	ctx, stop := context.WithCancel(batch)
	var watchdog sync.WaitGroup
	defer watchdog.Wait()
	defer stop()
	defer context.AfterFunc(o.works, stop)()
	watchdog.Go(func() {
		for !awaitSilence(ctx, o.conn, replicaSilence) {
			rs.giveUpFor(o, errSilent) // the last may just have a slow disk, but another may return
		}
	})
	post := func(list []piece) {
		if o.server.draining.Load() {
			rs.giveUpFor(o, ErrDraining)
		}
		list, err := b.do(ctx, o.conn, o.server, o.Segment, b.viable(list, nil))
		if len(list) == 0 {
			return
		}
		// A request that is flushed behind a bad one matches that one's status too, but is not to blame.
		own, _ := errors.AsType[qp.Status](err)
		first := own == qp.RemoteOperationError && int(list[0].refusals) < len(rs.members)-1 // for the other replicas to try next
		if (isBadRequest(own) || !isBadRequest(o.conn.Err()) && ctx.Err() == nil) && rs.isHopeless(&list[0], o, own) {
			b.viable(list[:1], err)
			list = list[1:]
		}
		if o.revoked.CompareAndSwap(false, own == qp.RemoteAccessError); ctx.Err() == nil {
			o.giveUp(err)
			stop()
		}
		q.putBack(list, first)
	}
	if err := o.server.postAll(ctx, q, post); err != nil && ctx.Err() == nil {
		o.giveUp(err)
	}
}

// isHopeless notes that a piece has failed at o, and reports whether its operation is to fail. One that a store
// has refused waits until every replica within reach has had its turn, since a slow one may still have it.
func (rs *replicas) isHopeless(p *piece, o *opening, status qp.Status) bool {
	if status != qp.RemoteOperationError {
		p.failures++
		return status == qp.LocalProtectionError || int(p.failures) > 2*len(rs.members)
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	all := true
	for i, r := range rs.members {
		if r.addr == o.server.addr {
			p.refusedBy |= 1 << i
		}
		all = all && (r.err != nil || p.refusedBy&(1<<i) != 0)
	}
	p.refusals++
	return all || p.refusals > 2*maxReplicas
}
