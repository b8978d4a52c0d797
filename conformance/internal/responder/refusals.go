package responder

import (
	"math/bits"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive,staticcheck // the vocabulary of timelines
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// invalid expects the subject to refuse an invalid request that had not taken a receive: it sends a NAK,
// reports an event, and enters the error state.
func (s *Stage) invalid(psn int) {
	s.T.Helper()
	s.ack(psn, InvalidRequest)
	s.event(qp.EventQPRequestError)
	s.failed()
}

// forbidden is like invalid, for a request that its key does not allow.
func (s *Stage) forbidden() {
	s.T.Helper()
	s.ack(0, AccessError)
	s.event(qp.EventQPAccessError)
	s.failed()
	s.holds()
}

// invalidSend is like invalid, for a SEND that had claimed a receive.
func (s *Stage) invalidSend(psn int) {
	s.T.Helper()
	s.ack(psn, InvalidRequest)
	s.completed(qp.RemoteInvalidRequest)
	s.failed()
}

var wrongOrder = []Scenario{
	{Name: "a Middle without a First is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCWriteMiddle, 0, Data(0, MTU))
		s.invalid(0)
	}},
	{Name: "a Last without a First is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCSendLast, 0, Data(0, 8))
		s.invalid(0)
	}},
	{Name: "a First before the Last is invalid", Play: func(s *Stage) {
		s.PostRecv(0, Size)
		s.Inject(packet.RCSendFirst, 0, Data(0, MTU))
		s.Inject(packet.RCSendFirst, 1, Data(0, MTU))
		s.invalidSend(1)
	}},
	{Name: "a SEND cannot finish a WRITE", Play: func(s *Stage) {
		s.Inject(packet.RCWriteFirst, 0, s.Region.Range(0, 2*MTU), Data(0, MTU))
		s.Inject(packet.RCSendLast, 1, Data(MTU, MTU))
		s.invalid(1)
		s.holds(Pattern(0, MTU))
	}},
}

var wrongLength = []Scenario{
	{Name: "a short First is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCWriteFirst, 0, s.Region.Range(0, 2*MTU), Data(0, MTU-4))
		s.invalid(0)
		s.holds()
	}},
	{Name: "a short Middle is invalid", Play: func(s *Stage) {
		s.PostRecv(0, Size)
		s.Inject(packet.RCSendFirst, 0, Data(0, MTU))
		s.Inject(packet.RCSendMiddle, 1, Data(MTU, MTU-1))
		s.invalidSend(1)
	}},
	{Name: "an empty Last is invalid", Play: func(s *Stage) {
		s.PostRecv(0, Size)
		s.Inject(packet.RCSendFirst, 0, Data(0, MTU))
		s.Inject(packet.RCSendLast, 1)
		s.invalidSend(1)
	}},
	{Name: "an Only above the MTU is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, MTU+4), Data(0, MTU+4))
		s.invalid(0)
		s.holds()
	}},
	{Name: "a WRITE longer than its RETH is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 16))
		s.invalid(0)
		s.holds()
	}},
	{Name: "a WRITE shorter than its RETH is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCWriteFirst, 0, s.Region.Range(0, 2*MTU), Data(0, MTU))
		s.Inject(packet.RCWriteLast, 1, Data(MTU, 8))
		s.invalid(1)
	}},
	{Name: "a payload without its padding is invalid", Play: func(s *Stage) {
		unpadded := Edit(func(b []byte) []byte {
			b[1] &^= 0x30
			return b[:len(b)-3]
		})
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 5), Data(0, 5), unpadded)
		s.invalid(0)
	}},
	{Name: "a READ of more than 2 GiB is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCReadRequest, 0, s.Region.Range(0, 0), Set(func(f *Frame) { f.RETH.Length = 1<<31 + 1 }))
		s.invalid(0)
	}},
	{Name: "a misaligned atomic is invalid", Play: func(s *Stage) {
		s.Inject(packet.RCFetchAdd, 0, s.Region.Word(4, 1))
		s.invalid(0)
		s.holds()
	}},
}

var swappedKey = Set(func(f *Frame) { f.RETH.RKey = packet.RKeyFromUint32(bits.ReverseBytes32(f.RETH.RKey.Uint32())) })

var wrongRights = []Scenario{
	{Name: "an operation that the QP does not allow is invalid", denyQP: mr.RemoteWrite, Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), Data(0, 8))
		s.invalid(0)
		s.holds()
	}},
	{Name: "an operation that the region does not allow is forbidden", denyRegion: mr.RemoteRead, Play: func(s *Stage) {
		s.Inject(packet.RCReadRequest, 0, s.Region.Range(0, 8))
		s.forbidden()
	}},
	{Name: "a key in the wrong byte order is forbidden", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(0, 8), swappedKey, Data(0, 8))
		s.forbidden()
	}},
	{Name: "a range that starts early is forbidden", Play: func(s *Stage) {
		s.Inject(packet.RCWriteOnly, 0, s.Region.Range(-1, 8), Data(0, 8))
		s.forbidden()
	}},
	{Name: "a range that ends late is forbidden at its first packet", Play: func(s *Stage) {
		s.Inject(packet.RCWriteFirst, 0, s.Region.Range(0, Size+1), Data(0, MTU))
		s.forbidden()
	}},
	{Name: "a forbidden WRITE with immediate fails its receive", Play: func(s *Stage) {
		s.PostRecv(0, 8)
		s.Inject(packet.RCWriteOnlyImm, 0, s.Region.Range(Size, 8), Data(0, 8))
		s.ack(0, AccessError)
		s.completed(unless(s, qp.LocalAccessError, qp.RemoteAccessError))
		s.failed()
	}},
}

var wrongReceive = []Scenario{
	{Name: "a SEND larger than its receive fails it and flushes the rest", Play: func(s *Stage) {
		s.PostRecv(0, 8)
		s.PostRecv(8, 64)
		s.Inject(packet.RCSendOnly, 0, Data(0, 9))
		s.ack(0, unless(s, InvalidRequest, OperationError))
		s.completed(unless(s, qp.LocalLengthError, qp.LocalOperationError))
		s.completed(qp.Flushed)
		s.failed()
		s.holds()
	}},
	{Name: "a receive that cannot be written fails", denyRegion: mr.LocalWrite | mr.RemoteWrite | mr.RemoteAtomic, Play: func(s *Stage) {
		s.PostRecv(0, 8)
		s.Inject(packet.RCSendOnly, 0, Data(0, 8))
		s.ack(0, OperationError)
		s.completed(unless(s, qp.LocalProtectionError, qp.LocalOperationError))
		s.failed()
		s.holds()
	}},
	{Name: "a SEND that invalidates an unknown key fails its receive", Play: func(s *Stage) {
		s.PostRecv(0, 8)
		s.Inject(packet.RCSendOnlyInv, 0, Data(0, 8), AckReq, Set(func(f *Frame) { f.IETH.RKey = packet.RKeyFromUint32(0x7654321) }))
		s.ack(0, unless(s, InvalidRequest, ACK))
		s.completed(qp.RemoteInvalidRequest)
		s.failed()
	}},
}
