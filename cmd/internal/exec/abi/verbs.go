package abi

import "github.com/goroce/roce/packet"

// This file has the commands that are written to the uverbs file. A structure here is a command
// without its header, and without the address for its response.

// A Command is the number of a verb.
type Command uint32

// The commands that the rxe provider sends.
const (
	CmdGetContext        Command = 0
	CmdQueryDevice       Command = 1
	CmdQueryPort         Command = 2
	CmdAllocPD           Command = 3
	CmdDeallocPD         Command = 4
	CmdCreateAH          Command = 5
	CmdDestroyAH         Command = 8
	CmdRegMR             Command = 9
	CmdDeregMR           Command = 13
	CmdAllocMW           Command = 14
	CmdDeallocMW         Command = 16
	CmdCreateCompChannel Command = 17
	CmdCreateCQ          Command = 18
	CmdResizeCQ          Command = 19
	CmdDestroyCQ         Command = 20
	CmdReqNotifyCQ       Command = 23
	CmdCreateQP          Command = 24
	CmdQueryQP           Command = 25
	CmdModifyQP          Command = 26
	CmdDestroyQP         Command = 27
	CmdPostSend          Command = 28
	CmdAttachMcast       Command = 30
	CmdDetachMcast       Command = 31
	CmdCreateSRQ         Command = 32
	CmdModifySRQ         Command = 33
	CmdQuerySRQ          Command = 34
	CmdDestroySRQ        Command = 35
	CmdCreateXSRQ        Command = 39

	// Extended marks a command that has an [ExtendedHeader], and counts in words of 8 bytes.
	Extended Command = 1 << 31
)

// A Header begins each command. Its lengths are in words of 4 bytes.
type Header struct {
	Command           Command
	InWords, OutWords uint16
}

// An ExtendedHeader follows the Header of an extended command.
type ExtendedHeader struct {
	Response                          Address
	ProviderInWords, ProviderOutWords uint16
	_                                 uint32
}

// None is the body of a command that has no arguments, and the response of one that has no result.
type None struct{}

// An Object is the body of a command that only names an object, and the response of some commands that create
// one.
type Object struct{ Handle Handle }

// Destroyed tells how many of an object's asynchronous events the program has read.
type Destroyed struct{ Events uint32 }

// A Mapping tells the provider where in the uverbs file a ring is.
type Mapping struct {
	Offset uint64
	Size   uint32
	_      uint32
}

// Context is the response to GET_CONTEXT.
type Context struct{ AsyncFD, CompVectors uint32 }

// DeviceAttr is the response to QUERY_DEVICE.
type DeviceAttr struct {
	Firmware                         uint64
	NodeGUID, SysImageGUID           [8]byte
	MaxMRSize, PageSizes             uint64
	VendorID                         uint32
	_                                [2]uint32
	MaxQP, MaxWR, Flags              uint32
	MaxSGE, MaxReadSGE               uint32
	MaxCQ, MaxCQE, MaxMR, MaxPD      uint32
	MaxResponderDepth                uint32
	_                                uint32
	MaxTotalDepth, MaxInitiatorDepth uint32
	_                                uint32
	Atomics                          uint32
	_                                [2]uint32
	MaxMW                            uint32
	_                                [2]uint32
	MaxGroups, MaxPerGroup           uint32
	MaxAttachments, MaxAH            uint32
	_                                [2]uint32
	MaxSRQ, MaxSRQWR, MaxSRQSGE      uint32
	MaxPKeys                         uint16
	AckDelay, Ports                  uint8
	_                                uint32
}

// ExtendedDeviceAttr is the response to the extended QUERY_DEVICE.
type ExtendedDeviceAttr struct {
	DeviceAttr
	Extension
	OnDemand OnDemandCaps
	_        [16]byte
	FlagsEx  uint64
	_        [72]byte
}

// OnDemandCaps tell whether a device has on-demand paging, and for which operations of each transport.
type OnDemandCaps struct {
	General    uint64
	RC, UC, UD uint32
	_          uint32
}

// An Extension tells how much of an extended response is filled in.
type Extension struct {
	_      uint32
	Length uint32
}

// QueryPort is the body of QUERY_PORT.
type QueryPort struct{ Port uint8 }

