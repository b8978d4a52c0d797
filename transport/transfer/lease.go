package transfer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
	"github.com/goroce/roce/transport/transfer/internal/indirect"
)

const (
	// A lease without a connection is kept for awayTimeout, or only for returnTimeout if the
	// server is draining or full.
	awayTimeout   = 10 * time.Minute
	returnTimeout = 10 * time.Second

	maxSegments = 4096 // the most that one client may have open
)

// A lease is the server's side of a client's association. It outlasts its connections. They all
// share its protection domain, so the memory keys that the client holds stay valid.
//
// One goroutine serves its connections, one after another. A second carries out its requests, so
// that a connection can be replaced without waiting for Authorize or OnNotice.
type lease struct {
	server   *Server
	id       control.ID
	addr     netip.Addr
	pd       *mr.PD
	over     context.Context // ends with the lease
	cancel   context.CancelFunc
	requests chan receivedRequest

	// The server's lock guards these.
	next      *transport.Request   // waits for the present connection to be gone
	interrupt context.CancelFunc   // ends the present connection, or the wait for one
	tls       *tls.ConnectionState // of its latest connection
	leftAt    time.Time            // zero while there is a connection
	grants    map[control.Serial]*grant
	indirect  *indirect.Region // from the first opening of a slice
}

type receivedRequest struct {
	*control.Message
	from *controlConn
}

// beginLease gives a new client a lease. The caller holds the server's lock.
func (s *Server) beginLease(id control.ID, addr netip.Addr, r *transport.Request) {
	l := &lease{
		server: s, id: id, addr: addr, pd: s.dev.NewPD(), requests: make(chan receivedRequest),
		next: r, interrupt: func() {}, tls: r.Info().TLS, grants: make(map[control.Serial]*grant),
	}
	l.over, l.cancel = context.WithCancel(s.closed)
	s.leases[id] = l
	s.perPeer[addr]++
	s.workers.Go(l.serveAll)
	s.workers.Go(l.answerAll)
}

// attach makes r replace the lease's connection. The request is accepted only after the old one
// has been closed, so no late WRITE can overwrite what the client writes on the new connection.
// The caller holds the server's lock.
func (l *lease) attach(r *transport.Request) {
	if l.next != nil {
		_ = l.next.Reject(nil) // its sender has given up
	}
	l.next, l.tls, l.leftAt = r, r.Info().TLS, time.Time{}
	l.interrupt()
}

// end takes the lease out of the server's tables. The caller holds the server's lock.
func (l *lease) end() {
	s := l.server
	if l.cancel(); s.leases[l.id] != l {
		return
	}
	delete(s.leases, l.id)
	if s.perPeer[l.addr]--; s.perPeer[l.addr] == 0 {
		delete(s.perPeer, l.addr)
		delete(s.past.Clients, l.addr)
	}
	if l.next != nil {
		_ = l.next.Reject(s.greeting(control.Unknown))
	}
	s.checkDrained()
}

// serveAll runs until the lease is over, and then deregisters its regions.
func (l *lease) serveAll() {
	s := l.server
	s.mu.Lock()
	for expired := false; l.over.Err() == nil && (!expired || l.next != nil); {
		ctx, cancel := context.WithCancel(l.over)
		r := l.next
		if l.next, l.interrupt = nil, cancel; r == nil {
			l.leftAt = time.Now()
		}
		s.mu.Unlock()
		if expired = r == nil && !s.awaitReturn(ctx); r != nil {
			l.serve(ctx, r)
		}
		cancel()
		s.mu.Lock()
	}
	l.end()
	grants := slices.Collect(maps.Values(l.grants))
	s.mu.Unlock()
	s.takeBack(grants...)
	if l.indirect != nil {
		l.indirect.Close()
	}
}

