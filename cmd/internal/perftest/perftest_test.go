package perftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// An end is one side of a test on loopback.
type end struct {
	dev     *transport.Device
	side    *Side
	results []Result
	err     error
}

func newEnd(t *testing.T) *end {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { dev.Close() })
	return &end{dev: dev}
}

// accept returns the port, and a function that waits for the handshake.
func (e *end) accept(t *testing.T, cfg Config) (port uint16, wait func()) {
	var accepting sync.WaitGroup
	ports := make(chan uint16, 1)
	accepting.Go(func() {
		defer close(ports)
		e.side, e.err = Accept(t.Context(), e.dev, 0, cfg, func(port uint16) { ports <- port })
	})
	return <-ports, accepting.Wait
}

func (e *end) run(ctx context.Context) {
	if e.err == nil {
		e.err = e.side.Run(ctx, func(r Result) { e.results = append(e.results, r) })
	}
}

func (e *end) fails(t *testing.T, cause string) {
	t.Helper()
	if e.err == nil || !strings.Contains(e.err.Error(), cause) {
		t.Errorf("error %v, want one with %q", e.err, cause)
	}
}

func meet(t *testing.T, clientConfig, serverConfig Config) (client, server *end) {
	client, server = newEnd(t), newEnd(t)
	port, wait := server.accept(t, serverConfig)
	host := "127.0.0.1"
	if clientConfig.CM {
		host += fmt.Sprint("+", server.dev.Addr().Port())
	}
	client.side, client.err = Dial(t.Context(), client.dev, host, port, clientConfig)
	wait()
	return client, server
}

func runBoth(t *testing.T, client, server *end) {
	var serving sync.WaitGroup
	serving.Go(func() { server.run(t.Context()) })
	client.run(t.Context())
	serving.Wait()
}

func succeed(t *testing.T, clientConfig, serverConfig Config) (client, server *end) {
	t.Helper()
	client, server = meet(t, clientConfig, serverConfig)
	if runBoth(t, client, server); client.err != nil || server.err != nil {
		t.Fatalf("client: %v; server: %v", client.err, server.err)
	}
	return client, server
}

// short returns the options of a brief run, with messages of two packets.
func short(test Test, changes ...func(*Config)) Config {
	c := Defaults(test)
	if c.Iters = 40; !test.Atomic() {
		c.Size = 4099
	}
	for _, change := range changes {
		change(&c)
	}
	return c
}

func verified(c *Config)      { c.Verify = true }
func overCM(c *Config)        { c.CM = true }
func reversed(c *Config)      { c.Reversed = true }
func bidirectional(c *Config) { c.Bidirectional = true }
func forAges(c *Config)       { c.Duration = time.Hour }

// timed leaves a ping-pong time for two rounds, even on a busy machine.
func timed(c *Config) {
	if c.Duration = 10 * time.Millisecond; c.pingPong() {
		c.Duration = 500 * time.Millisecond
	}
}

