package main

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/perftest"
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
		// For an unknown test, the error should be about its name and not about its flags.
		FParseErrWhitelist: cobra.FParseErrWhitelist{UnknownFlags: true},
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
	perfFlags
	device deviceFlags
	output perfOutput
	cfg    perftest.Config
	port   uint16
}

func newPerfTestCommand(test perftest.Test) *cobra.Command {
	p := perfCommand{cfg: perftest.Defaults(test), perfFlags: perfFlags{atomic: "FETCH_AND_ADD"}}
	cmd := &cobra.Command{
		Use:                   string(test) + " [-p TCPPORT] [-s SIZE] [-m MTU] [-n ITERS | -D SECONDS] [--json] [SERVER]",
		Aliases:               []string{"ib_" + string(test)},
		Short:                 "Be either end of ib_" + string(test),
		Args:                  cobra.MaximumNArgs(1),
		ValidArgsFunction:     cobra.NoFileCompletions,
		DisableFlagsInUseLine: true,
		RunE:                  p.run,
	}
	p.register(cmd)
	return cmd
}

func (p *perfCommand) run(cmd *cobra.Command, args []string) (err error) {
	if p.version {
		fmt.Fprintln(cmd.OutOrStdout(), "roce version", version())
		return nil
	}
	if err := p.settle(cmd.Flags()); err != nil {
		return err
	}
	var server string
	if len(args) > 0 {
		if server = unbracket(args[0]); p.ipv6Addr {
			if server, err = resolveIPv6(cmd.Context(), server); err != nil {
				return err
			}
		}
	}
	overCM := p.cfg.CM || p.cfg.CMRecords
	out := &perfPrinter{out: cmd.OutOrStdout(), status: cmd.ErrOrStderr(), perfOutput: p.output}
	if isTerminal(out.status) {
		p.cfg.Progress = out.progress
	}
	host := server
	if overCM {
		host, _, _ = strings.Cut(server, "+") // with -R or -z, the server may be HOST+UDPPORT
	}
	return p.device.use(cmd, host, func(dev *transport.Device) (err error) {
		var side *perftest.Side
		if server != "" {
			side, err = perftest.Dial(cmd.Context(), dev, server, p.port, p.cfg)
		} else {
			side, err = perftest.Accept(cmd.Context(), dev, p.port, p.cfg, func(port uint16) { out.waiting(port, overCM) })
		}
		if err != nil {
			return err
		}
		out.begin(side)
		err = side.Run(cmd.Context(), out.result)
		if err = cmp.Or(err, out.end(err == nil)); err == nil {
			select {
			case <-time.After(time.Duration(p.linger)):
			case <-cmd.Context().Done():
			}
		}
		return err
	})
}
