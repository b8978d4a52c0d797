package nat

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
	"github.com/goroce/roce/transport/transfer"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// serve tells each client the server's name and the client's address, and then echoes.
func serve(dev *transport.Device, name string, cfg stream.ListenConfig) {
	l := must(stream.ListenWith(dev, ":7471", cfg))
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go func() {
				defer conn.Close()
				_, remote := conn.(*stream.Conn).DeviceAddrs()
				fmt.Fprintln(conn, name, remote.Device)
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
}

// greet returns a stream, and what its server has said.
func greet(ctx context.Context, dev *transport.Device, addr string) (_ net.Conn, server string, seenAs netip.AddrPort, _ error) {
	conn, err := stream.Dial(ctx, dev, addr)
	if err != nil {
		return nil, "", seenAs, err
	}
	words := strings.Fields(must(bufio.NewReader(conn).ReadString('\n')))
	return conn, words[0], netip.MustParseAddrPort(words[1]), nil
}

func echo(conn net.Conn, n int) error {
	sent, got := make([]byte, n), make([]byte, n)
	must(rand.NewChaCha8([32]byte{}).Read(sent))
	go func() { _, _ = conn.Write(sent) }() // the Read tells of a failure
	if _, err := io.ReadFull(conn, got); err != nil || bytes.Equal(got, sent) {
		return err
	}
	return errors.New("the echo differs")
}

const public = "203.0.113.1"

// A site has a server at 10.0.0.1, and a client at 10.0.0.2.
type site struct {
	*rocetest.Network
	server, client         *transport.Device
	serverHost, clientHost *rocetest.Host
}

func atSite(t *testing.T, cfg rocetest.Config, device transport.Config, f func(*testing.T, *site)) {
	synctest.Test(t, func(t *testing.T) {
		cfg.Link.Delay = time.Millisecond
		s := &site{Network: rocetest.NewNetwork(t, cfg)}
		s.serverHost, s.clientHost = s.NewHost(), s.NewHost()
		s.server, s.client = s.serverHost.Open(device), s.clientHost.Open(device)
		f(t, s)
	})
}

func TestEachKindOfNAT(t *testing.T) { withAndWithoutKey(t, testEachKindOfNAT) }

func testEachKindOfNAT(t *testing.T, device transport.Config) {
	device.Queues = 4
	limit := 10 * time.Millisecond
	if device.Key != nil {
		limit += 6 * time.Millisecond // three round trips
	}
	for name, c := range map[string]struct {
		masquerade, forward bool
		dial                string
	}{
		"none":            {dial: "10.0.0.1:7471"},
		"masquerading":    {masquerade: true, dial: "10.0.0.1:7471"},
		"published port":  {masquerade: true, forward: true, dial: "10.9.9.9+5000:7471"},
		"service address": {forward: true, dial: "10.9.9.9+5000:7471"},
	} {
		for _, loss := range []float64{0, 0.05} {
			var standard, all atomic.Int64
			cfg := rocetest.Config{Link: rocetest.Link{Loss: loss}, Tap: func(d packet.Datagram) {
				var flow packet.Flow
				flow.Reset(d.Src, d.Dst)
				if ident, ok := flow.Verify(d.Payload, d.Ident); ok && ident == d.Ident {
					standard.Add(1)
				}
				all.Add(1)
			}}
			atSite(t, cfg, device, func(t *testing.T, s *site) {
				seen := s.clientHost.Addr()
				if c.masquerade {
					s.clientHost.Masquerade(public)
					seen = netip.MustParseAddr(public)
				}
				if c.forward {
					s.Forward("10.9.9.9:5000", "10.0.0.1:4791")
				}
				serve(s.server, "a", stream.ListenConfig{Allow: []netip.Prefix{netip.PrefixFrom(seen, 32)}})
				for range 3 {
					start := time.Now()
					conn, _, seenAs, err := greet(t.Context(), s.client, c.dial)
					if err != nil || seenAs.Addr() != seen || loss == 0 && time.Since(start) > limit {
						t.Fatalf("%s: the client is seen as %v after %v: %v", name, seenAs, time.Since(start), err)
					}
					must(0, echo(conn, 1<<20))
					time.Sleep(time.Minute)
					must(0, errors.Join(echo(conn, 1), conn.Close()))
				}
				if a, b := s.client.Stats().Drops, s.server.Stats().Drops; loss == 0 && len(a)+len(b) > 0 {
					t.Errorf("%s: the drops are %v and %v", name, a, b)
				}
			})
			if (standard.Load() == all.Load()) != (name == "none" && device.Key == nil) || name != "none" && standard.Load() > 100 {
				t.Errorf("%s: %d of %d packets have the standard ICRC", name, standard.Load(), all.Load())
			}
		}
	}
}

// withAndWithoutKey runs a test for devices in the clear, and for ones that encrypt.
func withAndWithoutKey(t *testing.T, test func(*testing.T, transport.Config)) {
	t.Run("plain", func(t *testing.T) { test(t, transport.Config{}) })
	t.Run("encrypted", func(t *testing.T) { test(t, transport.Config{Key: key}) })
}

var key = bytes.Repeat([]byte{1}, 32)

func TestDialsReachEveryServer(t *testing.T) { withAndWithoutKey(t, testDialsReachEveryServer) }

func testDialsReachEveryServer(t *testing.T, device transport.Config) {
	atSite(t, rocetest.Config{}, device, func(t *testing.T, s *site) {
		var servers []string
		for i := range 5 {
			host := s.NewHost()
			serve(host.Open(device), fmt.Sprint(i), stream.ListenConfig{})
			servers = append(servers, host.Addr().String()+":4791")
		}
		s.Forward("10.9.9.9:4791", servers...)
		streams := make(map[string]int)
		for range 200 {
			conn, server, _, err := greet(t.Context(), s.client, "10.9.9.9:7471")
			must(0, errors.Join(err, echo(conn, 20000), conn.Close()))
			streams[server]++
		}
		for i := range servers {
			if n, qps := streams[fmt.Sprint(i)], s.client.Stats().QPs; n < 30 || qps != 2*len(servers) {
				t.Errorf("the servers have %v streams on %d queue pairs", streams, qps)
			}
		}
	})
}

func TestALimitOnTrunksLeavesThoseThatExist(t *testing.T) {
	atSite(t, rocetest.Config{}, transport.Config{}, func(t *testing.T, s *site) {
		s.Forward("10.9.9.9:4791", "10.0.0.1:4791")
		serve(s.server, "a", stream.ListenConfig{PerPeer: 2})
		for range 5 {
			conn, _, _, err := greet(t.Context(), s.client, "10.9.9.9:7471")
			must(0, err)
			must(0, conn.Close())
			time.Sleep(100 * time.Millisecond)
		}
	})
}

func TestAChangedMapping(t *testing.T) {
	atSite(t, rocetest.Config{Link: rocetest.Link{Bandwidth: 1e9}}, transport.Config{}, func(t *testing.T, s *site) {
		s.clientHost.Masquerade(public)
		serve(s.server, "a", stream.ListenConfig{})
		conn, _, before, _ := greet(t.Context(), s.client, "10.0.0.1:7471")
		time.AfterFunc(20*time.Millisecond, s.ForgetMappings)
		start := time.Now()
		if err := echo(conn, 16<<20); !errors.Is(err, transport.ErrUnreachable) || !strings.Contains(err.Error(), "NAT mapping") || time.Since(start) > 300*time.Millisecond {
			t.Errorf("after %v: %v", time.Since(start), err)
		}
		conn, _, after, err := greet(t.Context(), s.client, "10.0.0.1:7471")
		if err != nil || after == before || echo(conn, 1<<20) != nil {
			t.Errorf("a new stream is seen as %v after %v: %v", after, before, err)
		}

		memory, data := make([]byte, 16<<20), bytes.Repeat([]byte("data"), 4<<20)
		server, client := must(transfer.Listen(s.server, ":1", transfer.ServerConfig{})), transfer.NewClient(s.client, transfer.ClientConfig{})
		defer server.Close()
		defer client.Close()
		must(0, server.Publish("m", memory, transfer.ReadWrite))
		seg := must(client.Open(t.Context(), "10.0.0.1:1", "m"))
		time.AfterFunc(20*time.Millisecond, s.ForgetMappings)
		if err := client.Submit(t.Context(), seg.Write(0, data), seg.Notice(nil)).Wait(); err != nil || !bytes.Equal(memory, data) {
			t.Errorf("a transfer does not carry on: %v", err)
		}
	})
}

func TestEncryptionCarriesOnWithANewMapping(t *testing.T) {
	atSite(t, rocetest.Config{Link: rocetest.Link{Bandwidth: 1e9}}, transport.Config{Key: key}, func(t *testing.T, s *site) {
		s.clientHost.Masquerade(public)
		serve(s.server, "a", stream.ListenConfig{})
		conn, _, _, _ := greet(t.Context(), s.client, "10.0.0.1:7471")
		for _, after := range []int{20, 50, 51} {
			time.AfterFunc(time.Duration(after)*time.Millisecond, s.ForgetMappings)
		}
		start := time.Now()
		// The server may time out. If the client has nothing to send, only its next keepalive shows the new mapping.
		err := echo(conn, 16<<20)
		if timeouts := s.client.Stats().Timeouts; err != nil || time.Since(start) > 3*time.Second || timeouts > 0 {
			t.Errorf("after %v and %d time-outs: %v", time.Since(start), timeouts, err)
		}
		s.ForgetMappings()
		time.Sleep(time.Minute)
		must(0, echo(conn, 1))
	})
}

func TestAnAddressThatNeverAnswersGetsLittle(t *testing.T) {
	var sent, drawn atomic.Int64
	cfg := rocetest.Config{Tap: func(d packet.Datagram) {
		if d.Dst.Addr().String() == public {
			drawn.Add(int64(len(d.Payload)))
		}
	}}
	atSite(t, cfg, transport.Config{}, func(t *testing.T, s *site) {
		s.clientHost.Masquerade(public)
		serve(s.server, "a", stream.ListenConfig{})
		s.Drop(rocetest.Match{From: s.serverHost, Count: rocetest.All})
		s.Drop(rocetest.Match{From: s.clientHost, Nth: 2, Count: rocetest.All, If: rocetest.CM[mad.Message]})
		sent.Store(int64(packet.UDSendOnly.Len(mad.Len)))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		cfg := stream.Config{}
		cfg.Attr.MTU = 256 // which needs no probe
		if _, err := stream.DialWith(ctx, s.client, "10.0.0.1:7471", cfg); err == nil || drawn.Load() == 0 || drawn.Load() > 3*sent.Load() {
			t.Errorf("%d bytes have drawn %d: %v", sent.Load(), drawn.Load(), err)
		}
	})
}

func TestAStandardPeerIsToldOfNAT(t *testing.T) {
	core, logs := observer.New(zap.WarnLevel)
	atSite(t, rocetest.Config{}, transport.Config{NoExtensions: true, Logger: zap.New(core)}, func(t *testing.T, s *site) {
		s.clientHost.Masquerade(public)
		serve(s.server, "a", stream.ListenConfig{})
		if _, err := s.client.Dial(t.Context(), "10.0.0.1:7471"); !errors.Is(err, transport.ErrUnreachable) || !strings.Contains(err.Error(), "NAT") {
			t.Errorf("got %v", err)
		}
		if first := fmt.Sprint(logs.All()[0].ContextMap()); !strings.Contains(first, "sent from 10.0.0.2:4791 to 10.0.0.1:4791, so NAT") {
			t.Errorf("the log says %s", first)
		}
	})
}

// Over IPv4 a standard ICRC lets one damaged packet in 32,768 pass.
func TestDamageIsCheckedWithAllBits(t *testing.T) {
	b := link.Batch{Buf: make([]byte, 64)}
	b.Src, b.Dst = netip.MustParseAddrPort("10.0.0.1:1"), netip.MustParseAddrPort("10.0.0.2:2")
	for _, b.Translated = range []bool{false, true} {
		var flow packet.Flow
		b.Prepare(&flow)
		passed, random := 0, rand.NewChaCha8([32]byte{})
		for range 1 << 18 {
			must(random.Read(b.Buf[12:]))
			if _, intact := flow.Verify(b.Buf, packet.Ident{}); intact {
				passed++
			}
		}
		if (passed == 0) != b.Translated {
			t.Errorf("translated %v: %d random packets pass", b.Translated, passed)
		}
	}
}

func TestADeadServerBehindTheAddressFailsNoDial(t *testing.T) {
	atSite(t, rocetest.Config{}, transport.Config{}, func(t *testing.T, s *site) {
		s.Forward("10.9.9.9:4791", "10.0.0.1:4791", "10.0.0.99:4791")
		serve(s.server, "a", stream.ListenConfig{})
		took := make(chan time.Duration)
		for range 20 {
			go func() {
				start := time.Now()
				_, _, _, err := greet(t.Context(), s.client, "10.9.9.9:7471")
				must(0, err)
				took <- time.Since(start)
			}()
		}
		for i := range 20 {
			if d := <-took; d > 2*time.Second || i < 19 && d > 20*time.Millisecond { // one dial has looked for another server
				t.Errorf("dial %d has taken %v", i, d)
			}
		}
	})
}

func TestATroubledHandshake(t *testing.T) {
	for name, trouble := range map[string]func(*site){
		"two lost RTUs": func(s *site) { s.Drop(rocetest.Match{Count: 2, If: rocetest.CM[*mad.RTU]}) },
		"a new mapping": func(s *site) {
			s.Drop(rocetest.Match{If: rocetest.CM[*mad.REP]})
			time.AfterFunc(20*time.Millisecond, s.ForgetMappings)
		},
	} {
		atSite(t, rocetest.Config{}, transport.Config{}, func(t *testing.T, s *site) {
			s.clientHost.Masquerade(public)
			trouble(s)
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			l, accepted := must(s.server.Listen(":1")), make(chan error)
			go func() {
				_, err := l.Accept(ctx)
				accepted <- err
			}()
			if _, err := s.client.Dial(ctx, "10.0.0.1:1"); errors.Join(err, <-accepted) != nil {
				t.Errorf("%s: the dial gives %v, or nothing is accepted", name, err)
			}
		})
	}
}

func TestAnIdleConnectionMindsItsMapping(t *testing.T) {
	for _, mtu := range []int{0, 256} { // without a probe the ends are not introduced, and so ping
		var packets atomic.Int64
		atSite(t, rocetest.Config{Tap: func(packet.Datagram) { packets.Add(1) }}, transport.Config{}, func(t *testing.T, s *site) {
			s.clientHost.Masquerade(public)
			cfg := transport.ConnConfig{PeerTimeout: new(10 * time.Minute)}
			cfg.Attr.MTU = mtu
			conn, _ := rocetest.ConnectDevices(t, s.client, s.server, cfg)
			for range 10 {
				packets.Store(0)
				if time.Sleep(21 * time.Second); packets.Load() == 0 {
					t.Fatalf("at MTU %d the wire is silent", mtu)
				}
			}
			s.ForgetMappings()
			if time.Sleep(12 * time.Second); !errors.Is(conn.Err(), transport.ErrUnreachable) {
				t.Errorf("at MTU %d a new mapping gives %v", mtu, conn.Err())
			}
		})
	}
}

func TestAServerIsReachedBothWays(t *testing.T) {
	atSite(t, rocetest.Config{}, transport.Config{}, func(t *testing.T, s *site) {
		s.Forward("10.9.9.9:4791", "10.0.0.1:4791")
		serve(s.server, "a", stream.ListenConfig{})
		direct, _, _, _ := greet(t.Context(), s.client, "10.0.0.1:7471")
		forwarded, _, _, _ := greet(t.Context(), s.client, "10.9.9.9:7471")
		if err := errors.Join(echo(direct, 1<<20), echo(forwarded, 1<<20)); err != nil {
			t.Error(err)
		}
	})
}

// The short last datagram of a send can arrive on its own, and be the first that is heard from its
// sender after another's.
func TestTwoClientsOnALossyLink(t *testing.T) {
	atSite(t, rocetest.Config{Link: rocetest.Link{Loss: 0.05, Jitter: time.Millisecond}}, transport.Config{}, func(t *testing.T, s *site) {
		serve(s.server, "a", stream.ListenConfig{})
		var clients sync.WaitGroup
		for range 2 {
			host := s.NewHost()
			host.Masquerade(public)
			conn, _, _, err := greet(t.Context(), host.Open(transport.Config{}), "10.0.0.1:7471")
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			clients.Go(func() {
				for range 100 {
					if err := echo(conn, 3000); err != nil {
						t.Error(err)
					}
				}
			})
		}
		clients.Wait()
	})
}
