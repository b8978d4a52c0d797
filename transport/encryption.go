package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/seal"
)

// encryption returns the settings for TLS that cfg asks for, or nil for none.
func (cfg *Config) encryption() (*tls.Config, error) {
	switch {
	case cfg.TLS == nil && cfg.Key == nil:
		return nil, nil
	case cfg.TLS != nil && cfg.Key != nil:
		return nil, errors.New("TLS and Key exclude each other")
	case cfg.NoExtensions:
		return nil, errors.New("encryption is an extension, so it excludes NoExtensions")
	case seal.Available() != nil:
		return nil, seal.Available()
	case cfg.Key != nil:
		return seal.ConfigFor(cfg.Key)
	case cfg.TLS.MaxVersion != 0 && cfg.TLS.MaxVersion < tls.VersionTLS13:
		return nil, errors.New("the MaxVersion of TLS must allow 1.3")
	}
	return cfg.TLS, nil
}

// EndSessions ends the encrypted sessions for which match returns true, tells their peers, and returns how many
// there were. Use it when a certificate has been revoked. Make the device's [tls.Config] refuse that certificate
// first, or its holder can simply dial again. The state is as in [ConnInfo], and match must not change it.
// Where that has no certificate because ClientAuth asks for none, match is also shown the one that vouches for the
// client's queue pairs that are connected by hand.
//
// The connections and streams in those sessions have failed by the time it returns. Like [qp.QP.Fail], it waits for
// their calls of an [mr.Store]. A queue pair that is connected by hand goes on only if a new handshake succeeds. On a
// device that does not encrypt, it does nothing. It is safe for concurrent use.
func (d *Device) EndSessions(match func(peer netip.AddrPort, state *tls.ConnectionState) bool) int {
	if d.eng.Seal == nil || match == nil {
		return 0
	}
	return d.eng.Peers.EndSessions(match)
}

// callInSession calls try to make a call. On a device that encrypts, it first gets an encrypted
// session whose peer has proved to be host, and routes the call through that session. If the peer
// turns out to have forgotten the session, or to want another, it starts again with a new one.
func (d *Device) callInSession(ctx context.Context, host string, call cm.Call, try func(cm.Call) (*cm.Exchange, error)) (*cm.Exchange, error) {
	if d.eng.Seal == nil {
		return try(call)
	}
	bounded, cancel := context.WithTimeout(ctx, call.Timeout)
	defer cancel()
	for {
		session, err := d.eng.Seal.Dial(bounded, call.Path, host)
		switch {
		case errors.Is(ctx.Err(), context.Canceled):
			return nil, ctx.Err()
		case errors.Is(err, seal.ErrSilent) && !errors.Is(err, ErrEncryption):
			if err = fmt.Errorf("%w: %w", ErrUnreachable, err); ctx.Err() != nil {
				err = fmt.Errorf("%w (%w)", ctx.Err(), err)
			}
			return nil, err
		case err != nil:
			return nil, err
		}
		sealed := call
		sealed.Path = session.Route()
		if x, err := try(sealed); !errors.Is(err, link.ErrSessionOver) || bounded.Err() != nil {
			return x, err
		}
	}
}

// name returns what the peer's certificate must be valid for, or "" for the IP address that is dialled.
func (t target) name() string {
	if _, err := netip.ParseAddr(t.host); err == nil {
		return ""
	}
	return t.host
}
