package sealed

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func keyed(b byte) transport.Config { return transport.Config{Key: bytes.Repeat([]byte{b}, 32)} }

type authority struct {
	cert *x509.Certificate
	key  ed25519.PrivateKey
	pool *x509.CertPool
}

func newAuthority() *authority {
	a := &authority{pool: x509.NewCertPool()}
	_, a.key, _ = ed25519.GenerateKey(nil)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "test"}, IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().AddDate(1, 0, 0)}
	a.cert = must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, template, a.key.Public(), a.key))))
	a.pool.AddCert(a.cert)
	return a
}

// device returns the settings of one that owns some names and addresses, and demands certificates.
func (a *authority) device(names ...string) transport.Config {
	return transport.Config{TLS: &tls.Config{
		Certificates: []tls.Certificate{a.issue(a.cert.NotAfter, names...)}, RootCAs: a.pool, ClientCAs: a.pool, ClientAuth: tls.RequireAndVerifyClientCert,
	}}
}

// issue returns a certificate with a key of its own.
func (a *authority) issue(notAfter time.Time, names ...string) tls.Certificate {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: names[0]}, NotAfter: notAfter}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	public, private, _ := ed25519.GenerateKey(nil)
	return tls.Certificate{Certificate: [][]byte{must(x509.CreateCertificate(rand.Reader, template, a.cert, public, a.key))}, PrivateKey: private}
}

// A world is a network on which the test sees every datagram, and can send any. Its hosts are
// 10.0.0.1 and so on, and each name leads to the first.
type world struct {
	*simnet.Network
	t        *testing.T
	hosts    []*simnet.Host
	attacker *simnet.Host

	mu   sync.Mutex
	seen []packet.Datagram
}

type namingHost struct{ *simnet.Host }

func (namingHost) Resolve(context.Context, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("10.0.0.1")}, nil
}

func inWorld(t *testing.T, f func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t}
		w.Network = simnet.New(simnet.Config{Faults: simnet.Faults{Delay: time.Millisecond}, Tap: func(d packet.Datagram) {
			w.mu.Lock()
			defer w.mu.Unlock()
			d.Payload = slices.Clone(d.Payload)
			w.seen = append(w.seen, d)
		}})
		t.Cleanup(w.Close)
		w.attacker = must(w.NewHost(netip.MustParseAddr("10.6.6.6")))
		f(t, w)
	})
}

func (w *world) open(cfg transport.Config) *transport.Device {
	host := must(w.NewHost(netip.MustParseAddr(fmt.Sprint("10.0.0.", len(w.hosts)+1))))
	w.hosts = append(w.hosts, host)
	return w.openAt(host, cfg)
}

func (w *world) openAt(host *simnet.Host, cfg transport.Config) *transport.Device {
	dev, _, err := transport.OpenOn(engine.Env{Network: namingHost{host}}, cfg)
	must(0, err)
	w.t.Cleanup(func() { _ = dev.Close() })
	return dev
}

// take returns what has been on the wire since the last call.
func (w *world) take() (seen []packet.Datagram) {
	w.mu.Lock()
	defer w.mu.Unlock()
	seen, w.seen = w.seen, nil
	return seen
}

// acceptAll returns the connections that come to port 1.
func acceptAll(dev *transport.Device) <-chan *transport.Conn {
	l, conns := must(dev.Listen(":1")), make(chan *transport.Conn, 16)
	go func() {
		for c, err := l.Accept(context.Background()); err == nil; c, err = l.Accept(context.Background()) {
			conns <- c
		}
	}()
	return conns
}

func drops(dev *transport.Device) (n int) {
	for _, count := range dev.Stats().Drops {
		n += int(count)
	}
	return n
}
