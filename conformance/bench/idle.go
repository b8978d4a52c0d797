//go:build linux

package main

import (
	"encoding/json"
	"io"
	"runtime"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

const (
	idleQueuePairs = 10000
	idleDepth      = 16
	idleConns      = 1000
)

func idleTrials() []trial {
	return plain(idleBench("idle-qps", holdQueuePairs), idleBench("idle-conns", holdConns), idleBench("idle-streams", holdStreams))
}

// idleBench returns a bench in which each process runs hold, and notes the result as its memory figure.
func idleBench(name string, hold func(side, *transport.Device) float64) bench {
	return symmetric(name, "KiB", func(peer side, dev *transport.Device) float64 {
		each := hold(peer, dev)
		note(memoryEach, each)
		return each
	})
}

// symmetric runs measure in both processes, each with a device.
func symmetric(name, unit string, measure func(side, *transport.Device) float64) bench {
	play := func(c io.ReadWriter, isClient bool) float64 {
		peer := side{json.NewEncoder(c), json.NewDecoder(c), isClient}
		result := measure(peer, openDevice(0))
		swap(peer, "measured")
		return result
	}
	return bench{name, unit, func() { play(acceptTCP(), false) }, func(addr string) float64 { return play(dialTCP(addr), true) }}
}

// settledMemory returns the live heap, and the same with the goroutines' stacks, in KiB.
func settledMemory() (heap, withStacks float64) {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc) / kib, float64(m.HeapAlloc+m.StackInuse) / kib
}

// A side is the TCP connection over which two processes set a trial up.
type side struct {
	out      *json.Encoder
	in       *json.Decoder
	isClient bool
}

// swap exchanges a value with the other process. Each waits for the other, so it also serves as a barrier.
func swap[T any](s side, ours T) (theirs T) {
	written := make(chan error)
	go func() { written <- s.out.Encode(ours) }()
	check(s.in.Decode(&theirs))
	check(<-written)
	return theirs
}

// holdQueuePairs connects queue pairs to those of the other process, uses each once so that any goroutine
// stack has grown, and leaves them idle. It returns the heap and stack memory per queue pair, in KiB.
func holdQueuePairs(peer side, dev *transport.Device) float64 {
	pd, cq := dev.NewPD(), must(dev.NewCQ(idleDepth))
	region := must(pd.Register(make([]byte, small), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite}))
	write := qp.SendWR{Op: qp.Write, SGL: []mr.Span{mr.Bytes(make([]byte, small))}, Remote: swap(peer, region.Remote())}
	qps := make([]*qp.QP, idleQueuePairs)
	_, before := settledMemory()
	for i := range qps {
		qps[i] = must(dev.NewQP(pd, qp.Config{SendCQ: cq, SendDepth: idleDepth, RecvDepth: idleDepth}))
		check(qps[i].Connect(swap(peer, qps[i].Endpoint()), qp.Attr{}))
	}
	swap(peer, "connected")
	for _, q := range qps {
		check(q.Do(background, write))
	}
	swap(peer, "used")
	_, after := settledMemory()
	from := readUsage()
	time.Sleep(*span)
	note(idleCores, readUsage().coresSince(from))
	runtime.KeepAlive(qps)
	return (after - before) / idleQueuePairs
}

func holdConns(peer side, dev *transport.Device) float64 {
	l := must(dev.Listen(":0"))
	addr := swap(peer, l.Addr().String())
	return holdConnections(peer, func() io.ReadWriter {
		if peer.isClient {
			return messages{must(dev.Dial(background, addr))}
		}
		return messages{must(l.Accept(background))}
	})
}

func holdStreams(peer side, dev *transport.Device) float64 {
	l := must(stream.Listen(dev, ":0"))
	addr := swap(peer, l.Addr().String())
	return holdConnections(peer, func() io.ReadWriter {
		if peer.isClient {
			return must(stream.Dial(background, dev, addr))
		}
		return must(l.Accept())
	})
}

// holdConnections opens connections, sends 1 MiB each way on each in pieces of 64 KiB, and leaves them idle.
// It returns the live heap per connection, in KiB.
func holdConnections(peer side, open func() io.ReadWriter) float64 {
	conns, piece := make([]io.ReadWriter, idleConns), make([]byte, 64*kib)
	before, _ := settledMemory()
	for i := range conns {
		conns[i] = open()
		for _, sending := range []bool{peer.isClient, !peer.isClient} {
			for range mib / len(piece) {
				if sending {
					must(conns[i].Write(piece))
				} else {
					must(io.ReadFull(conns[i], piece))
				}
			}
		}
	}
	swap(peer, "used")
	time.Sleep(*span)
	after, _ := settledMemory()
	runtime.KeepAlive(conns)
	return (after - before) / idleConns
}
