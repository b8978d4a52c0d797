// Package status describes the devices of a job at one moment. Sysfs, RDMA netlink, "roce status" and a job's
// summary all show these values. The JSON names are promised to users.
package status

import (
	"fmt"
	"net/netip"

	"github.com/goroce/roce/packet"
)

// A Device is an RDMA device with one port.
type Device struct {
	Name     string     `json:"name"`
	Addr     netip.Addr `json:"addr"`
	Host     int        `json:"host"` // 0 for the outermost roce exec
	State    State      `json:"state"`
	Counters Counters   `json:"counters"`
	Resources

	Index          int     `json:"-"` // the number in its name
	GUID           [8]byte `json:"-"`
	Capabilities   uint64  `json:"-"`
	Interface      string  `json:"-"`
	InterfaceIndex int     `json:"-"`
}

// The numbers of the device files, as Linux would give them.
const (
	VerbsMajor, firstVerbsMinor = 231, 192
	CMMajor                     = 10
	CMMinor                     = 58
)

// The versions of the device files' commands.
const (
	VerbsABI = 2
	CMABI    = 4
)

// VerbsName returns the name of the device's file in /dev/infiniband.
func (d *Device) VerbsName() string { return fmt.Sprint("uverbs", d.Index) }

// VerbsMinor returns that file's minor number.
func (d *Device) VerbsMinor() uint32 { return uint32(firstVerbsMinor + d.Index) }

// A State says whether a device can carry traffic.
type State string

// The states.
const (
	Active  State = "ACTIVE"
	Down    State = "DOWN"
	Removed State = "REMOVED"
)

// Numbers returns libibverbs' numbers for the port's logical and physical states, as rxe has them.
func (s State) Numbers() (logical, physical uint8) {
	const down, active, disabled, linkUp = 1, 4, 3, 5
	if s == Active {
		return active, linkUp
	}
	return down, disabled
}

// Resources are the objects that programs have on a device, each kind in the order in which they were made.
type Resources struct {
	QueuePairs []QP     `json:"qps,omitempty"`
	Regions    []Region `json:"regions,omitempty"`

	Contexts []Object `json:"-"`
	PDs      []Object `json:"-"`
	CQs      []CQ     `json:"-"`
	SRQs     []Object `json:"-"`
	IDs      []ID     `json:"-"`
}

// An Object is what all resources have.
type Object struct {
	PID     int    `json:"pid"`
	Program string `json:"program"` // as the process names itself, so any bytes

	Number, Context, PD uint32 `json:"-"` // handles
	Users               int    `json:"-"`
}

// A QP is a queue pair.
type QP struct {
	Object
	QPN     packet.QPN `json:"qpn"`
	Type    string     `json:"type"`
	State   string     `json:"state"`
	Peer    netip.Addr `json:"peer,omitzero"`
	PeerQPN packet.QPN `json:"peer_qpn,omitzero"`

	PacketsSent     uint64 `json:"packets_sent"`
	PacketsReceived uint64 `json:"packets_received"`

	TypeNumber, StateNumber uint8      `json:"-"` // libibverbs'
	SendPSN, RecvPSN        packet.PSN `json:"-"`
}

// A Region is registered memory.
type Region struct {
	Object
	Key    uint32 `json:"key"` // local and remote
	Addr   uint64 `json:"addr"`
	Length uint64 `json:"length"`
	Access string `json:"access"`
}

// A CQ is a completion queue.
type CQ struct {
	Object
	Entries uint32
}

// An ID is rdma_cm's counterpart of a socket.
type ID struct {
	Object
	Space    uint16
	State    uint8 // Linux's number
	Src, Dst netip.AddrPort
}
