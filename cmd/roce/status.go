package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/exec/control"
	"github.com/goroce/roce/cmd/internal/exec/status"
)

func newStatusCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "List the devices, queue pairs, regions and counters of a job of roce exec",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			devices, err := ask(control.Request{})
			switch {
			case err != nil:
				return err
			case asJSON:
				return writeDevices(cmd.OutOrStdout(), devices)
			}
			for _, d := range devices {
				printDevice(cmd.OutOrStdout(), &d)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

type jobStatus struct {
	Devices []status.Device `json:"devices"`
}

func writeDevices(w io.Writer, devices []status.Device) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(jobStatus{devices})
}

func printDevice(w io.Writer, d *status.Device) {
	fmt.Fprintf(w, "%s addr %v host %d state %s\n", d.Name, d.Addr, d.Host, d.State)
	for _, q := range d.QueuePairs {
		peer := ""
		if q.Peer.IsValid() {
			peer = fmt.Sprintf(" peer %v peer_qpn %v", q.Peer, q.PeerQPN)
		}
		fmt.Fprintf(w, "  qp %v type %s state %s%s sent %d received %d pid %d %q\n", q.QPN, q.Type, q.State, peer, q.PacketsSent, q.PacketsReceived, q.PID, q.Program)
	}
	for _, r := range d.Regions {
		fmt.Fprintf(w, "  mr key %#x addr %#x length %d access %s pid %d %q\n", r.Key, r.Addr, r.Length, r.Access, r.PID, r.Program)
	}
	for _, name := range slices.Sorted(maps.Keys(d.Counters)) {
		if n := d.Counters[name]; n > 0 {
			fmt.Fprintf(w, "  %s %d\n", name, n)
		}
	}
}

func printTotals(w io.Writer, devices []status.Device) {
	table := newTable(w)
	defer table.Flush()
	fmt.Fprintln(table, "device\taddress\tQPs\tregions\tposted\tfailed\tpackets sent\tbytes sent\tpackets received\tresent\tlost to faults")
	for _, d := range devices {
		fmt.Fprint(table, d.Name, "\t", d.Addr)
		for _, name := range []status.Counter{
			status.QueuePairsCreated, status.RegionsRegistered, status.RequestsPosted, status.RequestsFailed,
			status.SentPackets, status.SentBytes, status.ReceivedPackets, status.ResentPackets, status.LostToFaults,
		} {
			fmt.Fprint(table, "\t", d.Counters[name])
		}
		fmt.Fprintln(table)
	}
}

// A summaryFile is created before the job, so that a wrong path does not waste a run. Its File is nil if none is wanted.
type summaryFile struct{ *os.File }

func createSummary(name string) (s summaryFile, err error) {
	if name != "" {
		s.File, err = os.Create(name)
	}
	return s, err
}

func (s summaryFile) finish(devices []status.Device) error {
	if s.File == nil {
		return nil
	}
	return errors.Join(writeDevices(s, append([]status.Device{}, devices...)), s.Close())
}
