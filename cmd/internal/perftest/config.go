// Package perftest implements both ends of the eight benchmarks of Linux's perftest suite: ib_write_bw and
// its siblings, which the comments call the stock tools. The other end is a stock tool or this package.
//
// A test posts (queues) requests on queue pairs, which are RDMA's endpoints. Their transport is reliable
// connected (RC), unreliable connected (UC) or unreliable datagram (UD). A SEND fills a receive, which is a
// buffer that the peer has posted. A WRITE, a READ or an atomic operation is one-sided: it accesses the
// peer's memory without involving the peer's program. A SEND or a WRITE may carry an immediate, a 32-bit
// value for that program, and a WRITE then takes a receive too. The device reports finished work as
// completions in a completion queue (CQ). A request produces a completion only if it is signalled, and that
// completion also stands for the requests before it.
//
// Beside the measured traffic, the two ends exchange records of fixed size, to agree on options and to keep
// in step. The records travel over TCP, or over an RDMA connection that the connection manager (CM) sets up.
// Their order must match the stock tools' exactly.
package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/qp"
)

// A Test is the name of a stock tool, without its "ib_".
type Test string

// The tests.
const (
	SendBW    Test = "send_bw"
	WriteBW   Test = "write_bw"
	ReadBW    Test = "read_bw"
	AtomicBW  Test = "atomic_bw"
	SendLat   Test = "send_lat"
	WriteLat  Test = "write_lat"
	ReadLat   Test = "read_lat"
	AtomicLat Test = "atomic_lat"
)

// Tests lists every test. When both ends are this package, they name a test by its index here.
var Tests = []Test{SendBW, WriteBW, ReadBW, AtomicBW, SendLat, WriteLat, ReadLat, AtomicLat}

// Latency reports whether t times one request after another.
func (t Test) Latency() bool { return t == SendLat || t == WriteLat || t == ReadLat || t == AtomicLat }

// Atomic reports whether t's requests are atomic operations.
func (t Test) Atomic() bool { return t == AtomicBW || t == AtomicLat }

func (t Test) sends() bool          { return t == SendBW || t == SendLat }
func (t Test) writes() bool         { return t == WriteBW || t == WriteLat }
func (t Test) isReadOrAtomic() bool { return !t.sends() && !t.writes() }

const (
	wordSize      = 8
	largestOfAll  = 1 << 23
	maxLanes      = 16384
	maxInline     = 1024
	maxSamples    = 1 << 24
	stockDuration = 5 * time.Second
	maxBuffers    = 8 << 30 // bytes, over all queue pairs
)

// A Config holds the options, with the stock tools' flag for each. The stock tools do not take options from
// their peer, so both ends need the same. Start from [Defaults].
type Config struct {
	Test          Test
	Type          qp.Type       // -c
	Size          int           // -s
	AllSizes      bool          // -a: every power of two from 2 bytes to 8 MiB, instead of Size
	Iters         int           // -n, for each queue pair
	Duration      time.Duration // -D; unless 0, it replaces Iters
	Margin        time.Duration // -f: what is left out of the figures at each end of the Duration
	Infinite      bool          // --run_infinitely: report after each Duration, until the context ends
	Bidirectional bool          // -b
	QueuePairs    int           // -q
	Depth         int           // -t
	Outstanding   int           // -o; 0 is what the peer can serve
	MTU           int           // -m; 0 is the route's
	CompareSwap   bool          // -A CMP_AND_SWAP
	CM            bool          // -R
	Gbits         bool          // --report_gbits: the unit of the report that a stock peer prints

	CMRecords bool       // -z: only the records use the connection manager; -R implies this
	Reversed  bool       // --reversed: the end that accepts plays the client
	WithImm   bool       // --write_with_imm, --send_with_imm
	Group     netip.Addr // -M; with Multicast the default is a fixed one
	Multicast bool       // -g
	SRQ       bool       // --use-srq
	Attr      qp.Attr    // only TrafficClass, HopLimit, ECN, Timeout and Retries
	NoReorder bool       // --no_enhanced_reorder, which is only told to the peer

	// These fields say how requests are posted and how completions are taken. A zero selects the default.
	Inline                 int    // -I
	PostList, RecvPostList int    // -l, --recv_post_list
	RecvDepth              int    // -r
	SignalEvery            int    // -Q
	PollBatch              int    // --cqe_poll
	WarmUp                 bool   // --perform_warm_up
	Payload                []byte // --payload_file_path: repeated to fill each message
	Limit                  RateLimit
	Gap                    time.Duration // --latency_gap: between one round and the next
	KeepSamples            bool          // -H, -U

	// The stock tools have no counterpart of these fields.
	Verify     bool // check every message; it is enough that one end asks
	Unanswered bool // send_lat and write_lat time a request to its completion, not to an answer

	Interval time.Duration // the period at which a latency client starts requests; 0 does not wait

	// Progress, if set, is called from another goroutine as each size starts, and then twice a second.
	Progress func(Progress)
}

