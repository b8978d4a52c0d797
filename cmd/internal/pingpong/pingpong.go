// Package pingpong implements both ends of ibv_rc_pingpong and its UC, UD and SRQ siblings. These "stock
// tools" are test programs of Linux's libibverbs, which bounce a message between two queue pairs.
//
// A queue pair is an RDMA endpoint. Its transport is reliable connected (RC), unreliable connected (UC) or
// unreliable datagram (UD). An incoming message fills a receive, which is a buffer that the program has
// posted (queued) in advance. Several queue pairs can take their receives from one shared receive queue
// (SRQ). The device reports each finished send or receive as a completion, in a completion queue (CQ).
package pingpong

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A Type names one of the stock tools.
type Type string

// The types.
const (
	RC  Type = "rc"
	UC  Type = "uc"
	UD  Type = "ud"
	SRQ Type = "srq" // RC, on several queue pairs that share their receives
)

var transports = map[Type]qp.Type{RC: qp.RC, UC: qp.UC, UD: qp.UD, SRQ: qp.RC}

// qkey is the key that ibv_ud_pingpong uses. A UD queue pair accepts only datagrams that carry its key.
const qkey packet.QKey = 0x11111111

// DefaultQueuePairs is how many queue pairs ibv_srq_pingpong uses by default.
const DefaultQueuePairs = 16

// A Config holds the options. They are not exchanged, so both ends need the same.
type Config struct {
	Type  Type
	Size  int
	MTU   int // unused by UD
	Iters int // with SRQ, over all queue pairs together
	Check bool

	QueuePairs int // of an SRQ client; default [DefaultQueuePairs]

	Timeout time.Duration // how long a peer may stay silent; default [handshake.Timeout]
}

// Validate says what is wrong with c, in terms of the command's flags.
func (c Config) Validate() error {
	switch {
	case transports[c.Type] == 0:
		return fmt.Errorf("-t %s is not rc, uc, ud or srq", c.Type)
	case c.Size < 0 || int64(c.Size) > qp.MaxMessage:
		return fmt.Errorf("-s %d is not from 0 to 2 GiB", c.Size)
	case !slices.Contains([]int{256, 512, 1024, 2048, 4096}, c.MTU):
		return fmt.Errorf("-m %d is not 256, 512, 1024, 2048 or 4096", c.MTU)
	case c.QueuePairs < 0 || c.QueuePairs > srqRecords:
		return fmt.Errorf("-q %d is not from 1 to %d", c.QueuePairs, srqRecords)
	case c.Iters < 1:
		return fmt.Errorf("-n %d is less than 1", c.Iters)
	}
	return nil
}

// Fit returns an error if c cannot run on a link whose packets carry at most mtu bytes of payload. Calling it
// before the handshake reports the problem without making a peer fail too.
func (c Config) Fit(mtu int) error {
	switch {
	case c.Type == UD && c.Size > mtu:
		return fmt.Errorf("-s %d does not fit in a datagram: the path MTU is %d; lower it, or use -t rc", c.Size, mtu)
	case c.Type != UD && c.MTU > mtu:
		return fmt.Errorf("-m %d does not fit the link, whose largest path MTU is %d", c.MTU, mtu)
	}
	return nil
}

// A Side is one end of a run. Its queue pairs last until the device closes. It is not safe for concurrent
// use.
type Side struct {
	Local, Remote []qp.Endpoint

	cfg      Config
	dev      *transport.Device
	isClient bool
	cq       *qp.CQ
	receives interface {
		PostRecv(...qp.RecvWR) (int, error)
	}
	lanes   []*lane
	buffers [][]byte // indexed by the IDs of receives
	header  int      // the length of what precedes a message in its buffer
}

// A lane is a queue pair and its place in the exchange.
type lane struct {
	qp      *qp.QP
	to      *qp.AddressHandle // for UD
	sending bool
	awaited bool     // the client's message has yet to be answered
	held    []uint64 // the server's buffers that are being echoed, or wait to be
}

func newSide(dev *transport.Device, cfg Config, isClient bool) (s *Side, records int) {
	cfg.Timeout = cmp.Or(cfg.Timeout, handshake.Timeout)
	s, records = &Side{cfg: cfg, dev: dev, isClient: isClient}, 1
	switch cfg.Type {
	case SRQ:
		records = srqRecords
	case UD:
		s.header = qp.GRHLen
	}
	return s, records
}