func TestEveryTestAndOption(t *testing.T) {
	for name, change := range map[string]func(*Config){
		"plain":       func(*Config) {},
		"-R":          overCM,
		"--verify":    func(c *Config) { c.Verify, c.Iters = true, 600 }, // more than there are slots
		"-b":          bidirectional,
		"-b -q -R":    func(c *Config) { c.Bidirectional, c.QueuePairs, c.CM, c.Verify = true, 3, true, true },
		"-t -o -m -A": func(c *Config) { c.Depth, c.Outstanding, c.MTU, c.CompareSwap, c.Verify = 1, 1, 256, true, true },
		"-D":          timed,
		"-D -b":       func(c *Config) { c.Duration, c.Bidirectional, c.Verify = 10*time.Millisecond, true, true },
		"-c UC":       func(c *Config) { c.Type, c.Iters = qp.UC, 10 },
		"-c UD":       func(c *Config) { c.Type, c.Iters, c.Size, c.Verify = qp.UD, 10, 999, true },
		"-c UD -R":    func(c *Config) { c.Type, c.Iters, c.Size, c.CM, c.Verify = qp.UD, 10, 2, true, true },
		"-c UD -R -b -q --use-srq": func(c *Config) {
			c.Type, c.Iters, c.Size, c.CM, c.Bidirectional, c.QueuePairs, c.SRQ = qp.UD, 10, 999, true, true, 3, true
		},
		"--reversed":                 reversed,
		"--reversed -D":              func(c *Config) { reversed(c); timed(c) },
		"--reversed --verify":        func(c *Config) { c.Reversed, c.Verify = true, true },
		"--reversed -b":              func(c *Config) { c.Reversed, c.Bidirectional = true, true },
		"--reversed -c UD":           func(c *Config) { c.Reversed, c.Type, c.Iters, c.Size = true, qp.UD, 10, 999 },
		"--reversed with immediates": func(c *Config) { c.Reversed, c.WithImm = true, !c.Test.isReadOrAtomic() },
		"unanswered":                 func(c *Config) { c.Unanswered, c.Verify = true, true },
	} {
		for _, test := range Tests {
			if cfg := short(test, change); cfg.Validate() == nil {
				t.Run(string(test)+" "+name, func(t *testing.T) {
					t.Parallel()
					client, server := succeed(t, cfg, cfg)
					if cfg.Reversed {
						client, server = server, client
					}
					checkResult(t, cfg, client.results)
					if !test.Latency() || cfg.pingPong() {
						checkResult(t, cfg, server.results)
					}
				})
			}
		}
	}
}

func checkResult(t *testing.T, cfg Config, results []Result) {
	t.Helper()
	if len(results) != 1 {
		t.Fatalf("%d results, want 1", len(results))
	}
	r := results[0]
	if r.Size != cfg.Size || r.Rate <= 0 || r.PeakRate < r.Rate || (r.RTT != nil) != cfg.Test.Latency() ||
		cfg.Duration == 0 && r.Iters != int64(cfg.Iters*cfg.QueuePairs) {
		t.Errorf("%d messages of %d bytes at %v a second, and at best %v", r.Iters, r.Size, r.Rate, r.PeakRate)
	}
}

func TestAllSizes(t *testing.T) {
	all := func(c *Config) { c.AllSizes, c.Iters = true, 2 }
	for _, cfg := range []Config{
		short(WriteBW, all), short(ReadBW, all, bidirectional), short(SendBW, all, verified), short(WriteLat, all, verified),
		short(SendLat, all, func(c *Config) { c.Type = qp.UD }), short(SendBW, all, reversed),
	} {
		client, _ := succeed(t, cfg, cfg)
		want := map[qp.Type]int{qp.RC: 23, qp.UD: 12}[cfg.Type]
		if len(client.results) != want || client.results[0].Size != 2 || client.results[want-1].Size != 1<<want {
			t.Errorf("%s ran %d sizes, want 2 to %d bytes", cfg.Test, len(client.results), 1<<want)
		}
	}
}

func TestDurationCountsWhatArrived(t *testing.T) {
	cfg := short(SendBW, func(c *Config) { c.Duration, c.QueuePairs, c.Size = 20*time.Millisecond, 2, 64 })
	client, server := succeed(t, cfg, cfg)
	if sent, arrived := client.results[0], server.results[0]; sent.Iters != arrived.Iters || float64(sent.Iters)/sent.Rate < 0.0199 {
		t.Errorf("%d messages counted at %v a second, and %d arrived", sent.Iters, sent.Rate, arrived.Iters)
	}
}

func TestVerifyFindsAWrongByte(t *testing.T) {
	for _, test := range Tests {
		t.Run(string(test), func(t *testing.T) {
			t.Parallel()
			client, server := meet(t, short(test, verified), short(test))
			finder := server
			if test.isReadOrAtomic() || test == WriteLat { // whose server writes first
				finder = client
			}
			if test.isReadOrAtomic() {
				server.side.lanes[0].exposed.Do(func(buf []byte) { buf[7] ^= 1 })
			} else {
				client.side.lanes[0].pattern[4099+20] ^= 1 // in no message before the 21st
			}
			runBoth(t, client, server)
			finder.fails(t, "--verify: ")
			client.fails(t, "")
			server.fails(t, "")
		})
	}
}

