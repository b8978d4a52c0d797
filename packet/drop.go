package packet

import (
	"fmt"
	"net/netip"
)

// A DropReason says why a device dropped or refused a packet. Its value is the name of the counter
// for such drops.
type DropReason string

// These are the reasons for a drop. More may be added.
const (
	DropTruncated      DropReason = "truncated"       // shorter than its headers
	DropBadICRC        DropReason = "bad_icrc"        // damaged, or rewritten by NAT
	DropBadVersion     DropReason = "bad_version"     // transport version other than 0
	DropUnknownOpcode  DropReason = "unknown_opcode"  // not in the opcode table
	DropBadPKey        DropReason = "bad_pkey"        // not the default partition
	DropBadQKey        DropReason = "bad_qkey"        // not the UD queue pair's Q_Key
	DropUnknownGID     DropReason = "unknown_gid"     // sent to an address that the device lacks
	DropUnknownQP      DropReason = "unknown_qp"      // no such queue pair or group
	DropWrongAddress   DropReason = "wrong_address"   // not between the queue pair's two addresses
	DropWrongTransport DropReason = "wrong_transport" // for another transport than the queue pair's
	DropQPState        DropReason = "qp_state"        // the queue pair is not ready, or has failed
	DropInboxFull      DropReason = "inbox_full"      // the receive memory is used up
	DropOutOfSequence  DropReason = "out_of_sequence" // an earlier packet is missing
	DropDuplicate      DropReason = "duplicate"       // a request that was executed before
	DropStaleResponse  DropReason = "stale_response"  // answers nothing that is outstanding
	DropBadResponse    DropReason = "bad_response"    // does not fit the request that it answers
	DropNoReceive      DropReason = "no_receive"      // no receive was posted
	DropBadReceive     DropReason = "bad_receive"     // the posted receive is too short or unusable
	DropInvalidRequest DropReason = "invalid_request" // wrong order, length, alignment or operation
	DropRKeyUnknown    DropReason = "rkey_unknown"    // never handed out, or revoked
	DropRKeySwapped    DropReason = "rkey_swapped"    // valid only with its bytes reversed
	DropRKeyRange      DropReason = "rkey_range"      // outside what the key covers
	DropRKeyRights     DropReason = "rkey_rights"     // the key lacks the right
	DropMemoryFailed   DropReason = "memory_failed"   // a region's store or persistence hook failed
	DropBadMAD         DropReason = "bad_mad"         // not a usable connection-management message
	DropRefused        DropReason = "refused"         // a connection request that no listener would take
	DropCleartext      DropReason = "cleartext"       // not encrypted, but this device demands encryption
	DropEncrypted      DropReason = "encrypted"       // encrypted, but this device does not encrypt
	DropUnknownSession DropReason = "unknown_session" // belongs to no encrypted session of this device
	DropForged         DropReason = "forged"          // fails its authentication, so is damaged or made up
	DropReplayed       DropReason = "replayed"        // authentic, but seen before or too old
	DropHandshake      DropReason = "handshake"       // made an encryption handshake fail
	DropSendFailed     DropReason = "send_failed"     // outbound: the socket did not take it
)

// A Drop reports one packet that a device dropped or refused.
type Drop struct {
	_ struct{} // keyed literals only

	Reason   DropReason
	Peer     netip.AddrPort // where the packet came from, or was going
	QPN      QPN            // the local queue pair, or 0 if that is unknown
	Expected string         // the value that would have been accepted, if there is just one
	Actual   string         // what the packet had instead
}

// String describes the drop in one line.
func (d Drop) String() string {
	s := fmt.Sprintf("%s: peer %v, QP %v", d.Reason, d.Peer, d.QPN)
	if d.Expected != "" {
		s += ", expected " + d.Expected
	}
	if d.Actual != "" {
		s += ", got " + d.Actual
	}
	return s
}
