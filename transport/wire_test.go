package transport_test

import (
	"bytes"
	"errors"
	"math/bits"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A rawPeer is a plain UDP socket that a queue pair takes for its peer.
type rawPeer struct {
	*udpEnd
	socket *net.UDPConn
	addr   netip.AddrPort
	drops  chan packet.Drop
}

const rawPSN packet.PSN = 100

func newRawPeer(t *testing.T, cfg transport.Config, attr qp.Attr) *rawPeer {
	r := &rawPeer{socket: must(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})), drops: make(chan packet.Drop, 64)}
	t.Cleanup(func() { _ = r.socket.Close() })
	cfg.Addr, cfg.OnDrop = "127.0.0.1:0", func(d packet.Drop) { r.drops <- d }
	r.addr, r.udpEnd = netip.MustParseAddrPort(r.socket.LocalAddr().String()), openEnd(t, cfg, 64)
	if err := r.qp.Connect(qp.Endpoint{Addr: r.addr, QPN: 17, PSN: rawPSN}, attr); err != nil {
		t.Fatal(err)
	}
	return r
}

// write returns a valid WRITE of "data", after edit has had its way.
func (r *rawPeer) write(edit func(*packet.Packet)) []byte {
	remote := r.region.Remote()
	p := packet.Packet{Payload: []byte("data")}
	p.BTH = packet.BTH{Opcode: packet.RCWriteOnly, PKey: packet.DefaultPKey, DestQP: r.qp.QPN(), PSN: rawPSN, AckReq: true}
	p.RETH = packet.RETH{Addr: remote.Addr, RKey: remote.Key, Length: 4}
	edit(&p)
	return p.Append(nil)
}

func unchanged(*packet.Packet) {}

// send sends datagram with the ICRC that it would have from the address from.
func (r *rawPeer) send(datagram []byte, from netip.AddrPort) {
	var flow packet.Flow
	flow.Reset(from, r.dev.Addr())
	flow.Seal(datagram, packet.Ident{})
	must(r.socket.WriteToUDPAddrPort(datagram, r.dev.Addr()))
}

func (r *rawPeer) next() *packet.Packet {
	buf, p := make([]byte, 8192), new(packet.Packet)
	_ = r.socket.SetReadDeadline(time.Now().Add(time.Minute))
	if err := p.DecodeFromBytes(buf[:must(r.socket.Read(buf))], nil); err != nil {
		panic(err)
	}
	return p
}

func (r *rawPeer) written() (yes bool) {
	r.region.Do(func(buf []byte) { yes = bytes.HasPrefix(buf, []byte("data")) })
	return yes
}

var behindNAT = netip.MustParseAddrPort("192.0.2.1:4791") // only ever part of an ICRC

func TestEachDropIsCountedAndReported(t *testing.T) {
	r := newRawPeer(t, transport.Config{}, qp.Attr{})
	for _, tc := range []struct {
		datagram         []byte
		from             netip.AddrPort
		reason           packet.DropReason
		expected, actual string
	}{
		{nil, r.addr, packet.DropTruncated, "", ""},
		{r.write(unchanged)[:15], r.addr, packet.DropTruncated, "16", "15"},
		{r.write(unchanged)[:24], r.addr, packet.DropTruncated, "whole", "24 bytes"},
		{r.write(unchanged), behindNAT, packet.DropBadICRC, "0x", "0x"},
		{r.write(func(p *packet.Packet) { p.Version = 1 }), r.addr, packet.DropBadVersion, "version 0", "version 1"},
		{r.write(func(p *packet.Packet) { p.Opcode = 0x1F }), r.addr, packet.DropUnknownOpcode, "known", "0x1f"},
		{r.write(func(p *packet.Packet) { p.PKey = 1 }), r.addr, packet.DropBadPKey, "65535", "1"},
		{r.write(func(p *packet.Packet) { p.DestQP ^= 1 }), r.addr, packet.DropUnknownQP, "", ""},
		{r.write(func(p *packet.Packet) { p.DestQP = packet.MulticastQPN }), r.addr, packet.DropUnknownQP, "", ""},
		{r.write(func(p *packet.Packet) { p.Opcode = packet.UCWriteOnly }), r.addr, packet.DropWrongTransport, "RC", "UC_"},
		{r.write(func(p *packet.Packet) { p.PSN += 5 }), r.addr, packet.DropOutOfSequence, "0x000064", "0x000069"},
	} {
		before := r.dev.Stats().Drops[tc.reason]
		r.send(tc.datagram, tc.from)
		d := <-r.drops
		if d.Reason != tc.reason || d.Peer != r.addr || !strings.Contains(d.Expected, tc.expected) || !strings.Contains(d.Actual, tc.actual) {
			t.Errorf("reported %q, want %s with %q and %q", d, tc.reason, tc.expected, tc.actual)
		}
		if n := r.dev.Stats().Drops[tc.reason] - before; n != 1 || r.written() {
			t.Errorf("%s: counted %d times; written: %v", tc.reason, n, r.written())
		}
	}
}