func TestMismatchIsNamedAtBothEnds(t *testing.T) {
	for cause, c := range map[string][2]Config{
		"the test is read_bw at the client and write_bw at the server": {short(ReadBW), short(WriteBW)},
		"-s is 65536 at the client and 4099":                           {Defaults(WriteBW), short(WriteBW)},
		"-s is 4099 at the client and 65536":                           {short(SendBW, overCM), short(SendBW, overCM, func(c *Config) { c.Size = 65536 })},
		"-b is on":                                                     {short(WriteBW, bidirectional), short(WriteBW)},
		"-q is 1 at the client and 2":                                  {short(WriteBW), short(WriteBW, func(c *Config) { c.QueuePairs = 2 })},
		"-c is UC":                                                     {short(SendBW, func(c *Config) { c.Type = qp.UC }), short(SendBW)},
		"-a is on":                                                     {short(ReadBW, func(c *Config) { c.AllSizes = true }), short(ReadBW)},
		"-n is 7":                                                      {short(SendLat, func(c *Config) { c.Iters = 7 }), short(SendLat)},
		"-D is 1h0m0s":                                                 {short(WriteLat, forAges), short(WriteLat)},
	} {
		client, server := meet(t, c[0], c[1])
		client.fails(t, cause)
		server.fails(t, cause)
	}
	_, server := succeed(t, short(WriteBW), Defaults(WriteBW))
	checkResult(t, short(WriteBW), server.results)
}

func TestPeerThatDiesOrStops(t *testing.T) {
	for _, cfg := range []Config{
		short(WriteBW), short(SendBW, overCM), short(ReadBW, bidirectional), short(WriteLat), short(SendLat, overCM),
		short(SendLat, func(c *Config) { c.Type = qp.UD }),
	} {
		cfg.Duration = time.Hour
		for _, fate := range []string{"client dies", "server dies", "client stops", "server stops"} {
			t.Run(string(cfg.Test)+" "+fate, func(t *testing.T) {
				t.Parallel()
				victim, survivor := meet(t, cfg, cfg)
				if victim.err != nil || survivor.err != nil {
					t.Fatal(victim.err, survivor.err)
				}
				if strings.HasPrefix(fate, "server") {
					victim, survivor = survivor, victim
				}
				defer victim.side.channel.close()
				cause := "no progress"
				if strings.HasSuffix(fate, "dies") {
					victim.side.channel.close()
					cause = "the peer hung up"
				} else {
					survivor.side.timeout = 100 * time.Millisecond
				}
				_ = victim.side.lanes[0].qp.Modify(qp.Reset, qp.Attr{})
				survivor.run(t.Context())
				survivor.fails(t, cause)
			})
		}
	}
}

func TestInterruptReportsWhatWasMeasured(t *testing.T) {
	for _, test := range []Test{WriteBW, SendLat} {
		t.Run(string(test), func(t *testing.T) {
			t.Parallel()
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			cfg := short(test, forAges)
			cfg.Progress = func(p Progress) {
				if p.Iters > 0 {
					interrupt()
				}
			}
			client, server := meet(t, cfg, short(test, forAges))
			var serving sync.WaitGroup
			serving.Go(func() { server.run(t.Context()) })
			client.run(ctx)
			serving.Wait()
			checkResult(t, cfg, client.results)
			server.fails(t, "the peer hung up")
			if !errors.Is(client.err, context.Canceled) {
				t.Errorf("the client ended with %v", client.err)
			}
		})
	}
}

func TestEveryLatencyTestKeepsItsGaps(t *testing.T) {
	const rounds, gap = 3, 10 * time.Millisecond
	for _, test := range []Test{SendLat, WriteLat, ReadLat, AtomicLat} {
		cfg := short(test, func(c *Config) { c.Iters, c.Gap = rounds, gap })
		if client, _ := succeed(t, cfg, cfg); client.results[0].Rate > 1/gap.Seconds() {
			t.Errorf("%s made %v rounds a second", test, client.results[0].Rate)
		}
	}
}

