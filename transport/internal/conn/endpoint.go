package conn

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

const (
	defaultPeerTimeout = 15 * time.Second
	minPeerTimeout     = 10 * time.Millisecond

	// A request fails after its tries, each of which waits for one of so many parts of the peer time-out.
	requestTries, timeoutParts = 8, 14
)

// SilenceBefore returns for how long, at least, a peer had been silent when its connection ended with err.
func SilenceBefore(err error, peerTimeout *time.Duration) time.Duration {
	if !errors.Is(err, ErrUnreachable) || errors.Is(err, link.ErrPortClosed) || errors.Is(err, link.ErrPeerRestarted) {
		return 0
	}
	return *cmp.Or(peerTimeout, new(defaultPeerTimeout)) / timeoutParts * requestTries
}

// CheckPeerTimeout returns an error unless d will do as [Config].PeerTimeout.
func CheckPeerTimeout(d *time.Duration) error {
	if d != nil && *d != 0 && *d < minPeerTimeout {
		return fmt.Errorf("PeerTimeout is %v, but must be 0 or at least %v", *d, minPeerTimeout)
	}
	return nil
}

// A Config describes an [Endpoint].
type Config struct {
	PD                   *mr.PD // nil for one of its own
	SendDepth, RecvDepth int
	PeerTimeout          *time.Duration
	Attr                 qp.Attr

	// The memory that the peer's data goes to.
	Store  verbs.RunWriter
	Size   int
	Access mr.Access

	// Rings are told of completions within the queue pair's steps, so there is no CQ.
	Rings qp.Rings
}

// A sink is an [mr.Store] that only takes runs of packets.
type sink struct{ verbs.RunWriter }

func (sink) ReadAt([]byte, int64) (int, error)  { return 0, errors.ErrUnsupported }
func (sink) WriteAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

// An Endpoint is an RC queue pair that the library has made for a connection, and all that it needs.
type Endpoint struct {
	engine.Owner

	PD     *mr.PD
	QP     *qp.QP
	Region *mr.Region
	Attr   qp.Attr // to connect with
	MaxSGE int

	peerTimeout time.Duration
}

// NewEndpoint returns an endpoint whose queue pair is ready for a handshake.
func (d *Device) NewEndpoint(cfg Config) (_ *Endpoint, err error) {
	e := &Endpoint{PD: cfg.PD, Attr: cfg.Attr, peerTimeout: *cmp.Or(cfg.PeerTimeout, new(defaultPeerTimeout))}
	if e.PD == nil {
		e.PD = mr.NewPD(d.Engine)
	}
	if e.Attr.Timeout == nil && e.peerTimeout > 0 {
		// The last of a request's seven retries then leaves after half the peer time-out, which a
		// shorter pause has ended by. The request fails one time-out later, and that plus the wait
		// for a keepalive is still within the whole.
		e.Attr.Timeout = new(e.peerTimeout / timeoutParts)
	}
	if e.Region, err = e.PD.RegisterStore(sink{cfg.Store}, cfg.Size, mr.Config{Access: cfg.Access}); err != nil {
		return nil, err
	}
	q, err := qp.NewRingQP(d.Engine, d.Emit, e.PD, qp.Config{SendDepth: cfg.SendDepth, RecvDepth: cfg.RecvDepth}, cfg.Rings)
	if err != nil {
		_ = e.Region.Deregister()
		return nil, err
	}
	e.QP, e.Owner, e.MaxSGE = q.QP, engine.OwnerOf(q.QP), q.Query().Config.MaxSGE
	return e, nil
}

// Destroy gives everything back to the device. It may be called again.
func (e *Endpoint) Destroy() {
	_ = e.QP.Destroy()
	_ = e.Region.Deregister() // which fails only for a region with windows
}

// KeepAlive sees to it that a dead peer makes the queue pair fail. That takes one place in the send
// queue.
func (e *Endpoint) KeepAlive() {
	if e.peerTimeout > 0 {
		e.Member().KeepAlive(e.peerTimeout)
	}
}

// ErrUnreachable is transport.ErrUnreachable.
var ErrUnreachable = errors.New("peer is unreachable")

// Explain puts an error of a queue pair in a connection's words: it matches [ErrUnreachable] if it
// came of a peer's silence, and a flushed request tells only of its cause.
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
