package transfer

import (
	"errors"
	"fmt"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// Access is what clients may do with a segment.
type Access uint8

// Each of these allows all that the one before does.
const (
	NoAccess Access = iota
	ReadOnly
	ReadWrite
)

// A publication is memory with a name. It is registered anew for each client that opens it.
type publication struct {
	name     string
	access   Access
	register func(*mr.PD, mr.Config) (*mr.Region, error)

	revocations int // guarded by the server's lock
}

// A grant is one client's opening of a publication.
type grant struct {
	*publication
	to      Peer
	region  *mr.Region
	revoked bool // guarded by the server's lock
}

// Publish offers buf under a name of up to 1,024 bytes, until [Server.Withdraw] or the server's
// end. It may be a mapped file. Clients read and write it at any time, and only a [Notice] orders
// what they have done before what the server's program does next.
func (s *Server) Publish(name string, buf []byte, access Access) error {
	return s.publish(name, access, func(pd *mr.PD, cfg mr.Config) (*mr.Region, error) { return pd.Register(buf, cfg) })
}

// PublishStore is [Server.Publish] for the first size bytes of a store, such as an [os.File].
// Several clients may call that at once.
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
	case access != ReadOnly && access != ReadWrite:
		err = errors.New("the access must be ReadOnly or ReadWrite")
	case s.published[name] != nil:
		err = errors.New("the name is taken")
	default:
		s.published[name] = &publication{name: name, access: access, register: register}
		return nil
	}
	return fmt.Errorf("transfer: publish %q: %w", name, err)
}

// Withdraw frees a name, and revokes it from all clients. Once it returns, that memory is never
// touched again. It does nothing if the name is not published.
func (s *Server) Withdraw(name string) {
	s.mu.Lock()
	p := s.published[name]
	delete(s.published, name)
	s.mu.Unlock()
	s.revoke(p, func(Peer) bool { return true })
}

// Revoke takes a name away from the clients that have it open and for which from returns true. Once
// it returns, their operations on it fail with [ErrRevoked]. To keep them from opening it again, have
// Authorize refuse them first.
func (s *Server) Revoke(name string, from func(Peer) bool) {
	s.mu.Lock()
	p := s.published[name]
	s.mu.Unlock()
	s.revoke(p, from)
}

// revoke holds no lock while it calls the program, or waits for a store.
func (s *Server) revoke(p *publication, from func(Peer) bool) {
	var grants []*grant
	s.mu.Lock()
	if p != nil {
		p.revocations++
	}
	for g := range s.grants {
		if g.publication == p {
			grants = append(grants, g)
		}
	}
	s.mu.Unlock()
	for _, g := range grants {
		if from(g.to) {
			s.takeBack(g)
		}
	}
}

// takeBack keeps g listed until its region is gone, so that whoever else revokes it waits for that too.
func (s *Server) takeBack(g *grant) {
	s.mu.Lock()
	g.revoked = true
	s.mu.Unlock()
	_ = g.region.Deregister() // which fails only with windows
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.grants, g)
}

// grant registers a name in a client's domain, or returns the refusal. If the name is revoked while
// Authorize is deciding, that decision may be out of date, so it is asked again.
func (s *Server) grant(to Peer, name string, pd *mr.PD) (*grant, control.Message) {
	const tries = 8
	s.mu.Lock()
	defer s.mu.Unlock()
	for range tries {
		before := s.revocationsOf(name)
		s.mu.Unlock()
		access, err := ReadWrite, error(nil)
		if s.cfg.Authorize != nil {
			access, err = s.cfg.Authorize(to, name)
		}
		s.mu.Lock()
		switch {
		case err != nil || access == NoAccess:
			return nil, refusal(control.Denied, err)
		case s.revocationsOf(name) == before:
			return s.register(&grant{publication: s.published[name], to: to}, access, pd)
		}
	}
	return nil, refusal(control.Revoked, nil)
}

func (s *Server) revocationsOf(name string) int {
	if p := s.published[name]; p != nil {
		return p.revocations
	}
	return 0
}

func (s *Server) register(g *grant, access Access, pd *mr.PD) (_ *grant, _ control.Message) {
	if g.publication == nil {
		return nil, refusal(control.NotFound, nil)
	}
	writable, rights := min(access, g.access) == ReadWrite, mr.RemoteRead
	if writable {
		rights |= mr.LocalWrite | mr.RemoteWrite
	}
	var err error
	if g.region, err = g.register(pd, mr.Config{Access: rights}); err != nil {
		return nil, refusal(control.Full, err)
	}
	s.grants[g] = struct{}{}
	return g, control.Message{Writable: writable, Memory: g.region.Remote()}
}
