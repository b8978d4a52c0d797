package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
)

// This file is how a Conn keeps count of its calls, and ends without losing their data.

// ErrUndelivered means that a connection was closed before the peer had acknowledged all that was
// sent, or before an operation of the peer was over. Any part of the unfinished operations may have
// taken effect.
var ErrUndelivered = conn.ErrUndelivered

var (
	errConnClosed = &qp.Error{Status: qp.Flushed, Cause: net.ErrClosed}
	errUnderWay   = undelivered(conn.ErrUnderWay)
)

func undelivered(cause error) error {
	return fmt.Errorf("transport: close: %w: %w", ErrUndelivered, conn.Explain(cause))
}

// begin counts a call as under way, or fails if the connection is closing. Only a call that sends
// data to the peer can leave any undelivered.
func (c *Conn) begin(sends bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flushed != nil {
		return errConnClosed
	}
	if c.calls++; sends {
		c.sends++
	}
	return nil
}

// finish ends a call that begin has counted.
func (c *Conn) finish(sends bool, err error) {
	failed, posted := errors.AsType[*qp.Error](err)
	cancelled := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
	if posted && sends && failed.Sent && (cancelled || errors.Is(err, engine.ErrDetached)) {
		go func() { c.leave(true, c.end.Flush(context.Background()) != nil, true) }() // its requests go on
		return
	}
	c.leave(sends, posted && sends && !cancelled, false)
}

func (c *Conn) leave(sends, failed, unseen bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	closing := c.flushed != nil
	c.lost = c.lost || failed && (unseen || closing)
	if c.calls--; sends {
		c.sends--
	}
	if c.calls == 0 && closing {
		close(c.flushed)
	}
}

// Shutdown closes the connection gracefully. It refuses new operations, and waits for
// those under way, cancelled ones included, and then for any that the peer has begun.
// Then it disconnects, and waits for the peer to confirm. If ctx or the connection ends
// before all is delivered, the error matches [ErrUndelivered]. Either way the connection
// is closed and its exposed memory revoked. Messages that had arrived can still be received.
func (c *Conn) Shutdown(ctx context.Context) error {
	gaveUp := conn.Await(ctx, closer{c}.Flush())
	err := c.release(gaveUp, conn.FinishServing(ctx, c.end, true))
	_ = c.qpConn.Disconnect(ctx) // a missing confirmation loses nothing
	return err
}

// Close refuses new operations, waits for those under way for as long as they make progress, and
// disconnects. It discards unread messages and revokes exposed memory, and waits neither for the
// peer's operations nor for the peer to confirm. Later calls return the same result.
//
// If the peer takes nothing for a few round trips, or at least 100 ms, Close ends the calls that are
// left and returns an error that matches [ErrUndelivered]. What they have posted is still under
// way, and their errors have Sent set. The device delivers it from a copy, unless the connection
// fails or the peer takes nothing for two minutes, and [Device.Shutdown] waits for that.
func (c *Conn) Close() error {
	c.closed.Store(true)
	defer c.discardMessages()
	if c.detached.Load() {
		return errUnderWay
	}
	return conn.Close(closer{c}, c.detach)
}

// detach ends the calls that wait for a silent peer. Those that send data go on in the background.
func (c *Conn) detach() (bool, error) {
	c.mu.Lock()
	sends := c.sends
	c.mu.Unlock()
	if sends == 0 {
		return false, c.qpConn.Close()
	}
	c.qpConn.end(errDisconnected)
	c.end.Detach()
	c.revokeAll()
	c.detached.Store(true)
	return true, errUnderWay
}

// release disconnects and frees everything. If set, gaveUp is why the calls were not waited for,
// and cutOff is why an operation of the peer was not finished.
func (c *Conn) release(gaveUp, cutOff error) error {
	_ = c.qpConn.Close()
	<-closer{c}.Flush() // closing has ended the calls that were left, so lost is final
	c.released.Do(func() {
		c.end.Destroy()
		c.messages.account.Close()
		c.revokeAll()
		c.dev.conns().Unregister(&c.shutdown)
		if c.lost {
			c.result = undelivered(cmp.Or(gaveUp, c.end.QP.Err()))
		} else if cutOff != nil {
			c.result = undelivered(cutOff)
		}
	})
	return c.result
}

// A closer is a Conn as a [conn.Closer].
type closer struct{ *Conn }

func (c closer) Progress() engine.Progress  { return c.end.Progress() }
func (c closer) Release(gaveUp error) error { return c.release(gaveUp, nil) }

func (c closer) Flush() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flushed == nil {
		c.flushed = make(chan struct{})
		if c.calls == 0 {
			close(c.flushed)
		}
	}
	return c.flushed
}
