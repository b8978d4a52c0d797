package stream_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/net/nettest"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Fatalf("got error %v, want %v", err, target)
		}
	}
}

func noise(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}

// A world is a client and a server on a test network.
type world struct {
	*rocetest.Network
	clientHost, serverHost *rocetest.Host
	client, server         *transport.Device
}

func newWorld(t testing.TB, link rocetest.Link) *world {
	w := &world{Network: rocetest.NewNetwork(t, rocetest.Config{Link: link})}
	w.clientHost, w.serverHost = w.NewHost(), w.NewHost()
	w.client, w.server = w.clientHost.Open(transport.Config{Addr: "10.0.0.1"}), w.serverHost.Open(transport.Config{Addr: "10.0.0.2"})
	return w
}

// simulate runs f on virtual time, with a round trip of 200 µs.
func simulate(t *testing.T, f func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) { f(t, newWorld(t, rocetest.Link{Delay: 100 * time.Microsecond})) })
}

func loopback(t testing.TB) *transport.Device {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	check(t, err)
	t.Cleanup(func() { dev.Close() })
	return dev
}

func listen(t testing.TB, dev *transport.Device, cfg stream.Config) net.Listener {
	ln, err := stream.ListenWith(dev, ":0", stream.ListenConfig{Conn: cfg})
	check(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func pipe(t testing.TB, client, server *transport.Device, cfg stream.Config) (a, b *stream.Conn) {
	ln := listen(t, server, cfg)
	defer ln.Close()
	dialed, err := stream.DialWith(t.Context(), client, ln.Addr().String(), cfg)
	check(t, err)
	accepted, err := ln.Accept()
	check(t, err)
	t.Cleanup(func() { dialed.Close(); accepted.Close() })
	return dialed.(*stream.Conn), accepted.(*stream.Conn)
}

func (w *world) pipe(t testing.TB, cfg stream.Config) (a, b *stream.Conn) {
	return pipe(t, w.client, w.server, cfg)
}

func write(t testing.TB, c net.Conn, p []byte) {
	t.Helper()
	_, err := c.Write(p)
	check(t, err)
}

func wantAll(t testing.TB, c net.Conn, want []byte, wantErr error) {
	t.Helper()
	got, err := io.ReadAll(c)
	if !bytes.Equal(got, want) || !errors.Is(err, wantErr) {
		t.Errorf("read %d bytes and %v, want other %d bytes and %v", len(got), err, len(want), wantErr)
	}
}

func TestNetConn(t *testing.T) {
	w := newWorld(t, rocetest.Link{})
	for name, devices := range map[string][2]*transport.Device{
		"memory": {w.client, w.server},
		"UDP":    {loopback(t), loopback(t)},
	} {
		t.Run(name, func(t *testing.T) {
			nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
				a, b := pipe(t, devices[0], devices[1], stream.Config{})
				return a, b, func() { a.Close(); b.Close() }, nil
			})
		})
	}
}

func notCM(p *packet.Packet) bool { return !rocetest.CM[mad.Message](p) }

func TestBothWaysOnABadLink(t *testing.T) {
	for name, tt := range map[string]struct{ window, size, sges int }{
		"default":     {0, 5 << 20, 0},
		"tiny window": {4096, 200 << 10, 0},
		"odd window":  {100_003, 1 << 20, 0},
		"two SGEs":    {0, 1 << 20, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Loss: 0.02, Duplicate: 0.01, Reorder: 0.01, Delay: time.Millisecond}})
				open := func(addr string) *transport.Device {
					return n.NewHost(addr).Open(transport.Config{Addr: addr, Limits: transport.Limits{SGEs: tt.sges}})
				}
				a, b := pipe(t, open("fd00::1"), open("fd00::2"), stream.Config{Window: tt.window})
				data := noise(tt.size)
				var wg sync.WaitGroup
				for i, c := range []*stream.Conn{a, b} {
					wg.Go(func() { wantAll(t, c, data, nil) })
					wg.Go(func() {
						random := rand.New(rand.NewPCG(n.Seed(), uint64(i)))
						for rest := bytes.NewBuffer(data); rest.Len() > 0; {
							if _, err := c.Write(rest.Next(random.IntN(1 << random.IntN(20)))); err != nil {
								t.Error(err)
							}
						}
						if err := c.CloseWrite(); err != nil {
							t.Error(err)
						}
					})
				}
				wg.Wait()
			})
		})
	}
}

