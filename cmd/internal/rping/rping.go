// Package rping implements both ends of rping, the test program of Linux's librdmacm (the "stock tool").
//
// The ends connect their queue pairs, which are RDMA's endpoints, through the connection manager, without
// TCP. In each ping the client sends a descriptor of a buffer, which is its address, key and length. The
// server fetches a text from that buffer with an RDMA READ. The client then sends the descriptor of a second
// buffer, and the server puts the text there with an RDMA WRITE.
package rping

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/cmd/internal/stall"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// DefaultPort is the stock tool's service port, which is a port of the connection manager and not of UDP.
const DefaultPort = 7174

// MaxSize bounds what a client can make a server allocate. The stock tool stops
// just short of 64 KiB.
const MaxSize = 1 << 20

// A Config holds the options. A server takes the size and count from its client.
type Config struct {
	Size     int
	Count    int // 0 for no end
	Validate bool
	OnPing   func(text []byte) // if set, is called with each text, without its NUL

	Timeout time.Duration // how long a peer may stay silent; default [handshake.Timeout]
}

// A Result says what was done. It is valid even when it is returned with an error.
type Result struct {
	Conn    transport.ConnInfo
	Pings   int
	Elapsed time.Duration
}

// text returns the data of ping n.
func text(n, size int) []byte {
	const first, letters = 'A', 'z' - 'A' + 1
	b := fmt.Appendf(make([]byte, 0, size), "rdma-ping-%d: ", n)
	for i := n % letters; len(b) < size; i++ {
		b = append(b, byte(first+i%letters))
	}
	b[size-1] = 0
	return b[:size]
}

// An end is what the two roles share. Its queue pair lasts until the device closes.
type end struct {
	Config
	pd      *mr.PD
	cq      *qp.CQ
	qp      *qp.QP
	recvBuf [mr.RemoteLen]byte
}

// connConfig allows one outstanding READ in each direction, as the stock tool does.
var connConfig = transport.QPConnConfig{Attr: qp.Attr{InitiatorDepth: new(1), ResponderDepth: new(1)}}

func newEnd(dev *transport.Device, cfg Config) (e *end, err error) {
	cfg.Timeout = cmp.Or(cfg.Timeout, handshake.Timeout)
	e = &end{Config: cfg, pd: dev.NewPD()}
	if e.cq, err = dev.NewCQ(1); err != nil {
		return nil, err
	}
	if e.qp, err = dev.NewQP(e.pd, qp.Config{RecvCQ: e.cq}); err != nil {
		return nil, err
	}
	if err := e.qp.Modify(qp.Init, qp.Attr{}); err != nil {
		return nil, err
	}
	return e, e.postReceive()
}

func (e *end) destroy() {
	_, _ = e.qp.Destroy(), e.cq.Destroy() // these fail only if the objects are gone already
}

func (e *end) postReceive() error {
	_, err := e.qp.PostRecv(qp.RecvWR{SGL: []mr.Span{mr.Bytes(e.recvBuf[:])}})
	return err
}

// receive waits for a message. Every message has the form of a descriptor, even the server's, which only tell
// the client to go on.
func (e *end) receive(ctx context.Context) (r mr.Remote, err error) {
	var c [1]qp.Completion
	if _, err := e.cq.Wait(ctx, c[:]); err != nil || c[0].Err != nil {
		return r, cmp.Or(err, c[0].Err)
	}
	if c[0].Op != qp.CompletedRecv || r.UnmarshalBinary(e.recvBuf[:c[0].Len]) != nil {
		return r, fmt.Errorf("the peer is no rping: it sent a message of %d bytes", c[0].Len)
	}
	return r, e.postReceive()
}

func (e *end) send(ctx context.Context, r mr.Remote) error {
	message, err := r.MarshalBinary()
	if err != nil {
		return err
	}
	return e.do(ctx, qp.Send, message, mr.Remote{})
}

func (e *end) do(ctx context.Context, op qp.Opcode, local []byte, remote mr.Remote) error {
	return e.qp.Do(ctx, qp.SendWR{Op: op, SGL: []mr.Span{mr.Bytes(local)}, Remote: remote})
}

func (e *end) show(data []byte) {
	if e.OnPing != nil {
		visible, _, _ := bytes.Cut(data, []byte{0})
		e.OnPing(visible)
	}
}

// repeat pings until it has done count pings or something fails. A count of 0 sets no limit.
func (e *end) repeat(ctx context.Context, qpConn *transport.QPConn, count int, ping func(context.Context, *int) error) (Result, error) {
	defer qpConn.Close()
	ctx, stop := stall.Watch(ctx, e.Timeout, func() qp.Counters { return e.qp.Stats().Counters })
	defer stop()
	r, start := Result{Conn: qpConn.Info()}, time.Now()
	var err error
	for err == nil && (count == 0 || r.Pings < count) {
		err = ping(ctx, &r.Pings)
	}
	if r.Elapsed = time.Since(start); err != nil {
		return r, fmt.Errorf("after %d pings: %w", r.Pings, stall.Cause(ctx, err))
	}
	return r, nil
}

var errMismatch = errors.New("data mismatch")
