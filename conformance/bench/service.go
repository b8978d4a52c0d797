//go:build linux

package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

// These trials are the traffic of a service: many connections, small calls, and bulk beside them.

const (
	requestSize = 300
	replySize   = 5000
	perSecond   = "k/s"
)

// A network is a transport with many connections, on which a service listens and dials.
type network struct {
	name   string
	listen func() net.Listener
	dial   func(addr string) net.Conn
}

// sharedDevice carries all streams of a process.
var sharedDevice = sync.OnceValue(func() *transport.Device { return openDevice(0) })

var (
	tcpNetwork = network{"tcp",
		func() net.Listener { return must(net.Listen("tcp", ownAddr())) },
		func(addr string) net.Conn { return must(net.Dial("tcp", addr)) },
	}
	streamNetwork = network{"stream",
		func() net.Listener { return must(stream.Listen(sharedDevice(), ":0")) },
		func(addr string) net.Conn { return must(stream.Dial(background, sharedDevice(), addr)) },
	}
)

// callers are the numbers of connections that make calls at once.
var callers = []int{1, 8, 64, 100, 1000}

func serviceTrials() (trials []trial) {
	add := func(name string, setting setting, of func(network) bench) {
		for _, n := range []network{tcpNetwork, streamNetwork} {
			b := of(n)
			b.name = n.name + "-" + name
			trials = append(trials, trial{bench: b, setting: setting})
		}
	}
	for _, conns := range callers {
		add(fmt.Sprint("calls-", conns), nil, calls(conns, fixedReply))
		add(fmt.Sprint("calls-", conns, "-veth"), overVeth(1500), calls(conns, fixedReply))
	}
	add("calls-64-random", nil, calls(64, randomReply))
	add("calls-64-random-veth", overVeth(1500), calls(64, randomReply))
	add("bulk-veth", overVeth(1500), func(n network) bench { return n.carrier().bulk("", 64*kib) })
	add("rtt-veth", overVeth(1500), func(n network) bench { return n.carrier().pingPong("", small) })
	add("dial", nil, dials)
	add("rtt-beside-bulk", nil, roundTripsBesideBulk(medianRTT))
	add("paced-beside-bulk", nil, roundTripsBesideBulk(pacedRTT))
	add("rtt-spinning", amongSpinners, func(n network) bench { return n.carrier().pingPong("", small) })
	add("calls-1-spinning", amongSpinners, calls(1, fixedReply))
	add("calls-64-spinning", amongSpinners, calls(64, fixedReply))
	return trials
}

// carrier adapts the network for a bench that needs only one connection.
func (n network) carrier() carrier {
	return carrier{n.name, func() io.ReadWriter { return must(n.announce().Accept()) }, func(addr string) io.ReadWriter { return n.dial(addr) }}
}

func (n network) announce() net.Listener {
	l := n.listen()
	fmt.Println(l.Addr())
	return l
}

// serveCalls answers each request with a reply whose length is given by the request's first four bytes.
func (n network) serveCalls() {
	reply := make([]byte, 2*replySize)
	for l := n.announce(); ; {
		c := must(l.Accept())
		go func() {
			defer c.Close()
			for request := make([]byte, requestSize); ; {
				if _, err := io.ReadFull(c, request); err != nil {
					return
				}
				if _, err := c.Write(reply[:binary.BigEndian.Uint32(request)]); err != nil {
					return
				}
			}
		}()
	}
}

func call(c net.Conn, request, reply []byte) {
	binary.BigEndian.PutUint32(request, uint32(len(reply)))
	must(c.Write(request))
	must(io.ReadFull(c, reply))
}

func fixedReply(*rand.Rand) int         { return replySize }
func randomReply(random *rand.Rand) int { return 1 + random.IntN(2*replySize) }

// calls returns a bench in which each of conns connections makes one call at a time.
func calls(conns int, sizeOfReply func(*rand.Rand) int) func(network) bench {
	return func(n network) bench {
		return bench{"", perSecond, n.serveCalls, func(addr string) float64 {
			var (
				done  atomic.Int64
				all   sync.WaitGroup
				over  atomic.Bool
				begin = make(chan struct{})
			)
			for i := range conns {
				c, random := n.dial(addr), rand.New(rand.NewPCG(uint64(i), 0))
				request, reply := make([]byte, requestSize), make([]byte, 2*replySize)
				all.Go(func() {
					for <-begin; !over.Load(); done.Add(1) {
						call(c, request, reply[:sizeOfReply(random)])
					}
				})
			}
			start := time.Now()
			close(begin)
			time.Sleep(*span)
			over.Store(true)
			all.Wait()
			return noteRate(done.Load(), start)
		}}
	}
}

// dials makes one call on each connection, one connection after another.
func dials(n network) bench {
	return bench{"", perSecond, n.serveCalls, func(addr string) float64 {
		request, reply := make([]byte, requestSize), make([]byte, replySize)
		done, start := int64(0), time.Now()
		for ; time.Since(start) < *span; done++ {
			c := n.dial(addr)
			call(c, request, reply)
			check(c.Close())
		}
		return noteRate(done, start)
	}}
}

// noteRate notes the operations a second, and returns them in thousands.
func noteRate(done int64, start time.Time) float64 {
	rate := float64(done) / time.Since(start).Seconds()
	note(operations, rate)
	return rate / 1e3
}

// roundTripsBesideBulk times a ping-pong while a second connection between the same processes sends at full
// speed.
func roundTripsBesideBulk(median func(roundTrip func()) float64) func(network) bench {
	return func(n network) bench {
		server := func() {
			l := n.announce()
			go drain(must(l.Accept()))
			mirror(must(l.Accept()))
		}
		return bench{"", usecs, server, func(addr string) float64 {
			bulk, c, msg := n.dial(addr), n.dial(addr), make([]byte, small)
			var writer sync.WaitGroup
			defer writer.Wait()
			writer.Go(func() { note(bulkRate, writes(bulk, 64*kib)*64*kib*8/1e9) })
			return median(func() { must(c.Write(msg)); must(io.ReadFull(c, msg)) })
		}}
	}
}
