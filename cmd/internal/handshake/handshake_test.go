package handshake

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/gid"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func TestReadNeverHangs(t *testing.T) {
	for want, provoke := range map[string]func(peer net.Conn, cancel func()){
		"the peer was silent on TCP for 10s": func(net.Conn, func()) {},
		"the peer hung up":                   func(peer net.Conn, _ func()) { peer.Close() },
		"context canceled":                   func(_ net.Conn, cancel func()) { cancel() },
	} {
		synctest.Test(t, func(t *testing.T) {
			near, far := net.Pipe()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			time.AfterFunc(time.Second, func() { provoke(far, cancel) })
			if err := NewConn(near).Read(ctx, make([]byte, 8), Timeout); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		})
	}
}

func TestAcceptEndsWithItsContext(t *testing.T) {
	l, err := Listen(loopback, 0)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := l.Accept(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestPortTravelsInTheLID(t *testing.T) {
	for lid, port := range map[uint16]uint16{0: 4791, 1: 4791, LID(443): 443, 0xFFFF: 4791, LID(5000): 5000} {
		if got, err := PeerAddr(loopback, gid.FromAddr(loopback), lid); err != nil || got != netip.AddrPortFrom(loopback, port) {
			t.Errorf("LID %d: got %v, %v", lid, got, err)
		}
	}
	if _, err := PeerAddr(loopback, gid.GID{}, 0); err == nil {
		t.Error("the zero GID was accepted")
	}
}

// A tardyConn takes a second over an interruption.
type tardyConn struct{ net.Conn }

func (c tardyConn) SetReadDeadline(t time.Time) error {
	if !t.IsZero() && t.Before(time.Now()) {
		time.Sleep(time.Second)
	}
	return c.Conn.SetReadDeadline(t)
}

func TestCancellationSparesTheNextRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		defer near.Close()
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		go func() {
			_, _ = far.Write([]byte{1})
			time.Sleep(2 * time.Second)
			_, _ = far.Write([]byte{2})
		}()
		conn, record := NewConn(tardyConn{near}), make([]byte, 1)
		if err := errors.Join(conn.Read(ctx, record, 0), conn.Read(t.Context(), record, 0)); err != nil {
			t.Error(err)
		}
	})
}
