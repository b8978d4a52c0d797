package seal

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"time"
)

// KeyLen is the length of a shared key.
const KeyLen = 32

// sharedName is the name in the certificate of every device that uses a shared key.
const sharedName = "shared-key.roce.invalid"

// ConfigFor returns the TLS settings for a device that trusts whoever has the same key. It derives a
// certificate authority from the key, and signs a new certificate for this device with it. Neither
// certificate expires, so clocks do not matter.
func ConfigFor(key []byte) (*tls.Config, error) {
	if len(key) != KeyLen {
		return nil, fmt.Errorf("the Key has %d bytes, not %d", len(key), KeyLen)
	}
	if !slices.ContainsFunc(key, func(b byte) bool { return b != 0 }) {
		return nil, errors.New("the Key is all zeros; fill it from crypto/rand")
	}
	signer := ed25519.NewKeyFromSeed(certainly(hkdf.Key(sha256.New, key, nil, "roce shared key authority", ed25519.SeedSize)))
	authority := &x509.Certificate{
		Subject: pkix.Name{CommonName: "roce shared key"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	authority, err := issue(authority, authority, signer, signer)
	if err != nil {
		return nil, err
	}
	_, private, _ := ed25519.GenerateKey(nil) // never fails
	own, err := issue(&x509.Certificate{DNSNames: []string{sharedName}, KeyUsage: x509.KeyUsageDigitalSignature}, authority, private, signer)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	pool.AddCert(authority)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{own.Raw}, PrivateKey: private, Leaf: own}},
		ServerName:   sharedName, RootCAs: pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert,
	}, nil
}

func issue(template, parent *x509.Certificate, subject, signer ed25519.PrivateKey) (*x509.Certificate, error) {
	template.NotBefore, template.NotAfter = time.Unix(0, 0), time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)
	der, err := x509.CreateCertificate(rand.Reader, template, parent, subject.Public(), signer)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}
