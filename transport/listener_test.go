package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func bareQP(d *transport.Device) *qp.QP {
	return must(d.NewQP(d.NewPD(), qp.Config{SendCQ: must(d.NewCQ(1))}))
}

// reach connects from d to addr, where server's listener ln accepts.
func reach(ctx context.Context, d *transport.Device, addr string, server *transport.Device, ln *transport.Listener) (*transport.QPConn, error) {
	ctx, cancel := context.WithCancel(ctx)
	accepted := inBackground(func() (*transport.QPConn, error) {
		r, err := ln.Request(ctx)
		if err != nil {
			return nil, err
		}
		return r.AcceptQP(ctx, bareQP(server), transport.QPConnConfig{})
	})
	defer cancel()
	l, err := d.Connect(ctx, addr, bareQP(d), transport.QPConnConfig{})
	if err != nil {
		return nil, err
	}
	_, err = accepted()
	return l, err
}

func TestListenerAddressCanBeDialled(t *testing.T) {
	for _, c := range []struct{ server, listen, client, want string }{
		{"10.0.0.1", ":7471", ":0", "10.0.0.1:7471"},
		{"10.0.0.1:5000", "0.0.0.0:7471", "10.0.0.1", "10.0.0.1+5000:7471"},
		{"[fd00::1]:5000", "[fd00::1+5000]:7471", ":0", "[fd00::1+5000]:7471"},
		{":5000", "[fd00::1]:7471", "[fd00::1]:0", "[fd00::1+5000]:7471"},
		{":5000", ":7471", ":0", "[::+5000]:7471"},
		{":5000", ":7471", "10.0.0.1:0", "[::+5000]:7471"},
		{"0.0.0.0", ":7471", ":0", "0.0.0.0:7471"},
	} {
		synctest.Test(t, func(t *testing.T) {
			host := rocetest.NewNetwork(t, rocetest.Config{}).NewHost("10.0.0.1", "fd00::1")
			server, client := host.Open(transport.Config{Addr: c.server}), host.Open(transport.Config{Addr: c.client})
			ln := must(server.Listen(c.listen))
			addr := ln.Addr().String()
			if _, port, _ := net.SplitHostPort(addr); addr != c.want || port != "7471" {
				t.Errorf("%+v: listening on %s", c, addr)
			}
			if _, err := reach(t.Context(), client, addr, server, ln); err != nil {
				t.Errorf("%+v: %v", c, err)
			}
		})
	}
}

func TestAddressesFitInURLs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev := rocetest.NewNetwork(t, rocetest.Config{}).NewHost("10.0.0.1", "fd00::1").Open(transport.Config{Addr: ":5000"})
		ln := must(dev.Listen(":80"))
		for _, text := range []string{"http://10.0.0.1+5000:80/", "http://[fd00::1%25+5000]:80/", "http://localhost+5000:80/"} {
			if _, err := reach(t.Context(), dev, must(url.Parse(text)).Host, dev, ln); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestConnectOverUDP(t *testing.T) {
	server, client := must(transport.Open(transport.Config{Addr: "127.0.0.1:0"})), must(transport.Open(transport.Config{Addr: "127.0.0.1:0"}))
	defer server.Close()
	defer client.Close()
	ln := must(server.Listen(":0"))
	l, err := reach(t.Context(), client, strings.Replace(ln.Addr().String(), "127.0.0.1", "localhost", 1), server, ln)
	if err != nil {
		t.Fatal(err)
	}
	if err := l.Disconnect(t.Context()); err != nil {
		t.Error(err)
	}
}

// A namedNetwork resolves every name to the same addresses.
type namedNetwork struct {
	link.Network
	addrs []netip.Addr
}

func (n namedNetwork) Resolve(context.Context, string) ([]netip.Addr, error) { return n.addrs, nil }

func TestConnectTriesEachAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sim := simnet.New(simnet.Config{})
		defer sim.Close()
		var addrs []netip.Addr // no route, silent, refusing, listening
		for _, s := range []string{"fd00::9", "10.0.0.9", "10.0.0.2", "10.0.0.3"} {
			addrs = append(addrs, netip.MustParseAddr(s))
		}
		open := func(addr netip.Addr) *transport.Device {
			d, _, err := transport.OpenOn(engine.Env{Network: namedNetwork{must(sim.NewHost(addr)), addrs}}, transport.Config{Addr: addr.String()})
			return must(d, err)
		}
		client, idle, server := open(netip.MustParseAddr("10.0.0.1")), open(addrs[2]), open(addrs[3])
		defer func() { _ = errors.Join(client.Close(), idle.Close(), server.Close()) }()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if l, err := reach(ctx, client, "store:1", server, must(server.Listen(":1"))); err != nil || l.Info().Remote.String() != "10.0.0.3:1" {
			t.Errorf("got %v, %v", l, err)
		}
	})
}

