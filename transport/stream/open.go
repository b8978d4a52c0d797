package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// This file is how a stream begins on a trunk that exists.

const (
	// A trunk whose peer takes nothing for this long, and a few round trips, may lead to
	// one that has restarted. Only the connection manager would reach its new instance.
	silenceTimeout = 100 * time.Millisecond

	// backlogTimeout is how long a dial waits on a trunk for a place in the backlog.
	backlogTimeout = 30 * time.Second
)

// errElsewhere means that a trunk cannot serve a dial, and that another way may.
var errElsewhere = errors.New("the trunk cannot open the stream")

// dial opens a stream to a service port of the server, in one round trip.
func (t *trunk) dial(ctx context.Context, port uint16, cfg Config) (*Conn, error) {
	waiting, answered := context.WithTimeout(ctx, backlogTimeout)
	defer answered()
	c, position, err := t.request(port, cfg, answered)
	if err != nil {
		return nil, err
	}
	arrived := func() bool { return t.quick.sentBytes.Load() >= position }
	moving := conn.AwaitWhileMoving(waiting.Done(), func() engine.Progress {
		if arrived() {
			return engine.Progress{Overdue: backlogTimeout}
		}
		p := t.quick.Progress()
		p.Overdue += silenceTimeout
		return p
	})
	t.mu.Lock()
	open := c.open
	t.retired = t.retired || !moving
	t.mu.Unlock()
	if open {
		return c, nil
	}
	c.release()
	switch err = ctx.Err(); {
	case !errors.Is(err, context.DeadlineExceeded):
		return nil, cmp.Or(err, errElsewhere)
	case arrived(): // these two are in the words of the connection manager
		return nil, fmt.Errorf("%w (%w)", err, cm.ErrBusy)
	}
	return nil, fmt.Errorf("%w: %w (%w)", transport.ErrUnreachable, err, cm.ErrSilent)
}

// request asks the server for a stream, and returns where on the quick lane the request ends.
func (t *trunk) request(port uint16, cfg Config, answered func()) (_ *Conn, position uint64, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.takesDials() {
		return nil, 0, errElsewhere
	}
	local, remote := t.info.Local, t.info.Remote
	local.Port, remote.Port = ports.FirstDynamic+uint16((uint32(local.Port)+uint32(t.lastID))%ports.Dynamic), port
	addrs, err := t.takeAddrs(local, remote)
	if err != nil {
		return nil, 0, err
	}
	c := t.newStream(addrs)
	c.configure(cfg)
	c.answered = answered
	c.sendTerms(framing.Open, framing.Ports(port, c.local.Port))
	defer t.advanceSoon()
	return c, t.queueEnd(), nil
}

// receiveAnswer takes the server's Accept or Refer.
func (c *Conn) receiveAnswer(r framing.Record) error {
	if c.answered == nil {
		return framing.Violation("it answered a request that was not made")
	}
	if r.Kind == framing.Refer {
		c.stop(errElsewhere)
		return nil
	}
	if err := r.Terms().Check(); err != nil {
		return err
	}
	c.setPeerTerms(r.Terms())
	c.open = true
	c.endDial()
	return nil
}

func (c *Conn) endDial() {
	if c.answered != nil {
		c.answered()
		c.answered = nil
	}
}

func (t *trunk) receiveOpen(r framing.Record) (*Conn, error) {
	if t.isClient() || r.Stream == 0 || r.Stream != t.lastID+1 {
		return nil, framing.Violation("it opened stream %d out of turn", r.Stream)
	}
	c := t.newStream(addrs{local: t.info.Local, remote: t.info.Remote})
	c.local.Port, c.remote.Port = r.Ports()
	if err := r.Terms().Check(); err != nil {
		c.failIf(err)
		return nil, t.noteRequest()
	}
	c.setPeerTerms(r.Terms())
	return c, t.noteRequest()
}

// accept opens a stream that the client has asked for, unless that has given up or no addresses are
// left. It never waits.
func (c *Conn) accept(cfg Config) bool {
	t := c.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.failure != nil {
		return false
	}
	addrs, err := t.takeAddrs(c.local, c.remote)
	if err != nil {
		return false
	}
	c.configure(cfg)
	c.addrs, c.open = addrs, true
	c.sendTerms(framing.Accept, 0)
	t.advanceSoon()
	return true
}

// refer sends the client of a stream that is not open to the connection manager, which will serve
// or refuse it. It never waits.
func (c *Conn) refer() {
	t := c.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.failure == nil {
		t.send(framing.Record{Kind: framing.Refer, Stream: c.id})
		c.stop(errElsewhere)
		t.advanceSoon()
	}
}

// isWithdrawn reports whether the client gave up before it learned that the stream was open.
func (c *Conn) isWithdrawn() bool {
	c.trunk.mu.Lock()
	defer c.trunk.mu.Unlock()
	return c.withdrawn || !c.open && c.failure != nil
}

func (c *Conn) sendTerms(kind framing.Kind, b uint32) {
	terms := c.terms()
	c.trunk.send(framing.Record{Kind: kind, Flags: framing.FlagIf(terms.Assured, framing.Assured), Stream: c.id, A: uint32(terms.Window), B: b})
}
