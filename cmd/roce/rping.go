package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/spf13/cobra"
	"go.uber.org/zap/zapcore"

	"github.com/goroce/roce/cmd/internal/rping"
	"github.com/goroce/roce/transport"
)

type rpingCommand struct {
	device                  deviceFlags
	cfg                     rping.Config
	server, client, verbose bool
	persistent              bool
	addr                    string
	port                    uint16
}

func newRpingCommand() *cobra.Command {
	var r rpingCommand
	cmd := &cobra.Command{
		Use:   "rping {-s|-c} -a ADDR [-p PORT] [-C COUNT] [-S SIZE] [-V] [-v]",
		Short: "Be either end of rping, which connects through the RDMA CM",
		Long: `Connect by address, and have the server READ a text and WRITE it back.
The other end is this command or the stock rping. Without -P a server serves one client.`,
		Example: `  roce rping -s -a 127.0.0.1 &
  roce rping -c -a 127.0.0.1 -C 3 -V -v`,
		Args: cobra.NoArgs,
		RunE: r.run,
	}
	flags := cmd.Flags()
	flags.BoolVarP(&r.server, "server", "s", false, "be the server")
	flags.BoolVarP(&r.client, "client", "c", false, "be the client")
	flags.StringVarP(&r.addr, "addr", "a", "", "the server's `ADDR`: HOST, or HOST+UDPPORT if that is not 4791")
	flags.Uint16VarP(&r.port, "port", "p", rping.DefaultPort, "the server's service `PORT`")
	flags.IntVarP(&r.cfg.Count, "count", "C", 0, "the client stops after `COUNT` pings (default: on Ctrl-C)")
	flags.IntVarP(&r.cfg.Size, "size", "S", 64, "`SIZE` of the client's text in bytes")
	flags.BoolVarP(&r.cfg.Validate, "validate", "V", false, "check the data")
	flags.BoolVarP(&r.verbose, "verbose", "v", false, "print the data")
	flags.BoolVarP(&r.persistent, "persistent", "P", false, "serve any number of clients, until Ctrl-C")
	flags.StringVarP(&r.device.bind, "source", "I", "", "the same `IP` as --bind")
	flags.BoolVarP(&r.device.log, "debug", "d", false, "the same as --log")
	r.device.register(cmd)
	takeStockFlags(cmd, ignoredFlag{"own-qp", "q", false, "the tool makes its own queue pair in any case"})
	return cmd
}

func (r *rpingCommand) run(cmd *cobra.Command, _ []string) error {
	switch {
	case r.server == r.client:
		return errors.New("give either -s for the server or -c for the client")
	case r.client && r.addr == "":
		return errors.New("give the server's address with -a")
	case r.cfg.Count < 0:
		return fmt.Errorf("-C %d is negative", r.cfg.Count)
	case r.cfg.Size < 1 || r.cfg.Size > rping.MaxSize:
		return fmt.Errorf("-S %d is not from 1 to %d", r.cfg.Size, rping.MaxSize)
	case r.server:
		return r.serve(cmd)
	}
	return r.ping(cmd)
}

func (r *rpingCommand) service() string {
	return net.JoinHostPort(unbracket(r.addr), fmt.Sprint(r.port))
}

func (r *rpingCommand) serve(cmd *cobra.Command) error {
	if host, udpPort, hasUDPPort := strings.Cut(unbracket(r.addr), "+"); r.device.bind == "" {
		if host != "" {
			ips, err := resolve(cmd.Context(), host)
			if err != nil {
				return err
			}
			host = ips[0].String()
		}
		if r.device.bind, r.addr = host, ""; hasUDPPort {
			r.device.bind = net.JoinHostPort(host, udpPort)
		}
	}
	return r.device.use(cmd, "", func(dev *transport.Device) error {
		l, err := dev.Listen(r.service())
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		fmt.Fprintf(out, "waiting for a client at %v\n", l.Addr())
		if r.persistent {
			return r.serveAll(cmd, dev, l)
		}
		result, err := rping.Serve(cmd.Context(), dev, l, r.config(out, "server ping data"))
		printPings(out, result)
		return err
	})
}

// serveAll serves clients until it is interrupted. It prints each client's failure, and carries on.
func (r *rpingCommand) serveAll(cmd *cobra.Command, dev *transport.Device, l *transport.Listener) error {
	out, status := zapcore.Lock(zapcore.AddSync(cmd.OutOrStdout())), zapcore.Lock(zapcore.AddSync(cmd.ErrOrStderr()))
	err := rping.ServeAll(cmd.Context(), dev, l, r.config(out, "server ping data"), func(result rping.Result, err error) {
		if printPings(out, result); err != nil && cmd.Context().Err() == nil {
			fmt.Fprintf(status, "%s: %s\n", cmd.CommandPath(), oneLine(err))
		}
	})
	if errors.Is(err, context.Canceled) {
		return nil // Ctrl-C is the normal way to end this run
	}
	return err
}

func (r *rpingCommand) ping(cmd *cobra.Command) error {
	host, _, _ := strings.Cut(unbracket(r.addr), "+")
	if host == "" {
		return fmt.Errorf("-a %s has no host", r.addr)
	}
	return r.device.use(cmd, host, func(dev *transport.Device) error {
		out := cmd.OutOrStdout()
		result, err := rping.Ping(cmd.Context(), dev, r.service(), r.config(out, "ping data"))
		printPings(out, result)
		if r.cfg.Count == 0 && result.Pings > 0 && errors.Is(err, context.Canceled) {
			return nil // Ctrl-C is the normal way to end this run
		}
		return err
	})
}

func (r *rpingCommand) config(out io.Writer, label string) rping.Config {
	cfg := r.cfg
	if r.verbose {
		cfg.OnPing = func(text []byte) { fmt.Fprintf(out, "%s: %s\n", label, strings.Map(printable, string(text))) }
	}
	return cfg
}

// printable keeps a peer's bytes from controlling the terminal.
func printable(r rune) rune {
	if r < ' ' || r > '~' {
		return '.'
	}
	return r
}

func printPings(out io.Writer, r rping.Result) {
	if r.Pings > 0 {
		fmt.Fprintf(out, "%d pings with %v at MTU %d in %.2f seconds = %.2f usec/ping\n",
			r.Pings, r.Conn.Remote, r.Conn.MTU, r.Elapsed.Seconds(), r.Elapsed.Seconds()*1e6/float64(r.Pings))
	}
}
