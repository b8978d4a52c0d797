package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/udp"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
)

// A Device is an RDMA device: it does in software what an RDMA NIC with one network port does. It
// is safe for concurrent use.
type Device struct {
	shared // with its connections

	log       *zap.Logger
	network   link.Network
	eng       *engine.Engine
	sockets   *sockets
	addresses *addresses
	events    *eventQueue
	stopWatch func()

	closing  atomic.Bool
	closed   chan struct{}
	closeErr error // may be read once closed is closed
}

type shared = engine.Hidden[conn.Device]

func (d *Device) conns() *conn.Device { return engine.Reveal(&d.shared) }

// Open opens a device on the host's network.
func Open(cfg Config) (*Device, error) {
	d, _, err := OpenOn(engine.Env{Network: udp.Network{}}, cfg)
	return d, err
}

// OpenOn opens a device on the network in env. It is for package rocetest; programs call [Open].
func OpenOn(env engine.Env, cfg Config) (*Device, *engine.Engine, error) {
	d := &Device{log: cmp.Or(cfg.Logger, zap.NewNop()), network: env.Network, closed: make(chan struct{})}
	if err := d.open(env, cfg); err != nil {
		return nil, nil, fmt.Errorf("transport: open %q: %w", cfg.Addr, err)
	}
	return d, d.eng, nil
}

func (d *Device) open(env engine.Env, cfg Config) error {
	addr, err := parseDeviceAddr(cfg.Addr)
	if err != nil {
		return err
	}
	limits, err := engine.Limits(cfg.Limits).WithDefaults()
	if err != nil {
		return err
	}
	encryption, err := cfg.encryption()
	if err != nil {
		return err
	}
	opts := link.Options{Buffer: cmp.Or(cfg.SocketBuffer, defaultSocketBuffer), Portable: cfg.Portable, NoGSO: cfg.NoGSO, OnICMP: d.receiveICMP}
	poll := *cmp.Or(cfg.Poll, new(defaultPoll))
	if opts.Buffer < 0 || poll < 0 {
		return errors.New("neither SocketBuffer nor Poll can be negative")
	}
	if d.sockets, err = listen(env.Network, addr, opts, cfg.Queues); err != nil {
		return err
	}
	d.events = newEventQueue(d.log)
	d.addresses = newAddresses(env.Network, d.sockets, engine.Overhead(encryption))
	granted := d.sockets.info()
	if !granted.Batched {
		poll = 0 // only Linux's batched path polls; in virtual time polling would never end
	}
	d.eng = engine.New(engine.Config{
		Env: env, Sockets: d.addresses, Granted: granted, Poll: poll,
		Limits: limits,
		Log:    d.log, Tap: cfg.Tap, OnDrop: cfg.OnDrop, AcceptBadICRC: cfg.AcceptBadICRC, Management: d.receiveManagement,
		NoExtensions: cfg.NoExtensions, TLS: encryption, FailFast: cfg.FailFast,
	})

	*d.conns() = conn.Device{Engine: d.eng, Emit: d.events.emit, Unread: conn.Budget{Limit: limits.UnreadMemory, IsSet: cfg.Limits.UnreadMemory != 0}}
	// Watching starts before the addresses are listed, so that no change is missed.
	if d.stopWatch, err = env.Network.Watch(d.followAddresses); err == nil {
		if _, err = d.addresses.refresh(); err != nil {
			d.stopWatch()
		}
	}
	if err != nil {
		return errors.Join(err, d.sockets.close())
	}
	d.startCM()
	d.eng.Start(d.sockets.receiving())
	d.log.Info("device open", zap.Stringer("addr", d.Addr()))
	return nil
}

// followAddresses brings the device up to date with the host's addresses.
func (d *Device) followAddresses() {
	change, err := d.addresses.refresh()
	if err != nil {
		d.log.Warn("cannot list the host's addresses", zap.Error(err))
		return
	}
	for _, addr := range change.gone {
		d.eng.AddressGone(addr)
	}
	for _, event := range change.events {
		d.events.emit(qp.Event{Type: event})
	}
}

