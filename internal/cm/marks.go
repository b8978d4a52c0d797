package cm

import (
	"bytes"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
)

// This file has the marks that a device with this module's extensions puts in standard messages, in
// fields whose values are the sender's to choose. docs/internals/extensions.md has the formats.

const (
	// The GUID of such a device is guidMark, a locally administered prefix, and then the low bits
	// of its instance ID, which is new each time that the device is opened.
	guidMark     = 0x72_6f_63 << instanceBits
	instanceBits = 40
	instanceMask = 1<<instanceBits - 1

	// probedBit, in the transaction ID of such a device's REQ, says that the path MTU is not
	// settled, and that a probe packet of that size was sent first.
	probedBit = 1 << 63

	// probeMissing is the private data of the REJ for such a REQ whose probe has not come.
	probeMissing = "roce: no probe"

	// MustEncrypt is the private data with which a device that encrypts refuses an unencrypted
	// request.
	MustEncrypt = "roce: encryption is required"
)

// MarkedGUID returns the GUID for an instance of a device with extensions.
func MarkedGUID(instance uint64) mad.GUID { return mad.GUID(guidMark | instance&instanceMask) }

// IsMarked reports whether a GUID is that of a device with extensions. One random GUID in 16
// million has the mark by chance, so a true result is a reason to ask the peer, and not proof.
func IsMarked(guid mad.GUID) bool { return guid&^instanceMask == guidMark }

// ProbeMissing reports whether the peer asks for the path MTU to be settled first.
func (r *RejectError) ProbeMissing() bool {
	return r.Reason == mad.ReasonMTU && bytes.HasPrefix(r.Data, []byte(probeMissing))
}

// DemandsEncryption reports whether the private data of a rejection is MustEncrypt.
func DemandsEncryption(data []byte) bool { return bytes.HasPrefix(data, []byte(MustEncrypt)) }

// newTransaction returns the transaction ID of a request.
func (m *Manager) newTransaction(probed bool) uint64 {
	switch id := m.cfg.Rand(); {
	case !IsMarked(m.cfg.GUID):
		return id
	case probed:
		return id | probedBit
	default:
		return id &^ probedBit
	}
}

// lacksProbe reports whether req has announced a probe that has not come. Such a request is refused,
// since the application's queue pair would use its path MTU unchecked.
func (m *Manager) lacksProbe(back link.Envelope, req *mad.REQ) bool {
	return IsMarked(m.cfg.GUID) && IsMarked(req.GUID) && req.Transaction&probedBit != 0 && !m.cfg.ProbeCame(back, req.MTU)
}
