//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"cmp"
	"errors"
	"net"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/transport"
)

// This file handles the side that connects, and the end of a connection on either side.

const (
	defaultTimeout mad.Timeout = 17 // 0.54 s, as Linux has on RoCE

	mostRetries = 7

	// timewait is how long after a disconnection the program is told that late packets are gone.
	timewait = time.Second
)

func (i *id) timeout() mad.Timeout { return *cmp.Or(i.ackTimeout, new(defaultTimeout)) }

// privateData returns a command's private data: the application's bytes for a handshake message. It fails if
// there are more than room.
func privateData(data *[256]byte, n uint8, room int) ([]byte, error) {
	if int(n) > room {
		return nil, child.Invalid("private data is %d bytes, but may be at most %d", n, room)
	}
	return data[:n], nil
}

func (i *id) offer(p *abi.ConnParam) mad.Offer {
	return mad.Offer{
		QPN: p.QPN & 0xffffff, PSN: i.psn, ResponderDepth: p.ResponderDepth, InitiatorDepth: p.InitiatorDepth,
		RNRRetries: min(p.RNRRetries, mostRetries), FlowControl: p.FlowControl != 0, SRQ: p.SRQ != 0,
	}
}

// describe encodes a peer's offer as the ConnParam of an event. It swaps the two depths, to give them from
// this side's point of view.
func describe(o *mad.Offer, retries uint8, private []byte) []byte {
	flag := map[bool]uint8{true: 1}
	p := abi.ConnParam{
		QPN: o.QPN, ResponderDepth: o.InitiatorDepth, InitiatorDepth: o.ResponderDepth,
		FlowControl: flag[o.FlowControl], SRQ: flag[o.SRQ], Retries: retries, RNRRetries: o.RNRRetries,
	}
	p.PrivateLen = uint8(copy(p.Private[:], private))
	return abi.Bytes(&p)
}

// describeDatagram is describe for a lookup, which has only private data until it is answered.
func describeDatagram(p abi.DatagramParam, private []byte) []byte {
	p.PrivateLen = uint8(copy(p.Private[:], private))
	return abi.Bytes(&p)
}

func (i *id) connect(_ *request, in *abi.Connect) error {
	room := len(mad.REQ{}.Private)
	if i.space == abi.SpaceUDP {
		room = len(mad.SIDRREQ{}.Private)
	}
	data, err := privateData(&in.Private, in.PrivateLen, room-mad.IPHeaderLen)
	if err = cmp.Or(i.expect(routeResolved), err); err != nil {
		return err
	}
	if i.route.Dst.Addr().IsMulticast() {
		return child.Invalid("%v is a multicast group", i.route.Dst.Addr())
	}
	call := cm.Call{Path: i.route.Envelope, Port: i.dst.Port(), From: i.src.Port(), Data: data, Timeout: cm.RequestTimeout}
	call.Path.TrafficClass = i.trafficClass &^ link.ECNMask
	i.req = &mad.REQ{Offer: i.offer(&in.ConnParam), MTU: i.route.MTU, Retries: min(in.Retries, mostRetries), AckTimeout: i.timeout()}
	if i.space == abi.SpaceUDP {
		i.exchange = i.port.Engine.Manager.Lookup(call)
	} else {
		i.exchange = i.port.Engine.Manager.Connect(call, *i.req)
	}
	i.state = asking
	go i.follow()
	return nil
}

// follow turns what happens to the ID's exchange into events.
func (i *id) follow() {
	x := i.exchange
	select {
	case <-x.Ready():
	case <-x.Ended():
	}
	if x.IsReady() {
		i.locked(i.noteReady)
	}
	<-x.Ended()
	if errors.Is(x.Err(), net.ErrClosed) {
		<-x.Gone() // the side that disconnects gets its event once the peer has confirmed
	}
	wasConnected := false
	if i.locked(func() { wasConnected = i.noteEnd(x.Err()) }); wasConnected {
		<-x.Gone()
		time.AfterFunc(timewait, func() { i.locked(func() { i.raise(abi.TimewaitExit, 0, nil) }) })
	}
}

// locked calls f with the lock, unless the ID or its device is gone.
func (i *id) locked(f func()) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.state < removed {
		f()
	}
}

func (i *id) noteReady() {
	switch reply := i.exchange.Reply().(type) {
	case *mad.REP:
		i.peer, i.state = &reply.Offer, answered
		i.raise(abi.ConnectResponse, 0, describe(i.peer, 0, reply.Private[:]))
	case *mad.SIDRREP:
		i.state = ended
		service := abi.DatagramParam{QPN: reply.QPN, QKey: reply.QKey, Vector: i.vector(i.route.Dst)}
		if reply.QKey != transport.DatagramQKey {
			i.raise(abi.AddrError, -int32(syscall.EINVAL), nil)
			return
		}
		i.raise(abi.Established, 0, describeDatagram(service, reply.Private[:]))
	default:
		i.state = connected
		i.raise(abi.Established, 0, nil)
	}
}

func (i *id) noteEnd(why error) (wasConnected bool) {
	was := i.state
	i.state = ended
	rejection, rejected := errors.AsType[*cm.RejectError](why)
	switch {
	case was == connected:
		i.raise(abi.Disconnected, 0, nil)
		return true
	case was == ended:
		return false
	case rejected && i.space == abi.SpaceUDP:
		i.raise(abi.Unreachable, int32(cm.StatusFor(rejection.Reason)), describeDatagram(abi.DatagramParam{}, rejection.Data))
	case rejected:
		i.raise(abi.Rejected, int32(rejection.Reason), describe(&mad.Offer{}, 0, rejection.Data))
	case errors.Is(why, cm.ErrClosedByPeer):
		i.raise(abi.Rejected, int32(mad.ReasonConsumer), nil)
	default:
		i.raise(abi.Unreachable, -int32(syscall.ETIMEDOUT), nil)
	}
	i.log.Warn("a connection has not come about", zap.Stringer("peer", i.dst), zap.String("why", why.Error()))
	return false
}

// confirm sends the RTU. It carries out rdma_accept or rdma_establish on the side that connects.
func (i *id) confirm() error {
	if err := i.exchange.Confirm(); err != nil {
		return err
	}
	i.state = connected
	return nil
}

func (i *id) disconnect(*request, *abi.Object) error {
	if i.exchange == nil || i.space != abi.SpaceTCP {
		return child.Invalid("the ID is %v, and has no connection", i.state)
	}
	i.exchange.Establish() // a peer that has been accepted may think itself connected already
	i.exchange.Disconnect(net.ErrClosed)
	return nil
}
