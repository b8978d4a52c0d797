package transport_test

import (
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func TestQueuePairsAreSpreadOverSourcePorts(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has several queues by default")
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	var mu sync.Mutex
	portOf, flows := make(map[packet.QPN]uint16), make(map[uint16]int)
	a := openEnd(t, transport.Config{Addr: "127.0.0.1:0", Tap: func(d packet.Datagram) {
		mu.Lock()
		defer mu.Unlock()
		switch qpn, port := link.DestQP(d.Payload), d.Src.Port(); {
		case !d.Outbound || qpn <= packet.ManagementQPN:
		case portOf[qpn] == 0:
			portOf[qpn] = port
			flows[port]++
		case portOf[qpn] != port:
			t.Errorf("QP %v moved from port %d to %d", qpn, portOf[qpn], port)
		}
	}}, 1).dev
	b := openEnd(t, transport.Config{Addr: "127.0.0.1:0"}, 1).dev
	if queues := a.Info().Queues; queues != 4 {
		t.Fatalf("%d queues, want 4", queues)
	}
	if _, err := transport.Open(transport.Config{Addr: a.Addr().String()}); !errors.Is(err, transport.ErrPortTaken) {
		t.Errorf("a second device on the port got %v", err)
	}

	var talking sync.WaitGroup
	for i := range byte(16) {
		near, far := rocetest.ConnectDevices(t, a, b, transport.ConnConfig{})
		message := noise(i, 100_000)
		talking.Go(func() {
			if err := near.Send(t.Context(), message); err != nil {
				t.Error(err) // as when the DREQ overtakes the last ACK
			}
		})
		talking.Go(func() {
			if m, err := far.Recv(t.Context(), nil); err != nil || string(m.Data) != string(message) {
				t.Errorf("received %d bytes, and %v", len(m.Data), err)
			}
			_ = far.Close()
		})
	}
	talking.Wait()
	mu.Lock()
	defer mu.Unlock()
	for port, n := range flows {
		if n != 4 {
			t.Errorf("port %d has %d of 16 queue pairs", port, n)
		}
	}
}

func TestALastACKMayTrailTheDisconnection(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		a, b := rocetest.ConnectDevices(s.t, s.NewHost().Open(transport.Config{Queues: 2}), s.devB, transport.ConnConfig{})
		acks := s.Hold(rocetest.Match{If: rocetest.ACK, Count: rocetest.All})
		dreq := s.Duplicate(rocetest.Match{If: rocetest.CM[*mad.DREQ]})
		sent := s.start(func() error { return a.Send(s.ctx, []byte("last")) })
		s.receives(b, []byte("last"))
		s.is(b.Close(), nil)
		<-dreq.Hit()
		time.Sleep(10 * time.Millisecond)
		acks.Release()
		s.is(sent(), nil)
	})
}

// A firewalled network loses what is sent from any port but the standard one.
type firewalled struct{ link.Network }

type blockedSocket struct{ link.Socket }

func (blockedSocket) Send(*link.Batch) error { return nil }

func (n firewalled) Listen(addr netip.AddrPort, opts link.Options) (link.Socket, error) {
	s, err := n.Network.Listen(addr, opts)
	if addr.Port() != packet.Port {
		s = blockedSocket{s}
	}
	return s, err
}

func TestABlockedSourcePortIsGivenUp(t *testing.T) {
	for name, op := range map[string]func(*connScene) error{
		"its requests": func(s *connScene) error { return s.b.Send(s.ctx, nil) },
		"its ACKs":     func(s *connScene) error { return s.a.Send(s.ctx, nil) },
		"its READ responses": func(s *connScene) error {
			_, remote := s.expose(1 << 20)
			return s.a.Read(s.ctx, remote, make([]byte, 1<<20))
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				sim := simnet.New(simnet.Config{})
				defer sim.Close()
				open := func(addr string, queues int) *transport.Device {
					host := firewalled{must(sim.NewHost(netip.MustParseAddr(addr)))}
					d, _, err := transport.OpenOn(engine.Env{Network: host}, transport.Config{Addr: addr, Queues: queues})
					return must(d, err)
				}
				s := &connScene{t: t, ctx: t.Context(), devA: open("10.0.0.1", 1), devB: open("10.0.0.2", 4)}
				defer func() { _ = errors.Join(s.devA.Close(), s.devB.Close()) }()
				start := time.Now()
				for range 8 {
					s.a, s.b = rocetest.ConnectDevices(t, s.devA, s.devB, transport.ConnConfig{})
					s.is(op(s), nil)
				}
				s.took(start, time.Second) // so only one of them had to find that out
			})
		})
	}
}
