//go:build linux

package main

import (
	"encoding/json"
	"io"
	"runtime"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

const (
	idleQPs   = 10000
	idleDepth = 16
)

func idleTrials() []trial {
	return plain(bench{"idle-qps", "KiB", func() { holdQPs(acceptTCP()) }, func(addr string) float64 { return holdQPs(dialTCP(addr)) }})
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
	out *json.Encoder
	in  *json.Decoder
}

func newSide(c io.ReadWriter) side { return side{json.NewEncoder(c), json.NewDecoder(c)} }

// swap trades a value with the other process, which also makes it a barrier.
func swap[T any](s side, ours T) (theirs T) {
	written := make(chan error)
	go func() { written <- s.out.Encode(ours) }()
	check(s.in.Decode(&theirs))
	check(<-written)
	return theirs
}

// holdQPs connects queue pairs to the other process's, uses each once so that
// its stack has grown, and leaves them idle. It returns the memory of one.
func holdQPs(c io.ReadWriter) float64 {
	peer, dev := newSide(c), openDevice(0)
	pd, cq := dev.NewPD(), must(dev.NewCQ(idleDepth))
	region := must(pd.Register(make([]byte, small), mr.Options{Access: mr.LocalWrite | mr.RemoteWrite}))
	write := qp.SendWR{Op: qp.Write, SGL: []mr.Span{mr.Bytes(make([]byte, small))}, Remote: swap(peer, region.Remote())}
	qps := make([]*qp.QP, idleQPs)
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
	note(memoryEach, (after-before)/idleQPs)
	from := readUsage()
	time.Sleep(*span)
	note(idleCores, readUsage().coresSince(from))
	swap(peer, "measured")
	runtime.KeepAlive(qps)
	return (after - before) / idleQPs
}
