//go:build linux

package main

import (
	"fmt"
	"regexp"
	"slices"
)

// A section is one table of the report.
type section struct {
	title string
	rows  []row
}

// A row compares a metric, or its ratio to a baseline, with a target.
type row struct {
	name, work string
	ours, base metric // base may be zero
	target     target // may be zero
}

// A metric is a number that every round of a trial gives.
type metric struct {
	trial string
	unit  string // default: the trial's
	of    func(figures) float64
	// over reduces the sorted values of all rounds to one. It is the median, except for a target that must
	// hold in every round, which takes the worst value.
	over func([]float64) float64
}

type target struct {
	relation string
	limit    float64
}

func atLeast(limit float64) target { return target{"≥", limit} }
func atMost(limit float64) target  { return target{"≤", limit} }
func under(limit float64) target   { return target{"<", limit} }

func (t target) metBy(x float64) bool {
	return t.relation == "≥" && x >= t.limit || t.relation == "≤" && x <= t.limit || t.relation == "<" && x < t.limit
}

func median(sorted []float64) float64 {
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func derived(trial, unit string, of func(figures) float64) metric {
	return metric{trial, unit, of, median}
}

func figure(trial, name, unit string) metric {
	return derived(trial, unit, func(f figures) float64 { return f[name] })
}

func valueOf(trial string) metric { return figure(trial, value, "") }

func (m metric) highest() metric { m.over = slices.Max[[]float64]; return m }
func (m metric) lowest() metric  { m.over = slices.Min[[]float64]; return m }

func ratio(trial, work, baseline string, t target) row {
	return row{trial, work, valueOf(trial), valueOf(baseline), t}
}

// beside returns a row for each baseline, which compares one metric of our trial with the same metric of that
// baseline.
func beside(aspect, work string, of func(trial string) metric, trial string, baselines ...string) (rows []row) {
	for _, baseline := range baselines {
		rows = append(rows, row{name: trial + "/" + aspect, work: work, ours: of(trial), base: of(baseline)})
	}
	return rows
}

func alone(aspect, work string, m metric, t target) row {
	return row{name: m.trial + "/" + aspect, work: work, ours: m, target: t}
}

func allSections() []section {
	return []section{
		{"A service on the stream", serviceRows()},
		{"Goodput", goodputRows()},
		{"Batches of 256 scattered blocks through transfer, over a veth pair", blockRows()},
		{"With encryption", sealedRows()},
		{"Latency", latencyRows()},
		{"Loss of our own making, in the worst round", cleanRows()},
		{"Memory and idle cost", costRows()},
		{"Processor time, both ends together", processorRows()},
		{"Small socket buffers and lossy links", adversityRows()},
		{"Through a router with a shaper", shapedRows()},
		{"Under roce exec, beside an earlier release", execRows()},
		{"Other baselines", otherRows()},
	}
}

func serviceRows() (rows []row) {
	// against compares the trial "stream-NAME" with "tcp-NAME".
	against := func(name, work string, t target) row { return ratio("stream-"+name, work, "tcp-"+name, t) }
	callTargets := map[int]float64{1: 1, 8: 1, 64: 1.5, 100: 1.5, 1000: 2}
	for _, conns := range callers {
		rows = append(rows, against(fmt.Sprint("calls-", conns), fmt.Sprint("Calls; connections: ", conns), atLeast(callTargets[conns])))
	}
	tail := func(trial string) metric { return figure(trial, p99, usecs) }
	rows = append(rows,
		against("calls-64-random", "Calls on 64, replies of random size", atLeast(1.5)),
		against("dial", "Dial, one call, Close", atLeast(1.5)),
		against("bulk", "64 KiB writes", atLeast(1)),
		against("rtt", "64-byte round trip", atMost(0.7)),
		row{"stream-rtt/p99", "Its 99th percentile", tail("stream-rtt"), tail("tcp-rtt"), atMost(1.1)},
		against("paced", "Its median at 1,000 a second", atMost(1.6)),
		against("paced-beside-bulk", "The same beside bulk", atMost(2)),
		against("rtt-beside-bulk", "Its median back to back beside bulk", atMost(2)),
	)
	bulk := func(trial string) metric { return figure(trial, bulkRate, gbits) }
	rows = append(rows, beside("bulk", "That bulk", bulk, "stream-rtt-beside-bulk", "tcp-rtt-beside-bulk")...)
	rows = append(rows,
		against("rtt-spinning", "Its median with a spinning process on every core", atMost(1)),
		against("calls-1-spinning", "Calls on 1 connection, the same", atLeast(0.8)),
		against("calls-64-spinning", "Calls on 64, the same", atLeast(1.5)),
		ratio("grpc-unary", "Time of a 64-byte gRPC call", "grpc-unary-tcp", atMost(0.9)),
		ratio("grpc-streaming", "gRPC streaming, 64 KiB messages", "grpc-streaming-tcp", atLeast(1)),
	)
	vethTargets := map[int]float64{1: 1.2, 8: 1.2, 64: 1.5, 100: 2, 1000: 2}
	for _, conns := range callers {
		work := fmt.Sprint("Calls over a veth pair with MTU 1500; connections: ", conns)
		rows = append(rows, against(fmt.Sprint("calls-", conns, "-veth"), work, atLeast(vethTargets[conns])))
	}
	return append(rows,
		against("calls-64-random-veth", "The same on 64, replies of random size", target{}),
		against("bulk-veth", "64 KiB writes over that pair", atLeast(0.9)),
		against("rtt-veth", "64-byte round trip over that pair", target{}),
	)
}

func goodputRows() (rows []row) {
	for _, bulk := range [][2]string{{"write-1m", "1 MiB WRITE"}, {"read-1m", "1 MiB READ"}, {"send-1m", "1 MiB SEND"}} {
		rows = append(rows, ratio(bulk[0], bulk[1], ceiling, atLeast(0.85)), ratio(bulk[0], bulk[1], "quic-bulk", atLeast(8)))
	}
	return append(rows,
		ratio("write-1m", "1 MiB WRITE", "udp-plain-4096", atLeast(3)),
		ratio("write-1m", "1 MiB WRITE", "tcp-bulk", atLeast(1.2)),
		ratio("read-1m-mtu1024", "1 MiB READ at MTU 1024", "tcp-bulk", atLeast(1.1)),
		ratio("write-8k", "8 KiB WRITE", "tcp-bulk", atLeast(0.7)),
		ratio("write-16k", "16 KiB WRITE", "tcp-bulk", atLeast(0.7)),
		ratio("write-30000", "WRITE of 30,000 bytes", "tcp-bulk", atLeast(0.7)),
		ratio("write-1m-mtu1024", "1 MiB WRITE at MTU 1024", "udp-gso-crc-1024", atLeast(0.85)),
		ratio("write-64k", "64 KiB WRITE", ceiling, atLeast(0.6)),
		ratio("write-16k", "16 KiB WRITE", ceiling, atLeast(0.45)),
		ratio("write-64b", "64-byte WRITE, one per post", "udp-gso-crc-64", atLeast(0.5)),
		ratio("write-64b", "64-byte WRITE, one per post", "quic-64", atLeast(2)),
		ratio("stream-bulk", "Stream, 64 KiB writes", "quic-bulk", atLeast(5)),
		ratio("lab-write-64k", "64 KiB WRITE in one emulated guest", "lab-rxe", atLeast(1.5)),
		ratio("write-64k-1000qps", "1,000 QPs writing 64 KiB", "write-64k", atLeast(0.6)),
		alone("slowest", "The slowest of them, in the worst round", figure("write-64k-1000qps", slowest, "of the mean").lowest(), atLeast(0.25)),
		ratio("write-4k-256qps", "256 QPs writing 4 KiB, one at a time each", ceiling, atLeast(0.2)),
	)
}

func latencyRows() []row {
	tail := func(trial string) metric { return figure(trial, p99, usecs) }
	return slices.Concat(
		[]row{
			ratio("send-rtt", "64-byte SEND ping-pong", "tcp-rtt", atMost(0.9)),
			ratio("read-rtt", "64-byte READ", "tcp-rtt", atMost(0.9)),
			ratio("write-rtt", "64-byte WRITE ping-pong", "tcp-rtt", target{}),
			ratio("atomic-rtt", "Fetch and add", "tcp-rtt", target{}),
			ratio("conn-rtt", "64-byte ping-pong through Conn", "tcp-rtt", atMost(1)),
			ratio("write-done", "64-byte WRITE, post to completion", "tcp-rtt", atMost(1)),
			ratio("send-done", "64-byte SEND, post to completion", "tcp-rtt", atMost(1)),
			alone("tcp", "TCP echo during a ping-pong, GOMAXPROCS 1", figure("echo-procs1", echoRTT, usecs), under(1000)),
			alone("tcp", "TCP echo during a ping-pong, GOMAXPROCS 2", figure("echo-procs2", echoRTT, usecs), under(1000)),
		},
		beside("p99", "SEND ping-pong, 99th percentile", tail, "send-rtt", "tcp-rtt", "quic-rtt"),
		beside("p99", "READ, 99th percentile", tail, "read-rtt", "tcp-rtt"),
		beside("p99", "Conn, 99th percentile", tail, "conn-rtt", "tcp-rtt"),
		beside("p99", "SEND ping-pong at 1,000 a second, 99th percentile", tail, "send-paced", "tcp-paced", "quic-paced"),
		beside("median", "SEND ping-pong at 1,000 a second", valueOf, "send-paced", "tcp-paced", "quic-paced"),
	)
}

func cleanRows() (rows []row) {
	for _, trial := range []string{"write-1m", "read-1m", "send-1m", "write-1m-mtu1024", "write-64k", "write-64b", "write-64k-1000qps", "stream-bulk"} {
		drops := derived(trial, "packets", func(f figures) float64 { return f.both(inboxDrops) })
		rows = append(rows, alone("drops", "Inbox drops", drops.highest(), atMost(0)), alone("resent", "Packets resent", resentShare(trial).highest(), under(0.1)))
	}
	return rows
}

func resentShare(trial string) metric {
	return derived(trial, "%", func(f figures) float64 { return 100 * f.both(resent) / f.both(sent) })
}

func costRows() []row {
	memory := func(trial string) metric {
		return derived(trial, "KiB", func(f figures) float64 { return max(f[memoryEach], f[serverSide+memoryEach]) })
	}
	idle := func(trial, name string) metric {
		return derived(trial, "% of a core", func(f figures) float64 { return 100 * f.both(name) })
	}
	rows := []row{
		alone("memory", "10,000 idle QPs of depth 16: heap and stack of each", memory("idle-qps"), atMost(32)),
		alone("cpu", "The same, both ends together", idle("idle-qps", idleCores), under(1)),
		alone("memory", "1,000 Conns, idle after 1 MiB each way: live heap of each", memory("idle-conns"), atMost(24)),
		alone("memory", "1,000 streams, the same", memory("idle-streams"), atMost(8)),
		alone("memory", "10,000 idle Conns: heap and stack of each", memory("idle-crowd"), target{}),
		alone("cpu", "The same, both ends together", idle("idle-crowd", idleCores), under(2)),
		alone("stopped", "The same, after one end was stopped for 4 s", idle("idle-crowd", afterStop), under(2)),
		ratio("dials-10000", "10,000 dials at once", "dials-1000", atMost(15)),
	}
	for _, trial := range []string{"write-1m", "read-1m", "send-1m", "write-64b", "send-rtt", "write-rtt", "read-rtt", "atomic-rtt"} {
		each := derived(trial, "each", func(f figures) float64 { return f.both(allocations) / f[operations] })
		// The count covers the whole processes, which allocate a few times a second for other reasons.
		rows = append(rows, alone("allocs", "Allocations per operation, both ends together", each, under(0.01)))
	}
	return rows
}

func processorRows() []row {
	perGB := func(trial string) metric {
		return derived(trial, "s/GB", func(f figures) float64 { return f.both(cores) / (f[value] / 8) })
	}
	busy := func(trial string) metric {
		return derived(trial, "% of a core", func(f figures) float64 { return 100 * f.both(cores) })
	}
	perCall := func(trial string) metric {
		return derived(trial, usecs, func(f figures) float64 { return 1e6 * f.both(cores) / f[operations] })
	}
	var calls []row
	for _, conns := range callers {
		name := fmt.Sprint("-calls-", conns)
		calls = append(calls, beside("cpu", fmt.Sprint("A call; connections: ", conns), perCall, "stream"+name, "tcp"+name)...)
	}
	return slices.Concat(
		calls,
		beside("cpu", "1 MiB WRITE", perGB, "write-1m", ceiling, "tcp-bulk", "quic-bulk"),
		beside("cpu", "1 MiB READ", perGB, "read-1m", "tcp-bulk"),
		beside("cpu", "Stream, 64 KiB writes", perGB, "stream-bulk", "tcp-bulk", "quic-bulk"),
		beside("cpu", "SEND ping-pong at 1,000 a second", busy, "send-paced", "tcp-paced", "quic-paced"),
		beside("cpu", "The same through Conn", busy, "conn-paced", "tcp-paced"),
		beside("cpu", "The same through the stream", busy, "stream-paced", "tcp-paced"),
	)
}

func adversityRows() (rows []row) {
	for _, op := range [][2]string{{"write", "1 MiB WRITE"}, {"read", "1 MiB READ"}} {
		name, work := op[0], op[1]
		rows = append(rows,
			ratio("buffer-208k-"+name, work+", socket buffers of 212,992 bytes", "buffer-4m-"+name, atLeast(0.6)),
			ratio("loss1-"+name, work+" at 1% loss", "loss0-"+name, atLeast(0.7)),
			alone("lost", "Datagrams that the link dropped", figure("loss1-"+name, lostShare, "%"), atLeast(0.9)),
			// One wrong byte fails the trial, so any goodput at all is a pass.
			ratio("loss10-"+name, work+" at 10% loss, every byte checked", "loss0-"+name, atLeast(0)),
			alone("lost", "Datagrams that the link dropped", figure("loss10-"+name, lostShare, "%"), atLeast(9)),
		)
	}
	return rows
}

func otherRows() (rows []row) {
	for _, other := range [][2]string{
		{"udp-rtt", "UDP, a parked reader answers"},
		{"udp-rtt-1hop", "UDP, it hands off first"},
		{"udp-rtt-spin", "UDP, a polling reader answers"},
		{"udp-rtt-spin-2hop", "UDP, it hands off twice"},
		{"tcp-64", "TCP, 64-byte writes"},
		{"kcp-bulk", "KCP, 64 KiB writes"},
		{"kcp-64", "KCP, 64-byte writes"},
		{"kcp-rtt", "KCP, 64-byte round trip"},
	} {
		rows = append(rows, row{name: other[0], work: other[1], ours: valueOf(other[0])})
	}
	return rows
}

// selectRows keeps the rows whose names match, and the sections that have any.
func selectRows(sections []section, pattern *regexp.Regexp) (selected []section) {
	for _, s := range sections {
		if s.rows = slices.DeleteFunc(s.rows, func(r row) bool { return !pattern.MatchString(r.name) }); len(s.rows) > 0 {
			selected = append(selected, s)
		}
	}
	return selected
}

func trialsOf(sections []section) (names []string) {
	for _, s := range sections {
		for _, r := range s.rows {
			if names = append(names, r.ours.trial); r.base.trial != "" {
				names = append(names, r.base.trial)
			}
		}
	}
	return names
}
