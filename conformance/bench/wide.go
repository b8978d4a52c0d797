//go:build linux

package main

import (
	"fmt"
	"io"
	"net"
	"time"

	"github.com/goroce/roce/cmd/internal/perftest"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
)

// These trials time each interface at sizes that nothing was tuned to, over a veth pair.

var wideSizes = []int{64, 700, 3001, 21000, 150_000, 1_300_000, 64 * mib}

// A wideLink is a veth pair, and whether the traffic on it is encrypted.
type wideLink struct {
	name   string
	mtu    int
	sealed bool
}

var wideLinks = []wideLink{{"1500", 1500, false}, {"9000", 9000, false}, {"sealed", 1500, true}}

// A use is one way to move so many bytes again and again, by one of our interfaces and over TCP.
type use struct {
	name, work string
	ours       func(size int) bench
	baseline   string
}

var uses = []use{
	{"stream-flow", "Writes to a stream", streamNetwork.flow, "flow"},
	{"stream-echo", "Echo on a stream", streamNetwork.echo, "echo"},
	{"verbs-flow", "WRITEs, many outstanding", verbsFlow, "flow"},
	{"conn-echo", "Echo on a Conn", connEcho, "echo"},
	{"conn-get", "Conn.Read", oneSided(false), "get"},
	{"conn-put", "Conn.Write", oneSided(true), "put"},
	{"transfer-get", "A batch of one READ", oneBlock(false, inHeap), "get"},
	{"transfer-put", "A batch of one WRITE", oneBlock(true, inHeap), "put"},
	{"mapped-get", "The READ, of a mapped file", oneBlock(false, inMappedFile), "mapped-get"},
	{"mapped-put", "The WRITE, to a mapped file", oneBlock(true, inMappedFile), "mapped-put"},
	{"store-get", "The READ, of a file as a Store", oneBlock(false, inFile), "file-get"},
	{"store-put", "The WRITE, to a file as a Store", oneBlock(true, inFile), "file-put"},
}

// wideBaselines are what one would write over TCP or TLS instead.
var wideBaselines = map[string]func(network, int) bench{
	"flow": network.flow, "echo": network.echo,
	"get": requests(false, inHeap), "put": requests(true, inHeap),
	"mapped-get": requests(false, inMappedFile), "mapped-put": requests(true, inMappedFile),
	"file-get": requests(false, inFile), "file-put": requests(true, inFile),
}

func wideName(what string, l wideLink, size int) string {
	return fmt.Sprintf("wide-%s-%s-%d", what, l.name, size)
}

func wideTrials() (trials []trial) {
	for _, l := range wideLinks {
		for _, size := range wideSizes {
			theirs, have := tcpNetwork, make(map[string]bool)
			if l.sealed {
				theirs = tlsNetwork
			}
			for _, u := range uses {
				ours, base := u.ours(size), wideBaselines[u.baseline](theirs, size)
				if ours.name, base.name = wideName(u.name, l, size), wideName("tcp-"+u.baseline, l, size); l.sealed {
					ours = sealed(ours.name, ours)
				}
				if trials = append(trials, trial{bench: ours, setting: overVeth(l.mtu)}); !have[u.baseline] {
					trials, have[u.baseline] = append(trials, trial{bench: base, setting: overVeth(l.mtu)}), true
				}
			}
		}
	}
	return trials
}

func wideSection() (s section) {
	s.title = "Each interface at odd sizes, over a veth pair"
	for _, l := range wideLinks {
		for _, u := range uses {
			for _, size := range wideSizes {
				s.rows = append(s.rows, ratio(wideName(u.name, l, size), u.work, wideName("tcp-"+u.baseline, l, size), target{}))
			}
		}
	}
	return s
}

// repeat returns the goodput of a call that moves so many bytes of a buffer. The first call is not timed,
// since it brings the pages in.
func repeat(size int, call func(buf []byte)) float64 {
	buf := make([]byte, size)
	for i := range buf {
		buf[i] = byte(i)
	}
	call(buf)
	calls, start := 0, time.Now()
	for ; time.Since(start) < *span; calls++ {
		call(buf)
	}
	return float64(calls) * float64(size) * 8 / float64(time.Since(start))
}

