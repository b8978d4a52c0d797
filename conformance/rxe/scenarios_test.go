package rxe

import (
	"net/netip"
	"testing"
	"time"

	"github.com/goroce/roce/conformance/internal/responder"
	"github.com/goroce/roce/conformance/internal/script"
	"github.com/goroce/roce/conformance/rxe/lab"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/udp"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// TestScenarios plays the responder's scenarios against rxe. That checks the
// scripts, and through them the engine, and pins where rxe departs from them.
func TestScenarios(t *testing.T) {
	if l := lab.Shared(t); l.Kernel != "6.12" {
		t.Skipf("the scenarios know rxe as of Linux 6.12, not %s", l.Kernel)
	}
	l := startVerbsPeer(t)
	for _, setup := range bothFamilies {
		for _, scenario := range responder.Scenarios() {
			t.Run(setup.name+"/"+scenario.Name, func(t *testing.T) { playOnRxe(t, l, setup, scenario) })
		}
	}
}

func playOnRxe(t *testing.T, l *lab.Lab, setup verbsSetup, scenario responder.Scenario) {
	socket, err := udp.Network{}.Listen(netip.AddrPortFrom(setup.addr(l.Host), packet.Port), link.Options{Buffer: 1 << 20})
	orFatal(t, err)
	peer := script.NewPeer(t, script.Config{Socket: socket, Timeout: 5 * time.Second, Quiet: 100 * time.Millisecond})
	peer.Self.QPN, peer.Self.PSN = 0x000011, responder.FirstPSN

	setup.typ, setup.mtu, setup.size, setup.rnrRetries = qp.RC, responder.MTU, responder.Size, new(0)
	setup.qpRights, setup.rights = scenario.Access()
	setup.readOnly = setup.rights&mr.LocalWrite == 0
	kernel := newKernelEnd(t, l, setup)
	kernel.connect(qp.Endpoint{Addr: peer.Self.Addr, QPN: peer.Self.QPN, PSN: peer.Self.PSN}, setup)
	peer.Subject = script.End{Addr: kernel.self.Addr, QPN: kernel.self.QPN, PSN: kernel.self.PSN}

	scenario.Play(&responder.Stage{
		Peer: peer, Application: kernelApplication{kernel}, T: t, RXE: true,
		Region: script.Memory{Addr: kernel.memory.Addr, Key: kernel.memory.Key},
	})
	peer.Silence()
}

type kernelApplication struct{ end *kernelEnd }

func (a kernelApplication) PostRecv(offset, length int)   { a.end.recv(0, offset, length) }
func (a kernelApplication) NextCompletion() qp.Completion { return a.end.wait() }
func (a kernelApplication) Put(offset int, data []byte)   { a.end.put(offset, data) }
func (a kernelApplication) Contents() []byte              { return a.end.get(0, responder.Size) }
