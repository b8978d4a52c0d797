package conformance

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

func selfSigned(name string) (tls.Certificate, *x509.CertPool) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	template := &x509.Certificate{DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
	der := must(x509.CreateCertificate(rand.Reader, template, template, must(public, err), private))
	roots := x509.NewCertPool()
	roots.AddCert(must(x509.ParseCertificate(der)))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}, roots
}

func TestTLSHidesAStreamFromTheNetwork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		message := []byte("for the two ends only")
		var sawName, sawMessage atomic.Bool
		n := rocetest.NewNetwork(t, rocetest.Config{Tap: func(d packet.Datagram) {
			sawName.CompareAndSwap(false, bytes.Contains(d.Payload, []byte("store.example")))
			sawMessage.CompareAndSwap(false, bytes.Contains(d.Payload, message))
		}})
		dev, server := n.NewHost().Open(transport.Config{}), n.NewHost().Open(transport.Config{})
		cert, roots := selfSigned("store.example")
		ctx, ln := t.Context(), must(stream.Listen(server, ":7471"))

		ln = tls.NewListener(ln, &tls.Config{
			Certificates: []tls.Certificate{cert},
			ClientAuth:   tls.RequireAndVerifyClientCert,
			ClientCAs:    roots,
		})
		go func() {
			conn := must(ln.Accept())
			_, _ = conn.Write(message)
			_ = conn.Close()
		}()

		raw, err := stream.Dial(ctx, dev, "10.0.0.2:7471")
		if err != nil {
			t.Fatal(err)
		}
		conn := tls.Client(raw, &tls.Config{
			ServerName:   "store.example",
			Certificates: []tls.Certificate{cert},
			RootCAs:      roots,
		})
		defer func() { _ = conn.Close() }()
		if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, message) {
			t.Errorf("read %q, %v", got, err)
		}
		if !sawName.Load() || sawMessage.Load() {
			t.Errorf("the network saw the server's name: %v, and the message: %v; want just the name", sawName.Load(), sawMessage.Load())
		}
	})
}
