// Package pki makes up certificates, so that the examples need no files. A real program loads its own with
// tls.LoadX509KeyPair.
package pki

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"time"
)

// Config returns the settings of a device with a name and some IP addresses, which demands a certificate of every
// peer. The certificate is its own authority, so only devices with this same Config trust it.
func Config(name string, ips ...string) *tls.Config {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour)}
	for _, ip := range ips {
		template.IPAddresses = append(template.IPAddresses, net.ParseIP(ip))
	}
	// With a valid template, none of these can fail.
	public, private, _ := ed25519.GenerateKey(nil)
	der, _ := x509.CreateCertificate(rand.Reader, template, template, public, private)
	cert, _ := x509.ParseCertificate(der)
	roots := x509.NewCertPool()
	roots.AddCert(cert)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}
