//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/goroce/roce/cmd/internal/perftest"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	gbits = "Gbit/s"
	mmsgs = "Mmsg/s"
	usecs = "us"
	small = 64 // bytes
)

var background = context.Background()

// A perf is one run of the code behind "roce perf".
type perf struct {
	perftest.Config
	socketBuffer int
}

func newPerf(test perftest.Test, size int, changes ...func(*perf)) perf {
	p := perf{Config: perftest.Defaults(test)}
	p.Size, p.Duration = size, *span
	for _, change := range changes {
		change(&p)
	}
	return p
}

func verbsTrials() []trial {
	unanswered := func(p *perf) { p.Unanswered = true }
	buffer := func(size int) func(*perf) { return func(p *perf) { p.socketBuffer = size } }
	return append(plain(
		newPerf(perftest.WriteBW, mib).bench("write-1m", gbits),
		newPerf(perftest.ReadBW, mib).bench("read-1m", gbits),
		newPerf(perftest.SendBW, mib).bench("send-1m", gbits),
		newPerf(perftest.WriteBW, mib, func(p *perf) { p.MTU = 1024 }).bench("write-1m-mtu1024", gbits),
		newPerf(perftest.ReadBW, mib, func(p *perf) { p.MTU = 1024 }).bench("read-1m-mtu1024", gbits),
		newPerf(perftest.WriteBW, 8*kib).bench("write-8k", gbits),
		newPerf(perftest.WriteBW, 30000).bench("write-30000", gbits),
		newPerf(perftest.WriteBW, 16*kib).bench("write-16k", gbits),
		newPerf(perftest.WriteBW, 64*kib).bench("write-64k", gbits),
		newPerf(perftest.WriteBW, 64*kib, func(p *perf) { p.QueuePairs = 1000 }).bench("write-64k-1000qps", gbits),
		newPerf(perftest.WriteBW, 4*kib, func(p *perf) { p.QueuePairs, p.Depth = 256, 1 }).bench("write-4k-256qps", gbits),
		newPerf(perftest.WriteBW, mib, buffer(4*mib)).bench("buffer-4m-write", gbits),
		newPerf(perftest.WriteBW, mib, buffer(212992)).bench("buffer-208k-write", gbits),
		newPerf(perftest.ReadBW, mib, buffer(4*mib)).bench("buffer-4m-read", gbits),
		newPerf(perftest.ReadBW, mib, buffer(212992)).bench("buffer-208k-read", gbits),
		newPerf(perftest.WriteBW, small).bench("write-64b", mmsgs),
		newPerf(perftest.SendLat, small).bench("send-rtt", usecs),
		newPerf(perftest.WriteLat, small).bench("write-rtt", usecs),
		newPerf(perftest.ReadLat, small).bench("read-rtt", usecs),
		newPerf(perftest.AtomicLat, 8).bench("atomic-rtt", usecs),
		newPerf(perftest.WriteLat, small, unanswered).bench("write-done", usecs),
		newPerf(perftest.SendLat, small, unanswered).bench("send-done", usecs),
	), echoTrial(1), echoTrial(2))
}

func (p perf) bench(name, unit string) bench {
	return bench{name, unit, func() { p.serve("") }, func(addr string) float64 {
		switch r := p.run(addr); unit {
		case gbits:
			return r.Gbits()
		case mmsgs:
			return r.Rate / 1e6
		default:
			note(p99, micros(r.RTT.Percentile(99)))
			return micros(r.RTT.Percentile(50))
		}
	}}
}

// serve runs the server. It prints its address and then more, which is anything else that the parent needs to
// know.
func (p perf) serve(more string) {
	dev := openDevice(p.socketBuffer)
	s := must(perftest.Accept(background, dev, 0, p.Config, func(port uint16) { fmt.Println(netip.AddrPortFrom(dev.Addr().Addr(), port), more) }))
	check(s.Run(background, func(perftest.Result) {}))
}

func (p perf) run(addr string) (r perftest.Result) {
	server := must(netip.ParseAddrPort(strings.Fields(addr)[0]))
	s := must(perftest.Dial(background, openDevice(p.socketBuffer), server.Addr().String(), server.Port(), p.Config))
	check(s.Run(background, func(result perftest.Result) { r = result }))
	note(operations, r.Rate)
	note(slowest, r.Slowest)
	return r
}

// openDevice opens a device with default settings, whose counters go into the figures.
func openDevice(socketBuffer int) *transport.Device {
	dev := must(transport.Open(transport.Config{Addr: ownAddr(), SocketBuffer: socketBuffer, Key: deviceKey}))
	noteLast(func() {
		stats := dev.Stats()
		note(sent, float64(stats.PacketsSent))
		note(resent, float64(stats.Retransmitted))
		note(inboxDrops, float64(stats.Drops[packet.DropInboxFull]))
	})
	return dev
}

// echoTrial is a ping-pong whose server also serves a TCP echo, which a third process times.
func echoTrial(procs int) trial {
	p := newPerf(perftest.SendLat, small)
	b := p.bench(fmt.Sprint("echo-procs", procs), usecs)
	b.server = func() {
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		go func() { mirror(must(l.Accept())) }()
		p.serve(l.Addr().String())
	}
	return trial{bench: b, procs: procs, beside: timeEcho}
}

// timeEcho times round trips to the TCP echo. It pauses between them, so that each has to wake the echo's
// goroutine.
func timeEcho(addr string) (figures, error) {
	c, err := net.Dial("tcp", strings.Fields(addr)[1])
	if err != nil {
		return nil, err
	}
	defer c.Close()
	var took []time.Duration
	msg, end := make([]byte, small), time.Now().Add(*span/2)
	err = c.SetDeadline(end.Add(10 * time.Second))
	for more := true; more && err == nil; more = time.Now().Before(end) {
		time.Sleep(time.Millisecond)
		start := time.Now()
		if _, err = c.Write(msg); err == nil {
			_, err = io.ReadFull(c, msg)
		}
		took = append(took, time.Since(start))
	}
	if err != nil {
		return nil, err
	}
	slices.Sort(took)
	return figures{echoRTT: micros(took[len(took)/2])}, nil
}