// PortAttr is the response to QUERY_PORT.
type PortAttr struct {
	Capabilities, MaxMessage uint32
	_                        [2]uint32
	GIDs                     uint32
	PKeys                    uint16
	_                        [2]uint16
	State                    uint8
	MaxMTU, ActiveMTU        MTU
	_                        uint8
	VLs                      uint8
	_                        [3]uint8
	Width, Speed, PhysState  uint8
	LinkLayer, Flags         uint8
	_                        uint8
}

// RegMR is the body of REG_MR.
type RegMR struct {
	Start        Address
	Length, IOVA uint64
	PD           Handle
	Access       uint32
}

// MR is the response to REG_MR.
type MR struct {
	Handle     Handle
	LKey, RKey uint32
}

// AllocMW is the body of ALLOC_MW.
type AllocMW struct {
	PD   Handle
	Type uint8
	_    [3]uint8
}

// MW is the response to ALLOC_MW.
type MW struct {
	Handle Handle
	RKey   uint32
}

// A GRH holds the fields of InfiniBand's global route header, which RoCEv2 replaces with the IP header. It is
// the part of an address vector that RoCE uses.
type GRH struct {
	DGID                              GID
	FlowLabel                         uint32
	SGIDIndex, HopLimit, TrafficClass uint8
	_                                 uint8
}

// An AddressVector describes the destination of packets.
type AddressVector struct {
	GRH
	DLID                               uint16
	SL, PathBits, Rate, IsGlobal, Port uint8
	_                                  uint8
}

// LIDIsPort is a marker of our own for the PathBits of an address vector. It says that the DLID, an
// InfiniBand link address that RoCE does not need, holds the peer's UDP port. This lets a Go peer at a port
// other than 4791 connect through rdma_cm. A non-zero DLID cannot serve as the marker, because the UCX
// library puts a source port there.
const LIDIsPort = 0xa5

// CreateAH is the body of CREATE_AH.
type CreateAH struct {
	_      Tag
	PD     Handle
	_      uint32
	Vector AddressVector
}

// AH is the response to CREATE_AH. Send entries name it by its Number.
type AH struct {
	Handle, Number Handle
	_              uint32
}

// CompChannel is the response to CREATE_COMP_CHANNEL.
type CompChannel struct{ FD uint32 }

// CreateCQ is the body of CREATE_CQ.
type CreateCQ struct {
	Tag             Tag
	Entries, Vector uint32
	Channel         int32 // a descriptor, or -1
	_               uint32
}

// ExtendedCreateCQ is the body of the extended CREATE_CQ.
type ExtendedCreateCQ struct {
	CreateCQ
	Flags uint32
	_     uint32
}

// CQ is the response to CREATE_CQ, without the provider's part.
type CQ struct {
	Handle  Handle
	Entries uint32
}

// ResizeCQ is the body of RESIZE_CQ.
type ResizeCQ struct {
	CQ      Handle
	Entries uint32
}

// ResizedCQ is the response to RESIZE_CQ.
type ResizedCQ struct {
	Entries uint32
	_       uint32
	Ring    Mapping
}

// DestroyedCQ is the response to DESTROY_CQ.
type DestroyedCQ struct{ CompEvents, AsyncEvents uint32 }

// NotifyCQ is the body of REQ_NOTIFY_CQ.
type NotifyCQ struct {
	CQ            Handle
	SolicitedOnly uint32
}

// Capacity holds the size limits of a queue pair's two queues.
type Capacity struct{ SendWR, RecvWR, SendSGE, RecvSGE, Inline uint32 }

// CreateQP is the body of CREATE_QP.
type CreateQP struct {
	Tag                     Tag
	PD, SendCQ, RecvCQ, SRQ Handle
	Capacity
	SignalAll, Type, HasSRQ uint8
	_                       uint8
}

// ExtendedCreateQP is the body of the extended CREATE_QP.
type ExtendedCreateQP struct {
	CreateQP
	Mask, Flags uint32
}

// QP is the response to CREATE_QP, without the provider's part.
type QP struct {
	Handle Handle
	QPN    packet.QPN
	Capacity
	_ uint32
}

// QPRings is the provider's part of the response to CREATE_QP.
type QPRings struct{ Recv, Send Mapping }

