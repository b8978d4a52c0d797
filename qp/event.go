package qp

import "github.com/goroce/roce/internal/enum"

// An Event is something that happened outside any work request. The fields that
// its type does not concern are nil.
type Event struct {
	_ struct{} // keyed literals only

	Type EventType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	Err  error // the cause, if the type is an error
}

// An EventType says what happened.
type EventType uint8

// These are the event types, with libibverbs' numbers.
const (
	EventCQError        EventType = 0  // the CQ overflowed
	EventQPFatal        EventType = 1  // the QP failed for a local reason
	EventQPRequestError EventType = 2  // the QP failed on a peer's invalid request
	EventQPAccessError  EventType = 3  // the QP failed on a peer's forbidden access
	EventEstablished    EventType = 4  // the first packet reached a QP in RTR
	EventSQDrained      EventType = 5  // a QP in SQD has finished what it had started
	EventPortActive     EventType = 9  // the device has an address again
	EventPortError      EventType = 10 // the device has lost its last address
	EventSRQLimit       EventType = 15 // the SRQ fell below its limit
	EventLastWQE        EventType = 16 // a failed QP will take no more from its SRQ
	EventGIDChange      EventType = 18 // the device's addresses changed
)

var eventNames = map[EventType]string{
	EventCQError:        "CQ_ERR",
	EventQPFatal:        "QP_FATAL",
	EventQPRequestError: "QP_REQ_ERR",
	EventQPAccessError:  "QP_ACCESS_ERR",
	EventEstablished:    "COMM_EST",
	EventSQDrained:      "SQ_DRAINED",
	EventPortActive:     "PORT_ACTIVE",
	EventPortError:      "PORT_ERR",
	EventSRQLimit:       "SRQ_LIMIT_REACHED",
	EventLastWQE:        "QP_LAST_WQE_REACHED",
	EventGIDChange:      "GID_CHANGE",
}

// String returns libibverbs' name for t, without its prefix.
func (t EventType) String() string { return enum.Name(t, eventNames, "EventType") }
