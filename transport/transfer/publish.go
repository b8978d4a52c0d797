package transfer

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"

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

// A publication is memory with a name. It is registered anew for each client that opens it.
type publication struct {
	access   Access
	register func(*mr.PD, mr.Config) (*mr.Region, error)
}

// A grant is one client's opening of a name. It exists from the moment that Authorize is called. It
// keeps no reference to memory that has been withdrawn.
type grant struct {
	name string
	to   Peer

	// The server's lock guards these.
	region  *mr.Region // nil before the decision, and after a revocation
	revoked bool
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

func (gs grants) of(name string) []*grant { return slices.Collect(maps.Keys(gs[name])) }

// Publish offers buf under a name of up to 1,024 bytes, until [Server.Withdraw] or until the server
// is closed. The slice may be a mapped file. Clients read and write it at any time. Only a [Notice]
// orders their accesses before what the server's program does next.
func (s *Server) Publish(name string, buf []byte, access Access) error {
	return s.publish(name, access, func(pd *mr.PD, cfg mr.Config) (*mr.Region, error) { return pd.Register(buf, cfg) })
}

// PublishStore is like [Server.Publish], for the first size bytes of a store, such as an [os.File].
// The store's methods may be called for several clients at once.
func (s *Server) PublishStore(name string, store mr.Store, size int64, access Access) error {
	if store == nil || size < 0 || int64(int(size)) != size {
		return fmt.Errorf("transfer: publish %q: it needs a store, and a size that is no negative number and fits an int", name)
	}
	return s.publish(name, access, func(pd *mr.PD, cfg mr.Config) (*mr.Region, error) {
		cfg.Batch = true
		return pd.RegisterStore(store, int(size), cfg)
	})
}

func (s *Server) publish(name string, access Access, register func(*mr.PD, mr.Config) (*mr.Region, error)) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case len(name) > control.MaxName:
		return fmt.Errorf("transfer: publish: the name has %d bytes, but may have at most %d", len(name), control.MaxName)
	case s.closed.Err() != nil:
		err = net.ErrClosed
	case access != ReadOnly && access != ReadWrite:
		err = errors.New("the access must be ReadOnly or ReadWrite")
	case s.published[name] != nil:
		err = errors.New("the name is taken")
	default:
		s.published[name] = &publication{access: access, register: register}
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
		g.revoked = true // marked before the name can be published again
	}
	delete(s.published, name)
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
			s.takeBack(g)
		}
	}
}

// takeBack revokes grants. Deregistering a region may wait for a store, so no lock is held meanwhile.
// A grant stays listed until its region is gone, so that a concurrent revocation waits too.
func (s *Server) takeBack(grants ...*grant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range grants {
		g.revoked = true
		if region := g.region; region != nil {
			s.mu.Unlock()
			_ = region.Deregister() // fails only if memory windows are bound, and none are
			s.mu.Lock()
		}
		g.region = nil
		s.grants.remove(g)
	}
}

// open answers a request to open a name. If the name is revoked from that client while Authorize is
// deciding, the decision may be out of date, so Authorize is called again.
func (l *lease) open(m *control.Message) control.Message {
	const tries = 8
	s := l.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(l.grants) >= maxSegments {
		return refusal(control.Full, fmt.Errorf("a client may have %d segments open", maxSegments))
	}
	for range tries {
		g := &grant{name: m.Name, to: Peer{Addr: l.addr, Token: string(m.Body), TLS: l.tls}}
		s.grants.add(g)
		s.mu.Unlock()
		access, err := s.cfg.Authorize(g.to, g.name)
		s.mu.Lock()
		s.grants.remove(g)
		switch {
		case err != nil || access == NoAccess || l.over.Err() != nil:
			return refusal(control.Denied, err)
		case !g.revoked:
			return l.register(g, m.Serial, access)
		}
	}
	return refusal(control.Revoked, nil)
}

func (l *lease) register(g *grant, serial control.Serial, access Access) control.Message {
	p := l.server.published[g.name]
	if p == nil {
		return refusal(control.NotFound, nil)
	}
	writable, rights := min(access, p.access) == ReadWrite, mr.RemoteRead
	if writable {
		rights |= mr.LocalWrite | mr.RemoteWrite
	}
	region, err := p.register(l.pd, mr.Config{Access: rights})
	if err != nil {
		return refusal(control.Full, err)
	}
	g.region, l.grants[serial] = region, g
	l.server.grants.add(g)
	return control.Message{Writable: writable, Memory: region.Remote()}
}
