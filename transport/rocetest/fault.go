package rocetest

import (
	"net/netip"
	"slices"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// A Fault makes one send request fail; see [Host.FailNext].
type Fault struct {
	_ struct{} // keyed literals only

	Status qp.Status // any of package qp's but Success

	// After lets the request take effect at the peer before it fails, as when only the
	// acknowledgement is lost. Later requests may then take effect too. Without After, none of the
	// request is sent.
	After bool

	// If picks the request; nil takes the next one. It runs within the device, perhaps during the
	// call that posts the request, and must not block or call the host or its devices.
	If func(WorkRequest) bool
}

// A WorkRequest is a send request that is about to start.
type WorkRequest struct {
	_ struct{} // keyed literals only

	QPN packet.QPN
	ID  uint64
	Op  qp.Opcode
}

// FailNext makes the next matching request of any queue pair on the host fail. The consequences are
// those of a real failure: the queue pair enters ERR (SQE for UC and UD) and flushes its other
// requests. For RemoteInvalidRequest, RemoteAccessError and RemoteOperationError, the peer's RC
// queue pair fails a moment later, with the event that belongs to the status.
//
// Several faults may be pending, and each applies to one request.
func (h *Host) FailNext(f Fault) {
	if f.Status == qp.Success || f.Status > qp.RNRRetryExceeded || f.Status == unusedStatus {
		h.net.t.Helper()
		h.net.t.Fatalf("rocetest: FailNext: %v is not a failure that the engine produces", f.Status)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.faults = append(h.faults, f)
}

// unusedStatus is LOC_EEC_OP_ERR, which belongs to a transport that RoCE lacks.
const unusedStatus = 3

func (h *Host) intercept(r engine.Request) engine.Fault {
	h.mu.Lock()
	defer h.mu.Unlock()
	i := slices.IndexFunc(h.faults, func(f Fault) bool {
		return f.If == nil || f.If(WorkRequest{QPN: r.QPN, ID: r.ID, Op: qp.Opcode(r.Op)})
	})
	if i < 0 {
		return engine.Fault{}
	}
	f := h.faults[i]
	h.faults = slices.Delete(h.faults, i, i+1)
	fault := engine.Fault{Status: uint8(f.Status), After: f.After}
	if f.Status == qp.RemoteInvalidRequest || f.Status == qp.RemoteAccessError || f.Status == qp.RemoteOperationError {
		fault.Struck = func() { h.net.refuse(r.Peer, r.PeerQPN, f.Status) }
	}
	return fault
}

// refuse fails the queue pair that is supposed to have refused a request.
func (n *Network) refuse(peer netip.AddrPort, qpn packet.QPN, status qp.Status) {
	n.mu.Lock()
	defer n.mu.Unlock()
	owner := n.sim.Owner(peer.Addr())
	i := slices.IndexFunc(n.hosts, func(h *Host) bool { return h.sim == owner })
	if i < 0 {
		return
	}
	for _, dev := range n.hosts[i].open() {
		if at := dev.Addr(); at.Port() == peer.Port() && (at.Addr() == peer.Addr() || at.Addr().IsUnspecified()) {
			dev.engine.Refuse(qpn, uint8(status))
		}
	}
}
