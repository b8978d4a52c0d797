package deadpeer

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

// These tests run in network namespaces of their own, whose only interface is loopback.

func run(t *testing.T, program string, args string) {
	if out, err := exec.Command(program, strings.Fields(args)...).CombinedOutput(); err != nil {
		t.Skipf("needs %s: %v %s", program, err, out)
	}
}

// The codes of ICMP's "destination unreachable".
const hostUnreachable, portUnreachable = 1, 3

// forgeICMP tells from that a datagram of its to another address has not been delivered.
func forgeICMP(raw *icmp.PacketConn, code int, from, to netip.AddrPort, datagram []byte) {
	ip := ipv4.Header{Version: 4, Len: 20, TotalLen: 28 + len(datagram), Protocol: syscall.IPPROTO_UDP, Src: from.Addr().AsSlice(), Dst: to.Addr().AsSlice()}
	ports := binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, from.Port()), to.Port())
	quote := slices.Concat(must(ip.Marshal()), ports, make([]byte, 4), datagram)
	message := icmp.Message{Type: ipv4.ICMPTypeDestinationUnreachable, Code: code, Body: &icmp.DstUnreach{Data: quote}}
	must(raw.WriteTo(must(message.Marshal(nil)), &net.IPAddr{IP: from.Addr().AsSlice()}))
}

func TestForgeriesEndNothing(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	var (
		dev    *transport.Device      // a new one for each forgery, since a stall lengthens a path's time-outs
		latest atomic.Pointer[[]byte] // of its requests
	)
	cfg := transport.Config{Queues: 1, Tap: func(d packet.Datagram) {
		if d.Outbound && packet.Opcode(d.Payload[0]) == packet.RCSendOnly {
			latest.Store(new(slices.Clone(d.Payload)))
		}
	}}
	s := startServer(t, "127.0.0.1:0")
	peer := netip.MustParseAddrPort(s.device)
	raw, stranger := must(icmp.ListenPacket("ip4:icmp", "127.0.0.1")), must(net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer raw.Close()
	defer stranger.Close()

	// whileStalled calls forge with a request that is outstanding, and returns how that ends.
	whileStalled := func(forge func(request []byte)) error {
		var ctx context.Context
		dev, ctx = open(t, cfg)
		conn := must(dev.Dial(ctx, s.addr(sinkPort)))
		must(0, conn.Send(ctx, nil))
		must(0, s.Process.Signal(syscall.SIGSTOP))
		must(syscall.Wait4(s.Process.Pid, nil, syscall.WUNTRACED, nil))
		latest.Store(nil)
		sent, probes := make(chan error, 1), conn.Stats().Probes
		go func() { sent <- conn.Send(ctx, []byte("x")) }()
		awaitProbes := func(n uint64) { // each of which is sent after the errors so far have been read
			for probes += n; conn.Stats().Probes < probes && len(sent) == 0; {
				time.Sleep(time.Millisecond)
			}
		}
		awaitProbes(1)
		for latest.Load() == nil {
			time.Sleep(time.Millisecond)
		}
		forge(*latest.Load())
		probes = conn.Stats().Probes
		awaitProbes(2)
		must(0, s.Process.Signal(syscall.SIGCONT))
		return <-sent
	}
	changed := func(request []byte, at int, by byte) []byte {
		b := slices.Clone(request)
		b[at] += by
		return b
	}
	const lowQPN, lowPSN = 7, 11
	otherPort := netip.AddrPortFrom(peer.Addr(), peer.Port()^1)
	for name, forge := range map[string]func([]byte){
		"no quote":         func([]byte) { forgeICMP(raw, portUnreachable, dev.Addr(), peer, nil) },
		"another QP":       func(r []byte) { forgeICMP(raw, portUnreachable, dev.Addr(), peer, changed(r, lowQPN, 1)) },
		"an unsent PSN":    func(r []byte) { forgeICMP(raw, portUnreachable, dev.Addr(), peer, changed(r, lowPSN, 9)) },
		"an old PSN":       func(r []byte) { forgeICMP(raw, portUnreachable, dev.Addr(), peer, changed(r, lowPSN, 255)) },
		"another port":     func(r []byte) { forgeICMP(raw, portUnreachable, dev.Addr(), otherPort, r) },
		"host unreachable": func(r []byte) { forgeICMP(raw, hostUnreachable, dev.Addr(), peer, r) },
		"a guessed token": func([]byte) {
			forgeICMP(raw, portUnreachable, dev.Addr(), peer, hello.AppendPacket(nil, &hello.Message{Token: 1}))
		},
		"another instance": func([]byte) {
			for _, answer := range []bool{true, false} {
				b := link.Batch{Buf: hello.AppendPacket(nil, &hello.Message{Answer: answer, Token: 1, Instance: 2, Src: peer, Dst: dev.Addr()})}
				b.Src, b.Dst = stranger.LocalAddr().(*net.UDPAddr).AddrPort(), dev.Addr()
				b.SetICRC(false)
				must(stranger.WriteToUDPAddrPort(b.Buf, dev.Addr()))
			}
		},
	} {
		if err := whileStalled(forge); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if drops := dev.Stats().Drops; drops[packet.DropBadICRC]+drops[packet.DropSendFailed] > 0 {
			t.Errorf("%s: the forgery was not well made, or sends have failed: %v", name, drops)
		}
	}
	// The forgeries were well made if one that quotes the truth is believed.
	wantGone(t, whileStalled(func(r []byte) { forgeICMP(raw, portUnreachable, dev.Addr(), peer, r) }), "the peer is gone")
}

func TestALocalFirewallIsNamed(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	run(t, "nft", "add table ip t ; add chain ip t out { type filter hook output priority 0 ; } ; add rule ip t out udp dport 4791 drop")
	dev, ctx := open(t, transport.Config{FailFast: true})
	if _, err := dev.Dial(ctx, "127.0.0.1:1"); !errors.Is(err, transport.ErrUnreachable) || !strings.Contains(err.Error(), "a local firewall") {
		t.Errorf("got %v", err)
	}
}

func TestLocalQueueDropsAreCounted(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	s := startServer(t, "127.0.0.1:0")
	dev, ctx := open(t, transport.Config{})
	conn := must(dev.Dial(ctx, s.addr(sinkPort)))
	run(t, "tc", "qdisc add dev lo root pfifo limit 0")
	lost, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	if err := conn.Send(lost, nil); err == nil || dev.Stats().QueueDrops == 0 {
		t.Errorf("a queue without room gives %v and %d drops", err, dev.Stats().QueueDrops)
	}
	run(t, "tc", "qdisc del dev lo root")
	must(0, conn.Send(ctx, nil))
}
