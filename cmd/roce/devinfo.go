package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/exec"
	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

// deviceReport is the output of devinfo.
type deviceReport struct {
	Addr     string         `json:"addr"`
	GIDs     []gidReport    `json:"gids"`
	Port     portReport     `json:"port"`
	Limits   limitsReport   `json:"limits"`
	Buffers  buffersReport  `json:"socket_buffers"`
	Offloads offloadsReport `json:"offloads"`
	Exec     execReport     `json:"exec"`
	Advice   []string       `json:"advice"`
}

type gidReport struct {
	Index     int     `json:"index"`
	GID       gid.GID `json:"gid"`
	Type      string  `json:"type"`
	Interface string  `json:"interface"`
	VLAN      uint16  `json:"vlan"`
	MAC       string  `json:"mac"`
}

type portReport struct {
	State        string `json:"state"`
	MTU          int    `json:"mtu"`
	SubnetPrefix string `json:"subnet_prefix"`
}

// limitsReport is [transport.Limits], with names for JSON.
type limitsReport struct {
	QPs                int `json:"qps"` //nolint:revive // the plural of QP
	Regions            int `json:"regions"`
	QueueDepth         int `json:"queue_depth"`
	CQSize             int `json:"cq_size"`
	SGEs               int `json:"sges"`
	Inline             int `json:"inline"`
	ReadDepth          int `json:"read_depth"`
	PendingConnections int `json:"pending_connections"`
	ReceiveMemory      int `json:"receive_memory"`
	UnreadMemory       int `json:"unread_memory"`
}

type buffersReport struct {
	Receive int `json:"receive"`
	Send    int `json:"send"`
	Window  int `json:"window"`
}

type offloadsReport struct {
	GSO     bool `json:"gso"`
	GRO     bool `json:"gro"`
	Batched bool `json:"batched"`
}

type execReport struct {
	Works bool   `json:"works"`
	Why   string `json:"why_not"` // the reason, and how to mend it
}

