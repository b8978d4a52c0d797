package qp

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// ownQKey, set in a request's Q_Key, stands for the queue pair's own.
const ownQKey packet.QKey = 1 << 31

// A Destination is where datagrams are sent. As in libibverbs, a QKey whose top bit is set stands
// for the sending queue pair's own QKey, as nil does.
type Destination struct {
	_ struct{} // keyed literals only

	Addr   netip.AddrPort // a host or a multicast group; a port of 0 means 4791
	QPN    packet.QPN     // unused for a group
	QKey   *packet.QKey   // the default is the sending queue pair's own
	Source netip.Addr     // the default is the local address that reaches Addr

	TrafficClass uint8
	HopLimit     uint8 // the default is the system's
}

// An AddressHandle is a resolved [Destination], for [SendWR.To]. Any UD queue pair of its device
// may use it, and it need not be destroyed.
type AddressHandle struct {
	eng   *engine.Engine
	route engine.Route
	qpn   packet.QPN
	qkey  packet.QKey
}

// MTU returns the length of the longest datagram that can be sent to h.
func (h *AddressHandle) MTU() int { return h.route.MTU }

// NewAddressHandle finds the route to d.
func (q *QP) NewAddressHandle(d Destination) (_ *AddressHandle, err error) {
	defer wrap(&err, "new address handle")
	h := &AddressHandle{eng: q.eng, qpn: d.QPN, qkey: *cmp.Or(d.QKey, new(ownQKey))}
	ip := d.Addr.Addr()
	if ip.IsMulticast() || ip.Unmap().Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "" {
		d.Source = cmp.Or(d.Source, q.shown.settings().source) // no route tells the interface
	}
	if ip.IsMulticast() {
		h.qpn = packet.MulticastQPN
	} else if d.QPN == 0 || d.QPN >= packet.MulticastQPN {
		return nil, fmt.Errorf("QP number %v is reserved or over 24 bits", d.QPN)
	}
	if h.route, err = q.eng.Route(d.Source, d.Addr); err != nil {
		return nil, err
	}
	h.route.TrafficClass, h.route.HopLimit = d.TrafficClass, d.HopLimit
	return h, nil
}

// Sender returns the destination for an answer to a datagram, given the datagram's completion and
// its receive buffer. A packet does not tell at which UDP port its sender listens, so if that port
// is not 4791, change the port in Addr.
func Sender(c Completion, buf []byte) (Destination, error) {
	if c.Flags&WithGRH == 0 || len(buf) < GRHLen {
		return Destination{}, errors.New("qp: not the completion and the buffer of a UD receive")
	}
	d := Destination{QPN: c.SrcQP}
	var from netip.Addr
	if buf[0]>>4 == 6 {
		from, d.Source = netip.AddrFrom16([16]byte(buf[8:])), netip.AddrFrom16([16]byte(buf[24:]))
		d.TrafficClass = buf[0]<<4 | buf[1]>>4
	} else {
		ip := buf[GRHLen-ipv4HeaderLen:]
		from, d.Source, d.TrafficClass = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:])), ip[1]
	}
	if d.Source.IsMulticast() {
		d.Source = netip.Addr{}
	}
	d.Addr, d.TrafficClass = netip.AddrPortFrom(from, packet.Port), d.TrafficClass&^link.ECNMask // ECN is the network's
	return d, nil
}
