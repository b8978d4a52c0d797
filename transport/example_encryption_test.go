package transport_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/goroce/roce/transport"
)

// This example opens a device that encrypts, and that admits only clients with a certificate from
// its own authority.
func ExampleConfig_encryption() {
	cert, err := tls.LoadX509KeyPair("device.crt", "device.key")
	fatalIf(err)
	roots := x509.NewCertPool() // and add the authority's certificate

	dev, err := transport.Open(transport.Config{TLS: &tls.Config{
		Certificates: []tls.Certificate{cert},
		RootCAs:      roots,
		ClientCAs:    roots,
		ClientAuth:   tls.RequireAndVerifyClientCert,
	}})
	fatalIf(err)
	defer dev.Close()
}

// This example revokes a certificate. The first step stops new handshakes with it, and the second
// ends the connections that its holder has.
func ExampleDevice_EndSessions() {
	var refused sync.Map
	cfg := &tls.Config{ClientAuth: tls.RequireAndVerifyClientCert} // and the certificates
	cfg.VerifyConnection = func(state tls.ConnectionState) error {
		if _, found := refused.Load(string(state.PeerCertificates[0].Raw)); found {
			return errors.New("the certificate is revoked")
		}
		return nil
	}
	dev, err := transport.Open(transport.Config{TLS: cfg})
	fatalIf(err)
	defer dev.Close()

	var revoked x509.Certificate // from a list of revocations
	refused.Store(string(revoked.Raw), true)
	dev.EndSessions(func(_ netip.AddrPort, state *tls.ConnectionState) bool {
		return slices.ContainsFunc(state.PeerCertificates, revoked.Equal)
	})
}
