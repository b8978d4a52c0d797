package udp

import (
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/internal/link"
)

// enterTwoSubnets moves the test into a namespace that holds both ends of a veth pair.
// Host 9 of near's subnets is a neighbour that never answers.
func enterTwoSubnets(t *testing.T) bool {
	t.Helper()
	if !netnstest.EnterVeth(t) {
		return false
	}
	netnstest.IP(t, "addr add 10.2.0.1/24 dev far", "addr add fd02::1/64 dev far nodad",
		"neigh add 10.1.0.9 lladdr 02:00:00:00:00:09 dev near", "neigh add fd01::9 lladdr 02:00:00:00:00:09 dev near")
	return true
}

// A plan is one family's addresses in enterTwoSubnets's namespace.
type plan struct{ wildcard, near, near2, far, silent, unrouted, group string }

func eachFamilyAndMode(t *testing.T, test func(*testing.T, plan, link.Options)) {
	for name, p := range map[string]plan{
		"IPv4": {"0.0.0.0", "10.1.0.1", "10.1.0.2", "10.2.0.1", "10.1.0.9", "10.3.0.1", "239.1.2.3"},
		"IPv6": {"::", "fd01::1", "fd01::2", "fd02::1", "fd01::9", "fd03::1", "ff0e::123"},
	} {
		t.Run(name, func(t *testing.T) {
			eachMode(t, func(t *testing.T, opts link.Options) { test(t, p, opts) })
		})
	}
}

func at(host string, port uint16) netip.AddrPort { return netip.AddrPortFrom(ip(host), port) }

func TestWildcard(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	eachFamilyAndMode(t, func(t *testing.T, p plan, opts link.Options) {
		all, one := listen(t, at(p.wildcard, 1).String(), opts), listen(t, at(p.far, 2).String(), opts)
		hosts := []string{p.near, p.near2, p.far}
		if all.is4() {
			hosts = append(hosts, "127.9.9.9")
		} else {
			open(t, "0.0.0.0:1", opts) // the other family's port is still free
		}
		for _, host := range hosts {
			request, reply := batch(one.addr, at(host, 1), 100, 350), batch(at(host, 1), one.addr, 100, 350)
			reply.TrafficClass, reply.HopLimit = 0x22, 7
			must(t, one.Send(request))
			all.expect(request)
			must(t, all.Send(reply))
			one.expect(reply)
		}
	})
}

func TestLinkLocal(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	eachMode(t, func(t *testing.T, opts link.Options) {
		a, z := listen(t, "[fe80::1%near]:1", opts), listen(t, "[::]:2", opts)
		cross := func(from, to *peer, b *link.Batch, seen link.Envelope) {
			must(t, from.Send(b))
			b.Envelope = seen
			to.expect(b)
		}
		cross(a, z, batch(a.addr, at("fe80::2", 2), 100, 300), link.Envelope{Src: at("fe80::1%far", 1), Dst: at("fe80::2%far", 2)})
		cross(z, a, batch(at("fe80::2%far", 2), at("fe80::1%far", 1), 100, 300), link.Envelope{Src: at("fe80::2%near", 2), Dst: a.addr})
		wantNoAllocations(t, z, open(t, "[::]:3", opts), batch(at("fe80::2%far", 2), at("fe80::1%far", 3), 100, 300))
	})
}

func TestMulticast(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	eachFamilyAndMode(t, func(t *testing.T, p plan, opts link.Options) {
		group := ip(p.group)
		first, second := open(t, at(p.near, 1).String(), opts), listen(t, at(p.near2, 1).String(), opts)
		all := listen(t, at(p.wildcard, 2).String(), opts)
		must(t, first.Join(group, ip(p.near)))
		first.serve(first.queue)
		must(t, second.Join(group, ip(p.near2)))
		must(t, all.Join(group, ip(p.near)))
		wantError(t, "join twice", first.Join(group, ip(p.near)), errJoined)
		wantError(t, "join elsewhere", all.Join(group, ip(p.unrouted)), link.ErrNoSource)

		send := func(from *peer, src, dst netip.AddrPort, hearers ...*peer) {
			t.Helper()
			b := batch(src, dst, 100, 350)
			must(t, from.Send(b))
			for _, hearer := range hearers {
				hearer.expect(b)
			}
		}
		send(first, first.addr, at(p.group, 1), first, second)
		send(all, at(p.near2, 2), at(p.group, 1), first, second)
		send(first, first.addr, at(p.group, 2), all)

		// Whoever has left hears the unicast that follows, and nothing before it.
		must(t, second.Leave(group, ip(p.near2)))
		must(t, all.Leave(group, ip(p.near)))
		send(first, first.addr, at(p.group, 2))
		send(first, first.addr, at(p.group, 1), first)
		send(first, first.addr, second.addr, second)
		send(first, first.addr, at(p.near, 2), all)
	})
}