func TestANamesAddressesAreRaced(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		delays []time.Duration // to each server, or 0 where it is dead
		accept time.Duration   // how long a server takes
		winner int
		within time.Duration
	}{
		"the first is dead":       {[]time.Duration{0, ms}, 0, 1, 350 * ms},
		"two are":                 {[]time.Duration{0, 0, ms}, 0, 2, 650 * ms},
		"the first is far":        {[]time.Duration{100 * ms, ms}, 0, 0, 350 * ms},
		"all are very far":        {[]time.Duration{250 * ms, 300 * ms}, 0, 0, 3000 * ms},
		"the first takes a while": {[]time.Duration{2 * ms, ms}, 900 * ms, 0, 950 * ms},
	} {
		for _, key := range [][]byte{nil, bytes.Repeat([]byte{1}, 32)} {
			if key != nil && name == "the first is far" {
				continue // whose handshake takes longer than its head start
			}
			synctest.Test(t, func(t *testing.T) {
				sim, addrs := simnet.New(simnet.Config{}), make([]netip.Addr, len(c.delays))
				defer sim.Close()
				open := func(addr netip.Addr) (*transport.Device, *simnet.Host) {
					host := must(sim.NewHost(addr))
					d, _, err := transport.OpenOn(engine.Env{Network: namedNetwork{host, addrs}}, transport.Config{Addr: addr.String(), Key: key})
					return must(d, err), host
				}
				client, from := open(netip.MustParseAddr("10.0.1.1"))
				defer client.Close()
				for i, delay := range c.delays {
					if addrs[i] = netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + i)}); delay == 0 {
						continue
					}
					server, to := open(addrs[i])
					defer server.Close()
					sim.SetFaults(from, to, simnet.Faults{Delay: delay})
					ln := must(server.Listen(":1"))
					time.AfterFunc(c.accept, func() { _, _ = ln.Accept(t.Context()) })
				}
				start := time.Now()
				conn := must(client.Dial(t.Context(), "store:1"))
				if got := conn.Info().Remote.Device.Addr(); got != addrs[c.winner] || time.Since(start) > c.within {
					t.Errorf("%s, encrypted %v: %v after %v", name, key != nil, got, time.Since(start))
				}
			})
		}
	}
}

func TestConnectFailsClearly(t *testing.T) {
	runCM(t, cmSetup{listen: transport.ListenConfig{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}}, func(s *cmScene) {
		neverListened, silent := s.NewHost().NewEnd(rocetest.EndConfig{}).Host.Addr().String(), s.NewHost().Addr().String()
		for _, c := range []struct {
			addr          string
			timeout, took time.Duration
			want          error
		}{
			{neverListened + ":1", time.Hour, 2 * time.Millisecond, transport.ErrRefused},
			{s.ln.Addr().String(), time.Hour, 2 * time.Millisecond, transport.ErrRefused},
			{silent + ":1", time.Minute, time.Minute, context.DeadlineExceeded},
			{silent + ":1", time.Hour, 70 * time.Second, transport.ErrUnreachable},
			{"[fd00::1]:1", time.Hour, 0, transport.ErrUnreachable},
		} {
			ctx, cancel := context.WithTimeout(s.t.Context(), c.timeout)
			start := time.Now()
			_, err := s.client.Device.Connect(ctx, c.addr, s.client.QP, transport.QPConnConfig{})
			cancel()
			if !errors.Is(err, c.want) || time.Since(start) != c.took || s.client.QP.State() != qp.Init {
				s.t.Errorf("%+v: %v after %v, QP in %v", c, err, time.Since(start), s.client.QP.State())
			}
		}
	})
}

func TestMTUIsNegotiated(t *testing.T) {
	runCM(t, cmSetup{listen: transport.ListenConfig{MTU: 512}}, func(s *cmScene) {
		refusals := s.Duplicate(rocetest.Match{If: rocetest.CM[*mad.REJ], Count: rocetest.All})
		client, server := s.connect()
		if client.Info().MTU != 512 || server.Info().MTU != 512 || refusals.Hits() != 1 {
			s.t.Errorf("MTUs %d and %d after %d refusals", client.Info().MTU, server.Info().MTU, refusals.Hits())
		}
		s.say(s.client, s.server, strings.Repeat("x", 5000))
	})
}

func TestBacklogMakesABurstWait(t *testing.T) {
	for name, setup := range map[string]cmSetup{
		"listener": {listen: transport.ListenConfig{Backlog: 3}},
		"device":   {end: rocetest.EndConfig{Device: transport.Config{Limits: transport.Limits{PendingConnections: 3}}}},
	} {
		t.Run(name, func(t *testing.T) { runCM(t, setup, burst) })
	}
}

