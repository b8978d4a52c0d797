package path

import (
	"net/netip"
	"time"
)

// This file is the choice of a flow's UDP source port. Switches, bonds and the peer's kernel
// choose a way or a queue from the ports, so flows on several can use several.

// spreadPause is how long new flows keep to the listening port after another has not got through.
const spreadPause = time.Minute

// Spread moves a flow that has been aimed at its peer to the next of the device's source ports.
// It stays there until Close or Unspread.
func (f *Flow) Spread() {
	p := f.path
	ports := f.device.Exit.SourcePorts(f.aim.Src.Addr())
	if len(ports) > 1 && p.now() >= time.Duration(p.spreadFrom.Load()) {
		f.port = ports[(p.spreadFlows.Add(1)-1)%uint32(len(ports))]
		f.address()
	}
}

// IsSpread reports whether the flow sends from another port than the device listens at.
func (f *Flow) IsSpread() bool { return f.writer.envelope.Src != f.aim.Src }

// Unspread moves the flow to the listening port, because its packets seem not to arrive. A
// firewall that admits only answers knows no other.
func (f *Flow) Unspread() {
	f.path.spreadFrom.Store(int64(f.path.now() + spreadPause))
	f.port = 0
	f.address()
}

// address has the packets that follow sent as the flow is aimed, from its own port if it has one.
func (f *Flow) address() {
	f.writer.flush()
	f.writer.envelope = f.aim
	f.writer.envelope.Tunnel = f.tunnel
	if f.port != 0 {
		f.writer.envelope.Src = netip.AddrPortFrom(f.aim.Src.Addr(), f.port)
	}
}
