package mad

import (
	"bytes"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/packet"
)

// An Offer describes the sender's queue pair, in a [REQ] or [REP].
type Offer struct {
	GUID GUID
	QPN  packet.QPN
	QKey packet.QKey

	// PSN is the first packet sequence number that the sender expects to receive.
	PSN packet.PSN

	// ResponderDepth is how many READs and atomics the sender serves at once,
	// and InitiatorDepth how many it issues.
	ResponderDepth, InitiatorDepth uint8

	// RNRRetries is how often the receiver's queue pair is to retry after a "receiver not ready"
	// NAK. The value 7 means for ever.
	RNRRetries  uint8
	FlowControl bool
	SRQ         bool
}

func (o *Offer) describe() string {
	return fmt.Sprintf("qp=%v psn=%v responder_depth=%d initiator_depth=%d rnr_retries=%d",
		o.QPN, o.PSN, o.ResponderDepth, o.InitiatorDepth, o.RNRRetries)
}

// A REQ asks for a connection.
type REQ struct {
	Header
	Offer
	Service   ServiceID
	Transport Transport
	PKey      uint16

	// These settings are for both queue pairs.
	MTU        int // in bytes; 0 if the message has no valid one
	Retries    uint8
	AckTimeout Timeout

	// These say how long each side may take to answer a message, and how often either side sends a
	// message again.
	LocalTimeout, RemoteTimeout Timeout
	MaxRetries                  uint8

	// A local identifier (LID) is an InfiniBand link address. It means nothing on RoCE, and Linux
	// sends 0xFFFF. This module sends a device's UDP port in its LID when that port is not 4791.
	LocalLID, RemoteLID uint16
	LocalGID, RemoteGID netip.Addr
	FlowLabel           uint32
	TrafficClass        uint8
	HopLimit            uint8

	Private [92]byte
}

func (*REQ) attribute() uint16 { return 0x10 }

func (m *REQ) layout(c codec) {
	whole(c, 0, 4, &m.Local)
	whole(c, 8, 8, &m.Service)
	whole(c, 16, 8, &m.GUID)
	whole(c, 28, 4, &m.QKey)
	whole(c, 32, 3, &m.QPN)
	whole(c, 35, 1, &m.ResponderDepth)
	whole(c, 39, 1, &m.InitiatorDepth)
	bits(c, 43, 7, 3, &m.RemoteTimeout)
	bits(c, 43, 2, 1, &m.Transport)
	c.flag(43, 0, &m.FlowControl)
	whole(c, 44, 3, &m.PSN)
	bits(c, 47, 7, 3, &m.LocalTimeout)
	bits(c, 47, 2, 0, &m.Retries)
	whole(c, 48, 2, &m.PKey)
	c.mtu(50, &m.MTU)
	bits(c, 50, 2, 0, &m.RNRRetries)
	bits(c, 51, 7, 4, &m.MaxRetries)
	c.flag(51, 3, &m.SRQ)
	whole(c, 52, 2, &m.LocalLID)
	whole(c, 54, 2, &m.RemoteLID)
	c.gid(56, &m.LocalGID)
	c.gid(72, &m.RemoteGID)
	label := m.FlowLabel << 4
	if whole(c, 88, 3, &label); !c.writing {
		m.FlowLabel = label >> 4
	}
	whole(c, 92, 1, &m.TrafficClass)
	whole(c, 93, 1, &m.HopLimit)
	bits(c, 95, 7, 3, &m.AckTimeout)
	c.bytes(140, m.Private[:])
}

// String describes the message in one line.
func (m *REQ) String() string {
	return fmt.Sprintf("REQ local=%v service=%v %v %s mtu=%d retries=%d ack_timeout=%v%s", m.Local, m.Service,
		m.Transport, m.describe(), m.MTU, m.Retries, m.AckTimeout.Duration(), describeRequest(m.Service, m.Private[:]))
}

// An MRA (message receipt acknowledgement) says that a message arrived and that its answer will
// take a while.
type MRA struct {
	Header
	Subject Subject
	Timeout Timeout // how long to wait for the answer
	Private [222]byte
}

func (*MRA) attribute() uint16 { return 0x11 }

func (m *MRA) layout(c codec) {
	m.layoutIDs(c)
	bits(c, 8, 7, 6, &m.Subject)
	bits(c, 9, 7, 3, &m.Timeout)
	c.bytes(10, m.Private[:])
}

// String describes the message in one line.
func (m *MRA) String() string {
	return fmt.Sprintf("MRA %s of=%v timeout=%v%s", m.ids(), m.Subject, m.Timeout.Duration(), describePrivate(m.Private[:]))
}

// A REJ refuses or abandons a connection.
type REJ struct {
	Header
	Subject Subject
	Reason  Reason
	InfoLen uint8    // how much of Info counts, as the sender claims
	Info    [72]byte // depends on Reason
	Private [148]byte
}

func (*REJ) attribute() uint16 { return 0x12 }

func (m *REJ) layout(c codec) {
	m.layoutIDs(c)
	bits(c, 8, 7, 6, &m.Subject)
	bits(c, 9, 7, 1, &m.InfoLen)
	whole(c, 10, 2, &m.Reason)
	c.bytes(12, m.Info[:])
	c.bytes(84, m.Private[:])
}

// MTU returns the MTU that a REJ for [ReasonMTU] would accept, or 0.
func (m *REJ) MTU() (mtu int) {
	if m.Reason == ReasonMTU && m.InfoLen > 0 {
		codec{buf: m.Info[:]}.mtu(0, &mtu)
	}
	return mtu
}