// Client exchanges addresses with the server at the other end of conn, and connects the queue pairs. The
// caller closes conn.
func Client(ctx context.Context, dev *transport.Device, conn *handshake.Conn, cfg Config) (*Side, error) {
	s, records := newSide(dev, cfg, true)
	source := dev.Addr()
	if source.Addr().IsUnspecified() {
		source = netip.AddrPortFrom(conn.LocalIP(), source.Port())
	}
	err := s.build(source, min(records, cmp.Or(cfg.QueuePairs, DefaultQueuePairs)))
	if err != nil {
		return nil, err
	}
	if err = writeEndpoints(ctx, conn, s.Local, records); err == nil {
		s.Remote, err = readEndpoints(ctx, conn, records, s.cfg.Timeout)
	}
	if errors.Is(err, handshake.ErrHungUp) {
		err = fmt.Errorf("%w; it could not connect to %v, and its own output may say why. A stock server needs -g with the index "+
			"of its RoCE v2 GID of that IP version, which ibv_devinfo -v shows; on rxe that is 1 for IPv4", err, source.Addr())
	}
	if err != nil {
		return nil, fmt.Errorf("handshake: %w", err)
	}
	n := min(len(s.Local), len(s.Remote))
	s.Local, s.Remote, s.lanes = s.Local[:n], s.Remote[:n], s.lanes[:n]
	if err := s.connect(); err != nil {
		return nil, err
	}
	return s, conn.Write(ctx, []byte(done))
}

// Server exchanges addresses with the client at the other end of conn, and connects the queue pairs. The
// caller closes conn.
func Server(ctx context.Context, dev *transport.Device, conn *handshake.Conn, cfg Config) (_ *Side, err error) {
	s, records := newSide(dev, cfg, false)
	if s.Remote, err = readEndpoints(ctx, conn, records, s.cfg.Timeout); err != nil {
		return nil, fmt.Errorf("handshake: %w", err)
	}
	route, err := handshake.Route(dev, conn.LocalIP(), conn.RemoteIP(), s.Remote[0].Addr.Addr())
	if err != nil {
		return nil, err
	}
	if err := s.build(route.Source, len(s.Remote)); err != nil {
		return nil, err
	}
	if err := s.connect(); err != nil {
		return nil, err
	}
	last := make([]byte, len(done))
	if err = writeEndpoints(ctx, conn, s.Local, records); err == nil {
		err = conn.Read(ctx, last, s.cfg.Timeout)
	}
	switch {
	case errors.Is(err, handshake.ErrHungUp):
		return nil, fmt.Errorf("handshake: %w; its own output may say why, and both ends need the same -t, -s and -m", err)
	case err != nil:
		return nil, fmt.Errorf("handshake: %w", err)
	case string(last) != done:
		return nil, fmt.Errorf("handshake: the peer ended with %q; do both ends have the same -t?", last)
	}
	return s, nil
}

// build makes n queue pairs, and posts their receives.
func (s *Side) build(source netip.AddrPort, n int) (err error) {
	// The next message may come while the last is still being echoed.
	const receivesPerQP = 2
	if s.cq, err = s.dev.NewCQ((receivesPerQP + 1) * n); err != nil {
		return err
	}
	pd := s.dev.NewPD()
	cfg := qp.Config{Type: transports[s.cfg.Type], SendCQ: s.cq, SendDepth: 1, RecvDepth: receivesPerQP, SignalAll: true}
	if s.cfg.Type == SRQ {
		if cfg.SRQ, err = s.dev.NewSRQ(pd, qp.SRQConfig{Depth: receivesPerQP * n}); err != nil {
			return err
		}
	}
	for range n {
		q, err := s.dev.NewQP(pd, cfg)
		if err == nil {
			err = q.Modify(qp.Init, qp.Attr{})
		}
		if err != nil {
			return err
		}
		local := q.Endpoint()
		local.Addr = source
		s.Local, s.lanes, s.receives = append(s.Local, local), append(s.lanes, &lane{qp: q}), q
	}
	if cfg.SRQ != nil {
		s.receives = cfg.SRQ
	}
	for id := range uint64(receivesPerQP * n) {
		s.buffers = append(s.buffers, make([]byte, s.header+s.cfg.Size))
		if err := s.postReceive(id); err != nil {
			return err
		}
	}
	return nil
}

func (s *Side) connect() error {
	source := s.Local[0].Addr.Addr()
	if s.cfg.Type == UD {
		return s.connectUD(s.lanes[0], source, s.Remote[0])
	}
	for i, l := range s.lanes {
		if err := l.qp.Connect(s.Remote[i], qp.Attr{Source: source, MTU: s.cfg.MTU}); err != nil {
			return err
		}
	}
	return nil
}

func (s *Side) connectUD(l *lane, source netip.Addr, peer qp.Endpoint) (err error) {
	if err := l.qp.Connect(qp.Endpoint{}, qp.Attr{QKey: new(qkey)}); err != nil {
		return err
	}
	if l.to, err = l.qp.NewAddressHandle(qp.Destination{Addr: peer.Addr, QPN: peer.QPN, Source: source}); err != nil {
		return err
	}
	return s.cfg.Fit(l.to.MTU())
}
