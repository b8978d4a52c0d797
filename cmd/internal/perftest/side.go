package perftest

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/cmd/internal/stall"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A Side is one end of a test, connected and ready to run. It needs a device to itself, because it takes
// any traffic on the device as a sign that the peer is alive. Its queue pairs last until the device closes.
type Side struct {
	Config        Config        // with the MTU, the outstanding reads and Verify as agreed
	Local, Remote []qp.Endpoint // of each queue pair

	dev      *transport.Device
	channel  channel
	dialled  bool    // this end has dialled, and so writes first in each exchange
	prompted bool    // it has written its part of the next exchange already
	isClient bool    // this end makes the requests; equal to dialled unless the run is reversed
	version  float64 // of the peer
	ownPeer  bool    // the other end is this package, not a stock tool
	timeout  time.Duration
	pageSize int // the smallest buffer that a stock peer expects
	sizes    []int
	group    netip.Addr // the multicast group that this end has joined, if any

	mostOutstanding int             // READs that this end would issue
	interrupted     context.Context // ends an Infinite run
	report          func(Result)

	lanes          []*lane
	sendCQ, recvCQ *qp.CQ
	receiver       *receiver
	done           atomic.Int64 // messages of the current size, for Progress
}

// Dial connects to a server. The port is a TCP port or, with Config.CM or Config.CMRecords, a service port of
// the connection manager.
func Dial(ctx context.Context, dev *transport.Device, host string, port uint16, cfg Config) (*Side, error) {
	s, err := newSide(dev, cfg, true)
	if err != nil {
		return nil, err
	}
	if cfg.overCM() {
		return s.dialCM(ctx, host, port)
	}
	conn, err := handshake.Dial(ctx, dev.Addr().Addr(), host, port)
	if err != nil {
		return nil, err
	}
	return s.open(ctx, &tcpChannel{Conn: conn}, s.connectByHand)
}

// Accept waits for one client. If port is 0, it picks a free port. It calls listening with the port once a
// client can connect.
func Accept(ctx context.Context, dev *transport.Device, port uint16, cfg Config, listening func(port uint16)) (*Side, error) {
	s, err := newSide(dev, cfg, false)
	if err != nil {
		return nil, err
	}
	if cfg.overCM() {
		return s.acceptCM(ctx, port, listening)
	}
	l, err := handshake.Listen(dev.Addr().Addr(), port)
	if err != nil {
		return nil, err
	}
	listening(l.Port())
	conn, err := l.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return s.open(ctx, &tcpChannel{Conn: conn}, s.connectByHand)
}

func newSide(dev *transport.Device, cfg Config, dialled bool) (*Side, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	limits := dev.Info().Limits
	switch {
	case cfg.Depth > limits.QueueDepth:
		return nil, fmt.Errorf("-t %d is above the limit of %d", cfg.Depth, limits.QueueDepth)
	case cfg.Outstanding > limits.ReadDepth:
		return nil, fmt.Errorf("-o %d is above the limit of %d", cfg.Outstanding, limits.ReadDepth)
	case !cfg.Test.isReadOrAtomic():
		cfg.Outstanding = 1
	}
	return &Side{
		Config: cfg, dev: dev, dialled: dialled, isClient: dialled != cfg.Reversed, timeout: handshake.Timeout,
		mostOutstanding: cmp.Or(cfg.Outstanding, limits.ReadDepth),
	}, nil
}

// open takes s from a new channel to connected queue pairs.
func (s *Side) open(ctx context.Context, ch channel, connect func(context.Context) error) (*Side, error) {
	s.channel = ch
	steps := []func(context.Context) error{s.greet, s.agreeOnBuffers, s.agreeOnMTU, s.agreeOnOptions, s.build, connect}
	if err := inOrder(ctx, steps...); err != nil {
		ch.close()
		return nil, fmt.Errorf("handshake: %w", err)
	}
	return s, nil
}

