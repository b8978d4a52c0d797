package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/congestion"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

const oneWay = 10 * time.Millisecond

var (
	cleanLink = rocetest.Link{Delay: oneWay}
	smallHop  = rocetest.Link{Delay: oneWay, HiddenMTU: 1450}
)

// A dialScene is two devices with 9000-byte links, and a record of their hellos.
type dialScene struct {
	*rocetest.Network
	t                      *testing.T
	clientHost, serverHost *rocetest.Host
	client, server         *transport.Device

	mu     sync.Mutex
	hellos []hello.Message
}

func runDials(t *testing.T, seed uint64, l rocetest.Link, body func(*testing.T, *dialScene)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		s := &dialScene{t: t}
		s.Network = rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: l, Tap: s.record})
		s.clientHost, s.serverHost = s.NewHost(), s.NewHost()
		s.client, s.server = s.clientHost.Open(transport.Config{}), s.serverHost.Open(transport.Config{})
		body(t, s)
	})
}

func (s *dialScene) record(d packet.Datagram) {
	var p packet.Packet
	if p.DecodeFromBytes(d.Payload, nil) == nil && hello.Is(&p) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.hellos = append(s.hellos, must(hello.Parse(p.Payload)))
	}
}

func (s *dialScene) wantHellos(what string, n int) {
	s.t.Helper()
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.hellos) != n {
		s.t.Errorf("%s: %d hellos, want %d", what, len(s.hellos), n)
	}
	s.hellos = nil
}

func (s *dialScene) restartServer(cfg transport.Config) {
	s.serverHost.Crash()
	s.serverHost.Restart()
	s.server = s.serverHost.Open(cfg)
}

// dial connects, checks the path MTU, and sends a long message each way. It returns how many
// round trips of a link without faults the connecting took.
func (s *dialScene) dial(cfg transport.ConnConfig, wantMTU int) (roundTrips float64) {
	s.t.Helper()
	start := time.Now()
	a, b := rocetest.ConnectDevices(s.t, s.client, s.server, cfg)
	took := time.Since(start) - oneWay // the RTU's
	if a.Info().MTU != wantMTU || b.Info().MTU != wantMTU {
		s.t.Fatalf("path MTUs are %d and %d, want %d", a.Info().MTU, b.Info().MTU, wantMTU)
	}
	exchangeLongMessages(s.t, a, b)
	_, _ = a.Close(), b.Close()
	return float64(took) / float64(2*oneWay)
}

func exchangeLongMessages(t *testing.T, a, b *transport.Conn) {
	t.Helper()
	for _, size := range []int{4096, 60_000} {
		message := bytes.Repeat([]byte("long"), size/4)
		for _, pair := range [][2]*transport.Conn{{a, b}, {b, a}} {
			if err := pair[0].Send(t.Context(), message); err != nil {
				t.Fatal(err)
			}
			if got, err := pair[1].Recv(t.Context(), nil); err != nil || !bytes.Equal(got.Data, message) {
				t.Fatalf("received %d bytes of %d: %v", len(got.Data), size, err)
			}
		}
	}
}

func (s *dialScene) dialWithin(roundTrips float64, wantMTU int) {
	s.t.Helper()
	if took := s.dial(transport.ConnConfig{}, wantMTU); took > roundTrips {
		s.t.Errorf("connecting took %.1f round trips, want at most %v", took, roundTrips)
	}
}

func TestACleanPathCostsOneProbeAndNoTime(t *testing.T) {
	runDials(t, 1, cleanLink, func(t *testing.T, s *dialScene) {
		s.dialWithin(1, 4096)
		s.wantHellos("the first connection", 2)
		s.dialWithin(1, 4096)
		s.wantHellos("the second", 0)
		time.Sleep(time.Minute)
		s.dialWithin(1, 4096)
		s.wantHellos("a minute later", 2)
		for _, d := range []*transport.Device{s.client, s.server} {
			if drops := d.Stats().Drops; drops[packet.DropRefused] != 0 {
				t.Errorf("%v dropped %v", d.Addr(), drops)
			}
		}
	})
}