// Defaults returns the options that the stock tool starts with.
func Defaults(t Test) Config {
	c := Config{Test: t, Type: qp.RC, Size: 65536, Iters: 1000, QueuePairs: 1, Depth: 128}
	switch {
	case t.Atomic():
		c.Size = wordSize
	case t.Latency():
		c.Size = 2
	case t == WriteBW:
		c.Iters = 5000
	}
	return c
}

// Validate says what is wrong with c, in terms of the command's flags.
func (c Config) Validate() error {
	return cmp.Or(c.validateRanges(), c.validatePosting(), c.validateCombination(), c.validateModes())
}

func (c Config) validateRanges() error {
	const maxSize = min(qp.MaxMessage, math.MaxInt/4)
	switch {
	case !slices.Contains(Tests, c.Test):
		return fmt.Errorf("no test is called %q", c.Test)
	case c.Size < 1 || c.Size > maxSize:
		return fmt.Errorf("-s %d is not from 1 to %d", c.Size, maxSize)
	case c.Iters < 1 || int64(c.Iters) > math.MaxUint32:
		return fmt.Errorf("-n %d is not from 1 to %d", c.Iters, uint32(math.MaxUint32))
	case c.Iters < 2 && c.pingPong():
		return fmt.Errorf("%s needs -n 2 or more, since its first round is not timed", c.Test)
	case c.Duration < 0:
		return fmt.Errorf("-D %v is negative", c.Duration.Seconds())
	case c.QueuePairs < 1 || c.QueuePairs > maxLanes:
		return fmt.Errorf("-q %d is not from 1 to %d", c.QueuePairs, maxLanes)
	case c.Depth < 1:
		return fmt.Errorf("-t %d is less than 1", c.Depth)
	case c.Outstanding < 0:
		return fmt.Errorf("-o %d is negative", c.Outstanding)
	case c.MTU != 0 && !slices.Contains(mtus, c.MTU):
		return fmt.Errorf("-m %d is not 256, 512, 1024, 2048 or 4096", c.MTU)
	case int64(c.QueuePairs)*int64(c.largest()) > min(maxBuffers, math.MaxInt/2):
		return fmt.Errorf("-q %d with messages of %d bytes needs too much memory", c.QueuePairs, c.largest())
	}
	return nil
}

func (c Config) validateCombination() error {
	switch {
	case c.Type != qp.RC && c.Test.isReadOrAtomic(), c.Type == qp.UD && c.Test.writes():
		return fmt.Errorf("%s cannot run over -c %v", c.Test, c.Type)
	case c.Type == qp.UC && c.CM:
		return errors.New("-R with -c UC is not supported, here or by perftest")
	case c.Type != qp.RC && c.Verify && c.Test == WriteBW:
		return errors.New("--verify needs -c RC here, or a WRITE could land on one that is being checked")
	case c.Test.Atomic() && (c.AllSizes || c.Size != wordSize):
		return errors.New("an atomic operation is always 8 bytes: leave out -s and -a")
	case c.Test.Latency() && c.Bidirectional:
		return errors.New("-b is only for bandwidth tests")
	case c.Test.Latency() && c.QueuePairs > 1:
		return errors.New("-q is only for bandwidth tests")
	case c.AllSizes && c.Duration > 0:
		return errors.New("-a cannot be combined with -D")
	}
	return nil
}

