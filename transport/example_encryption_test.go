package transport_test

import (
	"crypto/tls"
	"crypto/x509"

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
