package sealed

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// A party is a device whose certificate and clock can be changed, and which can stop trusting its peer.
type party struct {
	*rocetest.Host
	dev *transport.Device

	cert    atomic.Pointer[tls.Certificate]
	lag     atomic.Int64 // of its clock
	revoked atomic.Bool  // the peer's certificate is
}

// A couple is a client, and a server that listens for connections and for streams.
type couple struct {
	*rocetest.Network
	t              *testing.T
	ca             *authority
	client, server *party
	conns          <-chan *transport.Conn
	streams        net.Listener
}

func inCouple(t *testing.T, f func(*testing.T, *couple)) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}})
		c := &couple{Network: n, t: t, ca: newAuthority()}
		c.server, c.client = c.newParty(n.NewHost()), c.newParty(n.NewHost())
		c.conns, c.streams = acceptAll(c.server.dev), must(stream.Listen(c.server.dev, ":2"))
		f(t, c)
	})
}

func (c *couple) newParty(host *rocetest.Host) *party {
	p, cfg := &party{Host: host}, c.ca.device("unused")
	c.renew(p, 24*time.Hour)
	cfg.Addr, cfg.TLS.Certificates = host.Addr().String(), nil
	cfg.TLS.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return p.cert.Load(), nil }
	cfg.TLS.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return p.cert.Load(), nil }
	cfg.TLS.Time = func() time.Time { return time.Now().Add(-time.Duration(p.lag.Load())) }
	cfg.TLS.VerifyConnection = func(tls.ConnectionState) error {
		if p.revoked.Load() {
			return errors.New("revoked")
		}
		return nil
	}
	p.dev = host.Open(cfg)
	return p
}

func (c *couple) renew(p *party, validFor time.Duration) {
	p.cert.Store(new(c.ca.issue(time.Now().Add(validFor), p.Addr().String())))
}

// A tie is a connection of any kind.
type tie struct {
	tls   []*tls.ConnectionState // of both ends, if the kind shows them
	use   func() error
	close func()
}

var ties = map[string]func(*couple) (tie, error){
	"Conn": func(c *couple) (tie, error) {
		ctx := c.t.Context()
		a, err := c.client.dev.Dial(ctx, "10.0.0.1:1")
		if err != nil {
			return tie{}, err
		}
		b := <-c.conns
		return tie{[]*tls.ConnectionState{a.Info().TLS, b.Info().TLS}, func() error {
			err := a.Send(ctx, nil)
			if err == nil {
				_, err = b.Recv(ctx, nil)
			}
			return err
		}, func() { _, _ = a.Close(), b.Close() }}, nil
	},
	"stream": func(c *couple) (tie, error) {
		a, err := stream.Dial(c.t.Context(), c.client.dev, "10.0.0.1:2")
		if err != nil {
			return tie{}, err
		}
		b := must(c.streams.Accept())
		return tie{[]*tls.ConnectionState{a.(*stream.Conn).TLS(), b.(*stream.Conn).TLS()}, func() error {
			_, err := a.Write([]byte{1})
			if err == nil {
				_, err = io.ReadFull(b, make([]byte, 1))
			}
			return err
		}, func() { _, _ = a.Close(), b.Close() }}, nil
	},
	"by hand": func(c *couple) (tie, error) {
		a, b := c.client.NewEnd(rocetest.EndConfig{Size: 8}), c.server.NewEnd(rocetest.EndConfig{Size: 8})
		rocetest.Connect(a, b)
		use := func() error { return a.QP.Do(c.t.Context(), qp.SendWR{Op: qp.Write}) }
		return tie{use: use, close: func() { _, _ = a.QP.Destroy(), b.QP.Destroy() }}, use()
	},
}

func forEachTie(t *testing.T, f func(t *testing.T, c *couple, connect func() (tie, error))) {
	for kind, connect := range ties {
		t.Run(kind, func(t *testing.T) {
			inCouple(t, func(t *testing.T, c *couple) { f(t, c, func() (tie, error) { return connect(c) }) })
		})
	}
}

func sessions(dev *transport.Device) (n int) {
	dev.EndSessions(func(netip.AddrPort, *tls.ConnectionState) bool { n++; return false })
	return n
}

func TestNewConnectionsShowRenewedCertificates(t *testing.T) {
	forEachTie(t, func(t *testing.T, c *couple, connect func() (tie, error)) {
		var first tie
		for minute := range 90 {
			if minute%30 == 0 {
				c.renew(c.client, time.Hour)
				c.renew(c.server, time.Hour)
			}
			latest := must(connect())
			for _, state := range latest.tls {
				if left := time.Until(state.PeerCertificates[0].NotAfter); left < 19*time.Minute {
					t.Fatalf("in minute %d a connection shows a certificate with %v left", minute, left)
				}
			}
			if minute == 0 {
				first = latest
			} else {
				latest.close()
			}
			if time.Sleep(time.Minute); first.use() != nil {
				t.Fatalf("in minute %d the first connection fails: %v", minute, first.use())
			}
		}
		if n := sessions(c.server.dev); n > 6 { // the first, the latest and one that is idle, in each direction
			t.Errorf("%d sessions are left", n)
		}
	})
}

