package stream

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/channel"
)

const (
	// recvDepth leaves room for three more runs of frames while one is being reaped.
	recvDepth = 4 * solicitEvery

	// linger is how often Close checks that the peer is still acknowledging data.
	linger = 5 * time.Second
)

var errStalled = fmt.Errorf("no progress for %v", linger)

// A Conn is one end of a stream, and a [net.Conn]. It is safe for concurrent use,
// and concurrent writes are not interleaved.
//
// Its errors, apart from [io.EOF], are a [*net.OpError] that matches its cause in
// [errors.Is]: [os.ErrDeadlineExceeded], [net.ErrClosed], [ErrProtocol],
// [transport.ErrClosedByPeer] or [transport.ErrUnreachable].
type Conn struct {
	ch      *channel.Channel
	qpConn  *transport.QPConn
	in      receiver
	out     sender
	stopped chan struct{} // closed when serve has returned

	backgroundClose bool

	mu         sync.Mutex
	unregister func()
}

// open builds a stream, and has connect check the peer's hello and bring up the
// queue pair.
func open(dev *transport.Device, cfg Config, connect func(*qp.QP, transport.QPConnConfig) (*transport.QPConn, error)) (_ *Conn, err error) {
	c := &Conn{stopped: make(chan struct{}), backgroundClose: cfg.BackgroundClose}
	c.in.init(cfg)
	c.ch, err = channel.New(dev, channel.Config{
		SendDepth: maxFrames + 1, RecvDepth: recvDepth, PeerTimeout: cfg.PeerTimeout,
		Store: &c.in, Size: c.in.window, Access: mr.LocalWrite | mr.RemoteWrite,
	})
	if err != nil {
		return nil, err
	}
	c.postReceives(recvDepth)
	ours := hello{version: version, ring: c.ch.Region.Remote()}
	if c.qpConn, err = connect(c.ch.QP, transport.QPConnConfig{PrivateData: ours.encode(), Attr: c.ch.Attr(cfg.Attr)}); err != nil {
		c.ch.Destroy()
		return nil, err
	}
	theirs, _ := parseHello(c.qpConn.Info().PrivateData)
	c.start(theirs.ring)
	c.mu.Lock()
	c.unregister, err = dev.OnShutdown(c.shutDownWithDevice)
	c.mu.Unlock()
	if err != nil {
		c.abort()
		return nil, err
	}
	return c, nil
}

func (c *Conn) start(ring mr.Remote) {
	info := c.ch.QP.Query()
	c.out = sender{
		ch: c.ch, ring: ring, window: c.in.window, flushed: make(chan struct{}),
		frame: fullFrame(info.Attr.MTU), maxSGE: info.Config.MaxSGE, needsCredit: &c.in.account.Urgent,
	}
	c.out.init()
	c.out.reaper = time.AfterFunc(time.Hour, c.out.onIdle)
	c.out.reaper.Stop()
	c.ch.KeepAlive()
	go c.serve()
}

// serve handles credit, ends, and the completions that nobody else will. Data
// does not pass through it.
func (c *Conn) serve() {
	defer close(c.stopped)
	c.takeFrames()
	for {
		select {
		case <-c.ch.RecvCQ.Notify():
			c.takeFrames()
		case <-c.ch.SendCQ.Notify():
			c.out.poll()
		case <-c.qpConn.Done():
			c.takeFrames()
			c.out.stop(c.in.fail(c.qpConn.Err()))
			return
		}
	}
}

// takeFrames handles the frames that have arrived, and posts their receives again.
func (c *Conn) takeFrames() {
	c.ch.RecvCQ.ArmSolicited()
	var frames [solicitEvery]qp.Completion
	for n := len(frames); n == len(frames); {
		n, _ = c.ch.RecvCQ.Poll(frames[:]) // a queue ends only after its connection
		for i := range frames[:n] {
			if frames[i].Err != nil {
				return
			}
			if err := c.takeFrame(&frames[i]); err != nil {
				c.ch.QP.Fail(c.in.fail(err))
				return
			}
		}
		c.postReceives(n)
	}
}

func (c *Conn) takeFrame(frame *qp.Completion) error {
	if credit := frame.Imm &^ endFlag; credit > 0 {
		if err := c.out.credit(credit); err != nil {
			return err
		}
	}
	return c.in.complete(frame)
}

func (c *Conn) postReceives(n int) {
	var empty [recvDepth]qp.RecvWR
	// There is always room, and a queue pair that is gone needs no receives.
	_, _ = c.ch.QP.PostRecv(empty[:n]...)
}