func TestWriteDoesNotWaitForTheNetwork(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{})
		data, start := noise(1<<20), time.Now()
		write(t, a, data)
		if waited := time.Since(start); waited > 0 {
			t.Errorf("Write waited %v", waited)
		}
		check(t, a.Close())
		wantAll(t, b, data, nil)
		_, err := b.Write(data)
		if err == nil { // the news is on its way
			time.Sleep(time.Millisecond)
			_, err = b.Write(data)
		}
		wantError(t, err, transport.ErrClosedByPeer)
	})
}

func TestSmallWritesNeedNoReader(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{})
		data := noise(1000)
		for i := range data {
			write(t, a, data[i:i+1])
			time.Sleep(time.Millisecond) // a frame each
		}
		check(t, a.Close())
		if waits := a.Stats().RNRWaits; waits > 0 {
			t.Errorf("the sender found no receive %d times", waits)
		}
		wantAll(t, b, data, nil)
	})
}

func TestPingPongSendsNoCreditAlone(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{Window: 4096})
		go io.Copy(b, b) //nolint:errcheck // ends with the test
		const rounds = 500
		buf := make([]byte, 64)
		for range rounds {
			write(t, a, buf)
			_, err := io.ReadFull(a, buf)
			check(t, err)
		}
		if sent := a.Stats().PacketsSent; sent > 2*rounds+1 { // one says that the client is ready
			t.Errorf("%d packets for %d frames and as many ACKs", sent, rounds)
		}
	})
}

func TestSlowReaderStopsTheWriter(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		const window = 64 << 10
		a, b := w.pipe(t, stream.Config{Window: window})
		data := noise(1 << 20)
		check(t, a.SetWriteDeadline(time.Now().Add(time.Hour)))
		n, err := a.Write(data)
		if wantError(t, err, os.ErrDeadlineExceeded); n != window {
			t.Fatalf("wrote %d bytes to a window of %d", n, window)
		}
		check(t, a.SetWriteDeadline(time.Time{}))
		var wg sync.WaitGroup
		wg.Go(func() { wantAll(t, b, data, nil) })
		write(t, a, data[n:])
		check(t, a.Shutdown(t.Context()))
		wg.Wait()
	})
}

func TestCloseWrite(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{Window: 4096})
		write(t, a, []byte("question"))
		check(t, a.CloseWrite())
		_, err := a.Write([]byte("more"))
		wantError(t, err, io.ErrClosedPipe)
		wantAll(t, b, []byte("question"), nil)

		answer := noise(100 << 10) // needs credit from the closed side
		var wg sync.WaitGroup
		wg.Go(func() { wantAll(t, a, answer, nil) })
		write(t, b, answer)
		check(t, b.Close())
		wg.Wait()
		check(t, a.Close())
		wantError(t, a.Close(), net.ErrClosed)
		wantError(t, a.CloseWrite(), net.ErrClosed)
		_, err = a.Read(answer)
		wantError(t, err, net.ErrClosed)
	})
}

func TestCloseReportsUndeliveredData(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{})
		write(t, a, []byte("arrives"))
		time.Sleep(time.Millisecond)
		w.Drop(rocetest.Match{From: w.clientHost, If: notCM, Count: rocetest.All})
		write(t, a, []byte("does not"))
		start := time.Now()
		if wantError(t, a.Close(), transport.ErrUndelivered, transport.ErrUnreachable); time.Since(start) > 15*time.Second {
			t.Errorf("Close took %v", time.Since(start))
		}
		wantAll(t, b, []byte("arrives"), transport.ErrClosedByPeer)
	})
}

