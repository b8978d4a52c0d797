package sealed

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
	"github.com/goroce/roce/transport/transfer"
)

// A mismatch is two devices that must not connect, and what each must say of that.
type mismatch struct {
	server, client         transport.Config
	serverSays, clientSays string
}

func mismatches() map[string]mismatch {
	ca, other := newAuthority(), newAuthority()
	server, client := ca.device("10.0.0.1"), ca.device("10.0.0.2")
	with := func(change func(*tls.Config)) transport.Config {
		c := client.TLS.Clone()
		change(c)
		return transport.Config{TLS: c}
	}
	return map[string]mismatch{
		"a plain client":    {keyed(1), transport.Config{}, "the peer does not", "the peer encrypts"},
		"a standard client": {keyed(1), transport.Config{NoExtensions: true}, "the peer does not", "the peer encrypts"},
		"a plain server":    {transport.Config{}, keyed(1), "the peer encrypts", "the peer does not"},
		"a standard server": {transport.Config{NoExtensions: true}, keyed(1), "the peer encrypts", "the peer does not"},
		"another key":       {keyed(1), keyed(2), "bad certificate", "the same key"},
		"another authority": {other.device("10.0.0.1"), client, "bad certificate", "unknown authority"},
		"another address":   {ca.device("10.0.0.9"), client, "bad certificate", "not 10.0.0.1"},
		"another name":      {ca.device("a\x1b[2J"), with(func(c *tls.Config) { c.ServerName = "b" }), "bad certificate", `a\x1b[2J, not b`},
		"no certificate":    {server, with(func(c *tls.Config) { c.Certificates = nil }), "provide a certificate", "certificate required"},
		"a foreign client":  {server, with(func(c *tls.Config) { c.Certificates = other.device("x").TLS.Certificates }), "unknown authority", "unknown certificate authority"},
		"nothing to serve":  {with(func(c *tls.Config) { c.Certificates = nil }), client, "no certificates", "refused the handshake"},
	}
}

// overhear returns what tells the drops of a device so far.
func overhear(cfg *transport.Config) func() string {
	var (
		mu   sync.Mutex
		text string
	)
	cfg.OnDrop = func(d packet.Drop) {
		mu.Lock()
		defer mu.Unlock()
		text += d.String() + "\n"
	}
	return func() string {
		mu.Lock()
		defer mu.Unlock()
		return text
	}
}

func TestAMismatchIsAPromptErrorAtBothEnds(t *testing.T) {
	for name := range mismatches() {
		for _, how := range []string{"dial", "dial through NAT", "by hand"} {
			synctest.Test(t, func(t *testing.T) {
				m, n := mismatches()[name], rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}})
				said := overhear(&m.server)
				server, client := n.NewHost().NewEnd(rocetest.EndConfig{Device: m.server}), n.NewHost().NewEnd(rocetest.EndConfig{Device: m.client})
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				var err error
				switch how {
				case "by hand":
					rocetest.Connect(server, client)
					err = client.QP.Do(ctx, qp.SendWR{Op: qp.Write})
				case "dial through NAT":
					if m.client.NoExtensions || m.server.NoExtensions {
						return
					}
					client.Host.Masquerade("203.0.113.1")
					fallthrough
				default:
					must(stream.Listen(server.Device, ":1"))
					_, err = stream.Dial(ctx, client.Device, "10.0.0.1:1")
				}
				if ctx.Err() != nil || !errors.Is(err, transport.ErrEncryption) || !strings.Contains(err.Error(), m.clientSays) {
					t.Errorf("%s, %s: the client says %v", name, how, err)
				}
				if time.Sleep(10 * time.Millisecond); !strings.Contains(said(), m.serverSays) {
					t.Errorf("%s, %s: the server says %s", name, how, said())
				}
			})
		}
	}
}

