package cm

import (
	"bytes"

	"github.com/goroce/roce/packet/mad"
)

// This file has the marks that a device with this module's extensions puts in standard messages, in
// fields whose values are the sender's to choose. docs/extensions.md has the formats.

const (
	// The GUID of such a device is guidMark, a locally administered prefix, and then the low bits
	// of the ID of its life. A life lasts from the opening of a device to its closing.
	guidMark = 0x72_6f_63 << lifeBits
	lifeBits = 40
	lifeMask = 1<<lifeBits - 1

	// probedBit, in the transaction ID of such a device's REQ, says that the path MTU is not
	// settled, and that a probe packet of that size was sent first.
	probedBit = 1 << 63

	// probeMissing is the private data of the REJ for such a REQ whose probe has not come.
	probeMissing = "roce: no probe"

	// MustEncrypt is the private data with which a device that encrypts refuses an unencrypted
	// request.
	MustEncrypt = "roce: encryption is required"
)

// MarkedGUID returns the GUID for a life of a device with extensions.
func MarkedGUID(life uint64) mad.GUID { return mad.GUID(guidMark | life&lifeMask) }

// IsMarked reports whether a GUID is that of a device with extensions. One random GUID in 16
// million has the mark by chance, so a true result is a reason to ask the peer, and not proof.
func IsMarked(guid mad.GUID) bool { return guid&^lifeMask == guidMark }

// ProbeMissing reports whether the peer asks for the path MTU to be settled first.
func (r *RejectError) ProbeMissing() bool {
	return r.Reason == mad.ReasonMTU && bytes.HasPrefix(r.Data, []byte(probeMissing))
}

// DemandsEncryption reports whether the private data of a rejection is MustEncrypt.
func DemandsEncryption(data []byte) bool { return bytes.HasPrefix(data, []byte(MustEncrypt)) }

// newTransaction returns the transaction ID of a request.
func (m *Machine) newTransaction(probed bool) uint64 {
	switch id := m.cfg.Rand(); {
	case !IsMarked(m.guid):
		return id
	case probed:
		return id | probedBit
	default:
		return id &^ probedBit
	}
}

// screenProbe reports whether req may go on to the application. The application's queue pair would
// use the request's path MTU unchecked, so a request whose probe has not come is refused.
func (m *Machine) screenProbe(a arrival, ip mad.IPHeader, req *mad.REQ) bool {
	probed := IsMarked(m.guid) && IsMarked(req.GUID) && req.Transaction&probedBit != 0
	if !probed || m.cfg.ProbeCame(a.back, req.MTU) {
		return true
	}
	rej := &mad.REJ{Header: answering(req)}
	rej.SetMTU(req.MTU)
	copy(rej.Private[:], probeMissing)

	// The rejection is remembered. Otherwise a late probe would let in a repeat of the request,
	// which the client no longer waits for.
	m.conclude(m.admit(a, ip), rej, ErrDecided)
	return false
}

// RejectMTU turns down the reply to a request whose path MTU has proved too large.
func (m *Machine) RejectMTU(x *Exchange) {
	if x.state == answered {
		m.rejectReply(x, mad.ReasonMTU, &RejectError{Reason: mad.ReasonMTU})
	}
}
