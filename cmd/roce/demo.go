package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/demo"
	"github.com/goroce/roce/transport"
)

func newDemoCommand() *cobra.Command {
	var device deviceFlags
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run and verify each RDMA operation between two devices on this host",
		Long: `Open two devices on free UDP ports, run each operation between them, verify
the bytes, and print how fast it went. With --pcap the run is much shorter.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if device.bind = cmp.Or(device.bind, "127.0.0.1"); !hasPort(device.bind) {
				device.bind = onFreePort(device.bind)
			}
			return device.use(cmd, "", func(a *transport.Device) error { return runDemo(cmd, &device, a) })
		},
	}
	device.register(cmd)
	cmd.Flag("bind").Usage = "the `IP[:UDPPORT]` of device A, whose IP address B shares (default 127.0.0.1:0)"
	return cmd
}

func runDemo(cmd *cobra.Command, device *deviceFlags, a *transport.Device) (err error) {
	if a.Addr().Addr().IsUnspecified() {
		return errors.New("--bind must name one IP address")
	}
	cfg := device.config(cmd) // B needs no capture, since A's shows the same packets
	cfg.Addr = onFreePort(a.Addr().Addr().String())
	b, err := transport.Open(cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.Close()) }()
	d, err := demo.New(a, b, device.pcap != "")
	if err != nil {
		return err
	}

	out := cmd.OutOrStdout()
	fmt.Fprintf(out, "RoCEv2 between two devices in this process, over UDP, at path MTU %d\n\n", min(d.A.MTU, d.B.MTU))
	fmt.Fprintf(out, "  A  %v  QP %v  makes the requests\n  B  %v  QP %v  owns the memory\n\n", d.A.Addr, d.A.QPN, d.B.Addr, d.B.QPN)
	fmt.Fprintf(out, demoRow, "", "OPERATION", "COUNT", "SIZE", "SPEED", "VERIFIED")
	if err := d.Run(cmd.Context(), func(r demo.Result) { printDemoResult(out, r) }); err != nil {
		return err
	}
	sa, sb := a.Stats(), b.Stats()
	fmt.Fprintf(out, "\nAll operations passed: %d packets, %d resent.\n", sa.PacketsSent+sb.PacketsSent, sa.Retransmitted+sb.Retransmitted)
	if len(advise(a.Info(), device.socketBuffer)) > 0 {
		fmt.Fprintln(out, `This host can go faster; "roce devinfo" says how.`)
	}
	return nil
}

const demoRow = "  %-2s  %-23s  %5v  %6s  %-13s  %s\n"

func printDemoResult(out io.Writer, r demo.Result) {
	speed := fmt.Sprintf("%5.1f µs each", r.Elapsed.Seconds()*1e6/float64(r.Count))
	if r.Bulk {
		speed = fmt.Sprintf("%5.1f Gbit/s", float64(r.Count)*float64(r.Size)*8/r.Elapsed.Seconds()/1e9)
	}
	fmt.Fprintf(out, demoRow, "ok", r.Name, r.Count, byteSize(r.Size), speed, r.Checked)
}
