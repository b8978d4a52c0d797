package stream

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/goroce/roce/internal/chans"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// An ending is how far a stream has come with its end. The trunk's lock guards it.
type ending struct {
	writeClosed bool          // no more may be written
	ends        int           // records that tell of that, and are not acknowledged
	closing     bool          // Flush has been called
	flushed     chan struct{} // what that returns
	settledAt   time.Time     // when the latest acknowledgement came since
	peerClosed  bool          // the stream is over once the rest of the peer's data has come
}

// CloseWrite ends this direction: the peer reads [io.EOF] after what was written.
// It does not wait, and reading goes on.
func (c *Conn) CloseWrite() error {
	c.trunk.mu.Lock()
	defer c.trunk.mu.Unlock()
	switch {
	case c.out.closed.Load():
		return c.wrap("close", net.ErrClosed)
	case c.writeClosed:
		return nil
	}
	c.sendEnd(framing.End)
	return c.wrap("close", c.failure)
}

// Close ends waiting calls at once, waits for the peer to acknowledge what was written, and
// disconnects. The peer's program need not be reading, unless its device is at its limit of unread
// data. Close gives up only if the connection fails, or the peer takes nothing for two minutes. If
// data is left, the error matches [transport.ErrUndelivered], and the peer reads an error instead
// of [io.EOF].
//
// A Close that ends a waiting call, or follows a deadline that has passed, returns once the peer has
// taken nothing for a few round trips, or at least 100 ms. Its error then matches
// [transport.ErrUndelivered] too, but the device goes on delivering, and [transport.Device.Shutdown]
// waits for that. A Close whose data has all been acknowledged returns as soon, without an error.
//
// With [Config.BackgroundClose] it returns at once, and does the rest in the background without
// reporting errors.
func (c *Conn) Close() error {
	cancels := c.in.isCancelling() || c.out.isCancelling()
	first, end := c.out.close(), closer{c}
	flushed := end.Flush()
	switch {
	case !first:
		if !c.cfg.BackgroundClose {
			conn.AwaitWhileMoving(flushed, end.Progress) // its caller may be about to exit
		}
		return c.wrap("close", net.ErrClosed)
	case c.cfg.BackgroundClose:
		go conn.Deliver(end) //nolint:errcheck // only a shutdown can still report it
		return nil
	}
	return conn.Close(end, func() (bool, error) {
		err := c.undelivered(conn.ErrUnderWay)
		return err == nil || cancels, err
	})
}

// Shutdown is like [Conn.Close], but waits for as long as ctx allows.
func (c *Conn) Shutdown(ctx context.Context) error {
	first := c.out.close()
	if err := (closer{c}).shutDown(ctx); first {
		return err
	}
	return c.wrap("close", net.ErrClosed)
}

// register has c shut down with its device. If that has begun, it releases c and fails.
func (c *Conn) register() error {
	c.shutdown = closer{c}.shutDown
	err := c.trunk.dev.Register(&c.shutdown)
	if err != nil {
		c.release()
	}
	return err
}

// A closer is a stream as a [conn.Closer].
type closer struct{ *Conn }

func (c closer) shutDown(ctx context.Context) error { return c.Release(conn.Await(ctx, c.Flush())) }

func (c closer) Flush() <-chan struct{} {
	c.out.close()
	c.in.discard()
	c.trunk.mu.Lock()
	defer c.trunk.mu.Unlock()
	if !c.closing {
		c.closing, c.flushed = true, make(chan struct{})
		if c.sendEnd(framing.Close); c.failure != nil {
			c.endFlush()
		}
	}
	return c.flushed
}

// Progress counts the packets that get through, be they the stream's own or those that it has to
// wait behind.
func (c closer) Progress() engine.Progress {
	t := c.trunk
	t.mu.Lock()
	defer t.mu.Unlock()
	p := engine.Progress{Silence: time.Since(c.settledAt)}
	if c.onQuick > 0 || c.ends > 0 {
		p = p.Plus(t.quick.Progress())
	}
	if c.queue.Len() > c.unposted || c.unposted > 0 && max(t.allowed, c.assuredRoom()) > 0 {
		p = p.Plus(t.bulk.Progress())
	}
	return p
}

func (c closer) Release(gaveUp error) error {
	c.release()
	return c.undelivered(gaveUp)
}

// release aborts the stream unless all has been delivered, and frees everything. It may be called again.
func (c *Conn) release() {
	t := c.trunk
	c.in.discard()
	c.in.account.Close()
	t.mu.Lock()
	if !c.isFlushed() {
		c.failIf(net.ErrClosed)
	}
	c.stop(net.ErrClosed)
	t.dev.ports.Release(c.ports)
	c.ports = ports.Pair{}
	t.mu.Unlock()
	t.dev.Unregister(&c.shutdown)
	if c.uncount != nil {
		c.uncount()
	}
}

// undelivered returns an error if the peer is not known to have all that was written. The error
// wraps cause or, if that is nil, the reason why the stream has ended.
func (c *Conn) undelivered(cause error) error {
	c.trunk.mu.Lock()
	defer c.trunk.mu.Unlock()
	if n := c.written - c.delivered(); n > 0 {
		return c.wrap("close", fmt.Errorf("%w (the last %d bytes): %w", transport.ErrUndelivered, n, cmp.Or(cause, c.failure)))
	}
	return nil
}

// The rest of this file runs with the trunk's lock held.

func (c *Conn) sendEnd(kind framing.Kind) {
	t := c.trunk
	c.writeClosed = true
	c.out.wake()
	if c.failure != nil {
		return
	}
	t.send(framing.Record{Kind: kind, Stream: c.id, A: uint32(c.written), B: c.in.received()})
	t.expect(c, 0)
	if c.ends++; c.closing {
		t.urgent = t.queueEnd()
	}
	t.schedule(c) // data no longer waits to fill a frame
	t.advanceSoon()
}

func (c *Conn) isFlushed() bool { return c.closing && c.ends == 0 && c.delivered() == c.written }

func (c *Conn) endFlush() {
	if c.closing && !chans.IsReady(c.flushed) {
		close(c.flushed)
	}
}

// noteEnd takes what the reassembler has said of an end, or of data.
func (c *Conn) noteEnd(complete bool, violation error) {
	if c.failIf(violation); c.peerClosed && (complete || c.in.closed.Load()) {
		c.stop(transport.ErrClosedByPeer)
	}
}

// failIf aborts the stream if there is an error, and spares the trunk.
func (c *Conn) failIf(err error) {
	if err != nil && c.failure == nil {
		c.trunk.send(framing.Record{Kind: framing.Abort, Flags: framing.FlagIf(c.answered != nil, framing.Withdrawn), Stream: c.id, B: c.in.received()})
		c.stop(err)
		c.trunk.wakeServe()
	}
}

// stop has the trunk forget the stream, and skip its further records. What has arrived can still be read.
func (c *Conn) stop(cause error) {
	if c.failure != nil {
		return
	}
	c.trunk.reap()
	c.known, c.failure = c.delivered(), cause
	c.dropUnposted()
	c.in.fail(cause)
	c.feedWriter()
	c.endDial()
	c.endFlush()
	delete(c.trunk.streams, c.id)
	c.trunk.noteIdle()
}
