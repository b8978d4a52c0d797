package stream_test

import (
	"net"
	"testing"
	"time"

	"github.com/goroce/roce/transport/stream"
)

// openStreams fails the test if two streams at one end have the same addresses.
type openStreams map[[2]net.Addr]bool

func (open openStreams) add(t *testing.T, c net.Conn) {
	t.Helper()
	pair := [2]net.Addr{c.LocalAddr(), c.RemoteAddr()}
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
		delete(atClient, [2]net.Addr{ends[0].LocalAddr(), ends[0].RemoteAddr()})
		delete(atServer, [2]net.Addr{ends[3].LocalAddr(), ends[3].RemoteAddr()})

		differing := 0
		for range 1 << 14 {
			a, b := dialAndAccept(t, w, ln)
			if atClient[[2]net.Addr{a.LocalAddr(), a.RemoteAddr()}] || atServer[[2]net.Addr{b.LocalAddr(), b.RemoteAddr()}] {
				t.Fatalf("a new stream has the addresses of an open one: %v at the client, %v at the server", a.LocalAddr(), b.RemoteAddr())
			}
			if a.LocalAddr() != b.RemoteAddr() {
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
