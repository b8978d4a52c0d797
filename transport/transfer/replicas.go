package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

const (
	maxReplicas = 64

	// Once one replica has opened, the others get this long to do so before reading begins.
	stragglerWait = 300 * time.Millisecond

	// A replica is given up after a silence of this long, which takes up to twice that to notice.
	replicaSilence = 1400 * time.Millisecond

	reopenPause = 500 * time.Millisecond
)

var errSilent = fmt.Errorf("%w: it has fallen silent", transport.ErrUnreachable)

// replicas are the servers behind one Segment.
type replicas struct {
	client *Client
	name   string
	over   context.Context
	end    context.CancelFunc

	mu      sync.Mutex // guards what follows, and the members
	members []*replica
	like    *Segment      // whose size and version they must have; nil until that is chosen
	changed chan struct{} // is closed, and replaced, when a member changes
}

// A replica is open, or has failed to open, or neither while it is being opened again.
type replica struct {
	addr    string
	opening *opening
	err     error
}

// An opening is a replica's segment, for as long as that works.
type opening struct {
	*Segment
	conn   *transport.Conn
	works  context.Context
	giveUp context.CancelCauseFunc
}

// OpenReplicas opens a name at up to 64 servers that all have the same data, as one segment that can only be read.
// Reads spread over them by their speed. They move at once from a replica that fails or drains, and within 3 s from
// one that is silent, and the client goes on trying to open that one again.
//
// It succeeds if any of them does, and waits 300 ms more for the rest. The first in the list that has opened by then sets
// the size and the [Offer.Version]. A replica with others is never read. Reads fail once no replica can be opened.
func (c *Client) OpenReplicas(ctx context.Context, name string, addrs ...string) (*Segment, error) {
	if len(addrs) == 0 || len(addrs) > maxReplicas {
		return nil, fmt.Errorf("transfer: open %q: it needs from 1 to %d replicas", name, maxReplicas)
	}
	rs := &replicas{client: c, name: name, changed: make(chan struct{})}
	rs.over, rs.end = context.WithCancel(c.closed)
	for _, addr := range addrs {
		rs.members = append(rs.members, &replica{addr: addr})
	}
	c.mu.Lock()
	for _, r := range rs.members {
		if c.closed.Err() == nil {
			c.workers.Go(func() { rs.keep(r) })
		}
	}
	c.mu.Unlock()
	if _, err := rs.await(ctx, 1); err != nil {
		rs.end()
		return nil, fmt.Errorf("transfer: open %q: %w", name, err)
	}
	stragglers, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	_, _ = rs.await(stragglers, len(addrs)) // those that are late join later
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if i := slices.IndexFunc(rs.members, func(r *replica) bool { return r.opening != nil }); i >= 0 {
		rs.like = rs.members[i].opening.Segment
		return &Segment{client: c, replicas: rs, name: name, memory: rs.like.memory, version: rs.like.version}, nil
	}
	rs.end()
	return nil, fmt.Errorf("transfer: open %q: %w: each replica has failed just after opening", name, transport.ErrUnreachable)
}

// keep keeps a replica open, until the segment is closed.
func (rs *replicas) keep(r *replica) {
	note := func(o *opening, err error) {
		rs.mu.Lock()
		defer rs.mu.Unlock()
		r.opening, r.err = o, err
		close(rs.changed)
		rs.changed = make(chan struct{})
	}
	for rs.over.Err() == nil {
		began := time.Now()
		ctx, cancel := context.WithTimeout(rs.over, rs.client.cfg.Patience)
		s, err := rs.client.Open(ctx, r.addr, rs.name)
		var try *attempt
		if err == nil {
			try, err = s.server.connection(ctx)
		}
		if cancel(); err == nil {
			o := &opening{Segment: s, conn: try.conn}
			o.works, o.giveUp = context.WithCancelCause(rs.over)
			note(o, nil)
			select {
			case <-try.retired:
			case <-o.works.Done():
			}
			if o.giveUp(cmp.Or(try.conn.Err(), context.Cause(s.server.over))); rs.over.Err() == nil {
				rs.client.log().Warn("a replica is given up", zap.String("name", rs.name), zap.String("addr", r.addr), zap.Error(context.Cause(o.works)))
			}
		} else if errors.Is(err, context.DeadlineExceeded) { // which is not the caller's, and must not match
			err = fmt.Errorf("%w: %s", transport.ErrUnreachable, err.Error())
		}
		note(nil, err)
		_ = s.Close() // never fails
		select {
		case <-time.After(reopenPause - time.Since(began)):
		case <-rs.over.Done():
		}
	}
}

