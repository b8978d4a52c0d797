package qp

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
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
	access         mr.Access
	qkey           packet.QKey
	peer           Endpoint
	source         netip.Addr
	mtu            int
	responderDepth int
	rnrDelay       time.Duration
	trafficClass   uint8
	hopLimit       uint8
	ecn            bool
	sendPSN        packet.PSN
	timeout        time.Duration
	retries        int
	rnrRetries     int
	initiatorDepth int

	given        fields       // those that are not defaults
	isConnection bool         // a handshake has connected the RC queue pair
	peerGUID     mad.GUID     // of a connection
	capsReads    bool         // initiatorDepth is the application's choice, and so holds for any peer
	route        engine.Route // from RTR on, except for UD
}

func defaultSettings(eng *engine.Engine) settings {
	depth := min(defaultReadDepth, eng.Limits.ReadDepth)
	return settings{
		access: defaultAccess, responderDepth: depth, initiatorDepth: depth,
		rnrDelay: defaultRNRDelay, timeout: defaultTimeout, retries: maxRetries, rnrRetries: RNRForever,
		sendPSN: packet.PSN(eng.Random()) & packet.MaxPSN,
	}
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
	given := setIf(&s.access, a.Access, fieldAccess) |
		setIf(&s.qkey, a.QKey, fieldQKey) |
		setUnlessZero(&s.peer, a.Peer, fieldPeer) |
		setUnlessZero(&s.source, a.Source.Unmap(), fieldSource) |
		setUnlessZero(&s.mtu, a.MTU, fieldMTU) |
		setIf(&s.responderDepth, a.ResponderDepth, fieldResponderDepth) |
		setUnlessZero(&s.rnrDelay, a.RNRDelay, fieldRNRDelay) |
		setIf(&s.trafficClass, a.TrafficClass, fieldTrafficClass) |
		setUnlessZero(&s.hopLimit, a.HopLimit, fieldHopLimit) |
		setIf(&s.ecn, a.ECN, fieldECN) |
		setIf(&s.sendPSN, a.SendPSN, fieldSendPSN) |
		setIf(&s.timeout, a.Timeout, fieldTimeout) |
		setIf(&s.retries, a.Retries, fieldRetries) |
		setIf(&s.rnrRetries, a.RNRRetries, fieldRNRRetries) |
		setIf(&s.initiatorDepth, a.InitiatorDepth, fieldInitiatorDepth)
	if extra := given &^ fieldsOf[typ]; extra != 0 {
		return s, fmt.Errorf("%v has no attribute %v", typ, extra)
	}
	if extra := given &^ allowed; extra != 0 {
		return s, fmt.Errorf("%v cannot be set in this transition", extra)
	}
	s.given |= given
	s.capsReads = s.capsReads || given&fieldInitiatorDepth != 0
	err := s.check(eng.Limits)
	if err == nil && resolve && typ != UD {
		err = s.resolve(eng)
	}
	s.rnrDelay = packet.RNRNAK(s.rnrDelay).RNRDelay()
	s.route.TrafficClass, s.route.HopLimit = s.trafficClass&^link.ECNMask, s.hopLimit
	if s.ecn {
		s.route.TrafficClass |= link.ECNCapable
	}
	return s, err
}

func (s *settings) check(limits engine.Limits) error {
	switch {
	case s.timeout < 0 || s.rnrDelay < 0:
		return errors.New("neither Timeout nor RNRDelay can be negative")
	case s.sendPSN > packet.MaxPSN || s.peer.PSN > packet.MaxPSN:
		return fmt.Errorf("PSN %v is over 24 bits", max(s.sendPSN, s.peer.PSN))
	case s.retries < 0 || s.retries > maxRetries || s.rnrRetries < 0 || s.rnrRetries > RNRForever:
		return fmt.Errorf("retry counts run from 0 to 7, but Retries is %d and RNRRetries %d", s.retries, s.rnrRetries)
	}
	for _, mtu := range []int{s.mtu, s.peer.MTU} {
		if err := path.CheckMTU(mtu); err != nil {
			return err
		}
	}
	return cmp.Or(
		checkRange("ResponderDepth", s.responderDepth, 0, limits.ReadDepth),
		checkRange("InitiatorDepth", s.initiatorDepth, 0, limits.ReadDepth),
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
	s.mtu = cmp.Or(s.mtu, min(s.route.MTU, cmp.Or(peer.MTU, path.MaxMTU)))
	if peer.MTU != 0 && s.mtu > peer.MTU {
		return fmt.Errorf("path MTU %d is above the peer's, which is %d", s.mtu, peer.MTU)
	}
	return s.route.Fit(s.mtu)
}
