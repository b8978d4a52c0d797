//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// This file handles the side that listens and accepts.

const (
	maxBacklog = 1024

	// expiry is how long a request may stay undecided. Both Linux and this library give up on a request
	// sooner, so only the request of a peer that has vanished expires.
	expiry = 3 * time.Minute

	// listenerLinger is how long a closed listener goes on taking requests. Some programs, perftest among
	// them, listen anew just as their peer connects again. They win that race on Linux, whose calls are
	// quicker than ours.
	listenerLinger = time.Second

	ackDelay mad.Timeout = 15
)

func (i *id) listen(_ *request, in *abi.Order) error {
	if err := i.bindIfIdle(netip.AddrPort{}); err != nil {
		return err
	}
	if err := i.checkPort(service{i.space, i.src.Port()}, i.src.Addr(), false); err != nil {
		return err
	}
	if err := i.openListener(int(cmp.Or(min(in.Argument, maxBacklog), maxBacklog))); err != nil {
		return err
	}
	i.state = listening
	i.log.Info("an ID listens", zap.Stringer("addr", i.src))
	i.listener.announceAll()
	return nil
}

// A listener wraps the connection managers' listeners for one service, one for each port. It outlasts its IDs by
// listenerLinger.
type listener struct {
	atPorts []*cm.Listener
	owners  []*id // at different addresses; none while it lingers
	expiry  *time.Timer
	waiting []arrival // the requests that have come while it lingers
	closed  bool
}

type arrival struct {
	*cm.Exchange
	port *Port
}

func (i *id) openListener(backlog int) error {
	s := service{i.space, i.src.Port()}
	if l := i.listeners[s]; l != nil {
		if len(l.owners) == 0 {
			l.expiry.Stop()
		}
		l.owners, i.listener = append(l.owners, i), l
		return nil
	}
	cfg := cm.ListenConfig{Service: mad.ServiceID(s.space)<<16 + mad.ServiceID(s.port), MTU: path.MaxMTU, Backlog: backlog, Expiry: expiry, SparesTaken: true}
	l := &listener{owners: []*id{i}}
	for _, p := range i.present() {
		at, err := p.Engine.Manager.Listen(cfg)
		if err != nil {
			l.close()
			return err
		}
		l.atPorts = append(l.atPorts, at)
		go i.watch(l, at, p)
	}
	i.listener, i.listeners[s] = l, l
	return nil
}

func (d *Device) watch(l *listener, at *cm.Listener, p *Port) {
	for {
		x, err := at.Take(context.Background())
		if err != nil {
			return
		}
		d.mu.Lock()
		if l.waiting = append(l.waiting, arrival{x, p}); len(l.owners) > 0 || l.closed {
			l.announceAll()
		}
		d.mu.Unlock()
	}
}

func (l *listener) close() {
	l.owners, l.closed = nil, true
	l.announceAll()
	for _, at := range l.atPorts {
		at.Close()
	}
}

// closeListener detaches the ID from its listener. New requests wait up to listenerLinger for another ID to
// listen.
func (i *id) closeListener() {
	l, d, s := i.listener, i.Device, service{i.space, i.src.Port()}
	i.listener = nil
	if l.owners = slices.DeleteFunc(l.owners, func(owner *id) bool { return owner == i }); len(l.owners) > 0 {
		return
	}
	l.expiry = time.AfterFunc(listenerLinger, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if len(l.owners) == 0 && d.listeners[s] == l {
			delete(d.listeners, s)
			l.close()
		}
	})
}

// announceAll gives each request to the ID whose address is most like that of the device to which it has come.
func (l *listener) announceAll() {
	for _, a := range l.waiting {
		var owner *id
		for _, i := range l.owners {
			if n := i.likeness(a.port); n > 0 && (owner == nil || n > owner.likeness(a.port)) {
				owner = i
			}
		}
		if owner == nil {
			_ = a.Reject(mad.ReasonServiceID, nil) // fails if its client has given up
		} else if a.Err() == nil {
			owner.announce(a.Exchange, a.port)
		}
	}
	l.waiting = nil
}

// likeness is 0 if a listening ID takes no requests that come to p.
func (i *id) likeness(p *Port) int {
	switch ip := i.src.Addr().Unmap(); {
	case p.has(ip):
		return 3
	case i.port != nil && i.port != p:
		return 0
	case ip.Is4() == p.Addr.Is4():
		return 2
	}
	return 1
}