func TestDeadPeer(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, _ := w.pipe(t, stream.Config{PeerTimeout: new(2 * time.Second)})
		time.Sleep(time.Minute)
		w.serverHost.Crash()
		start := time.Now()
		if wantAll(t, a, nil, transport.ErrUnreachable); time.Since(start) > 2*time.Second {
			t.Errorf("noticed after %v", time.Since(start))
		}
		_, err := a.Write([]byte("x"))
		wantError(t, err, transport.ErrUnreachable)
	})
}

func TestDeviceShutdownDelivers(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{})
		ln, data := listen(t, w.client, stream.Config{}), noise(2<<20)
		write(t, a, data)
		check(t, w.client.Shutdown(t.Context()))
		wantAll(t, b, data, nil)
		_, err := ln.Accept()
		wantError(t, err, net.ErrClosed)
	})
}

func TestBacklog(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ln, err := stream.ListenWith(w.server, ":0", stream.ListenConfig{Backlog: 3})
		check(t, err)
		dial := func() (net.Conn, error) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			return stream.Dial(ctx, w.client, ln.Addr().String())
		}
		var dialed []net.Conn
		for range 3 {
			c, err := dial()
			check(t, err)
			defer c.Close()
			dialed = append(dialed, c)
			time.Sleep(time.Millisecond)
		}
		_, err = dial()
		wantError(t, err, context.DeadlineExceeded)

		accepted, err := ln.Accept()
		check(t, err)
		defer accepted.Close()
		check(t, ln.Close())
		write(t, accepted, []byte("alive"))
		check(t, accepted.Close())
		wantAll(t, dialed[0], []byte("alive"), nil)
		wantAll(t, dialed[1], nil, transport.ErrClosedByPeer)
		_, err = dial()
		wantError(t, err, transport.ErrRefused)
	})
}

func TestListenerAllowsOnlyItsPrefixes(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		for prefix, want := range map[string]error{"10.0.0.0/24": nil, "10.0.1.0/24": transport.ErrRefused} {
			ln, err := stream.ListenWith(w.server, ":0", stream.ListenConfig{Allow: []netip.Prefix{netip.MustParsePrefix(prefix)}})
			check(t, err)
			c, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
			if wantError(t, err, want); err == nil {
				check(t, c.Close())
			}
			check(t, ln.Close())
		}
	})
}

func TestPeerLeavesBeforeAccept(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ln := listen(t, w.server, stream.Config{})
		c, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
		check(t, err)
		write(t, c, []byte("hello"))
		check(t, c.Close())
		time.Sleep(time.Minute)
		c, err = ln.Accept()
		check(t, err)
		wantAll(t, c, []byte("hello"), nil)
		check(t, c.Close())
	})
}

func TestBadConfig(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		for _, cfg := range []stream.Config{{Window: -1}, {Window: 4095}, {Window: 1<<30 + 1}, {PeerTimeout: new(-time.Second)}} {
			if _, err := stream.ListenWith(w.server, ":0", stream.ListenConfig{Conn: cfg}); err == nil {
				t.Errorf("Listen took %+v", cfg)
			}
			if _, err := stream.DialWith(t.Context(), w.client, "10.0.0.2:1", cfg); err == nil || errors.Is(err, transport.ErrRefused) {
				t.Errorf("Dial took %+v", cfg)
			}
		}
	})
}

func TestDialsAreAcceptedInTheirOrder(t *testing.T) {
	for _, padding := range []func(*packet.Packet) bool{func(*packet.Packet) bool { return false }, rocetest.Opcode(packet.RCWriteOnly)} {
		simulate(t, func(t *testing.T, w *world) {
			ln := listen(t, w.server, stream.Config{})
			w.Drop(rocetest.Match{If: rocetest.CM[*mad.RTU]}) // which holds up the end of the first handshake
			w.Drop(rocetest.Match{If: padding})               // so that the second dial is the first that the server hears
			for i := range byte(3) {
				c, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
				check(t, err)
				defer c.Close()
				write(t, c, []byte{i})
			}
			for i := range byte(3) {
				c, err := ln.Accept()
				check(t, err)
				defer c.Close()
				got := make([]byte, 1)
				if _, err := c.Read(got); err != nil || got[0] != i {
					t.Errorf("Accept %d returned dial %d, and %v", i, got[0], err)
				}
			}
		})
	}
}
