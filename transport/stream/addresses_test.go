package stream_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

// openStreams fails the test if two streams at one end have the same addresses.
type openStreams map[[2]string]bool

func addrsOf(c net.Conn) [2]string { return [2]string{c.LocalAddr().String(), c.RemoteAddr().String()} }

func (open openStreams) add(t *testing.T, c net.Conn) {
	t.Helper()
	pair := addrsOf(c)
	if open[pair] {
		t.Fatalf("two open streams have %v", pair)
	}
	open[pair] = true
}

func dialAndAccept(t *testing.T, w *world, ln net.Listener) (a, b net.Conn) {
	t.Helper()
	a, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
	check(t, err)
	b, err = ln.Accept()
	check(t, err)
	return a, b
}

func TestOpenStreamsHaveAddressesOfTheirOwn(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ln := listen(t, w.server, stream.Config{})
		atClient, atServer := openStreams{}, openStreams{}
		// The server still has a stream that the client has closed, and the client one that the
		// server has closed. Both have a third.
		var ends []net.Conn
		for range 3 {
			a, b := dialAndAccept(t, w, ln)
			atClient.add(t, a)
			atServer.add(t, b)
			ends = append(ends, a, b)
			defer a.Close()
			defer b.Close()
		}
		check(t, ends[0].Close())
		check(t, ends[3].Close())
		delete(atClient, addrsOf(ends[0]))
		delete(atServer, addrsOf(ends[3]))

		differing := 0
		for range 1 << 14 {
			a, b := dialAndAccept(t, w, ln)
			if atClient[addrsOf(a)] || atServer[addrsOf(b)] {
				t.Fatalf("a new stream has the addresses of an open one: %v at the client, %v at the server", a.LocalAddr(), b.RemoteAddr())
			}
			if addrsOf(a)[0] != addrsOf(b)[1] {
				differing++
			}
			check(t, a.Close())
			check(t, b.Close())
		}
		if differing != 1 {
			t.Errorf("the ends differ on the client's port %d times, want only where the server alone has it in use", differing)
		}
	})
}

func TestTheFirstStreamsOfManyTrunksHaveAddressesOfTheirOwn(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ln := listen(t, w.server, stream.Config{})
		atClient, atServer := openStreams{}, openStreams{}
		for i := range 80 * 25 { // enough for random ports to meet
			cfg := stream.Config{PeerTimeout: new(time.Minute + time.Duration(i/25))}
			a, err := stream.DialWith(t.Context(), w.client, ln.Addr().String(), cfg)
			check(t, err)
			b, err := ln.Accept()
			check(t, err)
			defer a.Close()
			defer b.Close()
			atClient.add(t, a)
			atServer.add(t, b)
		}
	})
}

func TestPeersAtOneIPAddressLookLikeTCPClients(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		// So many draw the same port for their first streams, too.
		ln, atServer := listen(t, w.server, stream.Config{}), openStreams{}
		for range 600 {
			dev := w.clientHost.Open(transport.Config{Addr: ":0"})
			a, err := stream.Dial(t.Context(), dev, ln.Addr().String())
			check(t, err)
			b, err := ln.Accept()
			check(t, err)
			defer a.Close()
			defer b.Close()
			atServer.add(t, b)
			_, remote := b.(*stream.Conn).DeviceAddrs()
			if got := b.RemoteAddr().(*net.TCPAddr).AddrPort(); got != netip.AddrPortFrom(remote.Device.Addr(), remote.Port) || remote.Device.Port() != dev.Addr().Port() {
				t.Fatalf("a client at UDP port %d is at %v, or in full %v", dev.Addr().Port(), got, remote)
			}
		}
	})
}

func TestErrorsMatchThoseOfTCP(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		want := func(err error, errno syscall.Errno) {
			t.Helper()
			if !errors.Is(err, errno) {
				t.Errorf("got %v, want it to match %v", err, errno)
			}
		}
		ln := listen(t, w.server, stream.Config{})
		a, b := dialAndAccept(t, w, ln)
		c, d := dialAndAccept(t, w, ln)
		defer a.Close()
		defer c.Close()
		defer d.Close()

		check(t, b.Close())
		time.Sleep(time.Second)
		_, err := a.Write([]byte{1})
		want(err, syscall.EPIPE)
		if _, err = a.Read(make([]byte, 1)); err != io.EOF { //nolint:errorlint // it must not be wrapped
			t.Errorf("an orderly end reads as %v", err)
		}
		check(t, c.(*stream.Conn).CloseWrite())
		_, err = c.Write([]byte{1})
		want(err, syscall.EPIPE)

		check(t, ln.Close())
		_, err = stream.Dial(t.Context(), w.client, ln.Addr().String())
		want(err, syscall.ECONNREFUSED)
		check(t, w.server.Close())
		_, err = c.Read(make([]byte, 1))
		want(err, syscall.ECONNRESET)
	})
}

func TestARestartedPeerResetsAStream(t *testing.T) {
	for _, key := range [][]byte{nil, noise(32)} {
		simulate(t, func(t *testing.T, w *world) {
			host := w.NewHost()
			cfg := transport.Config{Addr: host.Addr().String(), Key: key}
			w.client = w.NewHost().Open(transport.Config{Key: key})
			a, b := dialAndAccept(t, w, listen(t, host.Open(cfg), stream.Config{}))
			defer a.Close()
			defer b.Close()
			host.Crash()
			host.Restart()
			host.Open(cfg)
			_, err := a.Write([]byte{1})
			check(t, err)
			_, err = a.Read(make([]byte, 1))
			wantError(t, err, syscall.ECONNRESET, transport.ErrUnreachable)
			_, err = a.Write([]byte{1})
			wantError(t, err, syscall.EPIPE)
		})
	}
}
