package rocetest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

const (
	defaultSize = 64 << 10
	minCQ       = 4096
	timeout     = time.Minute

	allRights = mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic | mr.WindowBind | mr.FlushGlobal
)

// An EndConfig says how to make an [End]. The zero EndConfig gives a reliable connection (RC) queue
// pair with default settings.
type EndConfig struct {
	_ struct{} // keyed literals only

	// Device is used if the host has no open device yet; otherwise the end shares the host's oldest
	// device. An empty Addr means the host's first address. With NoExtensions the end stands in for
	// a standard peer.
	Device transport.Config

	QP   qp.Config // if it names no CQs, the end gets two with room for all its work
	Attr qp.Attr   // for [Connect]

	Size   int       // of the buffer; default 64 KiB
	Region mr.Config // of the buffer; a zero Access grants all but FlushPersistent
}

// An End is a queue pair with all that it needs: a device, a protection domain, completion queues
// (CQs), and a buffer that is registered as a region.
type End struct {
	Network *Network
	Host    *Host
	Device  *transport.Device
	PD      *mr.PD

	SendCQ, RecvCQ *qp.CQ
	QP             *qp.QP

	// Buf is the memory of Region. As with any region, touch it only when a completion has shown
	// that the device is done with it, or within [mr.Region.Do].
	Buf    []byte
	Region *mr.Region

	attr qp.Attr
}

// Pair returns two connected RC ends, on two hosts of a perfect network.
func Pair(t testing.TB) (a, b *End) {
	t.Helper()
	return NewNetwork(t, Config{}).Pair(EndConfig{})
}

// Pair returns two connected ends, each on a new host.
func (n *Network) Pair(cfg EndConfig) (a, b *End) {
	n.t.Helper()
	a, b = n.NewHost().NewEnd(cfg), n.NewHost().NewEnd(cfg)
	Connect(a, b)
	return a, b
}

// NewEnd returns an end that is not connected: its queue pair is in the state RESET.
func (h *Host) NewEnd(cfg EndConfig) *End {
	n := h.net
	n.t.Helper()
	if cfg.Size < 0 {
		n.t.Fatalf("rocetest: EndConfig.Size is %d", cfg.Size)
	}
	e := &End{Network: n, Host: h, Device: h.deviceFor(cfg.Device), attr: cfg.Attr}
	e.PD = e.Device.NewPD()
	if cfg.QP.SendCQ == nil && cfg.QP.RecvCQ == nil {
		cfg.QP.SendCQ, cfg.QP.RecvCQ = e.newCQ(cfg.QP.SendDepth), e.newCQ(cfg.QP.RecvDepth)
	}
	e.SendCQ, e.RecvCQ = cmp.Or(cfg.QP.SendCQ, cfg.QP.RecvCQ), cmp.Or(cfg.QP.RecvCQ, cfg.QP.SendCQ)

	var err error
	e.QP, err = e.Device.NewQP(e.PD, cfg.QP)
	n.check("NewEnd", err)

	size := cmp.Or(cfg.Size, defaultSize)
	e.Buf = make([]byte, size, (size+15)&^15) // this capacity makes the buffer 8-byte aligned
	cfg.Region.Access = cmp.Or(cfg.Region.Access, allRights)
	e.Region, err = e.PD.Register(e.Buf, cfg.Region)
	n.check("NewEnd", err)
	return e
}

func (h *Host) deviceFor(cfg transport.Config) *transport.Device {
	h.net.t.Helper()
	if open := h.open(); len(open) > 0 {
		return open[0].Device
	}
	cfg.Addr = cmp.Or(cfg.Addr, h.Addr().String())
	return h.Open(cfg)
}

func (e *End) newCQ(depth int) *qp.CQ {
	e.Network.t.Helper()
	cq, err := e.Device.NewCQ(min(max(minCQ, 2*depth), e.Device.Info().Limits.CQSize))
	e.Network.check("NewEnd", err)
	return cq
}

// Connect connects two ends to each other, each with its own [EndConfig.Attr]. That takes their
// queue pairs from RESET or INIT to RTS (ready to send). Datagram (UD) ends have no peer, and just
// become ready.
func Connect(a, b *End) {
	n := a.Network
	n.t.Helper()
	n.own(b.Host)
	toA, toB := a.endpointFor(b), b.endpointFor(a)
	a.connect(toA.Addr.Addr(), toB)
	b.connect(toB.Addr.Addr(), toA)
}

// addr returns the address at which peers are to reach e.
func (e *End) addr() netip.Addr {
	if own := e.Device.Addr().Addr(); !own.IsUnspecified() {
		return own
	}
	return cmp.Or(e.attr.Source, e.Host.Addr())
}

func (e *End) endpointFor(peer *End) qp.Endpoint {
	e.Network.t.Helper()
	route, err := e.Device.Route(peer.addr())
	e.Network.check("Connect", err)
	endpoint := e.QP.Endpoint()
	endpoint.Addr, endpoint.MTU = netip.AddrPortFrom(e.addr(), route.Source.Port()), route.MTU
	if e.attr.SendPSN != nil {
		endpoint.PSN = *e.attr.SendPSN
	}
	return endpoint
}

func (e *End) connect(source netip.Addr, peer qp.Endpoint) {
	e.Network.t.Helper()
	attr := e.attr
	if e.QP.Query().Config.Type == qp.UD {
		peer = qp.Endpoint{}
	} else {
		attr.Source = source
	}
	e.Network.check("Connect", e.QP.Connect(peer, attr))
}

// NextSend waits for the next completion on SendCQ, whatever its status. It ends
// the test if none comes within a minute, so call it from the test's goroutine.
func (e *End) NextSend() qp.Completion {
	e.Network.t.Helper()
	return e.next("NextSend", e.SendCQ)
}

// NextRecv is [End.NextSend] for RecvCQ.
func (e *End) NextRecv() qp.Completion {
	e.Network.t.Helper()
	return e.next("NextRecv", e.RecvCQ)
}

func (e *End) next(what string, cq *qp.CQ) qp.Completion {
	e.Network.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	var one [1]qp.Completion
	_, err := cq.Wait(ctx, one[:])
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no completion within %v", timeout)
	}
	e.Network.check(what, err)
	return one[0]
}
