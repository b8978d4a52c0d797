package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/internal/decode"
	"github.com/goroce/roce/packet"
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

// A liveReader suits input from a running tcpdump: before it waits it shows what
// has been decoded, and Ctrl-C ends the wait.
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

func packetLines(out io.Writer) func(*decode.Record) error {
	var first time.Time
	return func(r *decode.Record) error {
		if first.IsZero() {
			first = r.Time
		}
		frame := fmt.Sprint(r.Frame)
		if r.Segment > 0 {
			frame += fmt.Sprint(".", r.Segment)
		}
		elapsed := cmp.Or(r.Time, first).Sub(first)
		_, err := fmt.Fprintf(out, "%6s %10.6f  %v > %v  %s\n", frame, elapsed.Seconds(), r.Src.Addr(), r.Dst.Addr(), describe(r))
		return err
	}
}

func describe(r *decode.Record) string {
	p := &r.Packet
	text := fmt.Sprintf("%v qp=%v psn=%v", p.Opcode, p.DestQP, p.PSN)
	switch {
	case r.Err != nil:
		text += fmt.Sprintf(" [malformed: %v]", r.Err)
	case r.CM != "":
		text += " CM " + r.CM
	case r.Headers:
		text = p.String()
	}
	if r.Resent {
		text += " [resent]"
	}
	if r.Unsplit {
		text += " [unsplit GSO batch]"
	}
	switch r.ICRC {
	case decode.Bad:
		text += " [bad ICRC]"
	case decode.Truncated:
		text += " [truncated]"
	}
	return text
}

// packetObject is a line of --json.
type packetObject struct {
	Frame      int            `json:"frame"`
	Segment    int            `json:"segment,omitempty"`
	Time       string         `json:"time,omitempty"`
	Src        netip.AddrPort `json:"src"`
	Dst        netip.AddrPort `json:"dst"`
	Opcode     packet.Opcode  `json:"opcode"`
	Name       string         `json:"name"`
	DestQP     packet.QPN     `json:"dest_qp"`
	PSN        packet.PSN     `json:"psn"`
	PayloadLen int            `json:"payload_len"`
	ICRC       decode.Verdict `json:"icrc"`
	Resent     bool           `json:"resent,omitempty"`
	Unsplit    bool           `json:"unsplit,omitempty"`
	Info       string         `json:"info"`
}

func packetObjects(out io.Writer) func(*decode.Record) error {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	return func(r *decode.Record) error {
		p := &r.Packet
		object := packetObject{
			Frame: r.Frame, Segment: r.Segment, Src: r.Src, Dst: r.Dst,
			Opcode: p.Opcode, Name: p.Opcode.String(), DestQP: p.DestQP, PSN: p.PSN, PayloadLen: len(p.Payload),
			ICRC: r.ICRC, Resent: r.Resent, Unsplit: r.Unsplit, Info: describe(r),
		}
		if !r.Time.IsZero() {
			object.Time = r.Time.UTC().Format(time.RFC3339Nano)
		}
		return encoder.Encode(object)
	}
}

func printSummary(out io.Writer, s *decode.Summary) {
	if len(s.Flows) > 0 {
		table := newTable(out)
		fmt.Fprintf(table, "\nFROM\tTO\tQP\tTYPE\tPACKETS\tMESSAGES\tBYTES\tRESENT\tBAD ICRC\tNAKS\n")
		for _, f := range s.Flows {
			fmt.Fprintf(table, "%v\t%v\t%v\t%v\t%d\t%d\t%d\t%d\t%d\t%s\n",
				f.Src, f.Dst, f.QP, f.Transport, f.Packets, f.Messages, f.Bytes, f.Resent, f.BadICRC, describeNAKs(f.NAKs))
		}
		fmt.Fprintf(table, "\n")
		table.Flush()
	}
	fmt.Fprintf(out, "%d RoCE packets in %d frames\n", s.Packets, s.Frames)
}

func newTable(out io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(out, 0, 0, 2, ' ', 0) }

// A tally is a count of something that is worth a mention unless it is zero.
type tally struct {
	n    int
	what string
}

func describeNAKs(n decode.NAKs) string {
	var kinds []string
	for _, t := range []tally{
		{n.RNR, "RNR"}, {n.Sequence, "sequence"}, {n.InvalidRequest, "invalid request"},
		{n.RemoteAccess, "remote access"}, {n.RemoteOperation, "remote operation"}, {n.Other, "other"},
	} {
		if t.n > 0 {
			kinds = append(kinds, fmt.Sprint(t.n, " ", t.what))
		}
	}
	return cmp.Or(strings.Join(kinds, ", "), "0")
}

// printCaveats tells of all that the packets' lines leave out.
func printCaveats(out io.Writer, s *decode.Summary) {
	for _, t := range []tally{
		{s.Batches, "frames that held a GSO batch, shown as its packets"},
		{s.Unsplit, "frames that seem to hold a GSO batch, but are cut short or damaged and cannot be split"},
		{s.Truncated, "packets cut short by the snap length, so that their ICRC is unchecked"},
		{s.Headless, "datagrams left out because they end, or were cut, before the end of a BTH"},
		{s.Malformed, "malformed packets"},
		{s.Untracked, "packets left out of the summary because it has too many QPs"},
		{s.UnknownLink, "frames left out because their link type is not supported"},
	} {
		if t.n > 0 {
			fmt.Fprintf(out, "note: %s: %d\n", t.what, t.n)
		}
	}
	if s.OtherPort != 0 {
		fmt.Fprintf(out, "note: UDP port %d carries RoCE too; add --port %[1]d\n", s.OtherPort)
	}
}
