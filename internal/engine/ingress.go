package engine

import (
	"encoding/binary"
	"fmt"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// An Ingress checks one socket's datagrams and sorts them into inboxes.
type Ingress struct {
	Host *Host
	flow packet.Flow
}

// Receive is a [link.Receiver].
func (in *Ingress) Receive(b *link.Batch) (taken bool) {
	h := in.Host
	h.traffic.packetsReceived.Add(uint64(max(b.Len(), 1)))
	h.traffic.bytesReceived.Add(uint64(len(b.Buf)))
	if len(b.Buf) == 0 {
		h.Drop(packet.Drop{Reason: packet.DropTruncated, Peer: b.Src})
		return false
	}
	in.flow.Reset(b.Src, b.Dst)

	// A run is a stretch of intact datagrams for one queue pair.
	var (
		guess    packet.Ident
		runQP    packet.QPN
		runStart int
	)
	for i, datagram := range b.All() {
		ident, intact := in.flow.Verify(datagram, guess)
		guess = ident
		guess.ID++
		if h.Tap != nil {
			h.Tap(b.Datagram(datagram, ident))
		}
		intact = intact || in.reject(b, datagram, ident)
		if qpn, at := link.DestQP(datagram), i*b.Size; qpn != runQP || !intact {
			in.deliver(b, runQP, runStart, at)
			runQP, runStart = qpn, at
		}
		if !intact {
			runStart += len(datagram)
		}
	}
	return in.deliver(b, runQP, runStart, len(b.Buf))
}

// reject counts a datagram that failed its check, and reports whether to use
// it all the same.
func (in *Ingress) reject(b *link.Batch, datagram []byte, ident packet.Ident) (use bool) {
	h := in.Host
	d := packet.Drop{Reason: packet.DropBadICRC, Peer: b.Src, QPN: link.DestQP(datagram)}
	if len(datagram) < packet.MinLen {
		d.Reason = packet.DropTruncated
		h.Drop(Detail(h, d, packet.MinLen, len(datagram)))
		return false
	}
	if h.wantsDetail(d.Reason) {
		d.Actual = fmt.Sprintf("0x%08x", binary.LittleEndian.Uint32(datagram[len(datagram)-4:]))
		d.Expected = fmt.Sprintf("0x%08x", in.flow.Seal(append([]byte(nil), datagram...), ident))
	}
	if p := h.port(d.QPN); p != nil {
		p.Drop(d)
	} else {
		h.Drop(d)
	}
	return h.AcceptBadICRC
}

// deliver hands on b.Buf[from:to], and reports whether it gave b itself away.
func (in *Ingress) deliver(b *link.Batch, qpn packet.QPN, from, to int) (taken bool) {
	if from == to {
		return false
	}
	h := in.Host
	switch multicast := b.Dst.Addr().IsMulticast(); {
	case multicast != (qpn == packet.MulticastQPN):
	case multicast:
		members := h.group(b.Dst.Addr()).members
		for _, p := range members {
			p.put(b.Clone(from, to), b.Loan)
		}
		if len(members) > 0 {
			return false
		}
	case qpn == packet.ManagementQPN:
		for at := from; at < to; at += b.Size {
			h.Management(b.Path, b.Buf[at:min(at+b.Size, to)])
		}
		return false
	default:
		if p := h.port(qpn); p != nil {
			loan := b.Loan
			if taken = to-from == len(b.Buf) && h.canPin(b); !taken {
				b = b.Clone(from, to)
			}
			p.put(b, loan)
			return taken
		}
	}
	for at := from; at < to; at += b.Size {
		h.Drop(packet.Drop{Reason: packet.DropUnknownQP, Peer: b.Src, QPN: qpn})
	}
	return false
}

// Decode decodes datagram into p, and returns the reason to drop it, if any.
func Decode(p *packet.Packet, datagram []byte) (reason packet.DropReason) {
	const memberBit = 0x8000
	//nolint:errorlint // the codec returns its sentinels unwrapped
	switch err := p.DecodeFromBytes(datagram, nil); {
	case err == packet.ErrVersion:
		return packet.DropBadVersion
	case err == packet.ErrOpcode:
		return packet.DropUnknownOpcode
	case err != nil:
		return packet.DropTruncated
	case p.PKey|memberBit != packet.DefaultPKey:
		return packet.DropBadPKey
	}
	return ""
}
