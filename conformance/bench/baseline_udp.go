//go:build linux

package main

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	overhead = 16 // the bytes of a RoCE packet's base header and checksum

	window, ackEvery = 24, 6 // in sends
)

func udpBenches() []bench {
	return []bench{
		bulk("udp-plain-4096", 4096, 1, false, false),
		{ceiling, gbits, ceilingServer, ceilingClient},
		bulk("udp-gso-crc-1024", 1024, 60, true, false),
		bulk("udp-gso-crc-64", 64, 64, true, true),
		{"udp-rtt", "us", func() { echo(0) }, func(a string) float64 { return ping(a, 0) }},
		{"udp-rtt-1hop", "us", func() { echo(1) }, func(a string) float64 { return ping(a, 1) }},
		{"udp-rtt-spin", "us", func() { spinEcho(0) }, func(a string) float64 { return spinPing(a, 0) }},
		{"udp-rtt-spin-2hop", "us", func() { spinEcho(2) }, func(a string) float64 { return spinPing(a, 2) }},
	}
}

func socket() *net.UDPConn {
	c := must(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	_ = c.SetReadBuffer(4 << 20)
	_ = c.SetWriteBuffer(4 << 20)
	return c
}

func fd(c *net.UDPConn) (n int) {
	check(must(c.SyscallConn()).Control(func(f uintptr) { n = int(f) }))
	return n
}

// bulk returns the bench of a windowed one-way flow that parses no headers and recovers no losses. With crc,
// each side also copies and checksums every payload once, as any RoCE engine must.
func bulk(name string, mtu, segments int, crc, perMessage bool) bench {
	wire := mtu + overhead
	region := make([]byte, 1<<20)
	server := func() {
		c := socket()
		check(unix.SetsockoptInt(fd(c), unix.SOL_UDP, unix.UDP_GRO, 1))
		fmt.Println(c.LocalAddr())
		buf, at := make([]byte, 1<<16), 0
		for got := 1; ; got++ {
			n, from, err := c.ReadFromUDPAddrPort(buf)
			check(err)
			for p := buf[:n]; crc && len(p) > 0; p = p[wire:] {
				if crc32.ChecksumIEEE(p[:wire-4]) != binary.LittleEndian.Uint32(p[wire-4:]) {
					panic("bad crc")
				}
				at = (at + copy(region[at:], p[12:wire-4])) % len(region)
			}
			if got%ackEvery == 0 {
				_, _ = c.WriteToUDPAddrPort(buf[:20], from)
			}
		}
	}
	client := func(addr string) float64 {
		c, to := socket(), must(net.ResolveUDPAddr("udp", addr)).AddrPort()
		if segments > 1 {
			check(unix.SetsockoptInt(fd(c), unix.SOL_UDP, unix.UDP_SEGMENT, wire))
		}
		buf, ack, sent, acked, at := make([]byte, wire*segments), make([]byte, 64), 0, 0, 0
		start := time.Now()
		_ = c.SetReadDeadline(start.Add(*span + 5*time.Second))
		for time.Since(start) < *span {
			for ; sent-acked < window; sent++ {
				for p := buf; crc && len(p) > 0; p = p[wire:] {
					at = (at + copy(p[12:wire-4], region[at:])) % len(region)
					binary.LittleEndian.PutUint32(p[wire-4:], crc32.ChecksumIEEE(p[:wire-4]))
				}
				must(c.WriteToUDPAddrPort(buf, to))
			}
			must(c.Read(ack))
			acked += ackEvery
		}
		rate := float64(acked*segments) / time.Since(start).Seconds()
		if perMessage {
			return rate / 1e6
		}
		return rate * float64(mtu) * 8 / 1e9
	}
	if perMessage {
		return bench{name, "Mmsg/s", server, client}
	}
	return bench{name, "Gbit/s", server, client}
}

// relay wraps recv so that each result passes through the given number of goroutines.
func relay[T any](recv func() T, hops int) func() T {
	for range hops {
		prev, ch := recv, make(chan T, 1)
		go func() {
			for {
				ch <- prev()
			}
		}()
		recv = func() T { return <-ch }
	}
	return recv
}

// parked returns a function that waits for a datagram in the runtime's poller.
func parked(c *net.UDPConn) func() netip.AddrPort {
	buf := make([]byte, 2048)
	return func() netip.AddrPort {
		_, from, err := c.ReadFromUDPAddrPort(buf)
		check(err)
		return from
	}
}

// spinning returns a function that polls for a datagram, and yields to other goroutines between tries.
func spinning(f int) func() unix.Sockaddr {
	buf := make([]byte, 2048)
	return func() unix.Sockaddr {
		for {
			runtime.Gosched()
			if _, from, err := unix.Recvfrom(f, buf, 0); err == nil {
				return from
			}
		}
	}
}

func echo(hops int) {
	c, msg := socket(), make([]byte, 64+overhead)
	fmt.Println(c.LocalAddr())
	for recv := relay(parked(c), hops); ; {
		_, _ = c.WriteToUDPAddrPort(msg, recv())
	}
}

func ping(addr string, hops int) float64 {
	c, to, msg := socket(), netip.MustParseAddrPort(addr), make([]byte, 64+overhead)
	recv := relay(parked(c), hops)
	return medianRTT(func() { _, _ = c.WriteToUDPAddrPort(msg, to); recv() })
}

func spinEcho(hops int) {
	c, msg := socket(), make([]byte, 64+overhead)
	fmt.Println(c.LocalAddr())
	defer c.Close()
	f := fd(c)
	for recv := relay(spinning(f), hops); ; {
		_ = unix.Sendto(f, msg, 0, recv())
	}
}

func spinPing(addr string, hops int) float64 {
	c, msg := socket(), make([]byte, 64+overhead)
	defer c.Close()
	f, to := fd(c), &unix.SockaddrInet4{Port: int(netip.MustParseAddrPort(addr).Port()), Addr: [4]byte{127, 0, 0, 1}}
	recv := relay(spinning(f), hops)
	return medianRTT(func() { _ = unix.Sendto(f, msg, 0, to); recv() })
}
