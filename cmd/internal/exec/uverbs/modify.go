//go:build linux && (amd64 || arm64)

package uverbs

import (
	"cmp"
	"syscall"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

// This file is ibv_modify_qp and ibv_query_qp. The engine has defaults for most attributes, but
// Linux insists on those that the specification lists for each transition, and so must we.

// These masks make up attrsOf, the attributes that apply to each transport: reliable connected (RC),
// unreliable connected (UC) and unreliable datagram (UD).
const (
	commonAttrs    = abi.AttrCurState | abi.AttrNotifyDrained | abi.AttrPKeyIndex | abi.AttrPort | abi.AttrSendPSN
	connectedAttrs = commonAttrs | abi.AttrAccess | abi.AttrVector | abi.AttrMTU | abi.AttrRecvPSN | abi.AttrDestQPN | abi.AttrAltPath | abi.AttrMigration
	retryAttrs     = abi.AttrTimeout | abi.AttrRetries | abi.AttrRNRRetries | abi.AttrInitiatorDepth
	responderAttrs = abi.AttrRNRTimer | abi.AttrResponderDepth
)

var attrsOf = map[qp.Type]abi.AttrMask{
	qp.UD: commonAttrs | abi.AttrQKey,
	qp.UC: connectedAttrs,
	qp.RC: connectedAttrs | retryAttrs | responderAttrs,
}

const (
	rightsAttrs = abi.AttrAccess | abi.AttrQKey
	initAttrs   = rightsAttrs | abi.AttrPKeyIndex | abi.AttrPort
	liveAttrs   = rightsAttrs | abi.AttrCurState | abi.AttrAltPath | abi.AttrMigration | abi.AttrRNRTimer
)

// transitions lists the attributes of each allowed change of state. It leaves out the changes to RESET and
// ERR, which take no attributes.
var transitions = map[[2]qp.State]struct{ required, optional abi.AttrMask }{
	{qp.Reset, qp.Init}: {required: initAttrs},
	{qp.Init, qp.Init}:  {optional: initAttrs},
	{qp.Init, qp.RTR}:   {abi.AttrVector | abi.AttrMTU | abi.AttrDestQPN | abi.AttrRecvPSN | responderAttrs, rightsAttrs | abi.AttrPKeyIndex | abi.AttrAltPath},
	{qp.RTR, qp.RTS}:    {abi.AttrSendPSN | retryAttrs, liveAttrs},
	{qp.RTS, qp.RTS}:    {optional: liveAttrs},
	{qp.RTS, qp.SQD}:    {optional: abi.AttrNotifyDrained},
	{qp.SQD, qp.RTS}:    {optional: liveAttrs},
	{qp.SQD, qp.SQD}:    {optional: initAttrs | retryAttrs | responderAttrs | abi.AttrVector | abi.AttrAltPath | abi.AttrMigration},
	{qp.SQE, qp.RTS}:    {optional: rightsAttrs | abi.AttrCurState},
}

func attrNames(mask abi.AttrMask) string {
	return enum.Flags(mask, []string{
		"STATE", "CUR_STATE", "EN_SQD_ASYNC_NOTIFY", "ACCESS_FLAGS", "PKEY_INDEX", "PORT", "QKEY", "AV", "PATH_MTU",
		"TIMEOUT", "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_QP_RD_ATOMIC", "ALT_PATH", "MIN_RNR_TIMER", "SQ_PSN",
		"MAX_DEST_RD_ATOMIC", "PATH_MIG_STATE", "CAP", "DEST_QPN",
	})
}

func (q *queuePair) checkMask(from, to qp.State, mask abi.AttrMask) error {
	t, exists := transitions[[2]qp.State{from, to}]
	has := attrsOf[q.typ]
	switch missing, extra := t.required&has&^mask, mask&^((t.required|t.optional)&has|abi.AttrState); {
	case !exists && to != qp.Reset && (to != qp.Err || from == qp.Reset):
		return child.Invalid("a queue pair cannot go from %v to %v", from, to)
	case missing != 0:
		return child.Invalid("%v needs %s in attr_mask to go from %v to %v", q.typ, attrNames(missing), from, to)
	case extra != 0:
		return child.Invalid("%v cannot have %s in attr_mask to go from %v to %v", q.typ, attrNames(extra), from, to)
	}
	return nil
}

func (c *context) modifyQP(_ child.Caller, in *abi.ModifyQP) (out abi.None, _ error) {
	q, err := find[*queuePair](c, in.QP)
	if err != nil {
		return out, err
	}
	from := q.State()
	to := from
	if in.Mask&abi.AttrState != 0 {
		to = qp.State(in.State)
	}
	if err := cmp.Or(q.checkMask(from, to, in.Mask), checkValues(in, from)); err != nil {
		return out, err
	}
	shown := q.shown
	attr := merge(&shown, in)
	if in.Mask&abi.AttrVector != 0 {
		if err := q.aim(&attr, &shown, from); err != nil {
			return out, err
		}
	}
	ends := to == qp.Err || to == qp.Reset
	if q.hurry(ends); ends {
		c.checkReceives(q, "ibv_modify_qp", nil)
	} else if q.late != nil {
		q.Ring()
	}
	if err := q.Modify(to, attr); err != nil {
		return out, err
	}
	if q.shown = shown; to == qp.Reset {
		q.empty()
	}
	return out, nil
}

// checkValues finds the faults that the engine would not see.
func checkValues(in *abi.ModifyQP, state qp.State) error {
	const longestTimer = 31
	has := func(attr abi.AttrMask) bool { return in.Mask&attr != 0 }
	switch {
	case has(abi.AttrCurState) && qp.State(in.CurState) != state:
		return child.Invalid("cur_qp_state is %v, but the queue pair is in %v", qp.State(in.CurState), state)
	case has(abi.AttrPKeyIndex) && in.PKeyIndex != 0:
		return child.Invalid("pkey_index is %d, but the port has only index 0", in.PKeyIndex)
	case has(abi.AttrMTU) && in.MTU.Bytes() == 0:
		return child.Invalid("path_mtu is %d, which is none of the IBV_MTU codes", in.MTU)
	case has(abi.AttrTimeout) && in.Timeout > longestTimer, has(abi.AttrRNRTimer) && in.RNRTimer > longestTimer:
		return child.Invalid("timeout and min_rnr_timer may be at most %d", longestTimer)
	case has(abi.AttrPort):
		return checkPort(in.Port)
	}
	return nil
}

// merge copies the attributes that a command sets to shown, and returns them in the engine's terms.
// The peer is left to [queuePair.aim].
func merge(shown *abi.QueriedQP, in *abi.ModifyQP) (attr qp.Attr) {
	const rights = mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic | mr.FlushGlobal | mr.FlushPersistent
	for bit := abi.AttrState; bit <= abi.AttrDestQPN; bit <<= 1 {
		switch in.Mask & bit {
		case abi.AttrAccess:
			shown.Access, attr.Access = in.Access, new(mr.Access(in.Access)&rights)
		case abi.AttrQKey:
			shown.QKey, attr.QKey = in.QKey, &in.QKey
		case abi.AttrPort:
			shown.Port = in.Port
		case abi.AttrVector:
			shown.Dest = in.Dest
		case abi.AttrMTU:
			shown.MTU, attr.MTU = in.MTU, in.MTU.Bytes()
		case abi.AttrDestQPN:
			shown.DestQPN = in.DestQPN
		case abi.AttrRecvPSN:
			shown.RecvPSN = in.RecvPSN & packet.MaxPSN
		case abi.AttrSendPSN:
			shown.SendPSN, attr.SendPSN = in.SendPSN&packet.MaxPSN, new(in.SendPSN&packet.MaxPSN)
		case abi.AttrTimeout:
			if shown.Timeout, attr.Timeout = in.Timeout, new(time.Duration(0)); in.Timeout > 0 {
				*attr.Timeout = mad.Timeout(in.Timeout).Duration()
			}
		case abi.AttrRetries:
			shown.Retries, attr.Retries = in.Retries, new(int(in.Retries))
		case abi.AttrRNRRetries:
			shown.RNRRetries, attr.RNRRetries = in.RNRRetries, new(int(in.RNRRetries))
		case abi.AttrRNRTimer:
			shown.RNRTimer, attr.RNRDelay = in.RNRTimer, packet.Syndrome(in.RNRTimer).RNRDelay()
		case abi.AttrInitiatorDepth:
			shown.InitiatorDepth, attr.InitiatorDepth = in.InitiatorDepth, new(int(in.InitiatorDepth))
		case abi.AttrResponderDepth:
			shown.ResponderDepth, attr.ResponderDepth = in.ResponderDepth, new(int(in.ResponderDepth))
		case abi.AttrMigration:
			shown.Migration = in.Migration
		default:
		}
	}
	return attr
}

// aim sets the peer, traffic class and hop limit in attr from the address vector in shown.
func (q *queuePair) aim(attr *qp.Attr, shown *abi.QueriedQP, from qp.State) error {
	peer, err := peerOf(shown.Dest.Vector())
	attr.TrafficClass, attr.HopLimit = &shown.Dest.TrafficClass, shown.Dest.HopLimit
	switch {
	case err != nil:
		return err
	case from == qp.Init:
		attr.Peer = qp.Endpoint{Addr: peer, QPN: shown.DestQPN, PSN: shown.RecvPSN}
	case shown.Dest.DGID != q.shown.Dest.DGID:
		return child.Refuse(syscall.EOPNOTSUPP, "a queue pair gets another peer only by way of RESET")
	}
	return nil
}

// empty discards what the rings of a queue pair in RESET still hold, and its attributes.
func (q *queuePair) empty() {
	q.dropSends()
	if !q.shared {
		q.recvs.empty()
	}
	q.shown = abi.QueriedQP{Capacity: q.shown.Capacity, SignalAll: q.shown.SignalAll}
}

func (c *context) queryQP(_ child.Caller, in *abi.Object) (out abi.QueriedQP, _ error) {
	q, err := find[*queuePair](c, in.Handle)
	if err != nil {
		return out, err
	}
	out = q.shown
	state := q.State()
	out.State, out.CurState = uint8(state), uint8(state)
	if _, _, draining := q.Progress(); draining {
		out.Draining = 1
	}
	out.SendPSN, out.RecvPSN = q.psns()
	return out, nil
}

// psns returns the next PSN to send and to receive, or what the program has set while those are not in use.
func (q *queuePair) psns() (send, receive packet.PSN) {
	send, receive, _ = q.Progress()
	state := q.State()
	if state < qp.RTR {
		receive = q.shown.RecvPSN
	}
	if state < qp.RTS {
		send = q.shown.SendPSN
	}
	return send, receive
}