func TestAPauseIsNoStall(t *testing.T) {
	dev := newEnd(t).dev
	for _, cfg := range []Config{
		short(ReadLat, func(c *Config) { c.Gap = time.Minute }),
		short(WriteBW, func(c *Config) { c.Limit = RateLimit{Rate: 1, Messages: true, Burst: 60} }),
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := (&Side{Config: cfg, dev: dev, timeout: time.Second}).watch(t.Context())
			defer cancel()
			began := time.Now()
			if <-ctx.Done(); time.Since(began) <= time.Minute {
				t.Errorf("%s gave up after %v", cfg.Test, time.Since(began))
			}
		})
	}
}

func TestInterruptEndsAGap(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	cfg := short(ReadLat, func(c *Config) { c.Gap, c.Progress = time.Hour, func(Progress) { interrupt() } })
	client, _ := meet(t, cfg, short(ReadLat))
	if client.run(ctx); !errors.Is(client.err, context.Canceled) {
		t.Errorf("the client ended with %v", client.err)
	}
}

// stockHello is what ib_write_bw sends ahead of its keys, and stockKeys its keys.
const (
	stockHello = "6.06\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00" + "\x00\x00\x10\x00" + "\x00\x00\x00\x40" + "5\x00"
	stockKeys  = "0000:0080:000011:a1b2c3:00000212:00007f0102030000:00:00:00:00:00:00:00:00:00:00:ff:ff:7f:00:00:01:00000000:\x00"
)

func TestKeysText(t *testing.T) {
	k, err := parseKeysText([]byte(stockKeys))
	if err != nil || k.Outstanding != 128 || k.QPN != 0x11 || k.PSN != 0xa1b2c3 || k.RKey != 0x212 || k.Addr != 0x7f0102030000 ||
		k.GID.Addr().String() != "127.0.0.1" || string(k.text()) != stockKeys || len(stockKeys) != keysTextSize {
		t.Errorf("keys %+v, error %v, and back %q", k, err, k.text())
	}
	if b := encode(k); len(b) != 56 || b[11] != 0x11 || b[26] != 0x7f || b[47] != 1 || decode[keys](b) != k {
		t.Errorf("the binary form is %x", b)
	}
}

func TestServerMeetsJunk(t *testing.T) {
	for sent, cause := range map[string]string{
		"":                                    "the peer hung up",
		"GET / HTTP/1.1\r\n":                  `not perftest 4.5 or later: it began with "GET /`,
		"5.60" + stockHello[4:]:               "not perftest 4.5",
		stockHello[:16] + "\xff\xff\xff\xff":  "pages of 4294967295 bytes",
		stockHello[:24] + "0\x00":             "where its MTU belongs",
		stockHello + strings.Repeat("x", 108): "where its keys belong",
		stockHello + stockKeys[:50]:           "the peer hung up",
		stockHello + strings.Replace(stockKeys, "ff:ff:7f:00:00:01", "00:00:00:00:00:00", 1): "no usable GID",
		stockHello + strings.Replace(stockKeys, "ff:ff:7f", "00:00:00", 1):                   "choose one family",
	} {
		server := newEnd(t)
		port, wait := server.accept(t, short(WriteBW))
		conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
		if err != nil {
			t.Fatal(err)
		}
		_, _ = io.WriteString(conn, sent)
		_ = conn.(*net.TCPConn).CloseWrite()
		wait()
		server.fails(t, cause)
		conn.Close()
	}
}

func TestLatencies(t *testing.T) {
	var l Latencies
	var all []time.Duration
	for d := time.Duration(1); d < 10*time.Minute; d += d/97 + 1 {
		l.add(d)
		all = append(all, d)
	}
	for _, p := range []float64{1, 25, 50, 99, 99.9, 100} {
		want := all[int(math.Ceil(p*float64(len(all))/100))-1]
		if got := l.Percentile(p); (got - want).Abs() > want/2000 {
			t.Errorf("percentile %v is %v, want %v", p, got, want)
		}
	}
	l = Latencies{}
	l.add(time.Hour)
	l.add(3 * time.Hour)
	if l.Min != time.Hour || l.Max != 3*time.Hour || l.Mean() != 2*time.Hour || l.Deviation().Round(time.Second) != time.Hour {
		t.Errorf("from %v to %v, mean %v, deviation %v", l.Min, l.Max, l.Mean(), l.Deviation())
	}
}
