package conformance

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/transport"
)

const servicePort = 7471

// connectionRequest returns a valid REQ from a device at from.
func connectionRequest(from netip.AddrPort, to netip.Addr, id mad.CommID) *mad.REQ {
	req := &mad.REQ{
		Header:  mad.Header{Transaction: uint64(id), Local: id},
		Offer:   mad.Offer{GUID: 1, QPN: packet.QPN(id), ResponderDepth: 1, InitiatorDepth: 1, RNRRetries: 7},
		Service: mad.SpaceTCP + servicePort, PKey: packet.DefaultPKey, MTU: mtu,
		Retries: 7, AckTimeout: 17, LocalTimeout: 20, RemoteTimeout: 20, MaxRetries: 15, HopLimit: 64,
		LocalLID: from.Port(), RemoteLID: 0xFFFF, LocalGID: from.Addr(), RemoteGID: to,
	}
	copy(req.Private[:], mad.IPHeader{Src: from, Dst: to}.Append(nil))
	return req
}

func management(msg mad.Message) *packet.Packet {
	p := &packet.Packet{Payload: mad.Append(nil, msg)}
	p.Opcode, p.PKey, p.DestQP = packet.UDSendOnly, packet.DefaultPKey, packet.ManagementQPN
	p.DETH.QKey, p.DETH.SrcQP = mad.QKey, packet.ManagementQPN
	return p
}

// A cmVictim listens and dials, and has one connection to the peer already.
type cmVictim struct {
	*victim
	ctx   context.Context
	calls sync.WaitGroup
	conn  *transport.Conn
}

const firstID mad.CommID = 0x20

func (v *cmVictim) request(from netip.Addr, id mad.CommID) *mad.REQ {
	return connectionRequest(netip.AddrPortFrom(from, packet.Port), v.addrs.engine, id)
}

// said returns the messages that the device has sent.
func (v *cmVictim) said() (messages []mad.Message) {
	for _, p := range v.history() {
		if p.DestQP == packet.ManagementQPN {
			messages = append(messages, must(mad.Parse(p.Payload)))
		}
	}
	return messages
}

func answering(msg mad.Message) mad.Header {
	h := msg.Head()
	return mad.Header{Transaction: h.Transaction, Local: h.Remote, Remote: h.Local}
}

func (v *cmVictim) establish(l *transport.Listener) {
	input, accepted := v.tape, make(chan *transport.Conn)
	v.tape = nil
	go func() { accepted <- must(l.Accept(v.ctx)) }()
	v.inject(v.addrs.peer, management(v.request(v.addrs.peer, firstID)))
	v.inject(v.addrs.peer, management(&mad.RTU{Header: answering(v.said()[0])}))
	v.conn, v.tape = <-accepted, input
}

// forge makes any message, mostly for an exchange that exists.
func (v *cmVictim) forge(from netip.Addr) *packet.Packet {
	t, said := &v.tape, v.said()
	h := answering(said[len(said)-1-int(t.next())%len(said)])
	req := v.request(pick(t, from, from, v.addrs.peer), firstID+mad.CommID(t.next()%8))
	if h.Local == 0 {
		h.Local = req.Local
	}
	lookup := &mad.SIDRREQ{Header: req.Header, PKey: packet.DefaultPKey, Service: mad.SpaceUDP + servicePort}
	copy(lookup.Private[:], req.Private[:])
	rej := &mad.REJ{Header: h, Reason: mad.Reason(t.next() % 32)}
	if pick(t, false, true) {
		rej.SetMTU(256 << (t.next() % 5))
	}
	p := management(pick[mad.Message](t, req, req, lookup, rej,
		&mad.REP{Header: h, Offer: req.Offer}, &mad.RTU{Header: h}, &mad.MRA{Header: h}, &mad.SIDRREP{Header: h},
		&mad.DREQ{Header: h, RemoteQPN: said[0].(*mad.REP).QPN}, &mad.DREP{Header: h}))
	for range pick(t, 0, 0, 1, 1, 2, 5) {
		p.Payload[t.next()] = t.next()
	}
	return p
}

// call has the application start something that lasts until the peer plays along.
func (v *cmVictim) call(l *transport.Listener) {
	peer := net.JoinHostPort(v.addrs.peer.String(), "7471")
	connect := pick(&v.tape,
		func() (*transport.Conn, error) { return l.Accept(v.ctx) },
		func() (*transport.Conn, error) { return v.dev.Dial(v.ctx, peer) },
		func() (*transport.Conn, error) {
			_, _, _ = v.dev.Lookup(v.ctx, peer, nil)
			return nil, net.ErrClosed
		})
	stay := pick(&v.tape, 0, time.Second, time.Minute)
	v.calls.Go(func() {
		if conn, err := connect(); err == nil {
			ctx, cancel := context.WithTimeout(v.ctx, stay)
			defer cancel()
			_, _ = conn.Recv(ctx, nil)
			_ = conn.Close()
		}
	})
	synctest.Wait()
}

func (v *cmVictim) move(l *transport.Listener) {
	switch pick(&v.tape, "peer", "peer", "peer", "peer", "call", "call", "pause", "stranger") {
	case "peer":
		v.inject(v.addrs.peer, v.forge(v.addrs.peer))
	case "call":
		v.call(l)
	case "pause":
		v.pause()
	case "stranger":
		p, before := v.forge(v.addrs.stranger), v.conn.Err()
		if v.inject(v.addrs.stranger, p); before == nil && v.conn.Err() != nil {
			v.t.Fatalf("%x from the wrong address ended the connection: %v", p.Payload, v.conn.Err())
		}
	}
}

// FuzzConnectionManager sends a device messages that are intact but may be wrong.
func FuzzConnectionManager(f *testing.F) {
	addRandomTapes(f, 50)
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			v := &cmVictim{victim: newVictim(t, input), ctx: ctx}
			l := must(v.dev.ListenWith(":7471", transport.ListenConfig{Backlog: 4, Conn: transport.ConnConfig{PeerTimeout: new(time.Duration(0))}}))
			must(v.dev.ListenWith(":7471", transport.ListenConfig{Datagram: true}))
			v.establish(l)
			for i := 0; i < maxMoves && len(v.tape) > 0; i++ {
				v.move(l)
			}
			cancel()
			v.calls.Wait()
			_, _ = v.conn.Close(), l.Close()
			if synctest.Wait(); v.dev.Stats().QPs != 0 {
				t.Errorf("%d queue pairs outlive their connections", v.dev.Stats().QPs)
			}
		})
	})
}