func newDevinfoCommand() *cobra.Command {
	var device deviceFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "devinfo [--json]",
		Short: "Show what a device gets on this host, with advice",
		Long: `Open a device and show its GID table, port, limits, socket buffers and offloads,
with advice where one falls short. It sends nothing.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, err := inspect(device.config(cmd))
			if err != nil {
				return err
			}
			if asJSON {
				encoder := json.NewEncoder(cmd.OutOrStdout())
				encoder.SetIndent("", "  ")
				return encoder.Encode(report)
			}
			return report.print(cmd.OutOrStdout())
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	device.registerSocket(cmd)
	cmd.Flag("bind").Usage = "local `IP[:UDPPORT]` (default: every address)"
	return cmd
}

func inspect(cfg transport.Config) (*deviceReport, error) {
	dev, displaced, err := openPreferringStandardPort(cfg)
	if err != nil {
		return nil, err
	}
	info, port := dev.Info(), dev.Port()
	r := &deviceReport{
		Addr:     dev.Addr().String(),
		GIDs:     []gidReport{},
		Port:     portReport{port.State.String(), port.MTU, fmt.Sprintf("0x%016x", port.SubnetPrefix)},
		Limits:   limitsReport(info.Limits),
		Buffers:  buffersReport{info.ReceiveBuffer, info.SendBuffer, info.Window},
		Offloads: offloadsReport{info.GSO, info.GRO, info.Batched},
		Advice:   advise(info, cfg.SocketBuffer),
	}
	r.Exec.Works = true
	if err := exec.Check(); err != nil {
		r.Exec = execReport{Why: err.Error()}
	}
	for index, e := range dev.GIDs() {
		name := fmt.Sprint(e.Interface)
		if in, err := net.InterfaceByIndex(e.Interface); err == nil {
			name = in.Name
		}
		r.GIDs = append(r.GIDs, gidReport{index, e.GID, e.Type.String(), name, e.VLAN, net.HardwareAddr(e.MAC[:]).String()})
	}
	if displaced {
		r.Advice = append(r.Advice, fmt.Sprintf(
			"UDP port %d is taken, perhaps by the rdma_rxe module. Go peers can use any port, but rxe and NICs send only to that one.", packet.Port))
	}
	if port.State != gid.PortActive {
		r.Advice = append(r.Advice, "The device has no address: bring an interface up.")
	} else if port.MTU < 4096 {
		r.Advice = append(r.Advice, fmt.Sprintf("The path MTU is %d. A link MTU of 4200 or more, on every hop, allows 4096.", port.MTU))
	}
	return r, dev.Close()
}

// advise returns advice on how to get what a device lacks. The argument asked is the value of
// --socket-buffer.
func advise(info transport.Info, asked int) []string {
	const defaultBuffer = 4 << 20
	advice := []string{}
	if asked = cmp.Or(asked, defaultBuffer); min(info.ReceiveBuffer, info.SendBuffer) < asked {
		cure := "raise the system's limit"
		if runtime.GOOS == "linux" {
			cure = fmt.Sprintf("sysctl -w net.core.rmem_max=%d net.core.wmem_max=%[1]d", asked)
		}
		advice = append(advice, fmt.Sprintf("The socket buffers are under the %s asked for, which limits bandwidth: %s", byteSize(asked), cure))
	}
	switch {
	case runtime.GOOS != "linux":
		advice = append(advice, "Only on Linux can a device use offloads, and talk to rxe and NICs over IPv4.")
	case !info.GSO || !info.GRO:
		advice = append(advice, "UDP GSO and GRO multiply bandwidth. They need Linux 5.0 or later, and some sandboxes lack them.")
	}
	return advice
}

func (r *deviceReport) print(out io.Writer) error {
	onOff := map[bool]string{true: "on", false: "off"}
	table, l := newTable(out), r.Limits
	fmt.Fprintf(table, "address\t%s\n", r.Addr)
	fmt.Fprintf(table, "port\t%s, path MTU up to %d, subnet prefix %s\n", r.Port.State, r.Port.MTU, r.Port.SubnetPrefix)
	fmt.Fprintf(table, "socket buffers\t%s to receive, %s to send\n", byteSize(r.Buffers.Receive), byteSize(r.Buffers.Send))
	fmt.Fprintf(table, "window\t%s in flight to a peer\n", byteSize(r.Buffers.Window))
	fmt.Fprintf(table, "offloads\tGSO %s, GRO %s, batched calls %s\n", onOff[r.Offloads.GSO], onOff[r.Offloads.GRO], onOff[r.Offloads.Batched])
	fmt.Fprintf(table, "limits\t%d QPs, %d regions, %d pending connections\n", l.QPs, l.Regions, l.PendingConnections)
	fmt.Fprintf(table, "\t%d requests in a queue, %d completions in a CQ\n", l.QueueDepth, l.CQSize)
	fmt.Fprintf(table, "\t%d SGEs, %s inline, READ depth %d\n", l.SGEs, byteSize(l.Inline), l.ReadDepth)
	fmt.Fprintf(table, "\t%s of receive memory, %s of unread data\n", byteSize(l.ReceiveMemory), byteSize(l.UnreadMemory))
	fmt.Fprintf(table, "roce exec\t%s\n", map[bool]string{true: "works here", false: "cannot work here: " + r.Exec.Why}[r.Exec.Works])
	fmt.Fprintf(table, "\nINDEX\tGID\tTYPE\tINTERFACE\tVLAN\tMAC\n")
	for _, g := range r.GIDs {
		fmt.Fprintf(table, "%d\t%v\t%s\t%s\t%d\t%s\n", g.Index, g.GID, g.Type, g.Interface, g.VLAN, g.MAC)
	}
	for _, advice := range r.Advice {
		fmt.Fprintf(table, "\nadvice: %s\n", advice)
	}
	return table.Flush()
}