func TestOnlyNewConnectionsNeedAValidCertificate(t *testing.T) {
	for name, lapse := range map[string]struct {
		prepare func(*couple)
		after   time.Duration
		revoke  func(*couple) *party
	}{
		"the client's expires": {prepare: func(c *couple) { c.renew(c.client, time.Minute) }, after: 62 * time.Second},
		"the server's expires": {prepare: func(c *couple) { c.renew(c.server, time.Minute) }, after: 62 * time.Second},
		"the client does not know that its own has expired": {prepare: func(c *couple) {
			c.renew(c.client, time.Minute)
			c.client.lag.Store(int64(time.Hour))
		}, after: 62 * time.Second},
		"the client's is revoked": {revoke: func(c *couple) *party { return c.server }, after: 10 * time.Minute},
		"the server's is revoked": {revoke: func(c *couple) *party { return c.client }, after: 10 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			forEachTie(t, func(t *testing.T, c *couple, connect func() (tie, error)) {
				if lapse.prepare != nil {
					lapse.prepare(c)
				}
				old := must(connect())
				if lapse.revoke != nil {
					lapse.revoke(c).revoked.Store(true)
				}
				time.Sleep(lapse.after)
				if _, err := connect(); err == nil || old.tls != nil && !errors.Is(err, transport.ErrEncryption) {
					t.Errorf("a new connection gets %v", err)
				}
				if err := old.use(); err != nil {
					t.Errorf("the old connection fails: %v", err)
				}
				for _, p := range []*party{c.client, c.server} {
					c.renew(p, time.Hour)
					p.revoked.Store(false)
				}
				time.Sleep(2 * time.Second)
				must(0, must(connect()).use())
			})
		})
	}
}

func TestAVerificationThatOutlastsItsCertificateAdmitsNoMore(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		ca := newAuthority()
		server, client := ca.device("unused"), ca.device("c")
		server.TLS.Certificates[0] = ca.issue(time.Now().Add(time.Second), "10.0.0.1")
		client.TLS.VerifyConnection = func(tls.ConnectionState) error {
			time.Sleep(2 * time.Second)
			return nil
		}
		acceptAll(w.open(server))
		if _, err := w.open(client).Dial(t.Context(), "10.0.0.1:1"); !errors.Is(err, transport.ErrEncryption) {
			t.Errorf("got %v", err)
		}
	})
}

// The sessions of the two directions begin at different times, and so may show different keys.
func TestQueuePairsByHandWhileKeysChange(t *testing.T) {
	inCouple(t, func(t *testing.T, c *couple) {
		must(ties["Conn"](c))
		for range 25 {
			c.renew(c.client, 90*time.Second)
			c.renew(c.server, time.Hour)
			a, b := c.client.NewEnd(rocetest.EndConfig{}), c.server.NewEnd(rocetest.EndConfig{})
			must(0, a.QP.Connect(b.QP.Endpoint(), qp.Attr{}))
			time.Sleep(time.Minute)
			must(0, b.QP.Connect(a.QP.Endpoint(), qp.Attr{}))
			send(t, a, b)
			send(t, b, a)
		}
	})
}

func TestSessionsWhoseEndIsLostDoNotPileUp(t *testing.T) {
	inCouple(t, func(t *testing.T, c *couple) {
		old := must(ties["by hand"](c))
		for range 3 {
			time.Sleep(10 * time.Minute)
			must(ties["Conn"](c)).close()
			time.Sleep(time.Second)
			c.Partition(c.client.Host, c.server.Host)
			time.Sleep(5 * time.Minute)
			c.Heal(c.client.Host, c.server.Host)
		}
		if n := sessions(c.server.dev); n != 2 || old.use() != nil {
			t.Errorf("the server has %d sessions, and the queue pair that needs two gets %v", n, old.use())
		}
	})
}

func TestStreamsFindEachServerBehindABalancerAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}})
		var servers []string
		for range 3 {
			host := n.NewHost()
			must(stream.Listen(host.Open(keyed(1)), ":2"))
			servers = append(servers, host.Addr().String()+":4791")
		}
		n.Forward("10.9.9.9:4791", servers...)
		client := n.NewHost().Open(keyed(1))
		must(stream.Dial(t.Context(), client, "10.9.9.9:2")) // whose trunk is the first to go stale
		time.Sleep(5 * time.Minute)
		for round := range 2 {
			reached := make(map[string]bool)
			for range 30 {
				conn := must(stream.Dial(t.Context(), client, "10.9.9.9:2")).(*stream.Conn)
				reached[string(conn.TLS().PeerCertificates[0].Raw)] = true
				time.Sleep(10 * time.Second)
			}
			if len(reached) < len(servers) {
				t.Fatalf("in round %d, dials reach %d servers", round, len(reached))
			}
		}
	})
}

