package transfer

import (
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport/transfer/internal/control"
	"github.com/goroce/roce/transport/transfer/internal/indirect"
)

// This file is how a server decides on a request to open a name.

var errBanned = errors.New("this client is banned")

// fieldsOf names a client in a log.
func fieldsOf(addr netip.Addr, state *tls.ConnectionState) []zap.Field {
	fields := []zap.Field{zap.Stringer("client", addr)}
	if state != nil && len(state.PeerCertificates) > 0 {
		fields = append(fields, zap.Stringer("certificate", state.PeerCertificates[0].Subject))
	}
	return fields
}

// open answers such a request. If the name is revoked from that client while the program is deciding, the decision
// may be out of date, so it is asked again.
func (l *lease) open(m *control.Message) control.Message {
	const tries = 8
	s := l.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(l.grants) >= maxSegments {
		return refusal(control.Full, fmt.Errorf("a client may have %d segments open", maxSegments))
	}
	for range tries {
		g := &grant{name: m.Name, to: Peer{Addr: l.addr, Token: string(m.Body), TLS: l.tls, Server: s}}
		s.grants.add(g)
		access, found, err := s.decide(g)
		s.grants.remove(g)
		answer := refusal(control.Revoked, nil)
		switch {
		case errors.Is(err, ErrNotFound):
			answer = refusal(control.NotFound, nil)
		case err != nil || access == NoAccess || l.over.Err() != nil:
			answer = refusal(control.Denied, err)
			s.log.Warn("a name is denied", append(g.fields(), zap.Error(err))...)
		case !g.revoked:
			answer = l.register(g, m.Serial, access, found)
		}
		if answer.Status != control.Done && found != nil && found.Release != nil {
			s.mu.Unlock()
			found.Release()
			s.mu.Lock()
		}
		if answer.Status != control.Revoked {
			return answer
		}
	}
	return refusal(control.Revoked, nil)
}

// decide asks the program what a client may do with a name, and for an offer if that is not published. The caller
// holds the lock, which is free meanwhile.
func (s *Server) decide(g *grant) (_ Access, found *Offer, _ error) {
	bans := slices.Collect(maps.Keys(s.bans))
	s.mu.Unlock()
	defer s.mu.Lock()
	if slices.ContainsFunc(bans, func(from *func(Peer) bool) bool { return (*from)(g.to) }) {
		return NoAccess, nil, errBanned
	}
	access, err := s.cfg.Authorize(g.to, g.name)
	if err != nil || access == NoAccess || s.cfg.Find == nil || s.isPublished(g.name) {
		return access, nil, err
	}
	offer, err := s.cfg.Find(g.to, g.name)
	if err != nil {
		return NoAccess, nil, err
	}
	return access, &offer, offer.check()
}

func (s *Server) isPublished(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.published[name] != nil
}

func (l *lease) register(g *grant, serial control.Serial, access Access, offer *Offer) control.Message {
	if offer == nil {
		if offer = l.server.published[g.name]; offer == nil {
			return refusal(control.NotFound, nil)
		}
	}
	writable, cfg := min(access, offer.Access) == ReadWrite, mr.Config{Access: mr.RemoteRead, Batch: offer.Store != nil}
	if writable {
		cfg.Access |= mr.LocalWrite | mr.RemoteWrite
	}
	var region *mr.Region
	var err error
	if offer.Store != nil {
		region, err = l.pd.RegisterStore(offer.Store, int(offer.Size), cfg)
	} else {
		region, err = l.pd.Register(offer.Data, cfg)
	}
	if err != nil {
		return refusal(control.Full, err)
	}
	g.region, g.release, l.grants[serial] = region, offer.Release, g
	l.server.grants.add(g)
	l.server.log.Info("a segment is opened", append(g.fields(), zap.Bool("writable", writable))...)
	answer := control.Message{Writable: writable, Memory: region.Remote(), Body: []byte(offer.Version)}
	if offer.Store == nil { // a store's calls cost more than requests do, and would be cut at each packet
		if l.indirect == nil {
			l.indirect, _ = indirect.Register(engineOf(l.server.dev), l.pd) // at the device's limit the client does without
		}
		if l.indirect != nil {
			answer.Indirect = l.indirect.Key()
		}
	}
	return answer
}
