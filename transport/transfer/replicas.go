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

	"github.com/goroce/roce/transport"
)

const (
	maxReplicas = 64

	// Once one replica has opened, the others get this long to do so before reading begins.
	stragglerWait = 300 * time.Millisecond

	reopenPause = 500 * time.Millisecond
)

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

// A replica has an opening, or else is being opened.
type replica struct {
	addr    string
	segment *Segment // or nil; belongs to the goroutine of keep

	opening  *opening
	err      error // of the latest try, if that has failed
	failedAt time.Time
	staysOut bool   // there will be no other try
	endPause func() // set from the end of a try until the next is asked for, or has succeeded
}

func (r *replica) closeSegment() {
	_ = r.segment.Close() // never fails
	r.segment = nil
}

// An opening is a replica's segment, for as long as that works.
type opening struct {
	*Segment
	conn   *transport.Conn
	works  context.Context
	giveUp context.CancelCauseFunc
}

// isReady reports whether there is an opening, and it takes new batches.
func (o *opening) isReady() bool {
	return o != nil && o.works.Err() == nil && !o.server.draining.Load()
}

// OpenReplicas opens a name at up to 64 servers that all have the same data, as one segment that can only be read.
// Reads spread over them by their speed. They move at once from a replica that fails or drains, and within 3 s from
// one that is silent, and the client goes on trying to use that one again. Without a version nothing tells that its
// data is still the same once it has restarted or revoked the name, so it then stays out.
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
	if _, _, err := rs.await(ctx, 1, time.Time{}); err != nil {
		rs.end()
		return nil, fmt.Errorf("transfer: open %q: %w", name, err)
	}
	stragglers, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	_, _, _ = rs.await(stragglers, len(addrs), time.Time{}) // those that are late join later
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if i := slices.IndexFunc(rs.members, func(r *replica) bool { return r.opening != nil }); i >= 0 {
		rs.like = rs.members[i].opening.Segment
		for _, r := range rs.members {
			if r.opening != nil && rs.differs(r.opening.Segment) != nil {
				r.opening.giveUp(ErrDiffers)
			}
		}
		return &Segment{client: c, replicas: rs, name: name, memory: rs.like.memory, version: rs.like.version}, nil
	}
	rs.end()
	return nil, fmt.Errorf("transfer: open %q: %w: each replica has failed just after opening", name, transport.ErrUnreachable)
}

// differs returns an error if a replica's segment must not be read. The caller holds the lock.
func (rs *replicas) differs(s *Segment) error {
	if rs.like == nil || s.Size() == rs.like.Size() && s.version == rs.like.version {
		return nil
	}
	return fmt.Errorf("%w: %s has %d bytes of version %q, not %d of %q", ErrDiffers, s.server.addr, s.Size(), s.version, rs.like.Size(), rs.like.version)
}

// keep keeps a replica in use whenever it can be, until the segment is closed.
func (rs *replicas) keep(r *replica) {
	defer r.closeSegment()
	for rs.over.Err() == nil {
		began := time.Now()
		try, err := rs.reach(r)
		if err == nil {
			err = rs.use(r, try)
		}
		lost := err != nil && r.segment != nil && r.segment.isLost(err)
		staysOut := lost && r.segment.version == ""
		if lost || errors.Is(err, ErrDiffers) {
			r.closeSegment()
		}
		if lost && !staysOut {
			continue // it has not failed until it cannot be opened anew
		}
		pause, endPause := context.WithDeadline(rs.over, began.Add(reopenPause))
		rs.note(func() {
			r.opening, r.err, r.failedAt, r.staysOut, r.endPause = nil, err, time.Now(), staysOut, endPause
		})
		if <-pause.Done(); staysOut {
			return
		}
	}
}

// isLost reports whether a segment that has failed with err can never be used again.
func (s *Segment) isLost(err error) bool {
	return errors.Is(err, ErrRevoked) || errors.Is(err, ErrDraining) || s.server.over.Err() != nil
}