// awaitReturn reports whether ctx ends before a client has been away for too long. None can return
// once the listener's device is closed.
func (s *Server) awaitReturn(ctx context.Context) bool {
	await := func(timeout time.Duration, sooner <-chan struct{}) {
		select {
		case <-ctx.Done():
		case <-s.listener.Done():
		case <-sooner:
		case <-time.After(timeout):
		}
	}
	await(returnTimeout, nil)
	await(awayTimeout-returnTimeout, s.draining.Done())
	return ctx.Err() != nil
}

// serve accepts r, and passes its requests on until ctx ends or the connection is gone.
func (l *lease) serve(ctx context.Context, r *transport.Request) {
	s := l.server
	conn, err := r.Accept(ctx, transport.ConnConfig{
		PD: l.pd, MaxMessage: control.MaxLen, PeerTimeout: s.cfg.PeerTimeout, PrivateData: s.greeting(control.Welcome),
	})
	if errors.Is(err, transport.ErrLimit) {
		_ = r.RejectAsFull()
	}
	if err != nil {
		_ = r.Reject(nil) // unless it is decided already
		return
	}
	c := newControlConn(conn, &s.workers)
	defer context.AfterFunc(s.draining, func() { c.send(&control.Message{Kind: control.Draining}) })()
	err = c.receive(ctx, func(m *control.Message) error {
		select {
		case l.requests <- receivedRequest{m, c}:
		case <-ctx.Done():
		}
		return ctx.Err()
	})
	if errors.Is(err, transport.ErrUnreachable) {
		s.log.Warn("a client is gone without a goodbye", append(fieldsOf(l.addr, conn.Info().TLS), zap.Error(err))...)
	}
	if errors.Is(err, control.ErrMalformed) {
		l.cancel()
	}
	if s.closed.Err() != nil {
		_ = c.Close() // which goes on delivering, since the client cannot come back for its answers
	} else {
		abort(conn)
	}
}

// answerAll carries out each request once. One that is repeated on a later connection gets the same
// answer. A goodbye ends the lease, and so does anything that the protocol does not allow.
func (l *lease) answerAll() {
	defer l.cancel()
	var answers [control.Window]*control.Message
	for next := control.Serial(1); ; {
		var r receivedRequest
		select {
		case r = <-l.requests:
		case <-l.over.Done():
			return
		}
		kept := &answers[r.Serial%control.Window]
		switch {
		case r.Kind >= control.Goodbye:
			return
		case r.Serial == next:
			answer := l.carryOut(r.Message)
			answer.Kind, answer.Serial = control.Answer, next
			*kept, next = &answer, next+1
		case *kept == nil || (*kept).Serial != r.Serial:
			return
		}
		r.from.send(*kept)
	}
}

func (l *lease) carryOut(m *control.Message) (answer control.Message) {
	s := l.server
	s.mu.Lock()
	g := l.grants[m.Segment]
	revoked := g == nil || g.revoked
	if m.Kind == control.Close {
		delete(l.grants, m.Segment)
	}
	s.mu.Unlock()
	switch {
	case m.Kind == control.Open:
		return l.open(m)
	case m.Kind == control.Close && g != nil:
		s.takeBack(g)
	case m.Kind == control.Notify && revoked:
		return refusal(control.Revoked, nil)
	case m.Kind == control.Notify && s.cfg.OnNotice != nil:
		if err := s.cfg.OnNotice(Notice{From: g.to, Name: g.name, Data: m.Body}); err != nil {
			return refusal(control.Failed, err)
		}
	}
	return answer
}

// isSamePeer reports whether two handshakes show the same names, as a certificate and its renewal do.
func isSamePeer(a, b *tls.ConnectionState) bool { return namesIn(a) == namesIn(b) }

func namesIn(state *tls.ConnectionState) string {
	if state == nil || len(state.PeerCertificates) == 0 {
		return ""
	}
	c := state.PeerCertificates[0]
	return fmt.Sprintf("%q %q %q %q %q", c.RawSubject, c.DNSNames, c.IPAddresses, c.URIs, c.EmailAddresses)
}