func TestAPeerWithoutExtensionsCostsOneProbeAndNoTime(t *testing.T) {
	runDials(t, 1, cleanLink, func(_ *testing.T, s *dialScene) {
		s.restartServer(transport.Config{NoExtensions: true})
		s.dialWithin(1, 4096)
		s.dialWithin(1, 4096)
		s.wantHellos("two connections to it", 1)
		s.client, s.server = s.server, s.client
		s.dialWithin(1, 4096)
		s.wantHellos("one from it", 0)
	})
}

func TestDialFindsTheMTUOfAHiddenHop(t *testing.T) {
	for hop, want := range map[int]int{4160: 4096, 4159: 2048, 1450: 1024, 1087: 512, 400: 256} {
		for _, where := range []string{"both ways", "outward", "homeward"} {
			t.Run(fmt.Sprint(hop, " ", where), func(t *testing.T) {
				l := rocetest.Link{Delay: oneWay, HiddenMTU: hop}
				runDials(t, 1, l, func(_ *testing.T, s *dialScene) {
					switch where {
					case "outward":
						s.SetLink(s.serverHost, s.clientHost, cleanLink)
					case "homeward":
						s.SetLink(s.clientHost, s.serverHost, cleanLink)
					}
					s.dialWithin(10, want)
					s.dialWithin(1, want)
				})
			})
		}
	}
}

func TestTheApplicationSeesOnlyTheRequestWhoseMTUIsSettled(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		s.SetLink(nil, nil, smallHop)
		client, server := s.connect()
		if client.Info().MTU != 1024 || server.Info().MTU != 1024 {
			t.Errorf("path MTUs are %d and %d", client.Info().MTU, server.Info().MTU)
		}
		s.say(s.client, s.server, string(make([]byte, 5000)))
		s.noMoreRequests()
	})
}

func TestALateProbeLetsInNoRequestThatWasRefused(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		probe := s.Hold(rocetest.Match{If: hello.Is})
		refusal := s.Drop(rocetest.Match{If: rocetest.CM[*mad.REJ]})
		dialed := s.dial(transport.QPConnConfig{})
		<-refusal.Hit()
		probe.Release()
		accepted := s.accept()
		if mtu := must(dialed()).Info().MTU; mtu != 4096 {
			t.Errorf("path MTU is %d", mtu)
		}
		must(accepted())
		s.noMoreRequests()
	})
}

func TestTheUsersMTUStaysTheUpperLimit(t *testing.T) {
	runDials(t, 1, smallHop, func(t *testing.T, s *dialScene) {
		limit := func(mtu int) transport.ConnConfig { return transport.ConnConfig{Attr: qp.Attr{MTU: mtu}} }
		if took := s.dial(limit(512), 512); took > 1 {
			t.Errorf("an MTU that passes took %.1f round trips", took)
		}
		s.dial(limit(2048), 1024)
		s.dial(limit(512), 512)
		s.dial(limit(4096), 1024)
	})
}

func TestWhatIsKnownOfTheMTUExpires(t *testing.T) {
	runDials(t, 1, cleanLink, func(t *testing.T, s *dialScene) {
		rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{}) // keeps the path
		s.SetLink(nil, nil, smallHop)
		time.Sleep(time.Minute)
		s.dialWithin(10, 1024)
		s.SetLink(nil, nil, cleanLink)
		time.Sleep(9 * time.Minute)
		s.dialWithin(1, 1024)
		time.Sleep(time.Minute)
		s.dialWithin(1, 4096)
	})
}

func TestAPeerThatRestartsWithExtensionsIsProbed(t *testing.T) {
	runDials(t, 1, smallHop, func(t *testing.T, s *dialScene) {
		s.restartServer(transport.Config{NoExtensions: true})
		rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{})
		s.restartServer(transport.Config{})
		s.dialWithin(10, 1024)
	})
}

