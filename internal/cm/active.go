package cm

import (
	"cmp"
	"net"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// A Call says where a request goes.
type Call struct {
	Path    link.Envelope
	Port    uint16 // of the service
	From    uint16 // our own port; 0 for a free one
	Data    []byte // private data, which must fit behind the IP header
	Timeout time.Duration
	Probed  bool // the path MTU is a guess, and a probe packet of that size was sent first
}

// maxCalls is how many requests at the front of the queue for one remote service are sent. More
// would overflow the service's backlog, and then spend seconds waiting to be sent again. A request
// leaves the queue when it is answered or first repeated, so a listener that is slow to decide
// delays the others only a little.
const maxCalls = 64

type remoteService struct {
	device netip.AddrPort
	port   uint16
}

// Connect asks for a connection. The caller sets the fields of req that describe the queue pairs.
// Once the exchange is ready, the caller connects its queue pair and calls [Exchange.Confirm].
func (m *Manager) Connect(call Call, req mad.REQ) *Exchange {
	req.Service, req.GUID = mad.SpaceTCP+mad.ServiceID(call.Port), m.cfg.GUID
	Address(&req, call.Path)
	return m.call(&Exchange{Request: &req, state: requesting, qpn: req.QPN}, call, req.Private[:])
}

// Lookup asks for the queue pair of a datagram service.
func (m *Manager) Lookup(call Call) *Exchange {
	req := &mad.SIDRREQ{PKey: packet.DefaultPKey, Service: mad.SpaceUDP + mad.ServiceID(call.Port)}
	if src := call.Path.Src; src.Port() != packet.Port {
		req.LocalLID = src.Port()
	}
	return m.call(&Exchange{Request: req, state: lookingUp}, call, req.Private[:])
}

// call completes x and the private data of its request, and sends that or queues it.
func (m *Manager) call(x *Exchange, call Call, private []byte) *Exchange {
	m.mu.Lock()
	defer m.mu.Unlock()
	var err error
	if call.From == 0 {
		x.pair, err = m.ports.Take(ports.Pair{
			Client: ports.Addr{Device: call.Path.Src, Port: m.ephemeralPort()}, Server: ports.Addr{Device: call.Path.Dst, Port: call.Port}, Dialled: true,
		})
		call.From = x.pair.Client.Port
	}
	if m.retired {
		err = net.ErrClosed
	}
	x.IP = mad.IPHeader{Src: netip.AddrPortFrom(call.Path.Src.Addr(), call.From), Dst: call.Path.Dst.Addr()}
	copy(private, append(x.IP.Append(nil), call.Data...))
	x.m, x.Path, x.transaction = m, call.Path, m.newTransaction(call.Probed)
	*x.Request.Head() = x.admit().header()
	if err != nil {
		x.finish(err, nil)
		return x
	}
	x.prepare(x.state, x.Request, call.Timeout)
	x.service = remoteService{call.Path.Dst, call.Port}
	if m.calls[x.service] = append(m.calls[x.service], x); len(m.calls[x.service]) <= maxCalls {
		x.transmit()
	}
	return x
}

// leaveCalls takes x out of the queue for its service, and sends the request that moves up.
func (x *Exchange) leaveCalls() {
	calls := x.m.calls[x.service]
	if len(calls) == 0 {
		return
	}
	if calls = without(calls, x); len(calls) == 0 {
		delete(x.m.calls, x.service)
	} else {
		x.m.calls[x.service] = calls
	}
	x.service = remoteService{}
	if len(calls) >= maxCalls && calls[maxCalls-1].sentAt.IsZero() {
		calls[maxCalls-1].transmit()
	}
}

func (x *Exchange) receiveREP(rep *mad.REP) {
	switch {
	case x.state == requesting:
		x.remoteID = rep.Local
		x.enter(answered)
		switch {
		case !validQPN(rep.QPN):
			x.rejectReply(mad.ReasonNoQP, nil)
		case !x.claimPeerQP(&rep.Offer):
			x.rejectReply(mad.ReasonStale, nil)
		default:
			x.reply = rep
			x.noteAnswer()
			close(x.ready)
		}
	case x.reply == nil: // we did not ask
	case rep.Local != x.remoteID: // the peer took a repeat of our request for a new one
		x.send(&mad.REJ{Header: answering(rep), Subject: mad.SubjectREP, Reason: mad.ReasonCommID})
	case x.state != answered: // our RTU was lost
		x.send(&mad.RTU{Header: answering(rep)})
	}
}

// rejectReply ends x with err, or if that is nil, with the reason that the peer is told.
func (x *Exchange) rejectReply(reason mad.Reason, err error) {
	x.send(&mad.REJ{Header: x.header(), Subject: mad.SubjectREP, Reason: reason})
	x.finish(cmp.Or[error](err, &RejectError{Reason: reason}), nil)
}

// RejectMTU turns down the reply to a request whose path MTU has proved too large.
func (x *Exchange) RejectMTU() {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	if x.state == answered {
		x.rejectReply(mad.ReasonMTU, nil)
	}
}

// Confirm establishes a connection that we asked for, unless it has ended.
func (x *Exchange) Confirm() error {
	x.m.mu.Lock()
	defer x.m.mu.Unlock()
	if x.state != answered {
		return x.Err()
	}
	// A server that rations its REPs might not get to repair a lost RTU, which is therefore repeated.
	if rtu := (&mad.RTU{Header: x.header()}); x.Path.IsUnproven() {
		x.insist(established, rtu, confirmationTime)
	} else {
		x.enter(established)
		x.send(rtu)
	}
	return nil
}

func (x *Exchange) receiveSIDRREP(rep *mad.SIDRREP) {
	switch {
	case x.state != lookingUp:
	case rep.Status == mad.StatusOK && validQPN(rep.QPN):
		x.reply = rep
		close(x.ready)
		x.finish(net.ErrClosed, nil)
	default:
		x.finish(&RejectError{Reason: cmp.Or(reasons[rep.Status], mad.ReasonUnsupported), Data: rep.Private[:]}, nil)
	}
}