// OnShutdown makes [Device.Shutdown] call f on a goroutine of its own and wait for it, unless
// cancel is called first. It is for protocols built on the verbs level; f must return soon after
// its context ends. [Device.Close] does not call f. OnShutdown fails with [net.ErrClosed] once a
// shutdown or a close has begun.
func (d *Device) OnShutdown(f func(context.Context) error) (cancel func(), err error) {
	if f == nil {
		return nil, errors.New("transport: the shutdown hook is nil")
	}
	hook := conn.Hook(f)
	if err := d.conns().Register(&hook); err != nil {
		return nil, err
	}
	return func() { d.conns().Unregister(&hook) }, nil
}

// Shutdown closes the device gracefully. It closes the listeners, refuses to
// dial, shuts down every [Conn] and stream, waits until the other queue pairs have
// completed their send requests and the operations that their peers have begun, and
// then calls [Device.Close]. If ctx or a connection ends before all that is over, the
// error matches [ErrUndelivered]. The device is closed in any case.
func (d *Device) Shutdown(ctx context.Context) error {
	d.eng.Manager.Retire()
	return errors.Join(d.conns().Shutdown(ctx), d.Close())
}

// Close ends the device at once. It sends the acknowledgements that are owed, fails all outstanding
// requests with [qp.Flushed], wakes every waiter, and returns when the device's goroutines have
// ended. Later calls return the same result.
//
// Connected peers are told, and get up to half a second to confirm.
func (d *Device) Close() error {
	// A sync.Once will not do: a second caller would wait on its mutex, which stops the virtual
	// time of testing/synctest while the first caller waits for time to pass.
	if !d.closing.Swap(true) {
		d.conns().Retire()
		d.stopWatch()
		d.stopCM()
		d.eng.Close()
		d.closeErr = d.sockets.close()
		d.eng.Wait()
		d.events.close()
		close(d.closed)
	}
	<-d.closed
	return d.closeErr
}

// Addr returns the device's address, with the UDP port that it really has. The IP
// address is a wildcard if the device serves every one.
func (d *Device) Addr() netip.AddrPort { return d.sockets.addr }

// A Route is the way from a device to a peer.
type Route struct {
	_ struct{} // keyed literals only

	Source netip.AddrPort // the device's own address on the route
	MTU    int            // the largest path MTU (data bytes in one packet) that fits
}

// Route finds the way to peer. It sends nothing.
func (d *Device) Route(peer netip.Addr) (Route, error) { return d.RouteFrom(netip.Addr{}, peer) }

// RouteFrom is [Device.Route] from one of the device's addresses, or from any if source is zero.
func (d *Device) RouteFrom(source, peer netip.Addr) (Route, error) {
	r, err := d.eng.Route(source, netip.AddrPortFrom(peer, 0))
	if err != nil {
		return Route{}, fmt.Errorf("transport: %w", err)
	}
	return Route{Source: r.Src, MTU: r.MTU}, nil
}

// NewPD returns a new protection domain.
func (d *Device) NewPD() *mr.PD { return mr.NewPD(d.eng) }

// NewCQ returns a completion queue that holds size completions, at least 1. Make it as large as the
// send and receive depths of all its queue pairs together, so that it cannot overflow.
func (d *Device) NewCQ(size int) (*qp.CQ, error) { return qp.NewCQ(d.eng, d.events.emit, size) }

// NewSRQ returns a shared receive queue, from which several queue pairs can take buffers of pd.
func (d *Device) NewSRQ(pd *mr.PD, cfg qp.SRQConfig) (*qp.SRQ, error) {
	return qp.NewSRQ(d.eng, d.events.emit, pd, cfg)
}

// NewQP returns a queue pair of pd, in the state RESET.
func (d *Device) NewQP(pd *mr.PD, cfg qp.Config) (*qp.QP, error) {
	return qp.New(d.eng, d.events.emit, pd, cfg)
}

// Events returns the device's asynchronous events. The channel holds the latest
// 256, need not be read, and is closed by Close.
func (d *Device) Events() <-chan qp.Event { return d.events.ch }
