package main

import (
	"crypto/sha256"
	"fmt"
)

const (
	version      = 0x00010300 // NVMe 1.3
	identifySize = 4096
)

// These are the values of the Identify command's CNS field, which selects the data to return.
const (
	identifyNamespace     = 0
	identifyController    = 1
	identifyNamespaceList = 2
	identifyNamespaceIDs  = 3
)

// identify answers Identify. Fields have the specification's names and offsets,
// and those left zero mean "not supported" or "not reported".
func (c *controller) identify(r *request) error {
	page := make([]byte, identifySize)
	switch what := uint8(r.CDW10); {
	case what == identifyController:
		c.describe(page)
	case what == identifyNamespaceList && r.NSID < allNamespaces-1:
		if r.NSID < namespaceID { // the list starts after NSID
			le.PutUint32(page, namespaceID)
		}
	case what > identifyNamespaceIDs:
		return invalidField
	case r.NSID != namespaceID:
		return invalidNamespace
	case what == identifyNamespace:
		c.target.namespace.describe(page)
	default:
		uuid := c.target.uuid()
		page[0], page[1] = 3, byte(len(uuid)) // NIDT: a UUID; NIDL
		copy(page[4:], uuid)
	}
	return r.deliver(page)
}

func (c *controller) describe(page []byte) {
	copy(page[4:], fmt.Sprintf("%x", c.target.uuid()[:10])) // SN
	copy(page[24:], fmt.Sprintf("%-40s", "roce nvmeof"))    // MN
	copy(page[64:], fmt.Sprintf("%-8s", "1"))               // FR

	page[76] = 1 << 1                         // CMIC: there may be other controllers
	page[77] = maxTransferShift               // MDTS
	le.PutUint16(page[78:], c.id)             // CNTLID
	le.PutUint32(page[80:], version)          // VER
	le.PutUint32(page[96:], 1)                // CTRATT: 128-bit host identifiers
	page[260] = 1<<1 | 1                      // FRMW: one slot, read-only
	le.PutUint16(page[320:], 10)              // KAS: keep-alive, in steps of a second
	page[512], page[513] = 0x66, 0x44         // SQES, CQES: 64 and 16 bytes
	le.PutUint16(page[514:], maxQueueSize)    // MAXCMD
	le.PutUint32(page[516:], namespaceID)     // NN
	page[525] = 1                             // VWC: writes need a flush
	le.PutUint32(page[536:], 1<<20|1<<2|1)    // SGLS: in-capsule and keyed
	copy(page[768:], c.target.nqn)            // SUBNQN
	le.PutUint32(page[1792:], capsuleSize/16) // IOCCSZ
	le.PutUint32(page[1796:], 1)              // IORCSZ: a bare completion
	page[1803] = 1                            // MSDBD: one descriptor per command
}

func (ns *namespace) describe(page []byte) {
	le.PutUint64(page[0:], ns.blocks)  // NSZE
	le.PutUint64(page[8:], ns.blocks)  // NCAP
	le.PutUint64(page[16:], ns.blocks) // NUSE
	page[30] = 1                       // NMIC: all controllers share it
	page[130] = blockShift             // LBAF0.LBADS
}

// uuid returns the namespace's UUID. It is derived from the NQN so that it stays the same across restarts: a
// host that reconnects and finds another UUID drops the disk.
func (t *target) uuid() []byte {
	sum := sha256.Sum256([]byte(t.nqn))
	sum[6] = sum[6]&0x0f | 0x80 // version 8
	sum[8] = sum[8]&0x3f | 0x80 // the standard variant
	return sum[:16]
}