// An AttrMask says which attributes of a queue pair are meant.
type AttrMask uint32

// The attributes.
const (
	AttrState AttrMask = 1 << iota
	AttrCurState
	AttrNotifyDrained
	AttrAccess
	AttrPKeyIndex
	AttrPort
	AttrQKey
	AttrVector
	AttrMTU
	AttrTimeout
	AttrRetries
	AttrRNRRetries
	AttrRecvPSN
	AttrInitiatorDepth
	AttrAltPath
	AttrRNRTimer
	AttrSendPSN
	AttrResponderDepth
	AttrMigration
	AttrCapacity
	AttrDestQPN
)

// Numbering is a run of queue pair attributes that several structures share: keys, numbers and access rights.
type Numbering struct {
	QKey             packet.QKey
	RecvPSN, SendPSN packet.PSN
	DestQPN          packet.QPN
	Access           uint32
}

// Tuning is a run of queue pair attributes that several structures share: mostly limits, timers and retry
// counts.
type Tuning struct {
	InitiatorDepth, ResponderDepth               uint8
	RNRTimer, Port, Timeout, Retries, RNRRetries uint8
	_                                            [2]uint8
}

// A Dest is an [AddressVector] as the commands for queue pairs arrange it.
type Dest struct {
	DGID                               GID
	FlowLabel                          uint32
	DLID, _                            uint16
	SGIDIndex, HopLimit, TrafficClass  uint8
	SL, PathBits, Rate, IsGlobal, Port uint8
}

// Vector converts d to an [AddressVector].
func (d Dest) Vector() AddressVector {
	grh := GRH{DGID: d.DGID, FlowLabel: d.FlowLabel, SGIDIndex: d.SGIDIndex, HopLimit: d.HopLimit, TrafficClass: d.TrafficClass}
	return AddressVector{GRH: grh, DLID: d.DLID, SL: d.SL, PathBits: d.PathBits, Rate: d.Rate, IsGlobal: d.IsGlobal, Port: d.Port}
}

// ModifyQP is the body of MODIFY_QP, and the start of the extended one.
type ModifyQP struct {
	Dest, _ Dest
	QP      Handle
	Mask    AttrMask
	Numbering
	PKeyIndex, _    uint16
	State, CurState uint8
	MTU             MTU
	Migration, _    uint8
	Tuning
	_ [2]uint8
}

// QueriedQP is the response to QUERY_QP.
type QueriedQP struct {
	Dest, _ Dest
	Capacity
	Numbering
	PKeyIndex, _    uint16
	State, CurState uint8
	MTU             MTU
	Migration       uint8
	Draining        uint8
	Tuning
	SignalAll uint8
	_         [5]uint8
}

// Membership is the body of ATTACH_MCAST and DETACH_MCAST.
type Membership struct {
	Group GID
	QP    Handle
	_     uint32
}

// SRQAttr is the response to QUERY_SRQ, without its padding.
type SRQAttr struct{ MaxWR, MaxSGE, Limit uint32 }

// CreateSRQ is the body of CREATE_SRQ.
type CreateSRQ struct {
	Tag Tag
	PD  Handle
	SRQAttr
}

// CreateXSRQ is the body of CREATE_XSRQ, where type 0 is the ordinary kind.
type CreateXSRQ struct {
	Tag  Tag
	Type uint32
	PD   Handle
	SRQAttr
	_ [3]uint32
}

// SRQ is the response to CREATE_SRQ and CREATE_XSRQ.
type SRQ struct {
	Handle        Handle
	MaxWR, MaxSGE uint32
	_             uint32
	Ring          Mapping
	Number        Handle
	_             uint32
}

// ModifySRQ is the body of MODIFY_SRQ. Ring, which the provider adds, is the address at which to write the
// [Mapping] of a resized ring.
type ModifySRQ struct {
	SRQ                Handle
	Mask, MaxWR, Limit uint32
	Ring               Address
}

// These are the bits of ModifySRQ.Mask.
const (
	SRQMaxWR = 1 << iota
	SRQLimit
)

// An AsyncEvent is what the program reads from a context's event descriptor. From a completion
// channel it reads only the Tag.
type AsyncEvent struct {
	Tag  Tag // or the port's number
	Type uint32
	_    uint32
}
