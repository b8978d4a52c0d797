package transport_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func TestDeviceAddresses(t *testing.T) {
	host := rocetest.NewNetwork(t, rocetest.Config{}).NewHost("10.0.0.1", "fd00::1")
	for addr, want := range map[string]string{
		"": "[::]:4791", "::": "[::]:4791", ":5000": "[::]:5000", "0.0.0.0": "0.0.0.0:4791",
		"10.0.0.1": "10.0.0.1:4791", "10.0.0.1:5000": "10.0.0.1:5000", "::ffff:10.0.0.1": "10.0.0.1:4791",
		"fd00::1": "[fd00::1]:4791", "[fd00::1]": "[fd00::1]:4791", "[fd00::1]:5000": "[fd00::1]:5000",
	} {
		dev := host.Open(transport.Config{Addr: addr})
		if got := dev.Addr().String(); got != want || dev.Close() != nil {
			t.Errorf("%q opened %s, want %s", addr, got, want)
		}
	}
}

func TestOpenRefuses(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	first := must(transport.Open(transport.Config{Addr: "127.0.0.1:0"}))
	defer func() { _ = first.Close() }()
	for want, cfg := range map[string]transport.Config{
		"is not a unicast IP address":  {Addr: "localhost"},
		"is not a UDP port":            {Addr: "127.0.0.1:65536"},
		"can be negative":              {Addr: "127.0.0.1:0", SocketBuffer: -1},
		"limit QPs is -1":              {Addr: "127.0.0.1:0", Limits: transport.Limits{QPs: -1}},
		"is taken, perhaps by another": {Addr: first.Addr().String()},
	} {
		_, err := transport.Open(cfg)
		if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, transport.ErrPortTaken) != strings.Contains(want, "taken") {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestTakenStandardPortHintsAtRxe(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	openEnd(t, transport.Config{}, 0)
	if _, err := transport.Open(transport.Config{Addr: "127.0.0.1"}); err == nil || !strings.Contains(err.Error(), "UDP port 4791 is taken, perhaps by the kernel's rdma_rxe") {
		t.Errorf("got %v", err)
	}
}

func hasGID(dev *transport.Device, ip netip.Addr) bool {
	for _, entry := range dev.GIDs() {
		if entry.GID == gid.FromAddr(ip) && entry.Type == gid.RoCEv2 {
			return true
		}
	}
	return false
}

func awaitGID(dev *transport.Device, ip netip.Addr, present bool) {
	for e := range dev.Events() {
		if e.Type == qp.EventGIDChange && hasGID(dev, ip) == present {
			return
		}
	}
}

func TestWildcardDeviceFollowsTheHostsAddresses(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	netnstest.IP(t, "link add left mtu 1500 type veth peer name right")
	netnstest.IP(t, "link set left up")
	netnstest.IP(t, "link set right up")
	for _, family := range []struct{ fixed, passing, flags string }{{"10.9.0.1", "10.8.0.1/24", ""}, {"fd09::1", "fd08::1/64", " nodad"}} {
		netnstest.IP(t, "addr add "+family.fixed+" dev left"+family.flags)
		server, client := openEnd(t, transport.Config{Addr: ":0"}, 8), openEnd(t, transport.Config{Addr: netip.AddrPortFrom(netip.MustParseAddr(family.fixed), 0).String()}, 8)
		ip := netip.MustParsePrefix(family.passing).Addr()
		netnstest.IP(t, "addr add "+family.passing+" dev left"+family.flags)
		awaitGID(server.dev, ip, true)

		// The client hears only from the address that it has been given.
		err := server.qp.Connect(client.qp.Endpoint(), qp.Attr{Source: ip})
		err = errors.Join(err, client.qp.Connect(server.qp.Endpoint(), qp.Attr{}))
		err = errors.Join(err, client.qp.Do(t.Context(), qp.SendWR{Op: qp.Read, SGL: []mr.Span{mr.Bytes(client.buf)}, Remote: server.region.Remote()}))
		if got := server.qp.Endpoint(); err != nil || got.Addr.Addr() != ip || got.MTU != 1024 {
			t.Fatalf("served at %+v: %v", got, err)
		}

		netnstest.IP(t, "addr del "+family.passing+" dev left")
		awaitGID(server.dev, ip, false)
		if err := server.qp.Err(); err == nil || !strings.Contains(err.Error(), "source address "+ip.String()+" is gone") {
			t.Errorf("the queue pair's error is %v", err)
		}
	}
}

func TestEventReaderSeesTheNewPort(t *testing.T) {
	host := rocetest.NewNetwork(t, rocetest.Config{}).NewHost("fd01::1")
	dev := host.Open(transport.Config{})
	for _, step := range []struct {
		addrs  []string
		events []qp.EventType
		port   gid.Port
	}{
		{[]string{"fd02::1"}, []qp.EventType{qp.EventGIDChange}, gid.Port{SubnetPrefix: 0xfd02 << 48, MTU: 4096, State: gid.PortActive}},
		{nil, []qp.EventType{qp.EventGIDChange, qp.EventPortError}, gid.Port{State: gid.PortDown}},
		{[]string{"fd03::1"}, []qp.EventType{qp.EventGIDChange, qp.EventPortActive}, gid.Port{SubnetPrefix: 0xfd03 << 48, MTU: 4096, State: gid.PortActive}},
	} {
		go host.SetAddrs(step.addrs...)
		for _, want := range step.events {
			if e := <-dev.Events(); e.Type != want || dev.Port() != step.port {
				t.Fatalf("%v: got %v and %+v, want %v and %+v", step.addrs, e.Type, dev.Port(), want, step.port)
			}
		}
	}
}
