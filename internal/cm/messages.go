package cm

import (
	"cmp"
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// These are the time-outs and the retry count that our messages tell the peer.
const (
	ourResponseTime  mad.Timeout = 18 // 1.07 s: Linux resends its REP and DREQ at this pace
	peerResponseTime mad.Timeout = 20 // 4.3 s

	// Linux waits backlogTime for each of its 15 retries, so an MRA with this value does not make
	// it give up sooner.
	backlogTime  mad.Timeout = 20
	decisionTime mad.Timeout = 24 // 69 s
	peerRetries              = 15
)

// defaultHopLimit must be above 1, since Linux takes a hop limit of 1 or less to mean a path within
// an InfiniBand subnet.
const defaultHopLimit = 64

// AppendPacket appends the packet that takes a message to a peer's QP 1, with room for its
// checksum, the ICRC.
func AppendPacket(b []byte, msg mad.Message) []byte {
	p := packet.Packet{Payload: mad.Append(nil, msg)}
	p.Opcode, p.PKey, p.DestQP = packet.UDSendOnly, packet.DefaultPKey, packet.ManagementQPN
	p.DETH.QKey, p.DETH.SrcQP = mad.QKey, packet.ManagementQPN
	return p.Append(b)
}

// Address fills in the fields of req that describe its path.
func Address(req *mad.REQ, path link.Envelope) {
	req.LocalTimeout, req.RemoteTimeout, req.MaxRetries = ourResponseTime, peerResponseTime, peerRetries
	req.LocalLID, req.RemoteLID = lid(path.Src), lid(path.Dst)
	req.LocalGID, req.RemoteGID = path.Src.Addr(), path.Dst.Addr()
	req.TrafficClass, req.HopLimit, req.PKey = path.TrafficClass, defaultHopLimit, packet.DefaultPKey
}

// lid returns the LID that stands for addr's UDP port. A LID is an InfiniBand link address, which
// RoCE does not need, so its field is free to carry the port.
func lid(addr netip.AddrPort) uint16 {
	if addr.Port() == packet.Port {
		return link.PermissiveLID
	}
	return addr.Port()
}

// answering returns the header of an answer to msg.
func answering(msg mad.Message) mad.Header {
	h := msg.Head()
	return mad.Header{Transaction: h.Transaction, Local: h.Remote, Remote: h.Local}
}

// Refusal returns the message that turns a request down.
func Refusal(request mad.Message, reason mad.Reason, data []byte) mad.Message {
	if lookup, ok := request.(*mad.SIDRREQ); ok {
		rep := &mad.SIDRREP{Header: answering(request), Status: StatusFor(reason), Service: lookup.Service}
		copy(rep.Private[:], data)
		return rep
	}
	rej := &mad.REJ{Header: answering(request), Reason: reason}
	copy(rej.Private[:], data)
	return rej
}

// mtuRefusal returns the REJ that tells which path MTU would do.
func mtuRefusal(req *mad.REQ, mtu int, data string) *mad.REJ {
	rej := &mad.REJ{Header: answering(req)}
	rej.SetMTU(mtu)
	copy(rej.Private[:], data)
	return rej
}

// These tables translate between the refusals of a connection and those of a lookup.
var (
	statuses = map[mad.Reason]mad.Status{mad.ReasonServiceID: mad.StatusUnsupported, mad.ReasonNoResources: mad.StatusNoQP}
	reasons  = map[mad.Status]mad.Reason{
		mad.StatusUnsupported: mad.ReasonServiceID, mad.StatusRejected: mad.ReasonConsumer,
		mad.StatusNoQP: mad.ReasonNoQP, mad.StatusOK: mad.ReasonNoQP, // which fails only with a reserved number
	}
)

// StatusFor translates the refusal of a connection into that of a lookup.
func StatusFor(r mad.Reason) mad.Status { return cmp.Or(statuses[r], mad.StatusRejected) }

// validQPN reports whether a connection or service may have the number n.
func validQPN(n packet.QPN) bool { return n > packet.ManagementQPN && n != packet.MulticastQPN }