func (c Config) validatePosting() error {
	const most = 1 << 15
	for _, option := range []struct {
		name        string
		value, most int
	}{
		{"-I", c.Inline, maxInline}, {"-l", c.PostList, c.Depth}, {"-Q", c.SignalEvery, most}, {"-r", c.RecvDepth, most},
		{"--recv_post_list", c.RecvPostList, most}, {"--cqe_poll", c.PollBatch, most}, {"--burst_size", c.Limit.Burst, math.MaxInt32},
	} {
		if option.value < 0 || option.value > option.most {
			return fmt.Errorf("%s %d is not from 0 to %d", option.name, option.value, option.most)
		}
	}
	return nil
}

func (c Config) validateModes() error {
	bulkOnly := c.Infinite || c.PostList > 1 || c.RecvPostList > 1 || c.WarmUp || c.Limit != RateLimit{}
	switch {
	case c.Test.Latency() && bulkOnly:
		return errors.New("--run_infinitely, -l, --recv_post_list, --perform_warm_up and --rate_limit are only for bandwidth tests")
	case !c.Test.Latency() && (c.Gap != 0 || c.KeepSamples):
		return errors.New("--latency_gap, -H and -U are only for latency tests")
	case c.KeepSamples && (c.Duration > 0 || c.Iters > maxSamples):
		return fmt.Errorf("-H and -U need -n, of at most %d", maxSamples)
	case c.Margin < 0 || c.Duration > 0 && !c.Infinite && 2*c.Margin >= c.Duration:
		return fmt.Errorf("-f %v is not less than half of -D", c.Margin.Seconds())
	case c.Infinite && (c.AllSizes || c.Bidirectional && c.consumes()):
		return errors.New("--run_infinitely cannot be combined with -a, nor with -b where messages take receives")
	case c.Verify && (c.Infinite || c.SRQ || c.WarmUp || c.Margin > 0 || c.Payload != nil):
		return errors.New("--verify cannot be combined with --run_infinitely, --use-srq, --perform_warm_up, -f or --payload_file_path")
	case c.Reversed && c.overCM():
		return errors.New("--reversed cannot be combined with -R or -z")
	case c.Multicast && (!c.Test.sends() || c.Type != qp.UD || c.CM || c.QueuePairs > 1):
		return errors.New("-g is only for send_bw and send_lat, on one queue pair and without -R")
	}
	return nil
}

// overCM reports whether the records go through the connection manager.
func (c Config) overCM() bool { return c.CM || c.CMRecords }

// consumes reports whether each request takes one of the peer's receives.
func (c Config) consumes() bool { return c.Test.sends() || c.WithImm }

// period returns the time between the reports of an Infinite run.
func (c Config) period() time.Duration { return cmp.Or(c.Duration, stockDuration) }

// longestPause returns how long the options may keep the client from posting.
func (c Config) longestPause() time.Duration {
	const most = 1e6 // seconds, which keeps sums from overflowing
	var burst float64
	if p := c.Limit.newPacer(c.largest()); p != nil {
		burst = min(p.burstTime*float64(max(c.PostList, 1)), most)
	}
	return c.Gap + c.Interval + time.Duration(burst*float64(time.Second))
}

// pingPong reports whether each request is answered by one from the other end.
func (c Config) pingPong() bool { return c.Test.Latency() && !c.Test.isReadOrAtomic() && !c.Unanswered }

// symmetric reports whether the server makes requests too.
func (c Config) symmetric() bool { return c.Bidirectional || c.pingPong() }

func (c Config) largest() int {
	if c.AllSizes {
		return largestOfAll
	}
	return c.Size
}

// sizes lists the message sizes to run. On UD a message is one packet, so no size exceeds the path MTU.
func (c Config) sizes(mtu int) []int {
	largest := c.largest()
	if c.Type == qp.UD {
		largest = min(largest, mtu)
	}
	var sizes []int
	for size := 2; c.AllSizes && size < largest; size *= 2 {
		sizes = append(sizes, size)
	}
	return append(sizes, largest)
}
