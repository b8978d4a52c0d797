package deadpeer

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/icmp"

	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// forgeTooBig tells from that a datagram of its to another address was too large for a hop.
func forgeTooBig(mtu int, from, to netip.AddrPort, datagram []byte) {
	order := binary.BigEndian
	network, head := "ip4:icmp", []byte{3, 4, 0, 0}
	ip := []byte{0x45, 0, 0x10, 0, 0, 0, 0x40, 0, 64, syscall.IPPROTO_UDP, 0, 0}
	if from.Addr().Is6() {
		network, head, ip = "ip6:ipv6-icmp", []byte{2, 0, 0, 0}, []byte{0x60, 0, 0, 0, 0x10, 0, syscall.IPPROTO_UDP, 64}
	}
	ports := order.AppendUint16(order.AppendUint16(nil, from.Port()), to.Port())
	message := slices.Concat(order.AppendUint32(head, uint32(mtu)), ip, from.Addr().AsSlice(), to.Addr().AsSlice(), ports, make([]byte, 4), datagram)
	if from.Addr().Is4() { // the kernel fills in the checksum only for IPv6
		order.PutUint16(message[2:], checksum(message))
	}
	raw := must(icmp.ListenPacket(network, from.Addr().String()))
	defer raw.Close()
	must(raw.WriteTo(message, &net.IPAddr{IP: from.Addr().AsSlice()}))
}

// checksum returns that of an ICMP message, whose length is even.
func checksum(message []byte) uint16 {
	sum := uint32(binary.BigEndian.Uint16(message))
	for i := 4; i < len(message); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(message[i:]))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}

// kernelMTU returns what the kernel believes of the way to a peer.
func kernelMTU(peer netip.AddrPort) (mtu int) {
	level, name := syscall.SOL_IP, syscall.IP_MTU
	if peer.Addr().Is6() {
		level, name = syscall.SOL_IPV6, syscall.IPV6_MTU
	}
	conn := must(net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(peer)))
	defer conn.Close()
	must(0, must(conn.SyscallConn()).Control(func(fd uintptr) { mtu = must(syscall.GetsockoptInt(int(fd), level, name)) }))
	return mtu
}

func TestAnMTUThatAStrangerClaimsChangesNothing(t *testing.T) {
	for addr, claim := range map[string]int{"127.0.0.1:0": 576, "[::1]:0": 1280} {
		for name, cfg := range map[string]transport.Config{"plain": {}, "portable": {Portable: true}, "encrypted": {Key: bytes.Repeat([]byte{1}, 32)}} {
			t.Run(fmt.Sprint(claim, name), func(t *testing.T) {
				if !netnstest.Enter(t) {
					return
				}
				cfg.Addr = addr
				client, server := must(transport.Open(cfg)), must(transport.Open(cfg))
				defer client.Close()
				defer server.Close()
				a, b := rocetest.ConnectDevices(t, client, server, transport.ConnConfig{})
				for _, quote := range [][]byte{nil, make([]byte, 64), bytes.Repeat([]byte{0x43}, 64)} {
					forgeTooBig(claim, client.Addr(), server.Addr(), quote)
				}
				if mtu := kernelMTU(server.Addr()); mtu != claim {
					t.Fatalf("the forgery was not well made: the kernel has MTU %d", mtu)
				}

				late := must(transport.Open(cfg))
				defer late.Close()
				c, d := rocetest.ConnectDevices(t, late, server, transport.ConnConfig{})
				for from, to := range map[*transport.Conn]*transport.Conn{a: b, c: d} {
					must(0, from.Send(t.Context(), make([]byte, 100_000)))
					if must(to.Recv(t.Context(), nil)); from.Info().MTU != 4096 {
						t.Errorf("the path MTU is %d", from.Info().MTU)
					}
				}
			})
		}
	}
}