// Read reads what has arrived, and waits if there is nothing. After all the data it
// returns [io.EOF] if the peer closed its side, or else why the connection ended.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.in.read(p)
	if n > 0 {
		c.out.consumed(n)
	}
	if err == nil || err == io.EOF { //nolint:errorlint // only the receiver's own EOF is one
		return n, err
	}
	return n, c.wrap("read", err)
}

// Write copies p and returns without waiting for it to be acknowledged. It waits
// only while the peer has no room.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.out.write(p)
	return n, c.wrap("write", err)
}

// CloseWrite ends this direction: the peer reads [io.EOF] after what was written.
// It does not wait, and reading goes on.
func (c *Conn) CloseWrite() error {
	if c.out.closed.Load() {
		return c.wrap("close", net.ErrClosed)
	}
	return c.wrap("close", c.out.end())
}

// Close ends waiting calls at once, waits for the peer to acknowledge what was
// written, and disconnects. The peer's program need not be reading, unless its
// device is at its limit of unread data. Close gives up after 5 s without progress. If data is left, the error matches
// [transport.ErrUndelivered], and the peer reads an error instead of [io.EOF].
//
// With [Config.BackgroundClose] it returns at once, and the rest goes on unseen.
func (c *Conn) Close() error {
	switch first := c.refuseCalls(); {
	case !c.backgroundClose:
		return c.finish(first, c.linger())
	case !first:
		return c.wrap("close", net.ErrClosed)
	}
	go func() { _ = c.finish(true, c.linger()) }()
	return nil
}

// linger waits while what was written is getting through. The window bounds the
// number of frames, and so the wait.
func (c *Conn) linger() error {
	tick := time.NewTicker(linger)
	defer tick.Stop()
	for {
		left := c.out.undelivered()
		select {
		case <-c.out.flushed:
			return nil
		case <-tick.C:
			if c.out.undelivered() == left {
				return errStalled
			}
		}
	}
}

// Shutdown is [Conn.Close] with the patience of ctx. It also waits for the peer to
// confirm the disconnection.
func (c *Conn) Shutdown(ctx context.Context) error {
	first := c.refuseCalls()
	var cause error
	select {
	case <-c.out.flushed:
	case <-ctx.Done():
		cause = ctx.Err()
	}
	err := c.finish(first, cause)
	_ = c.qpConn.Disconnect(ctx) // a missing confirmation loses nothing
	return err
}

func (c *Conn) shutDownWithDevice(ctx context.Context) error {
	_ = c.Shutdown(ctx) // which says nothing of the data if the owner is closing it too
	return c.undelivered(ctx.Err())
}

// refuseCalls begins to close, and reports whether it is the first to.
func (c *Conn) refuseCalls() (first bool) {
	c.in.close()
	first = c.out.close()
	_ = c.out.end() // what matters is whether data is left
	return first
}

// finish completes a close, which has run out of patience if there is a cause.
func (c *Conn) finish(first bool, cause error) error {
	c.abort()
	if !first {
		return c.wrap("close", net.ErrClosed)
	}
	return c.undelivered(cause)
}

// undelivered reports the data that a closed stream has left, because of cause or
// else of whatever ended the connection.
func (c *Conn) undelivered(cause error) error {
	if n := c.out.undelivered(); n > 0 {
		return c.wrap("close", fmt.Errorf("%w (the last %d bytes): %w", transport.ErrUndelivered, n, cmp.Or(cause, c.qpConn.Err())))
	}
	return nil
}

// abort disconnects, and frees everything.
func (c *Conn) abort() {
	c.in.close()
	_ = c.qpConn.Close()
	<-c.stopped
	c.ch.Destroy()
	c.in.discard()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unregister != nil {
		c.unregister()
	}
}

// LocalAddr returns this end's [transport.Addr].
func (c *Conn) LocalAddr() net.Addr { return c.qpConn.Info().Local }

// RemoteAddr returns the peer's [transport.Addr].
func (c *Conn) RemoteAddr() net.Addr { return c.qpConn.Info().Remote }

// SetDeadline sets both deadlines, as [net.Conn] describes.
func (c *Conn) SetDeadline(t time.Time) error {
	return cmp.Or(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

// SetReadDeadline sets when Read gives up. The stream stays usable.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.wrap("set", c.in.setDeadline(t)) }

// SetWriteDeadline sets when Write gives up. The stream stays usable, and the
// bytes that Write counted are sent.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.wrap("set", c.out.setDeadline(t)) }

// Stats returns the connection's counters and its view of the path.
func (c *Conn) Stats() qp.Stats { return c.ch.QP.Stats() }

func (c *Conn) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return opError(op, c.LocalAddr(), c.RemoteAddr(), err)
}
