package seal

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/goroce/roce/internal/link"
)

// This file decides who a peer is.

// A trust is the user's settings for TLS.
type trust struct{ given *tls.Config }

// forServer returns the settings for accepting s. It records in s whether they leave the client anonymous.
func (t trust) forServer(s *Session) *tls.Config {
	c := serve(t.given.Clone(), s)
	if choose := c.GetConfigForClient; choose != nil {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			hello.Conn = addresses{target: s.target}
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
	target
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
			hello.Conn = addresses{target: s.target}
			return get(hello)
		}
	}
	if s.anonymous = c.ClientAuth == tls.NoClientCert; !s.anonymous {
		return c
	}
	c.ClientAuth, c.VerifyPeerCertificate = tls.RequestClientCert, nil
	if check := c.VerifyConnection; check != nil {
		c.VerifyConnection = func(state tls.ConnectionState) error {
			state.PeerCertificates = nil
			return check(state)
		}
	}
	return c
}

// forClient returns the settings for dialling s. It records in s which certificate they present.
func (t trust) forClient(s *Session) *tls.Config {
	c := t.given.Clone()
	c.ServerName = s.name
	c.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		cert, err := t.clientCertificate(request)
		if err == nil && cert != nil && len(cert.Certificate) > 0 {
			s.own, _ = x509.ParseCertificate(cert.Certificate[0]) // the server judges a malformed one
		}
		return cert, err
	}
	return c
}

// clientCertificate chooses as crypto/tls does.
func (t trust) clientCertificate(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
	if get := t.given.GetClientCertificate; get != nil {
		return get(request)
	}
	for _, cert := range t.given.Certificates {
		if request.SupportsCertificate(&cert) == nil {
			return &cert, nil
		}
	}
	return new(tls.Certificate), nil
}

func (t trust) now() time.Time {
	if t.given.Time != nil {
		return t.given.Time()
	}
	return time.Now()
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
	if s.verified = state; s.anonymous {
		state.PeerCertificates = nil // the user's settings have neither asked for them nor verified them
	}
	s.state = state
}

// verifyAsServer checks a client's certificate as a dial to name would check a server's. It runs the user's
// callbacks again, since during the handshake they saw a server name that the client chose.
func (t trust) verifyAsServer(state tls.ConnectionState, name string) error {
	var opts *x509.VerifyOptions
	if state.ServerName = name; !t.given.InsecureSkipVerify {
		opts = &x509.VerifyOptions{Roots: t.given.RootCAs, DNSName: name}
	}
	return verify(t.given, state, opts)
}

// verifyAgain judges the peer of s as a handshake would now.
func (t trust) verifyAgain(s *Session) error {
	if s.Dialled() {
		return t.verifyAsServer(s.verified, s.name)
	}
	c, state := t.given, s.verified
	if s.clientHello != nil {
		chosen, err := t.chooseAgain(s)
		if err != nil {
			return err
		}
		c = cmp.Or(chosen, c)
	}
	var opts *x509.VerifyOptions
	switch hasOne := len(state.PeerCertificates) > 0; {
	case c.ClientAuth == tls.NoClientCert:
		c, state.PeerCertificates = &tls.Config{VerifyConnection: c.VerifyConnection}, nil
	case s.anonymous || !hasOne && (c.ClientAuth == tls.RequireAnyClientCert || c.ClientAuth == tls.RequireAndVerifyClientCert):
		return errors.New("the client must now show a certificate")
	case hasOne && c.ClientAuth >= tls.VerifyClientCertIfGiven:
		opts = &x509.VerifyOptions{Roots: c.ClientCAs, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	}
	if err := verify(c, state, opts); err != nil || s.doubt != nil {
		return err
	}
	return t.verifyAsServer(s.verified, t.nameFor("", s.remote.Addr()))
}

// chooseAgain calls GetConfigForClient with the hello of s. Only crypto/tls can give a hello a context
// that has not ended, so this begins a handshake, and stops it there.
func (t trust) chooseAgain(s *Session) (chosen *tls.Config, err error) {
	errStop := errors.New("the hello is only repeated")
	c, err := t.given.Clone(), errStop
	c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		hello.Conn = addresses{target: s.target}
		chosen, err = t.given.GetConfigForClient(hello)
		return nil, errStop
	}
	ctx, cancel := context.WithTimeout(s.endpoint.ctx, handshakeTime)
	defer cancel()
	conn := tls.QUICServer(&tls.QUICConfig{TLSConfig: c})
	if conn.Start(ctx) == nil {
		_ = conn.HandleData(tls.QUICEncryptionLevelInitial, s.clientHello) // which fails with errStop
	}
	_ = conn.Close()
	return chosen, err
}

// verify checks the peer's chain if there are options for that, and runs the callbacks of c.
func verify(c *tls.Config, state tls.ConnectionState, opts *x509.VerifyOptions) (err error) {
	certs := state.PeerCertificates
	if state.VerifiedChains = nil; opts != nil {
		opts.CurrentTime, opts.Intermediates = trust{c}.now(), x509.NewCertPool()
		for _, cert := range certs[1:] {
			opts.Intermediates.AddCert(cert)
		}
		state.VerifiedChains, err = certs[0].Verify(*opts)
	}
	if err == nil && c.VerifyPeerCertificate != nil {
		var raw [][]byte
		for _, cert := range certs {
			raw = append(raw, cert.Raw)
		}
		err = c.VerifyPeerCertificate(raw, state.VerifiedChains)
	}
	if err == nil && c.VerifyConnection != nil {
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