func TestAConnectionAsksForItselfIfTheHandshakeNamesAnotherInstance(t *testing.T) {
	runDials(t, 1, rocetest.Link{}, func(t *testing.T, s *dialScene) {
		s.dialWithin(1, 4096)
		s.wantHellos("the first instance", 2)
		s.restartServer(transport.Config{})
		a, b := rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{})
		s.wantHellos("the handshake with the second", 0)
		exchangeLongMessages(t, a, b)
		s.wantHellos("traffic with the second", 4)
		s.dialWithin(1, 4096)
		s.wantHellos("the next connection", 0)
	})
}

func TestRandomLossIsNotTakenForASmallMTU(t *testing.T) {
	for seed := range uint64(60) {
		l := rocetest.Link{Delay: oneWay, Loss: 0.1, Duplicate: 0.05, Reorder: 0.1, LossBurst: int(seed % 4)}
		runDials(t, 1+seed, l, func(_ *testing.T, s *dialScene) { s.dial(transport.ConnConfig{}, 4096) })
		l.HiddenMTU = 1450
		runDials(t, 1+seed, l, func(_ *testing.T, s *dialScene) { s.dial(transport.ConnConfig{}, 1024) })
	}
}

func TestAHiddenHopOnASlowOrLongPath(t *testing.T) {
	for _, l := range []rocetest.Link{{Delay: 500 * time.Millisecond}, {Delay: oneWay, Bandwidth: 256_000}} {
		l.HiddenMTU = 3000
		runDials(t, 1, l, func(t *testing.T, s *dialScene) {
			if a, _ := rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{}); a.Info().MTU != 2048 {
				t.Errorf("%+v: path MTU is %d", l, a.Info().MTU)
			}
		})
	}
}

func TestAPathThatFiltersHellosGetsASafeMTU(t *testing.T) {
	runDials(t, 1, cleanLink, func(_ *testing.T, s *dialScene) {
		s.Drop(rocetest.Match{If: hello.Is, Count: rocetest.All})
		s.dialWithin(2+float64(5*time.Second+congestion.TimerSlack)/float64(2*oneWay), 1024)
		s.dialWithin(1, 1024)
	})
}

func TestDialsShareOneSearch(t *testing.T) {
	runDials(t, 1, smallHop, func(t *testing.T, s *dialScene) {
		ln := must(s.server.Listen(":7"))
		var dials sync.WaitGroup
		for range 50 {
			dials.Go(func() { must(ln.Accept(t.Context())) })
			dials.Go(func() {
				if mtu := must(s.client.Dial(t.Context(), s.serverHost.Addr().String()+":7")).Info().MTU; mtu != 1024 {
					t.Errorf("path MTU is %d", mtu)
				}
			})
		}
		dials.Wait()
		s.mu.Lock()
		defer s.mu.Unlock()
		if len(s.hellos) > 40 {
			t.Errorf("50 dials took %d hellos", len(s.hellos))
		}
	})
}

func TestASearchEndsWithItsContextOrItsDevice(t *testing.T) {
	for _, from := range []string{"client", "server"} { // the latter once the server has accepted
		for _, want := range []error{context.DeadlineExceeded, net.ErrClosed} {
			runDials(t, 1, cleanLink, func(t *testing.T, s *dialScene) {
				host := map[string]*rocetest.Host{"client": s.clientHost, "server": s.serverHost}[from]
				s.Drop(rocetest.Match{From: host, If: hello.Is, Count: rocetest.All})
				ln := must(s.server.Listen(":7"))
				go func() { _, _ = ln.Accept(t.Context()) }()
				ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
				defer cancel()
				if errors.Is(want, net.ErrClosed) {
					time.AfterFunc(time.Second, func() { _ = s.client.Close() })
				}
				if _, err := s.client.Dial(ctx, s.serverHost.Addr().String()+":7"); !errors.Is(err, want) {
					t.Errorf("without hellos from the %s: got %v, want %v", from, err, want)
				}
			})
		}
	}
}
