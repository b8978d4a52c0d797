package qp

import (
	"net/netip"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// RNRForever is the value of [Attr.RNRRetries] that never gives up.
const RNRForever = 7

// An Attr holds the attributes of a queue pair. A zero field leaves its
// attribute as it is, which at first is the default. [QP.Connect] takes them all
// at once; [QP.Modify] takes each in the transitions that it lists. Both copy the
// values, and keep no pointer.
type Attr struct {
	_ [0]func() // keyed literals only, and no ==

	// Access is what peers may do at all, before their keys are checked (RC and UC). The default
	// allows everything.
	Access *mr.Access
	// QKey is what a datagram must carry to be received (UD). The default is 0.
	QKey *packet.QKey

	// Peer is the other end (RC and UC). It has no default.
	Peer Endpoint
	// Source is the local address. The default is the one that reaches the peer. For UD it picks
	// the interface of multicast groups, and of link-local destinations without a zone. If the host
	// loses the address, the queue pair fails.
	Source netip.Addr
	// MTU is the path MTU, which is the most data bytes in one packet: 256, 512, 1024, 2048 or 4096
	// (RC and UC). Both ends must use the same. The default is the lower of the route's and the
	// peer's.
	MTU int
	// ResponderDepth is how many READs and atomics the peer may have outstanding
	// (RC). The default is 16.
	ResponderDepth *int
	// RNRDelay is how long a sender is asked to wait when no receive is posted (RC), which is
	// called "receiver not ready" (RNR). It is rounded up to a value that the protocol has. The
	// default is 0.96 ms. It may also be changed after connecting.
	RNRDelay time.Duration
	// TrafficClass goes into the IP header (RC and UC). Its top six bits are the DSCP, and the
	// other two are left to ECN. The default is 0.
	TrafficClass *uint8
	// HopLimit goes into the IP header (RC and UC). The default is the system's.
	HopLimit uint8
	// ECN lets routers mark packets instead of dropping them (RC). It is off by default, because
	// rxe, Linux's software RoCE driver, ignores the marks.
	ECN *bool

	// SendPSN is the first packet sequence number (PSN) to send. The default is the random one that
	// [QP.Endpoint] returns.
	SendPSN *packet.PSN
	// Timeout is how long to go without an acknowledgement before one of the Retries is used up
	// (RC); 0 waits for ever. Lost packets are probed for much sooner. The default is 1.07 s, or
	// four round trips on a path where that is longer.
	Timeout *time.Duration
	// Retries is how many retries in a row may go by without progress, from 0 to 7
	// (RC). The default is 7.
	Retries *int
	// RNRRetries is how often to wait for a receive to be posted, from 0 to 6, or
	// RNRForever, which is the default (RC).
	RNRRetries *int
	// InitiatorDepth is how many of this end's READs and atomics may be outstanding (RC), at most
	// the peer's ResponderDepth. The default is 16, and 1,024 for READs from a peer that has this
	// module's selective-repeat extension. Setting it also promises that the peer serves that many,
	// so a long READ from a standard peer is then asked for in several pieces at a time.
	InitiatorDepth *int
}

// Info is a snapshot of a queue pair, with the defaults filled in.
type Info struct {
	_ struct{} // keyed literals only

	State  State
	Config Config
	Attr   Attr // no pointer is nil
}

// Query returns the queue pair's state, sizes and attributes.
func (q *QP) Query() Info {
	s := q.shown.settings()
	return Info{State: q.State(), Config: q.cfg, Attr: Attr{
		Access: &s.Access, QKey: &s.QKey, Peer: s.peer, Source: s.source, MTU: s.MTU,
		ResponderDepth: &s.ResponderDepth, RNRDelay: s.RNRDelay,
		TrafficClass: &s.trafficClass, HopLimit: s.hopLimit, ECN: &s.ecn, SendPSN: &s.SendPSN,
		Timeout: &s.Timeout, Retries: &s.Retries, RNRRetries: &s.RNRRetries, InitiatorDepth: &s.InitiatorDepth,
	}}
}
