package seal

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/goroce/roce/internal/link"
)

// This file decides who a peer is.

// A trust is the user's settings for TLS.
type trust struct{ given *tls.Config }

func newTrust(given *tls.Config) trust { return trust{adapt(given)} }

// forServer returns the settings for accepting s. It records in s whether they leave the client anonymous.
func (t trust) forServer(s *Session) *tls.Config {
	c := serve(t.given.Clone(), s)
	if choose := c.GetConfigForClient; choose != nil {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			hello.Conn = addresses{line: s.line}
			chosen, err := choose(hello)
			if chosen != nil {
				chosen = serve(adapt(chosen), s)
			}
			return chosen, err
		}
	}
	return c
}

// addresses stands in for the net.Conn that TLS callbacks expect. Only LocalAddr and RemoteAddr work.
type addresses struct {
	net.Conn
	line
}

func (a addresses) LocalAddr() net.Addr  { return net.UDPAddrFromAddrPort(a.local) }
func (a addresses) RemoteAddr() net.Addr { return net.UDPAddrFromAddrPort(a.remote) }

// adapt returns a copy of the settings that requires TLS 1.3, and turns off session resumption and ALPN.
func adapt(given *tls.Config) *tls.Config {
	c := given.Clone()
	c.MinVersion, c.NextProtos, c.SessionTicketsDisabled = max(c.MinVersion, tls.VersionTLS13), nil, true
	return c
}

// serve changes c for the server's role. Even if c verifies no clients, the server asks for the client's
// certificate, since a queue pair that is connected by hand must know who its peer is. A certificate that is
// asked for only for this reason plays no part in the handshake's outcome.
func serve(c *tls.Config, s *Session) *tls.Config {
	if get := c.GetCertificate; get != nil {
		c.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			hello.Conn = addresses{line: s.line}
			return get(hello)
		}
	}
	if s.anonymous = c.ClientAuth == tls.NoClientCert; !s.anonymous {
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

// nameFor returns the name that the peer at ip must own. The argument host is the name that was dialled, if
// any.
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
	if s.anonymous {
		state.PeerCertificates = nil // the user's settings have neither asked for them nor verified them
	}
	s.state = state
}

// verifyAsServer checks a client's certificate as a dial to name would check a server's. It runs the user's
// callbacks again, since during the handshake they saw a server name that the client chose.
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
