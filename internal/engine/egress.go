package engine

import (
	"net/netip"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// An exit is the engine as its paths see it: a path.Exit.
type exit Engine

// Leaving shows the tap a batch before it is sent. Afterwards the reader could already
// have shown it the answer.
func (e *exit) Leaving(b *link.Batch) {
	if e.Tap == nil {
		return
	}
	for i, datagram := range b.All() {
		d := b.Datagram(datagram, b.Ident(i))
		d.Outbound = true
		e.Tap(d)
	}
}

func (e *exit) Send(b *link.Batch) error {
	if e.pmtus.count.Load() > 0 {
		if err := (*Engine)(e).checkPMTU(b); err != nil {
			return err
		}
	}
	if e.Seal != nil {
		return e.Seal.Send(b)
	}
	return (*Engine)(e).sendAsItIs(b)
}

func (e *exit) SourcePorts(local netip.Addr) []uint16 { return e.Sockets.SourcePorts(local) }

// Left counts a batch as sent, or each of its datagrams as dropped.
func (e *exit) Left(b *link.Batch, err error) {
	if err == nil {
		e.traffic.packetsSent.Add(uint64(b.Len()))
		e.traffic.bytesSent.Add(uint64(len(b.Buf)))
		return
	}
	for range b.Len() {
		(*Engine)(e).Drop(packet.Drop{Reason: packet.DropSendFailed, Peer: b.Dst, Actual: err.Error()})
	}
}