// addressesOf returns the two ends of a request that has come to a listening ID, as the programs have named them. On
// the wire they are those of the devices, and not their aliases.
func (i *id) addressesOf(x *cm.Exchange, p *Port) (own, peer netip.AddrPort) {
	ip, peer := p.Addr, netip.AddrPortFrom(x.Path.Dst.Addr(), x.IP.Src.Port())
	if i.port != nil {
		ip = i.src.Addr()
	}
	for _, caller := range i.bound[service{i.space, peer.Port()}] {
		if caller.state == asking && caller.port.has(peer.Addr()) && caller.dst.Port() == i.src.Port() {
			if named := caller.dst.Addr(); named.Is4() == caller.src.Addr().Is4() && i.port == nil && !named.IsUnspecified() && !named.IsLoopback() {
				ip = named
			}
			peer = caller.src
		}
	}
	return netip.AddrPortFrom(ip, i.src.Port()), peer
}

// announce gives a listener's request an ID, and tells the program.
func (i *id) announce(x *cm.Exchange, p *Port) {
	r, err := i.channel.newID(i.space)
	if err != nil {
		x.Abandon(err)
		return
	}
	r.state, r.exchange, r.trafficClass, r.ackTimeout = requested, x, i.trafficClass, i.ackTimeout
	r.port = p
	r.src, r.dst = i.addressesOf(x, p)
	r.route.Envelope, r.route.MTU = x.Path, path.MinMTU
	var param []byte
	switch req := x.Request.(type) {
	case *mad.REQ:
		r.req, r.peer, r.route.MTU = req, &req.Offer, req.MTU
		r.trafficClass, r.ackTimeout = cmp.Or(r.trafficClass, req.TrafficClass), cmp.Or(r.ackTimeout, &req.AckTimeout)
		param = describe(r.peer, req.Retries, req.Private[mad.IPHeaderLen:])
	case *mad.SIDRREQ:
		param = describeDatagram(abi.DatagramParam{}, req.Private[mad.IPHeaderLen:])
	}
	e := i.newEvent(abi.ConnectRequest, 0, param)
	e.ID, e.request = r.handle, r
	i.channel.add(e)
	go func() {
		r.follow()
		r.locked(r.dropIfUnseen)
	}()
}

// dropIfUnseen forgets a request that has ended before the program has read its event. Otherwise peers could
// fill the channel of a program that reads nothing.
func (i *id) dropIfUnseen() {
	if i.tag == 0 && len(i.channel.takeAll(func(e *event) bool { return e.request == i })) > 0 {
		i.close()
	}
}

func (i *id) accept(_ *request, in *abi.Accept) error {
	if in.Valid == 0 {
		if err := i.expect(answered); err != nil {
			return err
		}
		return i.confirm()
	}
	rep, answer := mad.REP{Offer: i.offer(&in.ConnParam), AckDelay: ackDelay}, mad.SIDRREP{QKey: transport.DatagramQKey}
	room, next := rep.Private[:], accepted
	if answer.QPN = rep.QPN; i.space == abi.SpaceUDP {
		room, next = answer.Private[:], ended
	}
	data, err := privateData(&in.Private, in.PrivateLen, len(room))
	if err = cmp.Or(i.expect(requested), err); err != nil {
		return err
	}
	copy(room, data)
	if i.space == abi.SpaceUDP {
		err = i.exchange.Answer(answer)
	} else {
		err = i.exchange.Accept(rep)
	}
	if err == nil {
		i.tag, i.state = in.Tag, next
	}
	return err
}

func (i *id) reject(_ *request, in *abi.Reject) error {
	room := len(mad.REJ{}.Private)
	if i.space == abi.SpaceUDP {
		room = len(mad.SIDRREP{}.Private)
	}
	data, err := privateData(&in.Private, in.PrivateLen, room)
	if i.state != answered {
		err = cmp.Or(i.expect(requested), err)
	}
	if err != nil {
		return err
	}
	i.state = ended
	_ = i.exchange.Reject(mad.ReasonConsumer, data) // fails if the program rejects a reply, which Abandon handles
	i.exchange.Abandon(net.ErrClosed)
	return nil
}

// notify carries out rdma_notify, by which the program reports that data has arrived. The peer must then be
// connected, and only its RTU is missing, so the connection counts as established.
func (i *id) notify(_ *request, in *abi.Order) error {
	switch {
	case in.Argument != uint32(qp.EventEstablished):
		return child.Invalid("the only event to tell of is IBV_EVENT_COMM_EST")
	case i.state == connected:
		return child.Refuse(syscall.EISCONN, "the connection is established already")
	}
	if err := i.expect(accepted); err != nil {
		return err
	}
	i.exchange.Establish()
	return nil
}
