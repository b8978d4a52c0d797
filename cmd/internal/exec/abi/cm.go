package abi

import "github.com/goroce/roce/packet"

// This file has the commands that are written to the rdma_cm file, without their headers. Later
// versions have appended fields to some, and those are left out.

// A CMCommand is the number of a connection manager command.
type CMCommand uint32

// These are the commands that librdmacm sends once it has found that the device does not support native
// InfiniBand addresses.
const (
	CMCreateID CMCommand = iota
	CMDestroyID
	CMBindIP
	CMResolveIP
	CMResolveRoute
	CMQueryRoute
	CMConnect
	CMListen
	CMAccept
	CMReject
	CMDisconnect
	CMInitQPAttr
	CMGetEvent
	_
	CMSetOption
	CMNotify
	CMJoinIP
	CMLeave
	CMMigrateID

	CMWriteEvent CMCommand = 24
)

// A CMHeader begins each command. Its lengths are in bytes.
type CMHeader struct {
	Command CMCommand
	In, Out uint16
}

// A PortSpace is a separate range of port numbers for one kind of service.
type PortSpace uint16

// SpaceTCP is for connections, and SpaceUDP is for datagram services. Despite their names, their ports have
// nothing to do with the host's TCP and UDP ports.
const (
	SpaceTCP PortSpace = 0x0106
	SpaceUDP PortSpace = 0x0111
)

// CreateID is the body of CREATE_ID, whose response is an [Object].
type CreateID struct {
	Tag      Tag
	Response Address
	Space    PortSpace
	QPType   uint8
	_        [5]uint8
}

// A Question is the body of a command that names an ID or a multicast group, and has a response.
type Question struct {
	Response Address
	ID       Handle
	Argument uint32
}

// An Order is the body of a command that names an ID and has no response.
type Order struct {
	ID       Handle
	Argument uint32
}

// BindIP is the body of BIND_IP.
type BindIP struct {
	_    Address
	Addr Sockaddr
	ID   Handle
}

// ResolveIP is the body of RESOLVE_IP.
type ResolveIP struct {
	Src, Dst Sockaddr
	ID       Handle
	_        uint32
}

// A Path describes the way to a peer.
type Path struct {
	DGID, SGID             GID
	_                      [12]byte
	Reversible, MTU        uint32
	PKey                   uint16
	HopLimit, TrafficClass uint8
	Paths, _, MTUSelector  uint8
	RateSelector, Rate     uint8
	LifeSelector, Life, _  uint8
}

// Route is the response to QUERY_ROUTE.
type Route struct {
	NodeGUID [8]byte
	Path, _  Path
	Src, Dst Sockaddr
	Paths    uint32
	Port     uint8
	_        [3]uint8
	Device   uint32 // the device's index
	_        uint32
}

// ConnParam holds the parameters that one side proposes for a connection. Private is application data that
// the handshake carries. InitiatorDepth and ResponderDepth limit the READs and atomic operations that the
// side may have outstanding, and that it serves at once.
type ConnParam struct {
	QPN                              packet.QPN
	QKey                             packet.QKey
	Private                          [256]byte
	PrivateLen, SRQ                  uint8
	ResponderDepth, InitiatorDepth   uint8
	FlowControl, Retries, RNRRetries uint8
	Valid                            uint8
}

// DatagramParam tells how to reach a datagram service or a group.
type DatagramParam struct {
	QPN        packet.QPN
	QKey       packet.QKey
	Vector     AddressVector
	Private    [256]byte
	PrivateLen uint8
	_          [7]uint8
}

// Connect is the body of CONNECT.
type Connect struct {
	ConnParam
	ID Handle
}

// Accept is the body of ACCEPT.
type Accept struct {
	Tag Tag
	ConnParam
	ID Handle
	_  uint32
}

// Reject is the body of REJECT.
type Reject struct {
	ID         Handle
	PrivateLen uint8
	_          [3]uint8
	Private    [256]byte
}

// QPAttr is the response to INIT_QP_ATTR.
type QPAttr struct {
	Mask     AttrMask
	State, _ uint32
	MTU, _   uint32
	Numbering
	Vector, _ AddressVector
	_         Capacity
	_         [6]uint8
	Tuning
	_ [5]uint8
}

// JoinIP is the body of JOIN_IP_MCAST, whose response is an [Object].
type JoinIP struct {
	Response Address
	Tag      Tag
	Group    Sockaddr
	ID       Handle
}

// SetOption is the body of SET_OPTION.
type SetOption struct {
	Value               Address
	ID                  Handle
	Level, Name, Length uint32
}

// These are the values of SetOption.Name at level 0, which holds the options of an ID.
const (
	OptionTOS = iota
	OptionReuseAddr
	OptionAFOnly
	OptionAckTimeout
)

// A CMEventType says what has happened to an ID.
type CMEventType uint32

// The events.
const (
	AddrResolved CMEventType = iota
	AddrError
	RouteResolved
	_
	ConnectRequest
	ConnectResponse
	_
	Unreachable
	Rejected
	Established
	Disconnected
	DeviceRemoval
	MulticastJoin
	_
	_
	TimewaitExit
	_
	_
	UserEvent
	InternalEvent // by which librdmacm tells itself that rdma_resolve_addrinfo has ended
)

// WriteEvent is the start of the body of WRITE_CM_EVENT.
type WriteEvent struct {
	ID       Handle
	_        uint32
	Type     CMEventType
	Status   int32
	Argument [8]byte
}

// A CMEvent is the response to GET_EVENT.
type CMEvent struct {
	Tag    Tag
	ID     Handle
	Type   CMEventType
	Status int32
	Param  [304]byte // a ConnParam or a DatagramParam
	_      [12]byte
}
