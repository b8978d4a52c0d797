package transfer

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"

	"go.uber.org/zap"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// Access is what clients may do with a segment.
type Access uint8

// Each of these levels allows all that the one before it does.
const (
	NoAccess Access = iota
	ReadOnly
	ReadWrite
)

// An Offer is memory for clients to open. It is registered anew for each that does.
type Offer struct {
	_ struct{} // keyed literals only

	// The memory is Data, which may be a mapped file, or else the first Size bytes of Store.
	Data  []byte
	Store mr.Store
	Size  int64

	Access Access

	// Version tells these contents from others under the same name, in up to 256 bytes. Clients never mix
	// replicas whose versions differ.
	Version string

	// Release, if set, is called once when an offer of [ServerConfig.Find] will never be touched again.
	Release func()
}

const maxVersion = 256 // short, since each lease keeps its latest answers

func (o *Offer) check() error {
	switch {
	case o.Access != ReadOnly && o.Access != ReadWrite:
		return errors.New("the access must be ReadOnly or ReadWrite")
	case o.Size < 0 || int64(int(o.Size)) != o.Size || o.Store == nil && o.Size != 0 || o.Store != nil && o.Data != nil:
		return errors.New("it needs either data, or a store and a size that is no negative number and fits an int")
	case len(o.Version) > maxVersion:
		return fmt.Errorf("a version may have at most %d bytes", maxVersion)
	}
	return nil
}

// A grant is one client's opening of a name. It exists from the moment that Authorize is called. It
// keeps no reference to memory that has been withdrawn.
type grant struct {
	name string
	to   Peer

	// The server's lock guards these.
	region  *mr.Region // nil before the decision, and after a revocation
	revoked bool
	release func() // of an offer that was found for it
}

func (g *grant) fields() []zap.Field {
	return append(fieldsOf(g.to.Addr, g.to.TLS), zap.String("name", g.name))
}

// grants lists a server's grants by their names.
type grants map[string]map[*grant]struct{}

func (gs grants) add(g *grant) {
	if gs[g.name] == nil {
		gs[g.name] = make(map[*grant]struct{})
	}
	gs[g.name][g] = struct{}{}
}

func (gs grants) remove(g *grant) {
	if delete(gs[g.name], g); len(gs[g.name]) == 0 {
		delete(gs, g.name)
	}
}

func (gs grants) anyOpen(name string) bool {
	for g := range gs[name] {
		if g.region != nil {
			return true
		}
	}
	return false
}

func (gs grants) of(name string) []*grant { return slices.Collect(maps.Keys(gs[name])) }

// Publish offers buf under a name of up to 1,024 bytes, until [Server.Withdraw] or until the server
// is closed. The slice may be a mapped file. Clients read and write it at any time. Only a [Notice]
// orders their accesses before what the server's program does next.
func (s *Server) Publish(name string, buf []byte, access Access) error {
	return s.PublishWith(name, Offer{Data: buf, Access: access})
}

// PublishStore is like [Server.Publish], for the first size bytes of a store, such as an [os.File].
// The store's methods may be called for several clients at once.
func (s *Server) PublishStore(name string, store mr.Store, size int64, access Access) error {
	if store == nil {
		return fmt.Errorf("transfer: publish %q: it needs a store", name)
	}
	return s.PublishWith(name, Offer{Store: store, Size: size, Access: access})
}

// PublishWith is the general form of those two. The offer must have no Release.
func (s *Server) PublishWith(name string, offer Offer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := offer.check()
	switch {
	case len(name) > control.MaxName:
		return fmt.Errorf("transfer: publish: the name has %d bytes, but may have at most %d", len(name), control.MaxName)
	case s.closed.Err() != nil:
		err = net.ErrClosed
	case offer.Release != nil:
		err = errors.New("published memory is free once Withdraw returns, and so has no Release")
	case s.published[name] != nil:
		err = errors.New("the name is taken")
	case err == nil:
		s.published[name] = &offer
		return nil
	}
	return fmt.Errorf("transfer: publish %q: %w", name, err)
}

// Withdraw frees a name, and revokes it from all clients. Once it returns, that memory is never
// touched again. It does nothing if the name is not published.
func (s *Server) Withdraw(name string) {
	s.mu.Lock()
	var grants []*grant
	if s.published[name] != nil {
		grants = s.grants.of(name)
	}
	for _, g := range grants {
		s.log.Info("a segment is revoked", g.fields()...)
		g.revoked = true // marked before the name can be published again
	}
	delete(s.published, name)
	s.forgetIfGone(name)
	s.mu.Unlock()
	s.takeBack(grants...)
}

// Revoke takes a name away from the clients that have it open and for which from returns true, or
// from all clients if from is nil. Once it returns, their operations on the segment fail with
// [ErrRevoked]. To keep them from opening it again, have Authorize refuse them first.
func (s *Server) Revoke(name string, from func(Peer) bool) {
	s.mu.Lock()
	grants := s.grants.of(name)
	s.mu.Unlock()
	for _, g := range grants {
		if from == nil || from(g.to) {
			s.log.Info("a segment is revoked", g.fields()...)
			s.takeBack(g)
		}
	}
}

// Ban revokes every name from the clients for which from returns true, or from all if it is nil, and denies them
// any until lift is called. From may be called for several clients at once.
func (s *Server) Ban(from func(Peer) bool) (lift func()) {
	if from == nil {
		from = func(Peer) bool { return true }
	}
	s.mu.Lock()
	s.bans[&from] = struct{}{}
	names := slices.Collect(maps.Keys(s.grants))
	s.mu.Unlock()
	for _, name := range names {
		s.Revoke(name, from)
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.bans, &from)
	}
}

// takeBack revokes grants. Deregistering a region may wait for a store, so no lock is held meanwhile.
// A grant stays listed until its region is gone, so that a concurrent revocation waits too.
func (s *Server) takeBack(grants ...*grant) {
	for _, g := range grants {
		s.mu.Lock()
		g.revoked = true
		if region := g.region; region != nil {
			s.mu.Unlock()
			_ = region.Revoke() // fails only if memory windows are bound, and none are
			s.mu.Lock()
		}
		wasOpen, release := g.region != nil, g.release
		if wasOpen {
			s.count(&s.past, g, 0)
		}
		g.region, g.release = nil, nil
		s.grants.remove(g)
		s.forgetIfGone(g.name)
		unused := wasOpen && !s.grants.anyOpen(g.name)
		if s.mu.Unlock(); release != nil {
			release()
		}
		if unused && s.cfg.OnUnused != nil {
			s.cfg.OnUnused(g.name)
		}
	}
}
