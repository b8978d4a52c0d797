//go:build linux

package main

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/transport"
)

// This file has the trials of very many Conns.

const (
	crowdSize = 10000
	stopTime  = 4 * time.Second
	afterStop = "cores after a stop"
)

func crowdTrials() []trial {
	return plain(
		idleBench("idle-crowd", holdCrowd),
		symmetric("dials-1000", "ms", func(peer side, dev *transport.Device) float64 { return timeDials(peer, dev, crowdSize/10) }),
		symmetric("dials-10000", "ms", func(peer side, dev *transport.Device) float64 { return timeDials(peer, dev, crowdSize) }),
	)
}

// gather makes n connections, which the client dials all at once.
func gather(peer side, dev *transport.Device, n int) (conns []*transport.Conn, took time.Duration) {
	l := must(dev.Listen(":0"))
	addr := swap(peer, l.Addr().String())
	conns, start := make([]*transport.Conn, n), time.Now()
	var dials sync.WaitGroup
	for i := range conns {
		if peer.isClient {
			dials.Go(func() { conns[i] = must(dev.Dial(background, addr)) })
		} else {
			conns[i] = must(l.Accept(background))
		}
	}
	dials.Wait()
	swap(peer, "connected")
	return conns, time.Since(start)
}

func timeDials(peer side, dev *transport.Device, n int) (ms float64) {
	_, took := gather(peer, dev, n)
	return micros(took) / 1000
}

// holdCrowd leaves many connections idle, suspends the client process for a while, and leaves them idle
// again. It returns the heap and stack memory per connection, in KiB.
func holdCrowd(peer side, dev *transport.Device) float64 {
	_, before := settledMemory()
	conns, _ := gather(peer, dev, crowdSize)
	_, after := settledMemory()
	other := swap(peer, os.Getpid())

	// With the default -t, each watch outlasts the longest time between two keepalives.
	watch := func(name string) {
		from := readUsage()
		time.Sleep(3 * *span)
		note(name, readUsage().coresSince(from))
		swap(peer, name)
	}
	watch(idleCores)
	if !peer.isClient {
		check(unix.Kill(other, unix.SIGSTOP))
		time.Sleep(min(stopTime, 2**span))
		check(unix.Kill(other, unix.SIGCONT))
	}
	swap(peer, "running")
	watch(afterStop)
	for _, c := range conns {
		check(c.Err())
	}
	return (after - before) / crowdSize
}
