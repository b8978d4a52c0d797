//go:build linux && (amd64 || arm64)

package uverbs

import (
	"crypto/sha256"
	"errors"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/checker"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/loopback"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// Port is the number of the device's only port.
const Port = 1

// These limits apply to all programs on a device together. Each ring takes one of the 65,530 memory mappings that Linux
// allows this process by default.
const (
	maxQueuePairs, maxCQs, maxSRQs = 1 << 14, 1 << 14, 1 << 12
	maxPDs, maxAHs                 = 1 << 16, 1 << 16
	maxRingBytes                   = 8 << 30

	maxInline = 512 // as rxe's

	vectors        = 4 // completion vectors (a NIC's interrupts), which are all alike here
	maxAttachments = 1 << 10
)

// A Config is what a Device is made from.
type Config struct {
	Name string

	// Transport is bound to one address. The device consumes its Events, so nothing else may read that channel.
	Transport *transport.Device
	Engine    *engine.Engine
	Loop      *loopback.Loop // of its packets to itself

	Calls   *faults.Calls
	Checker *checker.Checker // or nil
}

// A Device is a uverbs device. It is safe for concurrent use.
type Device struct {
	Config
	log *zap.Logger

	pds, ahs, cqs, qps, srqs, attachments, ringBytes quota

	counters      counters
	down, removed atomic.Bool
	downs         atomic.Uint64

	mu       sync.Mutex
	contexts map[*context]struct{}
}

// New returns a device without contexts.
func New(cfg Config) *Device {
	d := &Device{
		Config: cfg, log: cfg.Engine.Log, contexts: make(map[*context]struct{}),
		pds: quota{of: "protection domains", most: maxPDs}, ahs: quota{of: "address handles", most: maxAHs},
		cqs: quota{of: "CQs", most: maxCQs}, qps: quota{of: "QPs", most: maxQueuePairs}, srqs: quota{of: "SRQs", most: maxSRQs},
		attachments: quota{of: "multicast attachments", most: maxAttachments}, ringBytes: quota{of: "bytes of rings", most: maxRingBytes},
	}
	go d.relayPortEvents()
	return d
}

// Open returns a new context, and the memory that its program is to see as the device's file.
func (d *Device) Open(child.Caller) (child.File, *os.File, error) {
	rings, err := newArena(&d.ringBytes)
	if err != nil {
		return nil, nil, err
	}
	return &context{Device: d, rings: rings, objects: make(map[abi.Handle]object)}, rings.file, nil
}

func (d *Device) relayPortEvents() {
	for event := range d.Transport.Events() {
		d.raiseAll(event.Type)
	}
}

// GUID returns the device's 64-bit identifier. It is derived from the IP address, as rxe's is from the MAC
// address.
func (d *Device) GUID() [8]byte {
	sum := sha256.Sum256(d.Transport.Addr().Addr().AsSlice())
	return [8]byte{0x02, sum[0], sum[1], 0xff, 0xfe, sum[2], sum[3], sum[4]}
}

// The capability flags that are true of the device.
const (
	udAddressPort, currentStateInModify = 1 << 6, 1 << 7
	portActiveEvent, systemImageGUID    = 1 << 10, 1 << 11
	rnrNAKs, srqResize                  = 1 << 12, 1 << 13
	windows, invalidation, windowsType2 = 1 << 17, 1 << 21, 1 << 24

	flags = udAddressPort | currentStateInModify | portActiveEvent | systemImageGUID | rnrNAKs | srqResize | windows | invalidation | windowsType2

	flushGlobal, atomicWrite = 1 << 38, 1 << 40

	allFlags = flags | flushGlobal | atomicWrite
)

// A region that is paged on demand takes every operation.
var onDemandCaps = func() abi.OnDemandCaps {
	const supported = 1
	const send, receive, write, read, atomic, sharedReceive, flush, atomicWrite = 1, 2, 4, 8, 16, 32, 64, 128
	const ud = send | receive | sharedReceive
	return abi.OnDemandCaps{General: supported, UD: ud, UC: ud | write, RC: ud | write | read | atomic | flush | atomicWrite}
}()

func (d *Device) queryDevice(child.Caller, *abi.None) (abi.DeviceAttr, error) {
	const rxeVendor, atomicWithinDevice, ackDelay = 0xffffff, 1, 15
	l := d.Engine.Limits
	wrs, sges, regions, depth := uint32(l.QueueDepth-1), uint32(l.SGEs), uint32(l.Regions), uint32(l.ReadDepth)
	return abi.DeviceAttr{
		NodeGUID: d.GUID(), SysImageGUID: d.GUID(), VendorID: rxeVendor, Flags: flags, Atomics: atomicWithinDevice,
		MaxMRSize: 1<<63 - 1, PageSizes: 0xfffff000, MaxMR: regions, MaxMW: regions, MaxPD: maxPDs, MaxAH: maxAHs,
		MaxQP: maxQueuePairs, MaxWR: wrs, MaxSGE: sges, MaxReadSGE: sges, MaxCQ: maxCQs, MaxCQE: uint32(l.CQSize - 1),
		MaxResponderDepth: depth, MaxInitiatorDepth: depth, MaxTotalDepth: depth * maxQueuePairs,
		MaxGroups: maxAttachments, MaxPerGroup: maxAttachments, MaxAttachments: maxAttachments,
		MaxSRQ: maxSRQs, MaxSRQWR: wrs, MaxSRQSGE: sges, MaxPKeys: 1, AckDelay: ackDelay, Ports: 1,
	}, nil
}

func (d *Device) queryDeviceExtended(caller child.Caller, _ *abi.None) (abi.ExtendedDeviceAttr, error) {
	base, err := d.queryDevice(caller, nil)
	length := abi.Extension{Length: uint32(abi.Len[abi.ExtendedDeviceAttr]())}
	return abi.ExtendedDeviceAttr{DeviceAttr: base, Extension: length, OnDemand: onDemandCaps, FlagsEx: allFlags}, err
}

func (d *Device) queryPort(_ child.Caller, in *abi.QueryPort) (abi.PortAttr, error) {
	const (
		hasCM, ipGIDs, needsGRH = 1 << 16, 1 << 26, 1
		oneLane, tenGigabit     = 1, 8
		ethernet                = 2
	)
	state, physical := d.State().Numbers()
	return abi.PortAttr{
		Capabilities: hasCM | ipGIDs, MaxMessage: qp.MaxMessage, GIDs: abi.GIDs, PKeys: 1, State: state,
		MaxMTU: abi.MTUOf(4096), ActiveMTU: abi.MTUOf(d.Transport.Port().MTU), VLs: 1,
		Width: oneLane, Speed: tenGigabit, PhysState: physical, LinkLayer: ethernet, Flags: needsGRH,
	}, checkPort(in.Port)
}

func checkPort(port uint8) error {
	if port != Port {
		return child.Invalid("the device has no port %d, only port %d", port, Port)
	}
	return nil
}

// peerOf returns the device that an address vector names.
func peerOf(v abi.AddressVector) (netip.AddrPort, error) {
	switch {
	case v.IsGlobal == 0:
		return netip.AddrPort{}, child.Invalid("RoCE needs is_global and a GID in each address; the stock tools take -g 1 or -x 1 for that")
	case v.SGIDIndex >= abi.UsedGIDs:
		return netip.AddrPort{}, child.Refuse(syscall.ENODATA, "GID index %d is empty; use 0 or 1", v.SGIDIndex)
	}
	port := uint16(packet.Port)
	if v.PathBits == abi.LIDIsPort {
		port = v.DLID
	}
	return netip.AddrPortFrom(v.DGID.Addr(), port), checkPort(v.Port)
}

// A quota counts things against a limit.
type quota struct {
	of   string
	most int64
	used atomic.Int64
}

func (q *quota) take(n int) error {
	if q.used.Add(int64(n)) > q.most {
		q.giveBack(n)
		return child.Refuse(syscall.ENOMEM, "the device allows %d %s", q.most, q.of)
	}
	return nil
}

func (q *quota) giveBack(n int) { q.used.Add(int64(-n)) }

// withErrno attaches to an error of the engine the error number that Linux would return.
func withErrno(err error) error {
	for cause, errno := range errnos {
		if errors.Is(err, cause) {
			return child.Refuse(errno, "%w", err)
		}
	}
	return err
}
