package transport

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// This file takes an ICMP error to whoever sent the packet that it quotes. Each of them checks
// a number that only somebody who has seen that packet can know.

// A remoteQP is what a packet of a connection is addressed to.
type remoteQP struct {
	device netip.AddrPort // without a zone
	qpn    packet.QPN
}

func remoteQPAt(device netip.AddrPort, qpn packet.QPN) remoteQP {
	return remoteQP{netip.AddrPortFrom(device.Addr().WithZone(""), device.Port()), qpn}
}

// connections finds a device's RC connections by their other ends. It is safe for concurrent use.
type connections struct {
	mu       sync.Mutex
	byRemote map[remoteQP]*listedQP
}

type listedQP struct {
	owner    engine.Owner
	checking bool // an error is on its way there, so a flood of them starts no more goroutines
}

func (cs *connections) add(remote remoteQP, owner engine.Owner) (remove func()) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.byRemote == nil {
		cs.byRemote = make(map[remoteQP]*listedQP)
	}
	listed := &listedQP{owner: owner}
	cs.byRemote[remote] = listed
	return func() {
		cs.mu.Lock()
		defer cs.mu.Unlock()
		if cs.byRemote[remote] == listed {
			delete(cs.byRemote, remote)
		}
	}
}

// bounced may be called within a step, and so leaves the check to a goroutine.
func (cs *connections) bounced(remote remoteQP, psn packet.PSN) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	listed := cs.byRemote[remote]
	if listed == nil || listed.checking {
		return
	}
	listed.checking = true
	go func() {
		listed.owner.Bounced(psn)
		cs.mu.Lock()
		defer cs.mu.Unlock()
		listed.checking = false
	}()
}

// receiveBounce is called by whoever uses a socket, and does not wait.
func (d *Device) receiveBounce(b link.Bounce) {
	if len(b.Quote) < link.BTHLen {
		return
	}
	switch qpn := link.DestQP(b.Quote); {
	case qpn == packet.ManagementQPN:
		var p packet.Packet
		if engine.Decode(&p, b.Quote) != "" {
			return
		}
		if msg, err := mad.Parse(p.Payload); err == nil {
			d.eng.Manager.Undelivered(b.Dst, msg, b.Cause)
		}
	case !errors.Is(b.Cause, link.ErrPortClosed): // a route may come back before the retries have run out
	case qpn == hello.QPN:
		if token, ok := hello.QuotedToken(b.Quote); ok {
			d.eng.Keepalive.TakeBounce(token)
		}
	case !packet.Opcode(b.Quote[0]).IsResponse():
		d.connections.bounced(remoteQPAt(b.Dst, qpn), link.PSN(b.Quote))
	}
}
