package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/goroce/roce/cmd/internal/decode"
	"github.com/goroce/roce/packet"
)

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
	if r.Sealed != "" {
		return "encrypted " + r.Sealed
	}
	p := &r.Packet
	text := fmt.Sprintf("%v qp=%v psn=%v", p.Opcode, p.DestQP, p.PSN)
	switch {
	case r.Err != nil:
		text += fmt.Sprintf(" [malformed: %v]", r.Err)
	case r.CM != "":
		text += " CM " + r.CM
	case r.Hello != "":
		text += " hello " + r.Hello
	case r.Headers:
		text = p.String() + r.DescribeSelective() + r.DescribePacking()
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
	case decode.Translated:
		text += " [translated]"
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
		if r.Sealed != "" {
			object.Name = "ENCRYPTED"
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

// printCaveats prints a note for each kind of frame or packet that could not be shown in the ordinary way.
func printCaveats(out io.Writer, s *decode.Summary) {
	for _, t := range []tally{
		{s.Batches, "frames that held a GSO batch, shown as its packets"},
		{s.Unsplit, "frames that seem to hold a GSO batch, but are cut short or damaged and cannot be split"},
		{s.Truncated, "packets cut short by the snap length, so that their ICRC is unchecked"},
		{s.Headless, "datagrams left out because they end, or were cut, before the end of a BTH"},
		{s.Sealed, "encrypted frames; a capture made with --pcap shows the packets inside"},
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