// inOrder takes steps until one fails.
func inOrder(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// watch returns a context that ends when the peer has gone quiet. It allows for two of the pauses that the
// options ask for, since a stock tool makes one at each end.
func (s *Side) watch(ctx context.Context) (context.Context, context.CancelFunc) {
	return stall.Watch(ctx, s.timeout+2*s.Config.longestPause(), func() qp.Counters { return s.dev.Stats().Counters })
}

// swap trades records of one size. The end that has dialled writes first.
func (s *Side) swap(ctx context.Context, ours []byte) ([]byte, error) {
	ctx, cancel := s.watch(ctx)
	defer cancel()
	theirs := make([]byte, len(ours))
	write := func(ctx context.Context) error { return s.channel.write(ctx, ours) }
	read := func(ctx context.Context) error { return s.channel.read(ctx, theirs) }
	switch {
	case s.prompted:
		s.prompted = false
		return theirs, read(ctx)
	case s.dialled:
		return theirs, inOrder(ctx, write, read)
	}
	return theirs, inOrder(ctx, read, write)
}

// swapValue is swap for a number, or a struct of numbers.
func swapValue[T any](ctx context.Context, s *Side, ours T) (T, error) {
	theirs, err := s.swap(ctx, encode(ours))
	return decode[T](theirs), err
}

// awaitPeer waits until the peer's next record begins. It gives up if RDMA packets stop arriving meanwhile.
func (s *Side) awaitPeer(ctx context.Context) error {
	ctx, cancel := s.watch(ctx)
	defer cancel()
	return s.channel.peek(ctx)
}

// safeOutstanding is how many outstanding READs every NIC allows. A stock tool adopts the number that we
// state, without checking it against its own device.
const safeOutstanding = 16

func (s *Side) greet(ctx context.Context) error {
	theirs, err := s.swap(ctx, []byte(ourVersion))
	if err != nil {
		return err
	}
	if s.version, err = strconv.ParseFloat(cString(theirs), 64); err != nil || s.version < oldestVersion {
		return fmt.Errorf("the peer is not perftest 4.5 or later: it began with %q", cString(theirs))
	}
	if s.ownPeer = string(theirs) == ourVersion; !s.ownPeer {
		s.timeout *= 3 // a stock tool falls silent while it times its clock and works out its peak
		s.Config.Outstanding = cmp.Or(s.Config.Outstanding, min(safeOutstanding, s.mostOutstanding))
	}
	s.Config.Outstanding = cmp.Or(s.Config.Outstanding, s.mostOutstanding)
	return nil
}

func (s *Side) agreeOnBuffers(ctx context.Context) error {
	theirs, err := swapValue[uint32](ctx, s, pageSize)
	if err != nil {
		return err
	}
	if theirs > maxPageSize {
		return fmt.Errorf("the peer claims pages of %d bytes", theirs)
	}
	s.pageSize = max(pageSize, int(theirs))
	_, err = swapValue[uint32](ctx, s, cacheLineSize)
	return err
}

func (s *Side) agreeOnMTU(ctx context.Context) error {
	limit := s.dev.Port().MTU
	// The channel's route gives the MTU only if the device has its address. Otherwise TCP runs on another
	// network than RDMA.
	if local, remote := s.channel.ends(); s.dev.Addr().Addr().IsUnspecified() || s.dev.Addr().Addr() == local {
		if route, err := s.dev.RouteFrom(local, remote); err == nil {
			limit = route.MTU
		}
	}
	ours := cmp.Or(s.Config.MTU, limit)
	if ours > limit {
		return fmt.Errorf("-m %d does not fit the link, whose largest path MTU is %d", ours, limit)
	}
	theirs, err := s.swap(ctx, []byte{'1' + byte(slices.Index(mtus, ours)), 0})
	if err != nil {
		return err
	}
	index := int(theirs[0] - '1')
	if index >= len(mtus) {
		return fmt.Errorf("the peer sent %q where its MTU belongs", theirs)
	}
	s.Config.MTU = min(ours, mtus[index])
	s.sizes = s.Config.sizes(s.Config.MTU)
	return nil
}

func (s *Side) agreeOnOptions(ctx context.Context) error {
	if !s.ownPeer {
		if s.Config.Verify || s.Config.Unanswered {
			return fmt.Errorf("--verify needs roce perf at both ends, and the peer is ib_%s", s.Config.Test)
		}
		if s.version == negotiatingVersion {
			return s.negotiate(ctx)
		}
		return nil
	}
	client := s.Config.options()
	server, err := swapValue(ctx, s, client)
	if err != nil {
		return err
	}
	if !s.isClient {
		client, server = server, client
	}
	s.Config.Verify = client.Verify || server.Verify
	return cmp.Or(s.Config.conflict(client, server), s.Config.Validate())
}

// source returns the device's address as the peer is to use it.
func (s *Side) source(ctx context.Context) (netip.AddrPort, error) {
	addr := s.dev.Addr()
	if !addr.Addr().IsUnspecified() {
		return addr, nil
	}
	local, remote := s.channel.ends()
	peer := remote
	clientIsInGroup := s.Config.Multicast && (s.Config.symmetric() || s.Config.Reversed)
	if tcp, ok := s.channel.(*tcpChannel); ok && !s.dialled && !clientIsInGroup {
		// The client's RDMA address may be of another IP version than its TCP connection. Its keys tell,
		// unless they name a multicast group instead.
		var err error
		if peer, err = s.previewPeer(ctx, tcp); err != nil {
			return addr, err
		}
	}
	route, err := handshake.Route(s.dev, local, remote, peer)
	return route.Source, err
}

// previewPeer returns the address in the client's first keys, and leaves them to be read.
func (s *Side) previewPeer(ctx context.Context, tcp *tcpChannel) (netip.Addr, error) {
	tcp.peeked = make([]byte, keysTextSize)
	if err := tcp.Read(ctx, tcp.peeked, s.timeout); err != nil {
		return netip.Addr{}, err
	}
	k, err := parseKeysText(tcp.peeked)
	if err != nil {
		return netip.Addr{}, err
	}
	peer, err := s.peerIn(k)
	return peer.Addr(), err
}
