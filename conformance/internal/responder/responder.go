// Package responder holds test scenarios for the responder of a reliable connection (RC): the side that
// carries out and acknowledges requests. The same scenarios run against this engine and against rxe, the
// software RoCE driver of Linux. Each expects what the standard asks for, and says in place what rxe does
// instead. Package script explains the names of the headers.
//
// The subject, which is the responder under test, has a queue pair (QP), its end of the connection, and a
// region, which is memory that the peer may access with a key. A WRITE, a READ or an atomic operation acts on
// the region. A SEND fills a receive, which is a buffer that the application has posted, and the application
// learns of that from a completion. A SEND without a receive gets an RNR (receiver not ready) NAK. A message
// travels in one Only packet, or in a First, any number of Middles and a Last.
package responder

import (
	"slices"
	"testing"
	"time"

	"github.com/goroce/roce/conformance/internal/script"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// Every subject must be set up with these values.
const (
	MTU      = 1024
	Size     = 8 * MTU // of its region, which starts as zeros
	RNRDelay = 10240 * time.Microsecond

	// FirstPSN is the sequence number of the peer's first request. It is close to 2^24, so that the numbers
	// wrap within the first few packets.
	FirstPSN = packet.MaxPSN - 1
)

// An Application owns the subject: a connected queue pair with one region.
// Its methods fail the test if they cannot do their job.
type Application interface {
	PostRecv(offset, length int)
	NextCompletion() qp.Completion
	Put(offset int, data []byte)
	Contents() []byte
}

// A Scenario tests one behaviour of a responder.
type Scenario struct {
	Name string
	Play func(*Stage)

	// These access rights are removed from the defaults of the queue pair and of the region.
	denyQP, denyRegion mr.Access
}

const remoteRights = mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic

// Access returns the rights that the subject's queue pair and region need.
func (s Scenario) Access() (queuePair, region mr.Access) {
	return remoteRights &^ s.denyQP, (mr.LocalWrite | remoteRights) &^ s.denyRegion
}

// Scenarios returns all the scenarios.
func Scenarios() []Scenario {
	return slices.Concat(sequencing, framing, wrongOrder, wrongLength, wrongRights, wrongReceive)
}

// A Stage holds what a scenario works with: the scripted peer, and the subject's application and region.
type Stage struct {
	*script.Peer
	Application
	T      *testing.T
	Region script.Memory
	RXE    bool // the subject is Linux 6.12's rdma_rxe

	// Event, if set, fails the test unless the subject reports this asynchronous event for its queue pair.
	Event func(qp.EventType)
}

// ack expects an Acknowledge packet.
func (s *Stage) ack(psn int, fields ...script.Field) {
	s.T.Helper()
	s.Expect(packet.RCAcknowledge, psn, fields...)
}

// nakForGap requires the NAK for a missing packet, which comes after the subject has given
// that packet a moment to be merely late.
func (s *Stage) nakForGap(psn int, fields ...script.Field) {
	s.T.Helper()
	s.ExpectAfter(0, time.Second, packet.RCAcknowledge, psn, append(fields, script.SequenceError)...)
}

// received requires the next completion to be a success of this length.
func (s *Stage) received(length int) qp.Completion {
	s.T.Helper()
	c := s.completed(qp.Success)
	if c.Len != length {
		s.T.Fatalf("completion has length %d, want %d", c.Len, length)
	}
	return c
}

func (s *Stage) completed(want qp.Status) qp.Completion {
	s.T.Helper()
	c := s.NextCompletion()
	if c.Status != want {
		s.T.Fatalf("completion has status %v, want %v", c.Status, want)
	}
	return c
}

// holds requires the region to start with these bytes, and to be zeros after them.
func (s *Stage) holds(parts ...[]byte) {
	s.T.Helper()
	want := make([]byte, Size)
	copy(want, slices.Concat(parts...))
	if complaint := script.Differ("the region", s.Contents(), want); complaint != "" {
		s.T.Fatal(complaint)
	}
}

// failed requires the queue pair to be in the error state. There a new receive is flushed, which means that
// it completes with an error, and requests get no answer.
func (s *Stage) failed() {
	s.T.Helper()
	s.Silence()
	if !s.RXE { // rxe does not notice a receive that is posted this late
		s.PostRecv(0, 0)
		s.completed(qp.Flushed)
	}
	s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 0), script.AckReq)
	s.Silence()
}

func (s *Stage) event(want qp.EventType) {
	s.T.Helper()
	if s.Event != nil {
		s.Event(want)
	}
}

// unless returns standard, or rxe if the subject is rxe.
func unless[T any](s *Stage, standard, rxe T) T {
	if s.RXE {
		return rxe
	}
	return standard
}
