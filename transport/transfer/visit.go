package transfer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

const (
	// A visit without a connection is kept for awayPatience, or only for returnPatience if the
	// server is draining or full.
	awayPatience   = 10 * time.Minute
	returnPatience = 10 * time.Second

	maxSegments = 4096 // the most that one client may have open
)

var errGoodbye = errors.New("the client has left")

// A visit is the server's side of a client's session. It outlasts its connections. They all share
// the visit's protection domain, so the memory keys that the client holds stay valid.
type visit struct {
	server *Server
	id     control.ID
	addr   netip.Addr
	pd     *mr.PD

	// The server's lock guards these.
	next    *transport.Request // waits for the present connection to be gone
	hangUp  context.CancelFunc // ends the present connection; nil while there is none
	line    *line
	tls     *tls.ConnectionState // of its latest connection
	leftAt  time.Time
	expiry  *time.Timer
	isEnded bool
	grants  map[control.Serial]*grant

	// A goroutine holds turn while it carries out a request, which may go on after the request's
	// connection has ended. The turn guards the fields below.
	turn    chan struct{}
	last    control.Serial // the latest request that has been carried out
	answers [control.Window]*control.Message
}

func (v *visit) isAway() bool { return v.hangUp == nil }

// attach makes r replace the visit's connection. The request is accepted only after the old one
// has been closed, so no late WRITE can overwrite what the client writes on the new connection.
func (v *visit) attach(r *transport.Request) {
	if v.next != nil {
		_ = v.next.Reject(nil) // its sender has given up
	}
	if v.next = r; v.isAway() {
		v.serveNext()
	} else {
		v.hangUp()
	}
}

func (v *visit) serveNext() {
	s, r := v.server, v.next
	var ctx context.Context
	ctx, v.hangUp = context.WithCancel(context.Background())
	if v.next, v.tls = nil, r.Info().TLS; v.expiry != nil {
		v.expiry.Stop()
	}
	s.workers.Go(func() {
		err := v.serve(ctx, r)
		s.mu.Lock()
		defer s.mu.Unlock()
		v.hangUp()
		v.hangUp, v.line, v.leftAt = nil, nil, time.Now()
		switch {
		case v.isEnded:
			v.release()
		case errors.Is(err, errGoodbye) || errors.Is(err, control.ErrMalformed):
			v.end()
		case v.next != nil:
			v.serveNext()
		default:
			v.planExpiry()
		}
	})
}

func (v *visit) planExpiry() {
	s, left, patience := v.server, v.leftAt, awayPatience
	if s.draining {
		patience = returnPatience
	}
	v.expiry = time.AfterFunc(patience-time.Since(left), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if v.isAway() && v.leftAt.Equal(left) {
			v.end()
		}
	})
}

func (v *visit) noteDraining() {
	if v.isAway() {
		v.expiry.Stop()
		v.planExpiry()
	} else if v.line != nil {
		v.line.send(&control.Message{Kind: control.Draining})
	}
}

// end forgets the visit. If it has a connection, its regions are released once the connection has
// ended.
func (v *visit) end() {
	if v.isEnded {
		return
	}
	v.isEnded = true
	delete(v.server.visits, v.id)
	if v.server.perPeer[v.addr]--; v.server.perPeer[v.addr] == 0 {
		delete(v.server.perPeer, v.addr)
	}
	v.server.checkDrained()
	if v.next != nil {
		_ = v.next.Reject(v.server.greeting(control.UnknownSession))
	}
	if v.isAway() {
		v.release()
	} else {
		v.hangUp()
	}
}

// release deregisters the visit's regions. It never waits for a store, since the visit's
// connections are closed.
func (v *visit) release() {
	if v.expiry != nil {
		v.expiry.Stop()
	}
	for _, g := range v.grants {
		if g.revoked = true; g.region != nil {
			_ = g.region.Deregister() // fails only if memory windows are bound, and none are
		}
		v.server.grants.remove(g)
	}
}

// serve accepts r and answers its requests until the connection is gone.
func (v *visit) serve(ctx context.Context, r *transport.Request) error {
	s := v.server
	conn, err := r.Accept(ctx, transport.ConnConfig{
		PD: v.pd, MaxMessage: control.MaxLen, PeerTimeout: s.cfg.PeerTimeout, PrivateData: s.greeting(control.Welcome),
	})
	if errors.Is(err, transport.ErrLimit) {
		_ = r.RejectAsFull()
	}
	if err != nil {
		_ = r.Reject(nil) // unless it is decided already
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	l := newLine(conn)
	s.mu.Lock()
	if v.line = l; s.draining {
		v.noteDraining()
	}
	s.mu.Unlock()
	err = l.run(func(m *control.Message) error { return v.take(ctx, l, m) })
	s.mu.Lock()
	closed := s.closed
	s.mu.Unlock()
	if !closed { // or else the client cannot come back for its answers
		l.cutOff()
	}
	return err
}

// take answers a request on a line. If ctx ends because the line is being replaced, take does not
// wait for Authorize or OnNotice to return.
func (v *visit) take(ctx context.Context, l *line, m *control.Message) error {
	select {
	case v.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	result := make(chan error, 1)
	v.server.workers.Go(func() {
		answer, err := v.answer(m)
		if err == nil {
			l.send(answer)
		}
		<-v.turn
		result <- err
	})
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// answer carries out a request once. A request that is repeated on a later connection gets the same
// answer.
func (v *visit) answer(m *control.Message) (*control.Message, error) {
	kept := &v.answers[m.Serial%control.Window]
	switch {
	case m.Kind == control.Goodbye:
		return nil, errGoodbye
	case *kept != nil && (*kept).Serial == m.Serial:
		return *kept, nil
	case m.Serial != v.last+1 || m.Kind > control.Goodbye:
		return nil, control.ErrMalformed
	}
	answer := v.carryOut(m)
	answer.Kind, answer.Serial = control.Answer, m.Serial
	v.last, *kept = m.Serial, &answer
	return &answer, nil
}

func (v *visit) carryOut(m *control.Message) (answer control.Message) {
	s := v.server
	s.mu.Lock()
	g := v.grants[m.Segment]
	revoked := g == nil || g.revoked
	if m.Kind == control.Close {
		delete(v.grants, m.Segment)
	}
	s.mu.Unlock()
	switch {
	case m.Kind == control.Open:
		return v.open(m)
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