func burst(s *cmScene) {
	var dials []func() (*transport.QPConn, error)
	for range 9 {
		dials = append(dials, inBackground(func() (*transport.QPConn, error) {
			return s.client.Device.Connect(s.t.Context(), s.ln.Addr().String(), bareQP(s.client.Device), transport.QPConnConfig{})
		}))
	}
	for range 3 {
		held := []*transport.Request{s.request(), s.request(), s.request()}
		ctx, cancel := context.WithTimeout(s.t.Context(), 5*time.Second)
		_, err := s.ln.Request(ctx)
		cancel()
		s.is(err, context.DeadlineExceeded)
		for _, r := range held {
			must(r.AcceptQP(s.t.Context(), bareQP(s.server.Device), transport.QPConnConfig{}))
		}
	}
	for _, dialed := range dials {
		must(dialed())
	}
}

func TestUndecidedRequestEnds(t *testing.T) {
	for name, c := range map[string]struct {
		act            func(*cmScene)
		client, server string
	}{
		"expires":          {func(*cmScene) { time.Sleep(time.Minute) }, "no resources", "expired"},
		"listener closes":  {func(s *cmScene) { _ = s.ln.Close() }, "refused", "closed"},
		"server closes":    {func(s *cmScene) { _ = s.server.Device.Close() }, "refused", "closed"},
		"client closes":    {func(s *cmScene) { _ = s.client.Device.Close() }, "closed", "closed by the peer"},
		"client's QP ends": {func(s *cmScene) { _ = s.client.QP.Destroy() }, "destroyed", "closed by the peer"},
	} {
		t.Run(name, func(t *testing.T) {
			runCM(t, cmSetup{}, func(s *cmScene) {
				dialed, r := s.dial(transport.QPConnConfig{}), s.request()
				c.act(s)
				_, dialErr := dialed()
				time.Sleep(time.Second)
				_, err := r.AcceptQP(s.t.Context(), s.server.QP, transport.QPConnConfig{})
				if !strings.Contains(fmt.Sprint(dialErr), c.client) || !strings.Contains(fmt.Sprint(err), c.server) {
					s.t.Errorf("client: %v\nserver: %v", dialErr, err)
				}
			})
		})
	}
}

func TestClosingAListenerKeepsItsConnections(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		s.connect()
		_, err := s.server.Device.Listen(s.ln.Addr().String())
		s.is(err, transport.ErrPortTaken)
		waiting := inBackground(func() (*transport.Request, error) { return s.ln.Request(s.t.Context()) })
		s.is(s.ln.Close(), nil)
		_, err = waiting()
		s.is(err, net.ErrClosed)
		must(s.server.Device.Listen(s.ln.Addr().String()))
		s.say(s.client, s.server, "alive")
	})
}

func TestBadConnectionArguments(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		type options = transport.QPConnConfig
		ctx, addr := s.t.Context(), s.ln.Addr().String()
		failure := func(_ any, err error) error { return err }
		connect := func(addr string, q *qp.QP, o options) error { return failure(s.client.Device.Connect(ctx, addr, q, o)) }
		own := bareQP(s.client.Device)
		dialed, r := s.dial(options{}), s.request()
		for want, err := range map[string]error{
			"missing port":       connect("10.0.0.1", own, options{}),
			"not a service port": connect("10.0.0.1:65536", own, options{}),
			"not a UDP port":     connect("10.0.0.1+0:1", own, options{}),
			"no such host":       connect("nowhere:1", own, options{}),
			"multicast":          connect("239.0.0.1:1", own, options{}),
			"needs a queue pair": connect(addr, nil, options{}),
			"another device":     connect(addr, s.server.QP, options{}),
			"at most 56":         connect(addr, own, options{PrivateData: make([]byte, 57)}),
			"is 256, outside":    connect(addr, own, options{Attr: qp.Attr{InitiatorDepth: new(256)}}),
			"Retries is 8":       connect(addr, own, options{Attr: qp.Attr{Retries: new(8)}}),
			"MTU 1500":           connect(addr, own, options{Attr: qp.Attr{MTU: 1500}}),
			"at most 196":        failure(r.AcceptQP(ctx, s.server.QP, options{PrivateData: make([]byte, 197)})),
			"cannot lower":       failure(r.AcceptQP(ctx, s.server.QP, options{Attr: qp.Attr{MTU: 256}})),
			"queue pair is UC":   failure(r.AcceptQP(ctx, s.server.Host.NewEnd(rocetest.EndConfig{QP: qp.Config{Type: qp.UC}}).QP, options{})),
			"at most 148":        r.Reject(make([]byte, 149)),
			"is for UD":          r.Answer(s.server.QP, nil),
			"not an address":     failure(s.server.Device.Listen("192.0.2.1:1")),
			"has UDP port 4791":  failure(s.server.Device.Listen("+5000:1")),
			"negative":           failure(s.server.Device.ListenWith(":1", transport.ListenConfig{Backlog: -1})),
			"in Allow":           failure(s.server.Device.ListenWith(":1", transport.ListenConfig{Allow: []netip.Prefix{{}}})),
		} {
			if !strings.Contains(fmt.Sprint(err), want) {
				s.t.Errorf("got error %v, want %q", err, want)
			}
		}
		must(r.AcceptQP(ctx, s.server.QP, options{}))
		must(dialed())
		if r.Reject(nil) == nil {
			s.t.Error("a second decision was taken")
		}
	})
}

