package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/channel"
)

// This file is how a Conn keeps count of its calls, and ends without losing their data.

// ErrUndelivered means that a connection was closed before the peer had acknowledged all that was
// sent, or before an operation of the peer was over. Any part of the unfinished operations may have
// taken effect.
var ErrUndelivered = errors.New("data may not have been delivered")

var (
	errConnClosed = &qp.Error{Status: qp.Flushed, Cause: net.ErrClosed}
	errUnderWay   = undelivered(channel.ErrUnderWay)
)

func undelivered(cause error) error {
	return fmt.Errorf("transport: close: %w: %w", ErrUndelivered, channel.Explain(cause))
}

// begin counts a call as under way, or fails if the connection is closing.
func (c *Conn) begin(pushes bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.drained != nil {
		return errConnClosed
	}
	c.calls++
	if pushes {
		c.pushes++
	}
	return nil
}

// finish ends a call that begin has counted. Only a call that pushes data to the peer can leave any
// undelivered.
func (c *Conn) finish(pushes bool, err error) {
	failed, posted := errors.AsType[*qp.Error](err)
	cancelled := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
	if posted && pushes && failed.Sent && (cancelled || errors.Is(err, engine.ErrDetached)) {
		// The cancelled request goes on in the background. Requests complete in order, so it has
		// been delivered once a later ping has.
		go func() {
			delivered, _ := c.owner.Ping()
			c.leave(true, !delivered, true)
		}()
		return
	}
	c.leave(pushes, posted && pushes && !cancelled, false)
}

func (c *Conn) leave(pushes, failed, unseen bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	closing := c.drained != nil
	c.lost = c.lost || failed && (unseen || closing)
	if pushes {
		c.pushes--
	}
	c.calls--
	if c.calls == 0 && closing {
		close(c.drained)
	}
}

// Shutdown closes the connection gracefully. It refuses new operations, and waits for
// those under way, cancelled ones included, and then for any that the peer has begun.
// Then it disconnects, and waits for the peer to confirm. If ctx or the connection ends
// before all is delivered, the error matches [ErrUndelivered]. Either way the connection
// is closed and its exposed memory revoked. Messages that had arrived can still be received.
func (c *Conn) Shutdown(ctx context.Context) error {
	select {
	case <-c.refuseCalls():
	case <-ctx.Done():
	}
	cutOff := finisher{owner: c.owner, ping: c.ch.Ping}.wait(ctx)
	err := c.end(ctx.Err(), cutOff)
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
	c.discarding.Store(true)
	defer c.emptyInbox()
	drained := c.refuseCalls()
	if c.isDetached() {
		return errUnderWay
	}
	if !channel.LingerBriefly(drained, c.owner.Progress) && c.detach(drained) {
		return errUnderWay
	}
	return c.end(nil, nil)
}

func (c *Conn) isDetached() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.detached
}

// detach leaves the calls that send data to the background, and reports whether there are any.
func (c *Conn) detach(drained <-chan struct{}) bool {
	c.mu.Lock()
	first, detached := !c.detached, c.detached || c.pushes > 0
	c.detached = detached
	c.mu.Unlock()
	if !detached {
		return false
	}
	c.qpConn.noteEnd(errDisconnected)
	c.owner.Detach()
	c.revokeAll()
	if first {
		go func() {
			var gaveUp error
			if !channel.Linger(drained, c.owner.Progress) {
				gaveUp = channel.ErrStalled
			}
			_ = c.end(gaveUp, nil) // only a shutdown can still report it
		}()
	}
	return true
}

// end disconnects and frees everything. If set, gaveUp is why the calls were not waited for, and
// cutOff is why an operation of the peer was not finished.
func (c *Conn) end(gaveUp, cutOff error) error {
	_ = c.qpConn.Close()
	<-c.refuseCalls() // closing has ended the calls that were left
	c.endOnce.Do(func() {
		c.ch.Destroy()
		c.revokeAll()
		c.mu.Lock() // a shutdown of the device can overtake newConn
		defer c.mu.Unlock()
		c.unregister()
		cause := cutOff
		if c.lost {
			cause = cmp.Or(gaveUp, c.ch.QP.Err())
		}
		if cause != nil {
			c.endErr = undelivered(cause)
		}
	})
	return c.endErr
}

func (c *Conn) refuseCalls() (drained <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.drained == nil {
		c.drained = make(chan struct{})
		if c.calls == 0 {
			close(c.drained)
		}
	}
	return c.drained
}
