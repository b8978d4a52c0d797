package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/internal/tool/handshake"
	"github.com/goroce/roce/internal/tool/perftest"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

func newPerfCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "perf",
		Short: "Measure bandwidth and latency, as either end of a perftest tool",
		Long: `Run one end of a perftest benchmark. Without SERVER, wait for one client.
The other end is this command or the stock ib_TEST, with the same options.`,
		Example: `  roce perf write_bw &
  roce perf write_bw 127.0.0.1`,
		FParseErrWhitelist: cobra.FParseErrWhitelist{UnknownFlags: true}, // blame the test, not its flags
		RunE: func(_ *cobra.Command, args []string) error {
			tests := strings.Trim(fmt.Sprint(perftest.Tests), "[]")
			if len(args) == 0 {
				return fmt.Errorf("name a test: %s", tests)
			}
			return fmt.Errorf("no test is called %q: choose from %s", args[0], tests)
		},
	}
	for _, test := range perftest.Tests {
		cmd.AddCommand(newPerfTestCommand(test))
	}
	return cmd
}

type perfCommand struct {
	device     deviceFlags
	cfg        perftest.Config
	port       uint16
	seconds    float64
	connection string
	atomic     string
	json       bool
}

func newPerfTestCommand(test perftest.Test) *cobra.Command {
	p := perfCommand{cfg: perftest.Defaults(test), atomic: "FETCH_AND_ADD"}
	cmd := &cobra.Command{
		Use:                   string(test) + " [-p TCPPORT] [-s SIZE] [-m MTU] [-n ITERS | -D SECONDS] [--json] [SERVER]",
		Aliases:               []string{"ib_" + string(test)},
		Short:                 "Be either end of ib_" + string(test),
		Args:                  cobra.MaximumNArgs(1),
		ValidArgsFunction:     cobra.NoFileCompletions,
		DisableFlagsInUseLine: true,
		RunE:                  p.run,
	}
	cmd.SetFlagErrorFunc(refuseByName)
	p.register(cmd)
	p.device.register(cmd)
	return cmd
}

// register adds the flags, under perftest's short and long names.
func (p *perfCommand) register(cmd *cobra.Command) {
	flags, c := cmd.Flags(), &p.cfg
	flags.Uint16VarP(&p.port, "port", "p", handshake.DefaultPort, "the server's `TCPPORT`, or with -R its service port")
	flags.VarP((*byteCount)(&c.Size), "size", "s", "`SIZE` of a message in bytes, or with K or M")
	flags.BoolVarP(&c.AllSizes, "all", "a", false, "run every power of two from 2 bytes to 8 MiB")
	flags.IntVarP(&c.Iters, "iters", "n", c.Iters, "messages for each queue pair, `ITERS`")
	flags.Float64VarP(&p.seconds, "duration", "D", 0, "run for this many `SECONDS` instead")
	flags.BoolVarP(&c.Bidirectional, "bidirectional", "b", false, "send both ways, and report the sum (bandwidth tests)")
	flags.IntVarP(&c.QueuePairs, "qp", "q", c.QueuePairs, "`NUMBER` of queue pairs (bandwidth tests)")
	flags.IntVarP(&c.Depth, "tx-depth", "t", c.Depth, "`DEPTH` of each send queue")
	flags.IntVarP(&c.Outstanding, "outs", "o", 0, "`NUMBER` of outstanding READs or atomics (default 128)")
	flags.IntVarP(&c.MTU, "mtu", "m", 0, "path `MTU` (default: the largest that both links allow)")
	flags.StringVarP(&p.connection, "connection", "c", "RC", "`TYPE` of queue pair: RC, UC or UD")
	flags.BoolVarP(&c.CM, "rdma_cm", "R", false, "connect through the RDMA connection manager, with no TCP")
	flags.BoolVar(&c.Gbits, "report_gbits", false, "report Gbit/s instead of MiB/s")
	flags.BoolVar(&p.json, "json", false, "print one JSON object for each size")
	flags.BoolVar(&c.Verify, "verify", false, "check every message (needs roce perf at both ends)")
	if c.Test.Atomic() {
		flags.StringVarP(&p.atomic, "atomic_type", "A", p.atomic, "`OPERATION`: FETCH_AND_ADD or CMP_AND_SWAP")
	}
	const ignored = "ignored, so that perftest's command lines work"
	flags.BoolP("CPU-freq", "F", false, ignored)
	flags.StringP("ib-dev", "d", "", ignored)
	flags.StringP("gid-index", "x", "", ignored)
	flags.StringP("ib-port", "i", "", ignored)
}