func TestSendErrorsNameTheirCause(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	eachFamilyAndMode(t, func(t *testing.T, p plan, opts link.Options) {
		a := open(t, at(p.wildcard, 1).String(), opts)
		fits := 1500 - 48
		if a.is4() {
			fits = 1500 - 28
		}
		for _, count := range []int{1, 3} {
			send := func(src, dst string, size int) error { return a.Send(batch(at(src, 1), at(dst, 1), size, count*size)) }
			wantError(t, "largest", send(p.near, p.silent, fits), nil)
			wantError(t, "oversized", send(p.near, p.silent, fits+1), link.ErrTooLarge)
			wantError(t, "foreign source", send(p.unrouted, p.silent, 64), link.ErrNoSource)
			wantError(t, "no route", send(p.near, p.unrouted, 64), link.ErrNoRoute)
		}
		_, err := Network{}.Listen(at(p.unrouted, 2), opts)
		wantError(t, "listen on a foreign address", err, link.ErrNoSource)
	})
}

func TestSendGivesUpOnAFullBuffer(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	tc := func(t *testing.T, args string) {
		if output, err := exec.CommandContext(t.Context(), "tc", strings.Fields(args)...).CombinedOutput(); err != nil {
			t.Skipf("needs tc and its token bucket: %v %s", err, output)
		}
	}
	eachMode(t, func(t *testing.T, opts link.Options) {
		tc(t, "qdisc add dev near root tbf rate 1kbit burst 4000 limit 10000000")
		opts.Buffer = 16 << 10
		a := open(t, "10.1.0.1:1", opts)
		b := batch(a.addr, at("10.1.0.9", 1), 1000, 3000)
		var err error
		for i := 0; i < 100 && err == nil; i++ {
			err = a.Send(b)
		}
		wantError(t, "behind a stalled link", err, link.ErrSendFull)
		tc(t, "qdisc del dev near root")
		wantError(t, "once it drains", a.Send(b), nil)
	})
}

func TestRoute(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	netnstest.IP(t, "route add 10.4.0.0/16 via 10.1.0.9 mtu 1300", "link set far mtu 9000")
	for _, c := range []struct {
		from, dst, src string
		mtu            int
		err            error
	}{
		{"", "10.1.0.9", "10.1.0.1", 1500, nil},
		{"0.0.0.0", "::ffff:10.2.0.9", "10.2.0.1", 9000, nil},
		{"10.1.0.2", "10.4.0.1", "10.1.0.2", 1300, nil},
		{"127.0.0.2", "127.0.0.3", "127.0.0.2", 65535, nil},
		{"", "fd02::9", "fd02::1", 9000, nil},
		{"", "fe80::9%far", "fe80::2%far", 9000, nil},
		{"fe80::1%near", "fe80::9", "fe80::1%near", 1500, nil},
		{"fd02::1", "ff0e::1", "fd02::1", 9000, nil},
		{from: "", dst: "10.3.0.1", err: link.ErrNoRoute},
		{from: "", dst: "", err: link.ErrNoRoute},
		{from: "127.0.0.1", dst: "10.1.0.9", err: link.ErrNoRoute},
		{from: "10.1.0.1", dst: "fd01::9", err: link.ErrNoRoute},
		{from: "10.3.0.1", dst: "10.1.0.9", err: link.ErrNoSource},
	} {
		optional := func(s string) netip.Addr { addr, _ := netip.ParseAddr(s); return addr }
		src, mtu, err := Network{}.Route(optional(c.from), optional(c.dst))
		wantError(t, c.from+" to "+c.dst, err, c.err)
		if src != optional(c.src) || mtu != c.mtu {
			t.Errorf("%+v: got %v, %d", c, src, mtu)
		}
	}
}

func TestWatchAndAddresses(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	changed := make(chan struct{}, 1)
	stop, err := Network{}.Watch(func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	must(t, err)
	defer stop()
	near, err := new(addressCache).owner(ip("10.1.0.1"))
	must(t, err)
	step := func(command, addr string, mtu int, present bool) {
		t.Helper()
		select {
		case <-changed:
		default:
		}
		netnstest.IP(t, command)
		await(t, changed)
		all, err := Network{}.Addresses()
		must(t, err)
		want := link.Address{IP: ip(addr), Interface: "near", Index: near.Index, MAC: [6]byte{2, 5: 1}, MTU: mtu}
		if slices.Contains(all, want) != present {
			t.Errorf("after %q, presence of %+v should be %v in %+v", command, want, present, all)
		}
	}
	step("addr add 10.5.0.1/16 dev near", "10.5.0.1", 1500, true)
	a := open(t, "10.5.0.1:1", link.Options{})
	step("addr del 10.5.0.1/16 dev near", "10.5.0.1", 1500, false)
	wantError(t, "send from a vanished address", a.Send(batch(a.addr, at("10.1.0.9", 1), 64, 128)), link.ErrNoSource)
	step("addr add fe80::5/64 dev near nodad", "fe80::5%near", 1500, true)
	step("link set near mtu 4200", "10.1.0.1", 4200, true)
	step("link set near down", "10.1.0.1", 4200, false)
}
