package main

import (
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/cmd/internal/pingpong"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

type pingpongCommand struct {
	device   deviceFlags
	cfg      pingpong.Config
	port     uint16
	gidIndex int
}

func newPingpongCommand() *cobra.Command {
	var p pingpongCommand
	cmd := &cobra.Command{
		Use:   "pingpong [-t rc|uc|ud|srq] [-p TCPPORT] [-s SIZE] [-m MTU] [-n ITERS] [-c] [SERVER]",
		Short: "Be either end of ibv_rc_pingpong, or of its UC, UD and SRQ siblings",
		Long: `Bounce a message between two queue pairs. Without SERVER, wait for one client.
The other end is this command or the stock ibv_TYPE_pingpong, with the same options.`,
		Example: `  roce pingpong &
  roce pingpong 127.0.0.1`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              p.run,
	}
	flags := cmd.Flags()
	flags.StringVarP((*string)(&p.cfg.Type), "type", "t", string(pingpong.RC), "the stock tool's `TYPE`: rc, uc, ud or srq")
	flags.Uint16VarP(&p.port, "port", "p", handshake.DefaultPort, "the server's `TCPPORT`")
	flags.IntVarP(&p.cfg.Size, "size", "s", 0, "`SIZE` of a message in bytes (default 4096, or 1024 for ud)")
	flags.IntVarP(&p.cfg.MTU, "mtu", "m", 1024, "path `MTU`")
	flags.IntVarP(&p.cfg.Iters, "iters", "n", 1000, "number of round trips, `ITERS`")
	flags.BoolVarP(&p.cfg.Check, "chk", "c", false, "check the data received")
	flags.IntVarP(&p.cfg.QueuePairs, "num-qp", "q", pingpong.DefaultQueuePairs, "`NUMBER` of queue pairs of an srq client")
	flags.IntVarP(&p.gidIndex, "gid-idx", "g", 1, "as on Linux, GID `INDEX` 0 is a client's link-local address; any other is ignored")
	flags.BoolVarP(&p.device.sleeps, "events", "e", false, "sleep between packets, instead of polling")
	p.device.register(cmd)
	takeStockFlags(cmd, []ignoredFlag{
		{"ib-dev", "d", true, becauseOneDevice},
		{"ib-port", "i", true, becauseOneDevice},
		{"sl", "l", true, becauseNoVLAN},
		{"rx-depth", "r", true, "only one message is under way at a time"},
		{"odp", "o", false, becauseNoPinning},
		{"iodp", "O", false, becauseNoPinning},
		{"prefetch", "P", false, becauseNoPinning},
		{"new_send", "N", false, becauseOnePost},
		{"allow-cc-unprotected", "U", false, "no device reads the memory"},
	}...)
	_ = cmd.RegisterFlagCompletionFunc("type", cobra.FixedCompletions([]string{"rc", "uc", "ud", "srq"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (p *pingpongCommand) run(cmd *cobra.Command, args []string) error {
	if !cmd.Flags().Changed("size") {
		if p.cfg.Size = 4096; p.cfg.Type == pingpong.UD {
			p.cfg.Size = 1024
		}
	}
	if err := p.cfg.Validate(); err != nil {
		return err
	}
	var server string
	if len(args) > 0 {
		server = unbracket(args[0])
	}
	p.device.linkLocalGID = p.gidIndex == 0
	return p.device.use(cmd, server, func(dev *transport.Device) error {
		if err := p.cfg.Fit(dev.Port().MTU); err != nil {
			return err
		}
		side, err := p.meet(cmd, dev, server)
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		printEndpoints(out, "local address: ", side.Local)
		printEndpoints(out, "remote address:", side.Remote)
		elapsed, err := side.Run(cmd.Context())
		if err == nil {
			p.printResult(out, elapsed)
		}
		return err
	})
}

func (p *pingpongCommand) meet(cmd *cobra.Command, dev *transport.Device, server string) (*pingpong.Side, error) {
	conn, err := meetPeer(cmd, dev, server, p.port)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if server == "" {
		return pingpong.Server(cmd.Context(), dev, conn, p.cfg)
	}
	return pingpong.Client(cmd.Context(), dev, conn, p.cfg)
}

// meetPeer connects to server over TCP or, if that is "", waits for a client.
func meetPeer(cmd *cobra.Command, dev *transport.Device, server string, port uint16) (*handshake.Conn, error) {
	if server != "" {
		return handshake.Dial(cmd.Context(), dev.Addr().Addr(), server, port)
	}
	l, err := handshake.Listen(dev.Addr().Addr(), port)
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(cmd.OutOrStdout(), "waiting for a client on TCP port %d\n", l.Port())
	return l.Accept(cmd.Context())
}

func printEndpoints(out io.Writer, label string, endpoints []qp.Endpoint) {
	for _, e := range endpoints {
		fmt.Fprintf(out, "  %s QPN %v, PSN %v, UDP %v\n", label, e.QPN, e.PSN, e.Addr)
	}
}

// printResult uses the stock tools' wording, which scripts parse.
func (p *pingpongCommand) printResult(out io.Writer, elapsed time.Duration) {
	bytes, seconds := 2*int64(p.cfg.Size)*int64(p.cfg.Iters), elapsed.Seconds()
	fmt.Fprintf(out, "%d bytes in %.2f seconds = %.2f Mbit/sec\n", bytes, seconds, float64(bytes)*8/seconds/1e6)
	fmt.Fprintf(out, "%d iters in %.2f seconds = %.2f usec/iter\n", p.cfg.Iters, seconds, seconds*1e6/float64(p.cfg.Iters))
}