// refuseByName words the error for one of perftest's many other flags.
func refuseByName(cmd *cobra.Command, err error) error {
	var unknown interface {
		GetSpecifiedName() string
		GetSpecifiedShortnames() string
	}
	if errors.As(err, &unknown) && strings.HasPrefix(err.Error(), "unknown") {
		dashes := "--"
		if unknown.GetSpecifiedShortnames() != "" {
			dashes = "-"
		}
		err = fmt.Errorf("%s%s is not supported", dashes, unknown.GetSpecifiedName())
	}
	return cmd.Root().FlagErrorFunc()(cmd, err)
}

// A byteCount is a size that may end in K or M, as perftest's may.
type byteCount int

func (b *byteCount) String() string { return fmt.Sprint(int(*b)) }
func (b *byteCount) Type() string   { return "size" }

func (b *byteCount) Set(text string) error {
	shift := 0
	if digits, ok := strings.CutSuffix(text, "K"); ok {
		text, shift = digits, 10
	} else if digits, ok := strings.CutSuffix(text, "M"); ok {
		text, shift = digits, 20
	}
	n, err := strconv.ParseInt(text, 0, strconv.IntSize-shift)
	if err != nil {
		return errors.Unwrap(err)
	}
	*b = byteCount(n << shift)
	return nil
}

// settle moves the flags that need translating into the config, and checks it.
func (p *perfCommand) settle(cmd *cobra.Command) error {
	const longest = 1e6 // seconds
	types := map[string]qp.Type{"RC": qp.RC, "UC": qp.UC, "UD": qp.UD}
	p.cfg.Type = types[strings.ToUpper(p.connection)]
	p.cfg.CompareSwap = p.atomic == "CMP_AND_SWAP"
	p.cfg.Duration = time.Duration(p.seconds * float64(time.Second))
	switch {
	case p.cfg.Type == 0:
		return fmt.Errorf("-c %s is not supported: choose RC, UC or UD", p.connection)
	case !p.cfg.CompareSwap && p.atomic != "FETCH_AND_ADD":
		return fmt.Errorf("-A %s is not FETCH_AND_ADD or CMP_AND_SWAP", p.atomic)
	case cmd.Flags().Changed("duration") && !(p.seconds >= 0.001 && p.seconds <= longest):
		return fmt.Errorf("-D %v is not from 0.001 to %d seconds", p.seconds, int(longest))
	}
	return p.cfg.Validate()
}

func (p *perfCommand) run(cmd *cobra.Command, args []string) error {
	if err := p.settle(cmd); err != nil {
		return err
	}
	var server string
	if len(args) > 0 {
		server = unbracket(args[0])
	}
	out := &perfPrinter{out: cmd.OutOrStdout(), status: cmd.ErrOrStderr(), json: p.json}
	if isTerminal(out.status) {
		p.cfg.Progress = out.progress
	}
	host := server
	if p.cfg.CM {
		host, _, _ = strings.Cut(server, "+") // the connection manager may be told of a UDP port
	}
	return p.device.use(cmd, host, func(dev *transport.Device) (err error) {
		var session *perftest.Session
		if server != "" {
			session, err = perftest.Dial(cmd.Context(), dev, server, p.port, p.cfg)
		} else {
			session, err = perftest.Accept(cmd.Context(), dev, p.port, p.cfg, func(port uint16) { out.waiting(port, p.cfg.CM) })
		}
		if err != nil {
			return err
		}
		out.begin(session)
		err = session.Run(cmd.Context(), out.result)
		out.end(err == nil)
		return err
	})
}