func (n network) flow(size int) bench {
	return bench{"", gbits, func() { drain(n.carrier().accept()) }, func(addr string) float64 {
		c := n.dial(addr)
		return repeat(size, func(buf []byte) { must(c.Write(buf)) })
	}}
}

func (n network) echo(size int) bench { return n.carrier().echo(size) }

func (c carrier) echo(size int) bench {
	return bench{"", gbits, c.pingPong("", size).server, func(addr string) float64 {
		conn := c.dial(addr)
		return repeat(size, func(buf []byte) { must(conn.Write(buf)); must(io.ReadFull(conn, buf)) })
	}}
}

func verbsFlow(size int) bench {
	return newPerf(perftest.WriteBW, size, func(p *perf) { p.Depth = min(p.Depth, max(2, 128*mib/size)) }).bench("", gbits)
}

func connEcho(size int) bench {
	return connCarrier(transport.ConnConfig{MaxMessage: max(size, mib)}).echo(size)
}

func oneSided(puts bool) func(int) bench {
	return func(size int) bench {
		serve := func() {
			c := ourConn.accept().(messages)
			exposed := must(c.Expose(newPool(inHeap, size), mr.Config{Access: mr.RemoteRead | mr.RemoteWrite}))
			must(c.Write(must(exposed.Remote().MarshalBinary())))
		}
		return bench{"", gbits, serve, func(addr string) float64 {
			c, remote := ourConn.dial(addr).(messages).Conn, mr.Remote{}
			check(remote.UnmarshalBinary(must(c.Recv(background, nil)).Data))
			move := c.Read
			if puts {
				move = c.Write
			}
			return repeat(size, func(buf []byte) { check(move(background, remote, buf)) })
		}}
	}
}

func oneBlock(puts bool, kind poolKind) func(int) bench {
	return func(size int) bench {
		return bench{"", gbits, func() { servePool(kind, size) }, func(addr string) float64 {
			client, op := openPool(addr, puts)
			return repeat(size, func(buf []byte) { check(client.Submit(background, op(0, buf)).Wait()) })
		}}
	}
}

// requests returns a bench in which a byte asks for the data, or confirms it. A file is copied through a
// buffer, or by the kernel if package io knows how.
func requests(puts bool, kind poolKind) func(network, int) bench {
	return func(n network, size int) bench {
		serve := func() {
			var move func(net.Conn) error
			switch buf := make([]byte, min(size, 256*kib)); {
			case kind != inFile && puts:
				pool := newPool(kind, size)
				move = func(c net.Conn) error { return errOf(io.ReadFull(c, pool)) }
			case kind != inFile:
				pool := newPool(kind, size)
				move = func(c net.Conn) error { return errOf(c.Write(pool)) }
			case puts:
				file := newFile(size)
				move = func(c net.Conn) error {
					return errOf(io.CopyBuffer(io.NewOffsetWriter(file, 0), io.LimitReader(c, int64(size)), buf))
				}
			default:
				file := newFile(size)
				move = func(c net.Conn) error {
					must(file.Seek(0, io.SeekStart))
					return errOf(io.CopyBuffer(c, io.LimitReader(file, int64(size)), buf))
				}
			}
			c, signal := must(n.announce().Accept()), make([]byte, 1)
			for puts && move(c) == nil && errOf(c.Write(signal)) == nil || !puts && errOf(c.Read(signal)) == nil && move(c) == nil {
			}
		}
		return bench{"", gbits, serve, func(addr string) float64 {
			c, signal := n.dial(addr), make([]byte, 1)
			return repeat(size, func(buf []byte) {
				out, in := signal, buf
				if puts {
					out, in = buf, signal
				}
				must(c.Write(out))
				must(io.ReadFull(c, in))
			})
		}}
	}
}

func errOf[T any](_ T, err error) error { return err }
