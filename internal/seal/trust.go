package seal

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/goroce/roce/internal/link"
)

// This file decides who a peer is.

// A trust is the user's settings for TLS, in the forms that the two roles need.
type trust struct {
	given, server *tls.Config
}

func newTrust(given *tls.Config) trust {
	t := trust{given: adapt(given), server: adapt(given)}
	if choose := given.GetConfigForClient; choose != nil {
		t.server.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			chosen, err := choose(hello)
			if chosen != nil {
				chosen = askForCertificate(adapt(chosen))
			}
			return chosen, err
		}
	}
	askForCertificate(t.server)
	return t
}

// adapt returns a copy that has one full handshake of TLS 1.3, and no protocols of the application.
func adapt(given *tls.Config) *tls.Config {
	c := given.Clone()
	c.MinVersion, c.NextProtos, c.SessionTicketsDisabled = max(c.MinVersion, tls.VersionTLS13), nil, true
	return c
}

// askForCertificate has even a server that verifies no clients ask for their certificates, since a queue
// pair that is connected by hand needs one. They play no part in the handshake's outcome.
func askForCertificate(c *tls.Config) *tls.Config {
	if c.ClientAuth != tls.NoClientCert {
		return c
	}
	c.ClientAuth, c.VerifyPeerCertificate = tls.RequestClientCert, nil
	if verify := c.VerifyConnection; verify != nil {
		c.VerifyConnection = func(state tls.ConnectionState) error {
			state.PeerCertificates = nil
			return verify(state)
		}
	}
	return c
}

func (t trust) forClient(name string) *tls.Config {
	c := t.given.Clone()
	c.ServerName = name
	return c
}

// nameFor returns the name that the peer at ip must own. The host is as it was dialled, or empty.
func (t trust) nameFor(host string, ip netip.Addr) string {
	if name := cmp.Or(t.given.ServerName, host); name != "" {
		return name
	}
	return ip.WithZone("").String()
}

// identify records who the peer of a session is.
func (t trust) identify(s *Session, state tls.ConnectionState) {
	name := t.nameFor("", s.remote.Addr())
	switch certs := state.PeerCertificates; {
	case len(certs) == 0:
		s.doubt = errors.New("a peer without a certificate")
	case s.Dialled() && s.name != name:
		s.doubt = fmt.Errorf("a peer that was verified as %s", s.name)
	default:
		s.holder = sha256.Sum256(certs[0].RawSubjectPublicKeyInfo)
	}
	if s.doubt == nil && !s.Dialled() {
		if err := t.verifyAsServer(state, name); err != nil {
			s.doubt = printable{err}
		}
	}
	if !s.Dialled() && len(state.VerifiedChains) == 0 && t.given.ClientAuth == tls.NoClientCert {
		state.PeerCertificates = nil // which nobody has asked for, or verified
	}
	s.state = state
}

// verifyAsServer checks a client's certificate as a dial to name would.
func (t trust) verifyAsServer(state tls.ConnectionState, name string) (err error) {
	c, certs := t.given, state.PeerCertificates
	if state.VerifiedChains = nil; !c.InsecureSkipVerify {
		opts := x509.VerifyOptions{Roots: c.RootCAs, DNSName: name, Intermediates: x509.NewCertPool()}
		if c.Time != nil {
			opts.CurrentTime = c.Time()
		}
		for _, cert := range certs[1:] {
			opts.Intermediates.AddCert(cert)
		}
		state.VerifiedChains, err = certs[0].Verify(opts)
	}
	if c.ClientAuth != tls.NoClientCert && c.GetConfigForClient == nil { // so the user's checks have passed
		return err
	}
	if err == nil && c.VerifyPeerCertificate != nil {
		var raw [][]byte
		for _, cert := range certs {
			raw = append(raw, cert.Raw)
		}
		err = c.VerifyPeerCertificate(raw, state.VerifiedChains)
	}
	if state.ServerName = name; err == nil && c.VerifyConnection != nil {
		err = c.VerifyConnection(state)
	}
	return err
}

// explain returns the error for a handshake that this end has refused.
func (t trust) explain(err error) error {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok && t.given.ServerName == sharedName {
		return fmt.Errorf("%w: the peer does not have the same key", link.ErrEncryption)
	}
	return fmt.Errorf("%w: %w", link.ErrEncryption, printable{err})
}

// printable escapes the control characters in an error, which may quote the peer's certificate.
type printable struct{ error }

func (p printable) Unwrap() error { return p.error }

func (p printable) Error() string {
	quoted := strconv.Quote(p.error.Error())
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
