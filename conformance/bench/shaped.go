//go:build linux

package main

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// These trials cross a router whose way out is a bottleneck, beside TCP with each of its algorithms.

// A shaper is the rate and the queue of that bottleneck, as tc writes them.
type shaper struct{ rate, queue string }

var (
	slowShaper = shaper{"700mbit", "96kb"}
	fastShaper = shaper{"3gbit", "200kb"}
)

const incastSenders = 8

func shapedTrials() (trials []trial) {
	add := func(name string, s shaper, clients int, of func(network) bench) {
		for _, who := range []string{"stream", "bbr", "cubic"} {
			n, algorithm := tcpNetwork, who
			if who == "stream" {
				n, algorithm = streamNetwork, "cubic"
			}
			b := of(n)
			b.name = who + "-" + name
			trials = append(trials, trial{bench: b, setting: s.setting(algorithm), moreClients: clients - 1})
		}
	}
	add("700m", slowShaper, 1, senders(1))
	add("3g", fastShaper, 1, senders(1))
	add("incast", slowShaper, incastSenders, senders(incastSenders))
	add("700m-paced-beside-bulk", slowShaper, 1, roundTripsBesideBulk(pacedRTT))
	return trials
}

func shapedRows() (rows []row) {
	goodput := func(trial string) metric { return figure(trial, serverSide+bulkRate, gbits) }
	least := func(trial string) metric { return figure(trial, serverSide+slowest, "of the mean") }
	add := func(name, aspect, work string, of func(string) metric, ofOurs, overBBR target) {
		ours := of("stream-" + name)
		if ofOurs != (target{}) {
			rows = append(rows, alone(aspect, work, ours, ofOurs))
		}
		rows = append(rows,
			row{ours.trial + "/" + aspect, work, ours, of("bbr-" + name), overBBR},
			row{ours.trial + "/" + aspect, work, ours, of("cubic-" + name), target{}})
	}
	add("700m", "goodput", "700 Mbit/s with a queue of 96 KB", goodput, target{}, atLeast(0.9))
	add("700m", "resent", "Its packets resent", resentShare, under(2), target{})
	add("700m-paced-beside-bulk", "median", "1,000 round trips a second beside that", valueOf, target{}, atMost(2))
	add("700m-paced-beside-bulk", "bulk", "That bulk", func(trial string) metric { return figure(trial, bulkRate, gbits) }, target{}, target{})
	add("3g", "goodput", "3 Gbit/s with a queue of 200 KB", goodput, target{}, atLeast(0.9))
	add("3g", "resent", "Its packets resent", resentShare, under(2), target{})
	add("incast", "goodput", "8 processes into 700 Mbit/s", goodput, target{}, atLeast(0.9))
	add("incast", "slowest", "The slowest of them", least, atLeast(0.5), target{})
	add("incast", "resent", "The packets that one of them resent", resentShare, target{}, target{})
	return rows
}

// setting runs the server and the clients in two namespaces, with a third as the router between them.
func (s shaper) setting(tcpAlgorithm string) setting {
	return func(t trial) (figures, error) {
		var all [3]*namespace
		for i := range all {
			n, err := newNamespace("tc", "sysctl")
			if err != nil {
				return nil, err
			}
			defer n.close()
			all[i] = n
		}
		router := all[2]
		_, err := router.output("sysctl", "-w", "net.ipv4.ip_forward=1")
		for i, end := range all[:2] {
			port, gateway := fmt.Sprint("port", i), fmt.Sprint("192.0.2.", 4*i+1)
			end.addr = fmt.Sprint("192.0.2.", 4*i+2)
			err = cmp.Or(err,
				router.ip("link", "add", port, "up", "type", "veth", "peer", "wire", "netns", strconv.Itoa(end.thread)),
				router.ip("address", "add", gateway+"/30", "dev", port),
				end.ip("address", "add", end.addr+"/30", "dev", "wire"),
				end.ip("link", "set", "wire", "up"),
				end.ip("route", "add", "default", "via", gateway, "congctl", tcpAlgorithm))
		}
		if err == nil {
			_, err = router.output("tc", strings.Fields("qdisc add dev port0 root tbf burst 80kb rate "+s.rate+" limit "+s.queue)...)
		}
		if err != nil {
			return nil, err
		}
		return t.runPair(all[0], all[1])
	}
}

// senders returns a bench in which so many clients send in bulk. The server measures what arrives, since
// the clients' buffers hold much of what they write.
func senders(count int) func(network) bench {
	return func(n network) bench {
		server := func() {
			l, meters := n.announce(), make([]meter, count)
			for i := range meters {
				meters[i].Conn = must(l.Accept())
				go drain(&meters[i])
			}
			time.Sleep(*span / 8)
			for i := range meters {
				meters[i].bytes.Store(0)
			}
			began, total := time.Now(), 0.0
			time.Sleep(*span * 3 / 4)
			var each []float64
			for i := range meters {
				each = append(each, float64(meters[i].bytes.Load()))
				total += each[i]
			}
			note(bulkRate, total*8/1e9/time.Since(began).Seconds())
			note(slowest, slices.Min(each)*float64(count)/max(total, 1))
		}
		return bench{"", gbits, server, func(addr string) float64 {
			c := n.dial(addr)
			defer noteSegments(c)
			return writes(c, 64*kib) * 64 * kib * 8 / 1e9
		}}
	}
}

// A meter counts what is read from a connection.
type meter struct {
	net.Conn
	bytes atomic.Int64
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.Conn.Read(p)
	m.bytes.Add(int64(n))
	return n, err
}

// noteSegments notes what a TCP connection has sent and resent. A device notes its own.
func noteSegments(c net.Conn) {
	if tcp, ok := c.(*net.TCPConn); ok {
		check(must(tcp.SyscallConn()).Control(func(fd uintptr) {
			info := must(unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO))
			note(sent, float64(info.Segs_out))
			note(resent, float64(info.Total_retrans))
		}))
	}
}