func TestDatagramsMoveToANewSessionWithoutAPause(t *testing.T) {
	inCouple(t, func(t *testing.T, c *couple) {
		ud := rocetest.EndConfig{QP: qp.Config{Type: qp.UD}}
		a, b := c.client.NewEnd(ud), c.server.NewEnd(ud)
		rocetest.Connect(a, b)
		c.renew(c.client, 15*time.Minute)
		send(t, a, b)
		c.renew(c.client, time.Hour)
		for end := time.Now().Add(25 * time.Minute); time.Now().Before(end); time.Sleep(2 * time.Second) {
			start := time.Now()
			if send(t, a, b); time.Since(start) > 2*time.Millisecond {
				t.Fatalf("a datagram has taken %v", time.Since(start))
			}
		}

		c.server.revoked.Store(true)
		time.Sleep(11 * time.Minute)
		must(b.QP.PostRecv(qp.RecvWR{SGL: []mr.Span{b.Region.Span(0, 100)}}))
		must(a.QP.PostSend(qp.SendWR{Op: qp.Send, To: must(a.QP.NewAddressHandle(qp.Destination{Addr: b.QP.Endpoint().Addr, QPN: b.QP.QPN()}))}))
		time.Sleep(time.Second)
		if n, _ := b.RecvCQ.Poll(make([]qp.Completion, 1)); n > 0 {
			t.Error("a datagram has come from a peer that is revoked")
		}
	})
}

func TestEndSessions(t *testing.T) {
	forEachTie(t, func(t *testing.T, c *couple, connect func() (tie, error)) {
		other := *c
		other.client = c.newParty(c.NewHost())
		doomed, spared := must(connect()), must(ties["Conn"](&other))
		c.server.revoked.Store(true)
		n := c.server.dev.EndSessions(func(peer netip.AddrPort, state *tls.ConnectionState) bool {
			return state.PeerCertificates[0].Subject.CommonName == "10.0.0.2" && peer.Addr() == c.client.Addr()
		})
		_, again := connect()
		if n == 0 || doomed.use() == nil || again == nil || spared.use() != nil {
			t.Errorf("after %d sessions have ended, their connection gets %v, a new one %v, and another peer's %v", n, doomed.use(), again, spared.use())
		}
	})
}

func TestEndSessionsSeesTheCertificateOfAnAnonymousClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, ca := rocetest.NewNetwork(t, rocetest.Config{}), newAuthority()
		cfg := ca.device("10.0.0.1")
		cfg.TLS.ClientAuth = tls.NoClientCert
		b, a := n.NewHost().NewEnd(rocetest.EndConfig{Device: cfg}), n.NewHost().NewEnd(rocetest.EndConfig{Device: ca.device("10.0.0.2")})
		rocetest.Connect(a, b)
		send(t, a, b)
		b.Device.EndSessions(func(_ netip.AddrPort, state *tls.ConnectionState) bool { return len(state.PeerCertificates) > 0 })
		if n := sessions(b.Device); n > 0 {
			t.Errorf("%d sessions are left in which the peer can reach the queue pair", n)
		}
	})
}

func TestEndSessionsSparesTheHandshakesOfOthers(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		ca := newAuthority()
		cfg := ca.device("10.0.0.1")
		cfg.TLS.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			time.Sleep(10 * time.Millisecond)
			return nil, hello.Context().Err()
		}
		server := w.open(cfg)
		acceptAll(server)
		time.AfterFunc(8*time.Millisecond, func() { sessions(server) })
		must(w.open(ca.device("c")).Dial(t.Context(), "10.0.0.1:1"))
	})
}

func TestEndSessionsReachesAHandshakeThatIsUnderWay(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		ca, verified, resume := newAuthority(), make(chan struct{}), make(chan struct{})
		cfg := ca.device("10.0.0.1")
		var revoked atomic.Bool
		cfg.TLS.VerifyConnection = func(state tls.ConnectionState) error {
			if revoked.Load() {
				return fmt.Errorf("%s is revoked", state.PeerCertificates[0].Subject)
			}
			close(verified)
			<-resume
			return nil
		}
		server := w.open(cfg)
		acceptAll(server)
		go func() {
			<-verified
			revoked.Store(true)
			server.EndSessions(func(netip.AddrPort, *tls.ConnectionState) bool { return true })
			close(resume)
		}()
		if _, err := w.open(ca.device("c")).Dial(context.Background(), "10.0.0.1:1"); !errors.Is(err, transport.ErrEncryption) {
			t.Errorf("got %v", err)
		}
	})
}