func TestBadICRCsCanBeAccepted(t *testing.T) {
	r := newRawPeer(t, transport.Config{AcceptBadICRC: true}, qp.Attr{})
	r.send(r.write(unchanged), behindNAT)
	if p := r.next(); p.AETH.Syndrome != packet.ACK || !r.written() || r.qp.Stats().Drops[packet.DropBadICRC] != 1 {
		t.Errorf("answered %v; counted %v", p, r.qp.Stats().Drops)
	}
}

func TestNATIsExplained(t *testing.T) {
	r := newRawPeer(t, transport.Config{}, qp.Attr{Timeout: new(time.Millisecond)})
	r.send(r.write(unchanged), behindNAT)
	<-r.drops
	if err := r.qp.Do(t.Context(), qp.SendWR{Op: qp.Write}); !errors.Is(err, qp.RetryExceeded) || !strings.Contains(err.Error(), "failed its ICRC; NAT") {
		t.Errorf("got %v", err)
	}
}

func TestByteSwappedKeyIsLogged(t *testing.T) {
	core, logs := observer.New(zap.WarnLevel)
	r := newRawPeer(t, transport.Config{Logger: zap.New(core)}, qp.Attr{})
	r.send(r.write(func(p *packet.Packet) {
		p.RETH.RKey = packet.RKeyFromUint32(bits.ReverseBytes32(p.RETH.RKey.Uint32()))
	}), r.addr)
	if p := r.next(); p.AETH.Syndrome != packet.NAKRemoteAccess || r.written() {
		t.Errorf("answered %v", p)
	}
	entries := logs.FilterField(zap.String("reason", "rkey_swapped")).All()
	if len(entries) != 1 || !strings.Contains(entries[0].ContextMap()["actual"].(string), "looks byte-swapped") {
		t.Errorf("logged %v", logs.All())
	}
}

func TestCloseSendsTheACKThatIsOwed(t *testing.T) {
	// An application that answers at once has its ACKs held for the answer.
	r := newRawPeer(t, transport.Config{Poll: new(time.Second)}, qp.Attr{Timeout: new(time.Duration(0))})
	const messages = 20
	for i := range messages {
		must(r.qp.PostRecv(qp.RecvWR{SGL: []mr.Span{mr.Bytes(make([]byte, 4))}}))
		r.send(r.write(func(p *packet.Packet) { p.Opcode, p.PSN = packet.RCSendOnly, rawPSN.Add(i) }), r.addr)
		must(r.cq.Wait(t.Context(), make([]qp.Completion, 1)))
		if i < messages-1 {
			must(r.qp.PostSend(qp.SendWR{Op: qp.Send}))
		}
	}
	if err := r.dev.Close(); err != nil {
		t.Fatal(err)
	}
	for p := r.next(); p.Opcode != packet.RCAcknowledge || p.PSN != rawPSN.Add(messages-1); {
		p = r.next()
	}
}