func TestSettingsThatCannotWork(t *testing.T) {
	for want, cfg := range map[string]transport.Config{
		"0 bytes, not 32": {Key: []byte{}},
		"all zeros":       keyed(0),
		"exclude":         {Key: keyed(1).Key, TLS: &tls.Config{}},
		"NoExtensions":    {Key: keyed(1).Key, NoExtensions: true},
		"1.3":             {TLS: &tls.Config{MaxVersion: tls.VersionTLS12}},
	} {
		cfg.Addr = "127.0.0.1:0"
		if _, err := transport.Open(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestEachDialVerifiesItsOwnName(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		ca := newAuthority()
		server, client := w.open(ca.device("store.example")), w.open(ca.device("c"))
		acceptAll(server)
		must(stream.Listen(server, ":2"))
		for _, host := range []string{"store.example", "bank.example", "10.0.0.1", "store.example"} {
			_, connErr := client.Dial(t.Context(), host+":1")
			_, streamErr := stream.Dial(t.Context(), client, host+":2")
			for _, err := range []error{connErr, streamErr} {
				if _, refused := errors.AsType[x509.HostnameError](err); refused == (host == "store.example") || !refused && err != nil {
					t.Errorf("%s: %v", host, err)
				}
			}
		}
		if qps := client.Stats().QPs; qps != 4 {
			t.Errorf("two connections and one trunk take %d queue pairs", qps)
		}
	})
}

func nameIn(state *tls.ConnectionState) string {
	if len(state.PeerCertificates) == 0 {
		return "nobody"
	}
	return state.VerifiedChains[0][0].Subject.CommonName
}

func TestIdentitiesAreShown(t *testing.T) {
	for auth, want := range map[tls.ClientAuthType]string{tls.RequireAndVerifyClientCert: "reader", tls.NoClientCert: "nobody"} {
		inWorld(t, func(t *testing.T, w *world) {
			ca, names := newAuthority(), make(chan string, 3)
			cfg := ca.device("store")
			cfg.TLS.ClientAuth = auth
			server, client := w.open(cfg), w.open(ca.device("reader"))
			l, streams := must(server.Listen(":1")), must(stream.Listen(server, ":2"))
			go func() {
				r := must(l.Request(t.Context()))
				names <- nameIn(r.Info().TLS)
				must(r.Accept(t.Context(), transport.ConnConfig{}))
				names <- nameIn(must(streams.Accept()).(*stream.Conn).TLS())
			}()
			s := must(transfer.Listen(server, ":3", transfer.ServerConfig{Authorize: func(p transfer.Peer, _ string) (transfer.Access, error) {
				names <- nameIn(p.TLS)
				return transfer.NoAccess, nil
			}}))
			defer s.Close()
			c := transfer.NewClient(client, transfer.ClientConfig{})
			defer c.Close()
			a, b := must(client.Dial(t.Context(), "store:1")), must(stream.Dial(t.Context(), client, "store:2"))
			_, _ = c.Open(t.Context(), "store:3", "m")
			for range cap(names) {
				if got := <-names; got != want || nameIn(a.Info().TLS) != "store" || nameIn(b.(*stream.Conn).TLS()) != "store" {
					t.Errorf("with %v the client is %s", auth, got)
				}
			}
		})
	}
}

// The intruder is a valid peer of the victim, and knows every number of its connection.
func TestAQueuePairHearsOnlyItsPeer(t *testing.T) {
	for _, where := range []string{"another host", "another port", "the peer's own address"} {
		for _, dialled := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				n, cfg := rocetest.NewNetwork(t, rocetest.Config{}), rocetest.EndConfig{Device: keyed(1)}
				cfg.Attr.SendPSN = new(packet.PSN)
				victim, peer := n.NewHost().NewEnd(cfg), n.NewHost().NewEnd(cfg)
				if dialled {
					l := must(victim.Device.Listen(":1"))
					go func() { must(must(l.Request(t.Context())).AcceptQP(t.Context(), victim.QP, transport.QPConnConfig{})) }()
					must(peer.Device.Connect(t.Context(), "10.0.0.1:1", peer.QP, transport.QPConnConfig{}))
				} else {
					rocetest.Connect(victim, peer)
				}
				must(0, peer.QP.Do(t.Context(), qp.SendWR{Op: qp.Write}))
				host, next := peer.Host, peer.QP.Query().Attr.SendPSN.Add(1)
				switch where {
				case "another host":
					host = n.NewHost()
				case "another port":
					cfg.Device.Addr = ":5000"
				default:
					host.Crash()
					host.Restart()
				}
				dev := host.Open(cfg.Device)
				pd := dev.NewPD()
				cq, mine := must(dev.NewCQ(8)), must(pd.Register([]byte("mine"), mr.Config{}))
				intruder := must(dev.NewQP(pd, qp.Config{SendCQ: cq, RecvCQ: cq}))
				must(0, intruder.Connect(victim.QP.Endpoint(), qp.Attr{SendPSN: &next}))
				err := intruder.Do(t.Context(), qp.SendWR{Op: qp.Write, SGL: []mr.Span{mine.Span(0, 4)}, Remote: victim.Region.Remote()})
				if err == nil || victim.Buf[0] != 0 || victim.QP.Stats().Drops[packet.DropWrongAddress] == 0 {
					t.Errorf("from %s, dialled %v: %v, with the drops %v", where, dialled, err, victim.QP.Stats().Drops)
				}
			})
		}
	}
}

func TestAPeerByHandMustOwnItsAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, ca := rocetest.NewNetwork(t, rocetest.Config{}), newAuthority()
		cfg := ca.device("10.0.0.1")
		said := overhear(&cfg)
		victim, peer := n.NewHost().NewEnd(rocetest.EndConfig{Device: cfg}), n.NewHost().NewEnd(rocetest.EndConfig{Device: ca.device("10.0.0.9")})
		rocetest.Connect(victim, peer)
		peer.Buf[0] = 1
		err := peer.QP.Do(t.Context(), qp.SendWR{Op: qp.Write, SGL: []mr.Span{peer.Region.Span(0, 4)}, Remote: victim.Region.Remote()})
		if err == nil || victim.Buf[0] != 0 || !strings.Contains(said(), "not 10.0.0.2") {
			t.Errorf("got %v, and the drops %s", err, said())
		}
	})
}

func TestACallbackSeesTheNameThatAPeerByHandMustOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, ca := rocetest.NewNetwork(t, rocetest.Config{}), newAuthority()
		cfg, theirs := ca.device("node", "other"), ca.device("other")
		cfg.TLS.ServerName, cfg.TLS.InsecureSkipVerify, theirs.TLS.ServerName = "node", true, "other"
		cfg.TLS.VerifyConnection = func(s tls.ConnectionState) error { return s.PeerCertificates[0].VerifyHostname(s.ServerName) }
		victim, peer := n.NewHost().NewEnd(rocetest.EndConfig{Device: cfg}), n.NewHost().NewEnd(rocetest.EndConfig{Device: theirs})
		rocetest.Connect(victim, peer)
		peer.Buf[0] = 1
		if err := peer.QP.Do(t.Context(), qp.SendWR{Op: qp.Write, SGL: []mr.Span{peer.Region.Span(0, 4)}, Remote: victim.Region.Remote()}); err == nil || victim.Buf[0] != 0 {
			t.Errorf("the WRITE has landed: %v", err)
		}
	})
}

func TestSettingsThatAreChosenForEachClient(t *testing.T) {
	for auth, certificates := range map[tls.ClientAuthType]int{tls.RequireAnyClientCert: 1, tls.NoClientCert: 0} {
		inWorld(t, func(t *testing.T, w *world) {
			ca, from := newAuthority(), make(chan string, 1)
			cfg := ca.device("10.0.0.1")
			chosen := cfg.TLS.Clone()
			chosen.ClientAuth, cfg.TLS.ClientAuth = auth, tls.RequireAnyClientCert-auth
			cfg.TLS.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
				from <- hello.Conn.RemoteAddr().String()
				return chosen, nil
			}
			accepted := acceptAll(w.open(cfg))
			must(w.open(ca.device("c")).Dial(t.Context(), "10.0.0.1:1"))
			if got, addr := (<-accepted).Info().TLS.PeerCertificates, <-from; len(got) != certificates || addr != "10.0.0.2:4791" {
				t.Errorf("with %v the client at %s shows %d certificates", auth, addr, len(got))
			}
		})
	}
}

func TestAServerThatRestartsWithOtherSettings(t *testing.T) {
	for _, next := range []transport.Config{keyed(2), {}} {
		inWorld(t, func(t *testing.T, w *world) {
			server, client := w.open(keyed(1)), w.open(keyed(1))
			acceptAll(server)
			must(client.Dial(t.Context(), "10.0.0.1:1"))
			w.hosts[0].Crash()
			_ = server.Close()
			w.hosts[0].Restart()
			w.openAt(w.hosts[0], next)
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
			defer cancel()
			if _, err := client.Dial(ctx, "10.0.0.1:1"); !errors.Is(err, transport.ErrEncryption) || ctx.Err() != nil {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestAQueuePairTellsItsPeersHeirNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := rocetest.NewNetwork(t, rocetest.Config{}).Pair(rocetest.EndConfig{Device: keyed(1)})
		must(0, a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write}))
		must(0, b.Device.Close())
		time.Sleep(time.Second)
		heir := b.Host.Open(keyed(1))
		if err := a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write}); err == nil || !strings.Contains(err.Error(), "another certificate") || heir.Stats().PacketsReceived > 0 {
			t.Errorf("the heir has had %d packets: %v", heir.Stats().PacketsReceived, err)
		}
	})
}
