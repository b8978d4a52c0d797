package qp

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp/internal/protocol"
)

const (
	maxRetries       = 7
	defaultReadDepth = 16
	defaultTimeout   = 4096 << 18 * time.Nanosecond // time-out code 18, about 1.07 s
	defaultRNRDelay  = 960 * time.Microsecond
	defaultAccess    = mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic | mr.FlushGlobal | mr.FlushPersistent
)

// fields is a set of attributes.
type fields uint32

const (
	fieldAccess fields = 1 << iota
	fieldQKey
	fieldPeer
	fieldSource
	fieldMTU
	fieldResponderDepth
	fieldRNRDelay
	fieldTrafficClass
	fieldHopLimit
	fieldECN
	fieldSendPSN
	fieldTimeout
	fieldRetries
	fieldRNRRetries
	fieldInitiatorDepth

	fieldMarking = fieldTrafficClass | fieldHopLimit | fieldECN
	fieldRetry   = fieldTimeout | fieldRetries | fieldRNRRetries
)

func (f fields) String() string {
	return enum.Flags(f, []string{
		"Access", "QKey", "Peer", "Source", "MTU", "ResponderDepth", "RNRDelay", "TrafficClass",
		"HopLimit", "ECN", "SendPSN", "Timeout", "Retries", "RNRRetries", "InitiatorDepth",
	})
}

var fieldsOf = map[Type]fields{
	RC: ^fieldQKey,
	UC: fieldAccess | fieldPeer | fieldSource | fieldMTU | fieldTrafficClass | fieldHopLimit | fieldSendPSN,
	UD: fieldQKey | fieldSource | fieldSendPSN,
}

// settings are the attributes in force.
type settings struct {
	protocol.Settings

	peer         Endpoint
	source       netip.Addr
	trafficClass uint8
	hopLimit     uint8
	ecn          bool
	route        engine.Route  // from RTR on, except for UD
	peerGUID     mad.GUID      // of a connection
	movedAt      *atomic.Int64 // see [engine.Terms]
}

func (q *QP) defaultSettings() settings {
	depth := min(defaultReadDepth, q.eng.Limits.ReadDepth)
	return settings{Settings: protocol.Settings{
		Access: defaultAccess, ResponderDepth: depth, InitiatorDepth: depth,
		RNRDelay: defaultRNRDelay, Timeout: defaultTimeout, Retries: maxRetries, RNRRetries: RNRForever,
		SendPSN:   packet.PSN(q.eng.Random()) & packet.MaxPSN,
		Transport: q.cfg.Type.transport(), SharedRecv: q.cfg.SRQ != nil, SendDepth: q.cfg.SendDepth,
		Extensions: q.eng.Extensions, MaxInFlight: q.eng.MaxInFlight,
	}}
}

func setIf[T any](setting, given *T, field fields) fields {
	if given == nil {
		return 0
	}
	*setting = *given
	return field
}

func setUnlessZero[T comparable](setting *T, given T, field fields) fields {
	if given == *new(T) {
		return 0
	}
	return setIf(setting, &given, field)
}

// with returns s as a changes it, after finding the route if resolve is set.
func (s settings) with(a Attr, allowed fields, typ Type, eng *engine.Engine, resolve bool) (settings, error) {
	given := setIf(&s.Access, a.Access, fieldAccess) |
		setIf(&s.QKey, a.QKey, fieldQKey) |
		setUnlessZero(&s.peer, a.Peer, fieldPeer) |
		setUnlessZero(&s.source, a.Source.Unmap(), fieldSource) |
		setUnlessZero(&s.MTU, a.MTU, fieldMTU) |
		setIf(&s.ResponderDepth, a.ResponderDepth, fieldResponderDepth) |
		setUnlessZero(&s.RNRDelay, a.RNRDelay, fieldRNRDelay) |
		setIf(&s.trafficClass, a.TrafficClass, fieldTrafficClass) |
		setUnlessZero(&s.hopLimit, a.HopLimit, fieldHopLimit) |
		setIf(&s.ecn, a.ECN, fieldECN) |
		setIf(&s.SendPSN, a.SendPSN, fieldSendPSN) |
		setIf(&s.Timeout, a.Timeout, fieldTimeout) |
		setIf(&s.Retries, a.Retries, fieldRetries) |
		setIf(&s.RNRRetries, a.RNRRetries, fieldRNRRetries) |
		setIf(&s.InitiatorDepth, a.InitiatorDepth, fieldInitiatorDepth)
	if extra := given &^ fieldsOf[typ]; extra != 0 {
		return s, fmt.Errorf("%v has no attribute %v", typ, extra)
	}
	if extra := given &^ allowed; extra != 0 {
		return s, fmt.Errorf("%v cannot be set in this transition", extra)
	}
	s.PeerQPN, s.FixedTimeout = s.peer.QPN, s.FixedTimeout || a.Timeout != nil
	if a.InitiatorDepth != nil {
		s.KnownDepth, s.CapsReads = true, true
	}
	err := s.check(eng.Limits)
	if err == nil && resolve && typ != UD {
		err = s.resolve(eng)
	}
	s.RNRDelay = packet.RNRNAK(s.RNRDelay).RNRDelay()
	s.route.TrafficClass, s.route.HopLimit = s.trafficClass&^link.ECNMask, s.hopLimit
	if s.ecn {
		s.route.TrafficClass |= link.ECNCapable
	}
	return s, err
}

func (s *settings) check(limits engine.Limits) error {
	switch {
	case s.Timeout < 0 || s.RNRDelay < 0:
		return errors.New("neither Timeout nor RNRDelay can be negative")
	case s.SendPSN > packet.MaxPSN || s.peer.PSN > packet.MaxPSN:
		return fmt.Errorf("PSN %v is over 24 bits", max(s.SendPSN, s.peer.PSN))
	case s.Retries < 0 || s.Retries > maxRetries || s.RNRRetries < 0 || s.RNRRetries > RNRForever:
		return fmt.Errorf("retry counts run from 0 to 7, but Retries is %d and RNRRetries %d", s.Retries, s.RNRRetries)
	}
	for _, mtu := range []int{s.MTU, s.peer.MTU} {
		if err := path.CheckMTU(mtu); err != nil {
			return err
		}
	}
	return cmp.Or(
		checkRange("ResponderDepth", s.ResponderDepth, 0, limits.ReadDepth),
		checkRange("InitiatorDepth", s.InitiatorDepth, 0, limits.ReadDepth),
	)
}

// resolve finds the route to the peer, and the path MTU.
func (s *settings) resolve(eng *engine.Engine) (err error) {
	peer := s.peer
	switch {
	case peer == Endpoint{}:
		return errors.New("the peer's endpoint is missing")
	case peer.QPN <= packet.ManagementQPN || peer.QPN >= packet.MulticastQPN:
		return fmt.Errorf("the peer's QP number %v is reserved or over 24 bits", peer.QPN)
	case peer.Addr.Addr().IsMulticast():
		return fmt.Errorf("%v is a multicast group, which only UD can reach", peer.Addr.Addr())
	}
	if s.route, err = eng.Route(s.source, peer.Addr); err != nil {
		return err
	}
	s.source, s.peer.Addr = s.route.Src.Addr(), s.route.Dst
	s.MTU = cmp.Or(s.MTU, min(s.route.MTU, cmp.Or(peer.MTU, path.MaxMTU)))
	if peer.MTU != 0 && s.MTU > peer.MTU {
		return fmt.Errorf("path MTU %d is above the peer's, which is %d", s.MTU, peer.MTU)
	}
	return s.route.Fit(s.MTU)
}
