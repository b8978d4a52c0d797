package cm

import (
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
	Path     link.Envelope
	Port     uint16 // of the service
	From     uint16 // our own port; 0 for a free one
	Data     []byte // private data, which must fit behind the IP header
	Patience time.Duration
	Probed   bool // the path MTU is a guess, and a probe packet of that size was sent first
}

// defaultHopLimit must be above 1, since Linux takes a hop limit of 1 or less to mean a path within
// an InfiniBand subnet.
const defaultHopLimit = 64

// Connect asks for a connection. The caller sets the fields of req that describe the queue pairs.
// Once the exchange is ready, the caller connects its queue pair and calls [Machine.Confirm].
func (m *Machine) Connect(call Call, req mad.REQ) *Exchange {
	req.Service, req.GUID = mad.SpaceTCP+mad.ServiceID(call.Port), m.guid
	Address(&req, call.Path)
	x := m.call(requesting, call, &req, req.Private[:])
	x.qpn = req.QPN
	return x
}

// Address fills in the fields of req that describe its path.
func Address(req *mad.REQ, path link.Envelope) {
	req.LocalTimeout, req.RemoteTimeout, req.MaxRetries = ourResponseTime, peerResponseTime, peerRetries
	req.LocalLID, req.RemoteLID = lid(path.Src), lid(path.Dst)
	req.LocalGID, req.RemoteGID = path.Src.Addr(), path.Dst.Addr()
	req.TrafficClass, req.HopLimit, req.PKey = path.TrafficClass, defaultHopLimit, packet.DefaultPKey
}

// Lookup asks for the queue pair of a datagram service.
func (m *Machine) Lookup(call Call) *Exchange {
	req := &mad.SIDRREQ{PKey: packet.DefaultPKey, Service: mad.SpaceUDP + mad.ServiceID(call.Port)}
	if src := call.Path.Src; src.Port() != packet.Port {
		req.LocalLID = src.Port()
	}
	return m.call(lookingUp, call, req, req.Private[:])
}

func (m *Machine) call(s state, call Call, request mad.Message, private []byte) *Exchange {
	var (
		pair ports.Pair
		err  error
	)
	if call.From == 0 {
		pair, err = m.ports.Take(ports.Pair{
			Client: ports.Addr{Device: call.Path.Src, Port: m.ephemeralPort()}, Server: ports.Addr{Device: call.Path.Dst, Port: call.Port}, Dialled: true,
		})
		call.From = pair.Client.Port
	}
	if m.retired {
		err = net.ErrClosed
	}
	ip := mad.IPHeader{Src: netip.AddrPortFrom(call.Path.Src.Addr(), call.From), Dst: call.Path.Dst.Addr()}
	copy(private, append(ip.Append(nil), call.Data...))
	x := m.newExchange(s, call.Path, request, ip)
	x.pair, x.transaction = pair, m.newTransaction(call.Probed)
	*request.Head() = x.header()
	if err != nil {
		m.finish(x, err, nil)
	} else {
		m.prepare(x, s, request, call.Patience)
		m.lineUp(x, remoteService{call.Path.Dst, call.Port})
	}
	return x
}

func (m *Machine) receiveREP(x *Exchange, rep *mad.REP) {
	switch {
	case x.state == requesting:
		x.remoteID = rep.Local
		m.enter(x, answered)
		switch {
		case !validQPN(rep.QPN):
			m.rejectReply(x, mad.ReasonNoQP, &RejectError{Reason: mad.ReasonNoQP})
		case !m.claimPeerQP(x, &rep.Offer):
			m.rejectReply(x, mad.ReasonStale, &RejectError{Reason: mad.ReasonStale})
		default:
			x.reply = rep
			m.noteAnswer(x)
			close(x.ready)
		}
	case x.reply == nil: // we did not ask
	case rep.Local != x.remoteID: // the peer took a repeat of our request for a new one
		m.cfg.Send(x.Path, &mad.REJ{Header: answering(rep), Subject: mad.SubjectREP, Reason: mad.ReasonCommID})
	case x.state != answered: // our RTU was lost
		m.cfg.Send(x.Path, &mad.RTU{Header: answering(rep)})
	}
}

func (m *Machine) rejectReply(x *Exchange, reason mad.Reason, err error) {
	m.cfg.Send(x.Path, &mad.REJ{Header: x.header(), Subject: mad.SubjectREP, Reason: reason})
	m.finish(x, err, nil)
}

// Confirm establishes a connection that we asked for, unless it has ended.
func (m *Machine) Confirm(x *Exchange) error {
	if x.state != answered {
		return x.Err()
	}

	// Through NAT the server sends only a few copies of its REP, so a lost RTU might go unnoticed.
	// The RTU is therefore repeated.
	if rtu := (&mad.RTU{Header: x.header()}); x.isRationed() {
		m.insist(x, established, rtu, confirmationTime)
	} else {
		m.enter(x, established)
		m.cfg.Send(x.Path, rtu)
	}
	return nil
}

func (m *Machine) receiveSIDRREP(x *Exchange, rep *mad.SIDRREP) {
	if x.state != lookingUp {
		return
	}
	if rep.Status == mad.StatusOK && validQPN(rep.QPN) {
		x.reply = rep
		close(x.ready)
		m.finish(x, net.ErrClosed, nil)
		return
	}
	m.finish(x, &RejectError{Reason: reasonFor(rep.Status), Data: rep.Private[:]}, nil)
}

// reasonFor translates the refusal of a lookup into that of a connection.
func reasonFor(s mad.Status) mad.Reason {
	switch s {
	case mad.StatusUnsupported:
		return mad.ReasonServiceID
	case mad.StatusRejected:
		return mad.ReasonConsumer
	case mad.StatusOK, mad.StatusNoQP:
		return mad.ReasonNoQP
	default:
		return mad.ReasonUnsupported
	}
}

// StatusFor translates the refusal of a connection into that of a lookup.
func StatusFor(r mad.Reason) mad.Status {
	switch r {
	case mad.ReasonServiceID:
		return mad.StatusUnsupported
	case mad.ReasonNoResources:
		return mad.StatusNoQP
	default:
		return mad.StatusRejected
	}
}
