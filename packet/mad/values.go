package mad

import (
	"fmt"
	"time"
)

// A CommID is one end's name for a connection.
type CommID uint32

// String returns id as eight hexadecimal digits after "0x".
func (id CommID) String() string { return fmt.Sprintf("0x%08x", uint32(id)) }

// A GUID (globally unique identifier) identifies a device.
type GUID uint64

// A ServiceID says what a request wants to reach. For the services that are
// addressed by IP it is [SpaceTCP] or [SpaceUDP] plus a port.
type ServiceID uint64

// These are the port spaces. Their ports are unrelated to those of the host's TCP and UDP sockets.
const (
	SpaceTCP ServiceID = 0x0106 << 16 // connections
	SpaceUDP ServiceID = 0x0111 << 16 // datagram services
)

// Space returns s without its port.
func (s ServiceID) Space() ServiceID { return s &^ 0xFFFF }

// Port returns the port within the space.
func (s ServiceID) Port() uint16 { return uint16(s) }

// String returns a form such as "tcp/7471", or else hexadecimal digits.
func (s ServiceID) String() string {
	switch s.Space() {
	case SpaceTCP:
		return fmt.Sprint("tcp/", s.Port())
	case SpaceUDP:
		return fmt.Sprint("udp/", s.Port())
	}
	return fmt.Sprintf("0x%016x", uint64(s))
}

// A Timeout is a five-bit code t that stands for 4.096 µs × 2^t.
type Timeout uint8

// Duration returns the time that t stands for.
func (t Timeout) Duration() time.Duration { return 4096 << (t & 31) }

// A Transport is the kind of queue pair that a REQ asks for.
type Transport uint8

// This module implements the reliable connection (RC) and the unreliable connection (UC).
const (
	RC Transport = 0
	UC Transport = 1
)

// String returns "RC", "UC" or a number.
func (t Transport) String() string { return name(t, map[Transport]string{RC: "RC", UC: "UC"}) }

// A Subject says which message an MRA or REJ answers.
type Subject uint8

// An MRA or REJ has one of these subjects.
const (
	SubjectREQ Subject = iota
	SubjectREP
	SubjectOther
)

// String returns "REQ", "REP", "other" or a number.
func (s Subject) String() string {
	return name(s, map[Subject]string{SubjectREQ: "REQ", SubjectREP: "REP", SubjectOther: "other"})
}

// A Reason says why a connection was rejected.
type Reason uint16

// These are the reasons that occur on RoCE.
const (
	ReasonNoQP         Reason = 1
	ReasonNoResources  Reason = 3
	ReasonTimeout      Reason = 4 // the sender gave up; Info holds its GUID
	ReasonUnsupported  Reason = 5
	ReasonCommID       Reason = 6
	ReasonServiceID    Reason = 8 // nothing listens
	ReasonTransport    Reason = 9
	ReasonStale        Reason = 10
	ReasonGID          Reason = 12
	ReasonMTU          Reason = 26 // see [REJ.MTU]
	ReasonResponder    Reason = 27
	ReasonConsumer     Reason = 28 // the application said no
	ReasonClassVersion Reason = 31
)

var reasonNames = map[Reason]string{
	ReasonNoQP:         "no QP available",
	ReasonNoResources:  "no resources",
	ReasonTimeout:      "timeout",
	ReasonUnsupported:  "unsupported request",
	ReasonCommID:       "invalid communication ID",
	ReasonServiceID:    "invalid service ID",
	ReasonTransport:    "invalid transport type",
	ReasonStale:        "stale connection",
	ReasonGID:          "invalid GID",
	ReasonMTU:          "invalid path MTU",
	ReasonResponder:    "insufficient responder resources",
	ReasonConsumer:     "consumer reject",
	ReasonClassVersion: "invalid class version",
}

// String returns a few words, or a number.
func (r Reason) String() string { return name(r, reasonNames) }

// A Status is the outcome of a datagram service lookup.
type Status uint8

// A [SIDRREP] has one of these statuses.
const (
	StatusOK          Status = iota
	StatusUnsupported        // nothing listens
	StatusRejected
	StatusNoQP
	StatusRedirect
	StatusVersion
)

var statusNames = map[Status]string{
	StatusOK: "ok", StatusUnsupported: "unsupported service", StatusRejected: "rejected",
	StatusNoQP: "no QP available", StatusRedirect: "redirect", StatusVersion: "invalid class version",
}

// String returns a few words, or a number.
func (s Status) String() string { return name(s, statusNames) }

func name[T unsigned](v T, names map[T]string) string {
	if s, ok := names[v]; ok {
		return s
	}
	return fmt.Sprint(uint64(v))
}
