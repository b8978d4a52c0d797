package stream

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/channel"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// ErrProtocol means that the peer does not speak the stream protocol, or has violated it.
var ErrProtocol = framing.ErrProtocol

// A Conn is one end of a stream, and a [net.Conn]. It is safe for concurrent use,
// and concurrent writes are not interleaved.
//
// Its errors, apart from [io.EOF], are a [*net.OpError] that matches its cause in
// [errors.Is]: [os.ErrDeadlineExceeded], [net.ErrClosed], [ErrProtocol],
// [transport.ErrClosedByPeer] or [transport.ErrUnreachable].
type Conn struct {
	stream          *trunk.Stream
	reads, writes   *pipe.Gate
	backgroundClose bool
	released        func()

	mu         sync.Mutex
	unregister func()
}

// newConn takes over s. It calls released, perhaps more than once, when s has been released. It
// fails if the device is shutting down.
func newConn(dev *transport.Device, cfg Config, s *trunk.Stream, released func()) (_ *Conn, err error) {
	c := &Conn{stream: s, released: released, backgroundClose: cfg.BackgroundClose}
	c.reads, c.writes = s.Gates()
	c.mu.Lock()
	c.unregister, err = dev.OnShutdown(c.shutDownWithDevice)
	c.mu.Unlock()
	if err != nil {
		c.abort()
		return nil, err
	}
	return c, nil
}

// Read reads what has arrived, and waits if there is nothing. After all the data it
// returns [io.EOF] if the peer closed its side, or else why the connection ended.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.stream.Read(p)
	if err == nil || err == io.EOF { //nolint:errorlint // only the receiver's own EOF is one
		return n, err
	}
	return n, c.wrap("read", err)
}

// Write copies p and returns without waiting for it to be acknowledged. It waits
// only while the peer has no room.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.stream.Write(p)
	return n, c.wrap("write", err)
}

// TLS returns the peer's verified identity, as [transport.ConnInfo] has it. It returns nil if the
// device does not encrypt.
func (c *Conn) TLS() *tls.ConnectionState { return c.stream.TLS() }

// CloseWrite ends this direction: the peer reads [io.EOF] after what was written.
// It does not wait, and reading goes on.
func (c *Conn) CloseWrite() error {
	if c.writes.IsClosed() {
		return c.wrap("close", net.ErrClosed)
	}
	return c.wrap("close", c.stream.CloseWrite())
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
	cancels := c.reads.IsCancelling() || c.writes.IsCancelling()
	flushed, first := c.refuseCalls()
	if !first {
		if !c.backgroundClose {
			channel.LingerBriefly(flushed, c.stream.Progress) // its caller may be about to exit
		}
		return c.wrap("close", net.ErrClosed)
	}
	if c.backgroundClose {
		go c.deliver(flushed) //nolint:errcheck // nobody is left to tell
		return nil
	}
	if !channel.LingerBriefly(flushed, c.stream.Progress) {
		if err := c.undelivered(channel.ErrUnderWay); err == nil || cancels {
			go c.deliver(flushed) //nolint:errcheck // nobody is left to tell
			return err
		}
	}
	return c.deliver(flushed)
}

// deliver completes a Close.
func (c *Conn) deliver(flushed <-chan struct{}) error {
	if !channel.Linger(flushed, c.stream.Progress) {
		return c.finish(true, channel.ErrStalled)
	}
	return c.finish(true, nil)
}

// Shutdown is like [Conn.Close], but waits for as long as ctx allows.
func (c *Conn) Shutdown(ctx context.Context) error {
	flushed, first := c.refuseCalls()
	var cause error
	select {
	case <-flushed:
	case <-ctx.Done():
		cause = ctx.Err()
	}
	return c.finish(first, cause)
}

func (c *Conn) shutDownWithDevice(ctx context.Context) error {
	_ = c.Shutdown(ctx) // its error misses lost data if the owner is closing c too
	return c.undelivered(ctx.Err())
}

// refuseCalls begins to close the stream, and reports whether this is the first call to do so.
func (c *Conn) refuseCalls() (flushed <-chan struct{}, first bool) {
	c.reads.Close()
	first = c.writes.Close()
	return c.stream.Flush(), first
}

// finish completes a close. If the close gave up waiting, cause says why.
func (c *Conn) finish(first bool, cause error) error {
	c.abort()
	if !first {
		return c.wrap("close", net.ErrClosed)
	}
	return c.undelivered(cause)
}

// undelivered returns an error if the closed stream has left data undelivered. The error wraps
// cause or, if cause is nil, the reason why the connection ended.
func (c *Conn) undelivered(cause error) error {
	if n, ended := c.stream.Undelivered(); n > 0 {
		return c.wrap("close", fmt.Errorf("%w (the last %d bytes): %w", transport.ErrUndelivered, n, cmp.Or(cause, ended)))
	}
	return nil
}

// abort disconnects, and frees everything.
func (c *Conn) abort() {
	c.reads.Close()
	c.stream.Release()
	c.released()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unregister != nil {
		c.unregister()
	}
}

// LocalAddr returns this end's [transport.Addr].
func (c *Conn) LocalAddr() net.Addr {
	local, _ := c.stream.Addrs()
	return local
}

// RemoteAddr returns the peer's [transport.Addr].
func (c *Conn) RemoteAddr() net.Addr {
	_, remote := c.stream.Addrs()
	return remote
}

// SetDeadline sets both deadlines, as [net.Conn] describes.
func (c *Conn) SetDeadline(t time.Time) error {
	return cmp.Or(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

// SetReadDeadline sets when Read gives up. The stream stays usable.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.wrap("set", c.reads.SetDeadline(t)) }

// SetWriteDeadline sets when Write gives up. The stream stays usable, and the
// bytes that Write counted are sent.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.wrap("set", c.writes.SetDeadline(t)) }

// Stats returns the counters of the queue pairs that carry the stream, which other streams
// may share, and their view of the path.
func (c *Conn) Stats() qp.Stats { return c.stream.Stats() }

func (c *Conn) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return opError(op, c.LocalAddr(), c.RemoteAddr(), err)
}