func TestManyConnectionsOnABadLink(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		const clients = 200
		s.SetLink(nil, nil, rocetest.Link{Loss: 0.02, Duplicate: 0.2, Reorder: 0.2, Delay: time.Millisecond})
		var all sync.WaitGroup
		for i := range clients {
			all.Go(func() {
				opts := transport.QPConnConfig{PrivateData: []byte{byte(i)}}
				l, err := s.client.Device.Connect(s.t.Context(), s.ln.Addr().String(), bareQP(s.client.Device), opts)
				if err != nil || l.Info().PrivateData[0] != byte(i) || l.Disconnect(s.t.Context()) != nil {
					s.t.Errorf("client %d: %v, %v", i, l, err)
				}
			})
		}
		for range clients {
			r := s.request()
			all.Go(func() {
				l, err := r.AcceptQP(s.t.Context(), bareQP(s.server.Device), transport.QPConnConfig{PrivateData: r.Info().PrivateData})
				if err != nil {
					s.t.Error(err)
					return
				}
				<-l.Done()
			})
		}
		all.Wait()
		s.noMoreRequests()
	})
}

// A silent address is left after 2 s for the name's next one, but a busy one is not silent.
func TestFullBacklogIsAwaitedAtANameWithTwoAddresses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev := rocetest.NewNetwork(t, rocetest.Config{}).NewHost("10.0.0.1", "fd00::1").Open(transport.Config{})
		ln := must(dev.ListenWith(":1", transport.ListenConfig{Backlog: 1}))
		dial := func() (*transport.Conn, error) { return dev.Dial(t.Context(), "localhost:1") }
		first, second := inBackground(dial), inBackground(dial)
		time.Sleep(10 * time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := errors.Join(errOf(ln.Accept(ctx)), errOf(ln.Accept(ctx)), errOf(first()), errOf(second())); err != nil {
			t.Error(err)
		}
	})
}

func TestACrowdOfDialsDoesNotOverflowTheBacklog(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		const dials = 1500
		l, start := must(s.devB.Listen(":7000")), time.Now()
		var dialing sync.WaitGroup
		for range dials {
			dialing.Go(func() {
				if _, err := s.devA.Dial(s.ctx, l.Addr().String()); err != nil {
					t.Error(err)
				}
			})
		}
		for range dials {
			must(l.Accept(s.ctx))
		}
		dialing.Wait()
		s.took(start, 90*time.Millisecond) // so nothing was sent twice
	})
}

func TestConnectionsHavePortsOfTheirOwn(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		l, seen := must(s.devB.Listen(":7471")), make(map[transport.Addr]bool)
		for range 600 { // enough for random ports to meet
			accepted := make(chan *transport.Conn)
			go func() { accepted <- must(l.Accept(s.ctx)) }()
			defer must(s.devA.Dial(s.ctx, l.Addr().String())).Close()
			c := <-accepted
			defer c.Close()
			if seen[c.Info().Remote] {
				t.Fatalf("two connections come from %v", c.Info().Remote)
			}
			seen[c.Info().Remote] = true
		}
	})
}

func TestAnAddressThatWinsARaceGetsAllTheTimeThatIsLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sim, addrs := simnet.New(simnet.Config{}), []netip.Addr{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")}
		defer sim.Close()
		from, to := must(sim.NewHost(netip.MustParseAddr("10.0.1.1"))), must(sim.NewHost(addrs[1]))
		sim.SetFaults(from, to, simnet.Faults{Delay: 600 * time.Millisecond})
		open := func(host *simnet.Host) *transport.Device {
			d, _, err := transport.OpenOn(engine.Env{Network: namedNetwork{host, addrs}}, transport.Config{})
			return must(d, err)
		}
		client, server := open(from), open(to)
		defer func() { _ = errors.Join(client.Close(), server.Close()) }()
		ln := must(server.Listen(":1"))
		go func() { _, _ = ln.Accept(t.Context()) }()
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		if _, err := client.Dial(ctx, "store:1"); err != nil {
			t.Error(err)
		}
	})
}