func TestAConfiguredMTUStillCounts(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	netnstest.IP(t, "link add far mtu 9000 type veth peer name other", "link set far up", "link set other up", "addr add 10.9.0.1/24 dev far", "route add 10.9.0.2 dev far mtu 3000")
	dev := must(transport.Open(transport.Config{Addr: "10.9.0.1"}))
	defer dev.Close()
	for peer, want := range map[string]int{"10.9.0.2:1": 2048, "10.9.0.3:1": 4096} {
		for range 2 {
			if got := must(dev.Route(netip.MustParseAddrPort(peer).Addr())).MTU; got != want {
				t.Errorf("the path MTU to %s is %d, want %d", peer, got, want)
			}
			forgeTooBig(576, dev.Addr(), netip.MustParseAddrPort(peer), nil)
		}
	}
}

// The peer is a socket that only listens, and then reports what it has seen.
func TestAnMTUThatQuotesAPacketIsBelieved(t *testing.T) {
	for _, typ := range []qp.Type{qp.RC, qp.UC, qp.UD} {
		t.Run(typ.String(), func(t *testing.T) {
			if !netnstest.Enter(t) {
				return
			}
			dev, ctx := open(t, transport.Config{Queues: 1, NoExtensions: true})
			hop := must(net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 2)}))
			defer hop.Close()
			peer := hop.LocalAddr().(*net.UDPAddr).AddrPort()
			q := must(dev.NewQP(dev.NewPD(), qp.Config{Type: typ, SendCQ: must(dev.NewCQ(8)), RecvCQ: must(dev.NewCQ(8))}))
			wr := qp.SendWR{Op: qp.Send}
			if typ == qp.UD {
				must(0, q.Connect(qp.Endpoint{}, qp.Attr{}))
				wr.To = must(q.NewAddressHandle(qp.Destination{Addr: peer, QPN: 77}))
			} else {
				must(0, q.Connect(qp.Endpoint{Addr: peer, QPN: 77}, qp.Attr{}))
			}
			must(q.PostSend(wr))
			quote := make([]byte, 64)
			must(hop.Read(quote))

			for must(dev.Route(peer.Addr())).MTU != 512 {
				must(0, ctx.Err())
				for _, at := range []int{7, 9, 11} { // the QP number and the PSN
					wrong := slices.Clone(quote)
					if packet.Opcode(quote[0]) == packet.UDSendOnly && at == 7 {
						at = 19 // where its own number is
					}
					wrong[at]++
					forgeTooBig(400, dev.Addr(), peer, wrong)
					time.Sleep(time.Millisecond)
				}
				if mtu := must(dev.Route(peer.Addr())).MTU; mtu < 512 {
					t.Fatalf("a wrong quote has lowered the path MTU to %d", mtu)
				}
				forgeTooBig(1000, dev.Addr(), peer, quote)
				time.Sleep(time.Millisecond)
			}
		})
	}
}

func TestAnEavesdropperCannotLowerTheMTUOfASession(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	cfg := transport.Config{Key: bytes.Repeat([]byte{1}, 32)}
	client, ctx := open(t, cfg)
	server, _ := open(t, cfg)
	a, b := rocetest.ConnectDevices(t, client, server, transport.ConnConfig{})
	ear := must(net.ListenPacket("ip4:udp", "127.0.0.1"))
	defer ear.Close()
	must(0, a.Send(ctx, nil))
	must(b.Recv(ctx, nil))
	heard := make([]byte, 64)
	for binary.BigEndian.Uint16(heard[2:]) != server.Addr().Port() {
		_, _, err := ear.ReadFrom(heard)
		must(0, err)
	}

	// Only the probe that checks the claim is this long.
	before := server.Stats().BytesReceived
	forgeTooBig(1500, client.Addr(), server.Addr(), heard[8:])
	for server.Stats().BytesReceived < before+2048 {
		must(0, ctx.Err())
		time.Sleep(time.Millisecond)
	}
	must(0, a.Send(ctx, make([]byte, 100_000)))
	if mtu := must(client.Route(server.Addr().Addr())).MTU; mtu != 4096 {
		t.Errorf("the path MTU is %d", mtu)
	}
}