// await returns the replicas that can be read, the nearest first, once there are so many or no more are being opened.
func (rs *replicas) await(ctx context.Context, wanted int) ([]*opening, error) {
	for {
		open, failures, changed := rs.survey()
		switch {
		case len(open) >= wanted || len(open) > 0 && len(open)+len(failures) == len(rs.members):
			slices.SortStableFunc(open, func(a, b *opening) int { return cmp.Compare(a.conn.Stats().RTT, b.conn.Stats().RTT) })
			return open, nil
		case rs.over.Err() != nil:
			return nil, net.ErrClosed
		case len(failures) == len(rs.members):
			return nil, errors.Join(failures...)
		}
		select {
		case <-changed:
		case <-rs.over.Done():
		case <-ctx.Done():
			return nil, errors.Join(append(failures, context.Cause(ctx))...)
		}
	}
}

func (rs *replicas) survey() (open []*opening, failures []error, changed <-chan struct{}) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.members {
		switch o := r.opening; {
		case r.err != nil:
			failures = append(failures, r.err)
		case o == nil || o.works.Err() != nil:
		case rs.like != nil && (o.Size() != rs.like.Size() || o.version != rs.like.version):
			failures = append(failures, fmt.Errorf("%w: %s has %d bytes of version %q, not %d of %q",
				ErrDiffers, r.addr, o.Size(), o.version, rs.like.Size(), rs.like.version))
		default:
			open = append(open, o)
		}
	}
	return open, failures, rs.changed
}

// read empties a backlog, unless it fails. Each replica takes a list whenever it has room for one, and so the
// faster ones take more. What fails at one goes back for the others.
func (rs *replicas) read(ctx context.Context, b *Batch, q *backlog) error {
	for len(q.pieces) > 0 {
		open, err := rs.await(ctx, 1)
		if err = cmp.Or(context.Cause(ctx), err); err != nil {
			return err
		}
		if q.isShort() {
			open = open[:1]
		}
		var readers sync.WaitGroup
		for _, o := range open {
			readers.Go(func() { o.read(ctx, b, q, 2*len(rs.members)) })
		}
		readers.Wait()
	}
	return nil
}

// read returns when the backlog is empty or the replica is given up. A piece may fail at so many tries, and then fails
// its operation.
func (o *opening) read(batch context.Context, b *Batch, q *backlog, mostFailures int) {
	ctx, stop := context.WithCancel(batch)
	var watchdog sync.WaitGroup
	defer watchdog.Wait()
	defer stop()
	defer context.AfterFunc(o.works, stop)()
	watchdog.Go(func() {
		if !awaitSilence(ctx, o.conn, replicaSilence) {
			o.giveUp(errSilent)
		}
	})
	post := func(list []piece) {
		var err error
		if o.server.update(func() { err = o.server.refusal() }); err == nil {
			if list = b.viable(list, nil); len(list) > 0 {
				list, err = b.do(ctx, o.conn, o.server, o.Segment, list)
			}
		}
		if err == nil || len(list) == 0 {
			return
		}
		if list[0].failures++; list[0].failures > mostFailures && ctx.Err() == nil || errors.Is(err, qp.LocalProtectionError) {
			b.viable(list[:1], err)
			list = list[1:]
		}
		if batch.Err() == nil {
			o.giveUp(err)
			stop()
		}
		q.putBack(list)
	}
	if err := o.server.postAll(ctx, q, post); err != nil && ctx.Err() == nil {
		o.giveUp(err)
	}
}