func (rs *replicas) note(change func()) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	change()
	close(rs.changed)
	rs.changed = make(chan struct{})
}

// reach opens a replica, or if it has a segment tries whether that can be read again. It returns the connection.
func (rs *replicas) reach(r *replica) (try *attempt, err error) {
	ctx, cancel := context.WithTimeout(rs.over, rs.client.cfg.Patience)
	defer cancel()
	if r.segment == nil {
		r.segment, err = rs.client.Open(ctx, r.addr, rs.name)
	} else {
		err = rs.client.Submit(ctx, r.segment.Read(0, make([]byte, min(r.segment.Size(), 1)))).Wait()
	}
	if err == nil {
		try, err = r.segment.server.connection(ctx)
	}
	if errors.Is(err, context.DeadlineExceeded) { // which is not the caller's, and must not match
		err = fmt.Errorf("%w: %s", transport.ErrUnreachable, err.Error())
	}
	return try, err
}

// use offers a replica's segment to the reads, and returns when they or its connection have given up on it.
func (rs *replicas) use(r *replica, try *attempt) (differs error) {
	o := &opening{Segment: r.segment, conn: try.conn}
	o.works, o.giveUp = context.WithCancelCause(rs.over)
	rs.note(func() {
		if differs = rs.differs(r.segment); differs != nil {
			o.giveUp(differs)
		} else {
			r.opening, r.err, r.endPause = o, nil, nil
		}
	})
	select {
	case <-try.retired:
	case <-o.works.Done():
	}
	if o.giveUp(cmp.Or(try.conn.Err(), context.Cause(o.server.over))); rs.over.Err() == nil && differs == nil {
		engineOf(rs.client.dev).Log.Warn("a replica is given up", zap.String("name", rs.name), zap.String("addr", r.addr), zap.Error(context.Cause(o.works)))
	}
	return differs
}

// await returns the replicas that can be read, the nearest first, once there are so many or all the others have failed
// since some time. The channel is closed at their next change.
func (rs *replicas) await(ctx context.Context, wanted int, since time.Time) ([]*opening, <-chan struct{}, error) {
	for {
		var open []*opening
		var failures, pending []error
		rs.mu.Lock()
		changed := rs.changed
		// A pause only spares a replica while another does the work. All end together, so that each gets its try.
		allOut := !slices.ContainsFunc(rs.members, func(r *replica) bool { return r.err == nil && r.endPause == nil })
		for _, r := range rs.members {
			if allOut && r.err == nil {
				r.endPause()
				r.endPause = nil
			}
			switch {
			case r.opening.isReady():
				open = append(open, r.opening)
			case r.err != nil && (r.staysOut || r.failedAt.After(since)):
				failures = append(failures, r.err)
			default:
				pending = append(pending, fmt.Errorf("%s has not answered", r.addr))
			}
		}
		rs.mu.Unlock()
		switch {
		case len(open) >= wanted || len(open) > 0 && len(pending) == 0:
			slices.SortStableFunc(open, func(a, b *opening) int { return cmp.Compare(a.conn.Stats().RTT, b.conn.Stats().RTT) })
			return open, changed, nil
		case rs.over.Err() != nil:
			return nil, nil, net.ErrClosed
		case len(pending) == 0:
			return nil, nil, errors.Join(failures...)
		}
		select {
		case <-changed:
		case <-rs.over.Done():
		case <-ctx.Done():
			return nil, nil, errors.Join(slices.Concat([]error{context.Cause(ctx)}, failures, pending)...)
		}
	}
}

// giveUpFor gives a replica up, if another is ready.
func (rs *replicas) giveUpFor(o *opening, why error) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if slices.ContainsFunc(rs.members, func(r *replica) bool { return r.opening != o && r.opening.isReady() }) {
		o.giveUp(why)
	}
}