// SetMTU makes m a REJ for [ReasonMTU] that would accept mtu bytes.
func (m *REJ) SetMTU(mtu int) {
	m.Reason, m.InfoLen, m.Info = ReasonMTU, 1, [72]byte{}
	codec{buf: m.Info[:], writing: true}.mtu(0, &mtu)
}

// String describes the message in one line.
func (m *REJ) String() string {
	s := fmt.Sprintf("REJ %s of=%v reason=%d", m.ids(), m.Subject, m.Reason)
	if words, ok := reasonNames[m.Reason]; ok {
		s += " (" + words + ")"
	}
	if mtu := m.MTU(); mtu != 0 {
		s += fmt.Sprint(" mtu=", mtu)
	}
	return s + describePrivate(m.Private[:])
}

// A REP (reply) accepts a [REQ].
type REP struct {
	Header
	Offer
	AckDelay Timeout // the longest that the sender takes to acknowledge
	Private  [196]byte
}

func (*REP) attribute() uint16 { return 0x13 }

func (m *REP) layout(c codec) {
	m.layoutIDs(c)
	whole(c, 8, 4, &m.QKey)
	whole(c, 12, 3, &m.QPN)
	whole(c, 20, 3, &m.PSN)
	whole(c, 24, 1, &m.ResponderDepth)
	whole(c, 25, 1, &m.InitiatorDepth)
	bits(c, 26, 7, 3, &m.AckDelay)
	c.flag(26, 0, &m.FlowControl)
	bits(c, 27, 7, 5, &m.RNRRetries)
	c.flag(27, 4, &m.SRQ)
	whole(c, 28, 8, &m.GUID)
	c.bytes(36, m.Private[:])
}

// String describes the message in one line.
func (m *REP) String() string {
	return fmt.Sprintf("REP %s %s%s", m.ids(), m.describe(), describePrivate(m.Private[:]))
}

// An RTU confirms a [REP]: the connection is ready to use.
type RTU struct {
	Header
	Private [224]byte
}

func (*RTU) attribute() uint16 { return 0x14 }

func (m *RTU) layout(c codec) {
	m.layoutIDs(c)
	c.bytes(8, m.Private[:])
}

// String describes the message in one line.
func (m *RTU) String() string { return "RTU " + m.ids() + describePrivate(m.Private[:]) }

// A DREQ (disconnect request) ends a connection.
type DREQ struct {
	Header
	RemoteQPN packet.QPN // the queue pair of the message's receiver
	Private   [220]byte
}

func (*DREQ) attribute() uint16 { return 0x15 }

func (m *DREQ) layout(c codec) {
	m.layoutIDs(c)
	whole(c, 8, 3, &m.RemoteQPN)
	c.bytes(12, m.Private[:])
}

// String describes the message in one line.
func (m *DREQ) String() string {
	return fmt.Sprintf("DREQ %s remote_qp=%v%s", m.ids(), m.RemoteQPN, describePrivate(m.Private[:]))
}

// A DREP confirms a [DREQ].
type DREP struct {
	Header
	Private [224]byte
}

func (*DREP) attribute() uint16 { return 0x16 }

func (m *DREP) layout(c codec) {
	m.layoutIDs(c)
	c.bytes(8, m.Private[:])
}

// String describes the message in one line.
func (m *DREP) String() string { return "DREP " + m.ids() + describePrivate(m.Private[:]) }

// A SIDRREQ (service ID resolution request) asks which UD queue pair provides a service.
type SIDRREQ struct {
	Header
	PKey uint16

	// LocalLID is as in [REQ]. The standard reserves its two bytes, and Linux
	// sends zero and ignores them.
	LocalLID uint16

	Service ServiceID
	Private [216]byte
}

func (*SIDRREQ) attribute() uint16 { return 0x17 }

func (m *SIDRREQ) layout(c codec) {
	whole(c, 0, 4, &m.Local)
	whole(c, 4, 2, &m.PKey)
	whole(c, 6, 2, &m.LocalLID)
	whole(c, 8, 8, &m.Service)
	c.bytes(16, m.Private[:])
}

// String describes the message in one line.
func (m *SIDRREQ) String() string {
	return fmt.Sprintf("SIDR_REQ request=%v service=%v%s", m.Local, m.Service, describeRequest(m.Service, m.Private[:]))
}

// A SIDRREP answers a [SIDRREQ].
type SIDRREP struct {
	Header
	Status  Status
	QPN     packet.QPN
	Service ServiceID
	QKey    packet.QKey
	Private [136]byte
}

func (*SIDRREP) attribute() uint16 { return 0x18 }

func (m *SIDRREP) layout(c codec) {
	whole(c, 0, 4, &m.Remote)
	whole(c, 4, 1, &m.Status)
	whole(c, 8, 3, &m.QPN)
	whole(c, 12, 8, &m.Service)
	whole(c, 20, 4, &m.QKey)
	c.bytes(96, m.Private[:])
}

// String describes the message in one line.
func (m *SIDRREP) String() string {
	return fmt.Sprintf("SIDR_REP request=%v service=%v status=%d (%v) qp=%v qkey=%v%s",
		m.Remote, m.Service, m.Status, m.Status, m.QPN, m.QKey, describePrivate(m.Private[:]))
}

func describePrivate(private []byte) string {
	if private = bytes.TrimRight(private, "\x00"); len(private) == 0 {
		return ""
	}
	return fmt.Sprintf(" private=%x", private)
}
