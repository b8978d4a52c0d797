package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/decode"
)

func newDecodeCommand() *cobra.Command {
	var asJSON bool
	var ports []uint
	cmd := &cobra.Command{
		Use:   "decode [--json] [--port N] FILE|-",
		Short: "Print the RoCE packets of a capture, and a summary per QP",
		Long: `Print a line for each RoCE packet of a pcap or pcapng capture, which may be
gzipped, and then a summary per queue pair. Every ICRC is checked.`,
		Example: `  roce decode trace.pcapng
  tcpdump -U -w - -i any udp port 4791 | roce decode -`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one capture file, or - for standard input")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error { return runDecode(cmd, args[0], ports, asJSON) },
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print only one JSON object per packet")
	cmd.Flags().UintSliceVar(&ports, "port", nil, "read UDP port `N` as RoCE, besides 4791 (may be repeated)")
	cmd.Flag("port").DefValue = ""
	return cmd
}

func runDecode(cmd *cobra.Command, name string, portFlags []uint, asJSON bool) error {
	var ports []uint16
	for _, port := range portFlags {
		if port == 0 || port > math.MaxUint16 {
			return fmt.Errorf("--port %d is not from 1 to 65535", port)
		}
		ports = append(ports, uint16(port))
	}
	in := cmd.InOrStdin()
	if name == "-" {
		name = "standard input"
	} else {
		file, err := os.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	}

	out := bufio.NewWriter(cmd.OutOrStdout())
	each := packetLines(out)
	if asJSON {
		each = packetObjects(out)
	}
	summary, err := decode.Read(liveReader{cmd.Context(), in, out}, ports, each)
	switch {
	case asJSON:
		printCaveats(cmd.ErrOrStderr(), summary)
	case err == nil || summary.Frames > 0:
		printSummary(out, summary)
		printCaveats(out, summary)
	}
	if err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return cmp.Or(out.Flush(), err)
}

// A liveReader suits input from a running tcpdump. It flushes the output before each read, so that packets
// appear as they come, and it abandons a blocked read on Ctrl-C.
type liveReader struct {
	ctx context.Context
	in  io.Reader
	out *bufio.Writer
}

func (r liveReader) Read(p []byte) (int, error) {
	if err := cmp.Or(r.ctx.Err(), r.out.Flush()); err != nil {
		return 0, err
	}
	var n int
	done := make(chan error, 1)
	buf := make([]byte, len(p)) // an abandoned read must not keep p
	go func() {
		var err error
		n, err = r.in.Read(buf)
		done <- err
	}()
	select {
	case err := <-done:
		return copy(p, buf[:n]), err
	case <-r.ctx.Done():
		return 0, r.ctx.Err()
	}
}
