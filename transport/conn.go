package transport

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
)

const (
	defaultMaxMessage    = qp.MaxCancelCopy
	defaultConnSendDepth = 128
	defaultConnRecvDepth = 64
	minConnSendDepth     = 3 // ReadRecord posts three READs at once
)

// A ConnConfig holds the settings of one end of a [Conn].
type ConnConfig struct {
	amendment // which also allows only keyed literals

	// MaxMessage is the length of the longest message to send or receive; default 1 MiB. Give both
	// ends the same value, since a message that is too long for its receiver ends the connection.
	// It does not limit READs and WRITEs.
	MaxMessage int

	// RecvDepth is how many messages and immediates (see [Conn.WriteImm]) may wait for [Conn.Recv]
	// before the sender is held up; default 64. Only the messages that do wait take memory. If
	// RecvDepth is left at its default, the device's [Limits].UnreadMemory also applies.
	RecvDepth int

	// SendDepth is how many operations may be under way, and so the most in one
	// [Conn.Do]; default 128, and at least 3.
	SendDepth int

	// PeerTimeout is the longest that a dead peer goes unnoticed, even on an idle connection;
	// default 15 s. The connection survives a silence of less than half that time. With 0 no
	// keepalives are sent, so only an operation, or another connection, can find the peer dead.
	PeerTimeout *time.Duration

	// PD is the protection domain, all of whose regions the peer may use if it has
	// their keys. The default is a new one for each connection.
	PD *mr.PD

	// PrivateData is for the peer, as in [QPConnConfig].
	PrivateData []byte

	// Attr is for the queue pair, as in [QPConnConfig]. A Timeout there overrides the one that is
	// derived from PeerTimeout.
	Attr qp.Attr
}

func (cfg ConnConfig) withDefaults() (ConnConfig, error) {
	cfg.MaxMessage = cmp.Or(cfg.MaxMessage, defaultMaxMessage)
	cfg.RecvDepth = cmp.Or(cfg.RecvDepth, defaultConnRecvDepth)
	cfg.SendDepth = cmp.Or(cfg.SendDepth, defaultConnSendDepth)
	switch {
	case cfg.MaxMessage < 0 || int64(cfg.MaxMessage) > qp.MaxMessage:
		return cfg, fmt.Errorf("MaxMessage is %d, outside 1 to %d", cfg.MaxMessage, int64(qp.MaxMessage))
	case cfg.RecvDepth < 0 || cfg.RecvDepth > math.MaxInt/cfg.MaxMessage:
		return cfg, fmt.Errorf("RecvDepth is %d, outside 1 to %d", cfg.RecvDepth, math.MaxInt/cfg.MaxMessage)
	case cfg.SendDepth < minConnSendDepth:
		return cfg, fmt.Errorf("SendDepth is %d, but must be at least %d", cfg.SendDepth, minConnSendDepth)
	}
	return cfg, conn.CheckPeerTimeout(cfg.PeerTimeout)
}

// A Conn is a reliable connection for messages and one-sided operations on plain slices. It adds no
// framing, so its peer can be any RDMA program.
//
// It is safe for concurrent use, and the operations of several goroutines are pipelined. An
// operation returns when the peer has acknowledged it. Once it has returned, with or without an
// error, the engine no longer touches its slice.
//
// If its context ends, an operation returns at once and the connection stays usable. A request that
// has not started is withdrawn, and a request that has started finishes in the background. The
// exception is a SEND or WRITE of more than [qp.MaxCancelCopy] bytes that has started, whose
// cancellation ends the connection.
//
// An operation that fails may have taken effect at the peer only if its error holds a [*qp.Error]
// with Sent set. With [errors.Is] the error matches its cause: [ErrClosedByPeer], [ErrUnreachable],
// [net.ErrClosed], the context's error, or a status such as [qp.RemoteAccessError], which also ends
// the connection.
//
// A Conn must be closed even after it has ended.
type Conn struct {
	dev      *Device
	cfg      ConnConfig
	end      *conn.Endpoint
	qpConn   *QPConn
	shutdown conn.Hook

	messages messages
	recvTurn chan struct{} // full while a Recv is at work

	closed   atomic.Bool // Close has been called
	detached atomic.Bool // and has left calls to finish in the background
	released sync.Once
	result   error // of closing; may be read after released

	mu      sync.Mutex
	flushed chan struct{} // made when closing begins, and closed once calls is 0
	calls   int           // under way, including cancelled ones that are still finishing
	sends   int           // those of them that send data to the peer
	lost    bool          // such a call has failed in the background, or while closing waited for it
	exposed map[*Exposure]struct{}
}

// Info returns the two addresses, the peer's private data and what was agreed.
func (c *Conn) Info() ConnInfo { return c.qpConn.Info() }

// Stats returns the connection's counters and its view of the path.
func (c *Conn) Stats() qp.Stats { return c.end.QP.Stats() }

// Done returns a channel that is closed once the connection has ended, for any
// reason. Messages may still be waiting for [Conn.Recv].
func (c *Conn) Done() <-chan struct{} { return c.qpConn.ended.Done() }

// Err returns nil until Done is closed, and then the reason why the connection ended. By the time
// any call returns an error that has ended the connection, Done is closed.
func (c *Conn) Err() error { return conn.Explain(context.Cause(c.qpConn.ended)) }

// opError returns the error of an operation. If the queue pair has failed, it first makes Err and
// Done report the failure, which they would otherwise do only a moment later.
func (c *Conn) opError(operation string, err error) error {
	if err == nil {
		return nil
	}
	if cause := c.end.QP.Err(); cause != nil {
		c.qpConn.end(cause)
	}
	return fmt.Errorf("transport: %s: %w", operation, conn.Explain(err))
}
