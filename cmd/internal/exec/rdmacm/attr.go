//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// initQPAttr tells the library what to give ibv_modify_qp for a state.
func (i *id) initQPAttr(r *request, in *abi.Question) error {
	attr := abi.QPAttr{Mask: abi.AttrState, State: in.Argument}
	switch to := in.Argument; {
	case i.port == nil:
		return child.Invalid("the ID is %v, and not tied to the device yet", i.state)
	case to == uint32(qp.Init) || i.space == abi.SpaceUDP:
		i.forInit(&attr)
	case i.peer == nil:
		return child.Invalid("the ID is %v, and has not heard of the peer's queue pair", i.state)
	case to == uint32(qp.RTR):
		attr.Mask |= abi.AttrVector | abi.AttrMTU | abi.AttrDestQPN | abi.AttrRecvPSN | i.ifReliable(abi.AttrResponderDepth|abi.AttrRNRTimer)
		attr.Vector, attr.MTU = i.vector(i.route.Dst), uint32(abi.MTUOf(i.req.MTU))
		attr.DestQPN, attr.RecvPSN, attr.ResponderDepth = i.peer.QPN, i.psn, i.peer.InitiatorDepth
	case to == uint32(qp.RTS):
		attr.Mask |= abi.AttrSendPSN | i.ifReliable(abi.AttrTimeout|abi.AttrRetries|abi.AttrRNRRetries|abi.AttrInitiatorDepth)
		attr.SendPSN, attr.InitiatorDepth = i.peer.PSN, i.peer.ResponderDepth
		attr.Timeout, attr.Retries, attr.RNRRetries = uint8(i.timeout()), i.req.Retries, i.peer.RNRRetries
	default:
		return child.Invalid("there are attributes for INIT, RTR and RTS, but not for state %d", to)
	}
	return r.respond(in.Response, abi.Bytes(&attr))
}

func (i *id) ifReliable(mask abi.AttrMask) abi.AttrMask {
	if i.req.Transport != mad.RC {
		return 0
	}
	return mask
}

func (i *id) forInit(attr *abi.QPAttr) {
	attr.Mask, attr.Port = attr.Mask|abi.AttrPKeyIndex|abi.AttrPort, portNumber
	if i.space == abi.SpaceUDP {
		attr.Mask, attr.QKey = attr.Mask|abi.AttrQKey, transport.DatagramQKey
		return
	}
	attr.Mask |= abi.AttrAccess
	if i.peer != nil {
		attr.Access = uint32(mr.RemoteWrite)
		if i.peer.InitiatorDepth > 0 {
			attr.Access |= uint32(mr.RemoteRead | mr.RemoteAtomic | mr.FlushGlobal)
		}
	}
}
