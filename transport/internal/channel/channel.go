// Package channel builds what a transport.Conn and a stream both stand on: an RC
// queue pair with its queues, its receive memory and its keepalive.
package channel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/keepalive"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

const (
	defaultPeerTimeout = 15 * time.Second
	minPeerTimeout     = 10 * time.Millisecond
)

// ErrUnreachable is transport.ErrUnreachable.
var ErrUnreachable = errors.New("peer is unreachable")

// Explain puts err in a connection's terms: it matches ErrUnreachable if it came of
// a peer's silence, and a flushed request tells only of its cause.
func Explain(err error) error {
	//nolint:errorlint // one that is wrapped is already part of a text
	if failed, ok := err.(*qp.Error); ok && failed.Status == qp.Flushed && failed.Cause != nil {
		err = flushedError{failed}
	}
	if errors.Is(err, qp.RetryExceeded) {
		return fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	return err
}

// A flushedError leaves out WR_FLUSH_ERR, which makes a clean close read like a fault.
type flushedError struct{ failed *qp.Error }

func (e flushedError) Error() string { return e.failed.Cause.Error() }
func (e flushedError) Unwrap() error { return e.failed }

// CheckPeerTimeout returns an error unless d will do as Config.PeerTimeout.
func CheckPeerTimeout(d *time.Duration) error {
	if d != nil && *d != 0 && *d < minPeerTimeout {
		return fmt.Errorf("PeerTimeout is %v, but must be 0 or at least %v", *d, minPeerTimeout)
	}
	return nil
}

// A Device is the part of a transport.Device that makes verbs objects.
type Device interface {
	NewPD() *mr.PD
	NewCQ(size int) (*qp.CQ, error)
	NewQP(pd *mr.PD, cfg qp.Config) (*qp.QP, error)
}

// A Config sizes a Channel.
type Config struct {
	PD                   *mr.PD // nil for one of its own
	SendDepth, RecvDepth int
	PeerTimeout          *time.Duration

	// The receive memory, if any.
	Store  mr.Store
	Size   int
	Access mr.Access
}

// A Channel is a queue pair and all that it needs.
type Channel struct {
	PD             *mr.PD
	SendCQ, RecvCQ *qp.CQ
	QP             *qp.QP
	Region         *mr.Region

	peerTimeout time.Duration

	keepalive atomic.Pointer[keepalive.Watch]
}

// New returns a channel whose queue pair is in INIT.
func New(dev Device, cfg Config) (*Channel, error) {
	c := &Channel{PD: cfg.PD, peerTimeout: *cmp.Or(cfg.PeerTimeout, new(defaultPeerTimeout))}
	if c.PD == nil {
		c.PD = dev.NewPD()
	}
	if err := c.build(dev, cfg); err != nil {
		c.Destroy()
		return nil, err
	}
	return c, nil
}

func (c *Channel) build(dev Device, cfg Config) (err error) {
	if cfg.Store != nil {
		if c.Region, err = c.PD.RegisterStore(cfg.Store, cfg.Size, mr.Config{Access: cfg.Access}); err != nil {
			return err
		}
	}
	if c.SendCQ, err = dev.NewCQ(cfg.SendDepth); err != nil {
		return err
	}
	if c.RecvCQ, err = dev.NewCQ(cfg.RecvDepth); err != nil {
		return err
	}
	c.QP, err = dev.NewQP(c.PD, qp.Config{SendCQ: c.SendCQ, RecvCQ: c.RecvCQ, SendDepth: cfg.SendDepth, RecvDepth: cfg.RecvDepth})
	if err != nil {
		return err
	}
	return c.QP.Modify(qp.Init, qp.Attr{})
}

// Attr completes attr so that the last of a request's seven retries leaves after half the
// peer time-out, which a shorter pause has ended by. The request fails one time-out later,
// and that plus the wait for a keepalive is still within the whole.
func (c *Channel) Attr(attr qp.Attr) qp.Attr {
	if attr.Timeout == nil && c.peerTimeout > 0 {
		attr.Timeout = new(c.peerTimeout / 14)
	}
	return attr
}

// Ping returns when the peer has all that was posted before. An empty WRITE
// names no memory and takes no receive, so the peer's program sees nothing of it.
func (c *Channel) Ping(ctx context.Context) error { return c.QP.Do(ctx, qp.SendWR{Op: qp.Write}) }

// KeepAlive sees to it that a dead peer makes the queue pair fail, which belongs to eng. That
// takes one place in the send queue.
func (c *Channel) KeepAlive(eng *engine.Engine) {
	if c.peerTimeout > 0 {
		c.keepalive.Store(eng.Keepalive.Watch(engine.OwnerOf(c.QP), c.peerTimeout))
	}
}

// Destroy gives everything back to the device. Completions stay readable.
func (c *Channel) Destroy() {
	if watch := c.keepalive.Swap(nil); watch != nil {
		watch.Stop()
	}

	// In this order nothing is busy, which is the only way for these to fail.
	if c.QP != nil {
		_ = c.QP.Destroy()
	}
	for _, cq := range []*qp.CQ{c.SendCQ, c.RecvCQ} {
		if cq != nil {
			_ = cq.Destroy()
		}
	}
	if c.Region != nil {
		_ = c.Region.Deregister()
	}
}
