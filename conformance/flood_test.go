package conformance

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func errorOf[T any](_ T, err error) error { return err }

func TestEachLimitIsRefusedClearly(t *testing.T) {
	const limit = 3
	limits := transport.Limits{QPs: limit, Regions: limit, QueueDepth: limit, CQSize: limit, SGEs: limit, Inline: limit, ReadDepth: limit}
	var (
		dev *transport.Device
		pd  *mr.PD
		cq  *qp.CQ
	)
	newQP := func(cfg qp.Config) (*qp.QP, error) {
		cfg.SendCQ = cq
		return dev.NewQP(pd, cfg)
	}
	connect := func(attr qp.Attr) error {
		q := must(newQP(qp.Config{}))
		return q.Connect(q.Endpoint(), attr)
	}
	// Each is tried with n from 1 up.
	for words, try := range map[string]func(n int) error{
		"allows 3 QPs":              func(int) error { return errorOf(newQP(qp.Config{})) },
		"allows 3 regions":          func(int) error { return errorOf(pd.Register(nil, mr.Config{})) },
		"3 regions and windows":     func(int) error { return errorOf(pd.NewWindow(mr.Type1)) },
		"SendDepth is 4":            func(n int) error { return errorOf(newQP(qp.Config{SendDepth: n})) },
		"RecvDepth is 4":            func(n int) error { return errorOf(newQP(qp.Config{RecvDepth: n})) },
		"MaxSGE is 4":               func(n int) error { return errorOf(newQP(qp.Config{MaxSGE: n})) },
		"MaxInline is 4":            func(n int) error { return errorOf(newQP(qp.Config{MaxInline: n})) },
		"new SRQ: limit reached: D": func(n int) error { return errorOf(dev.NewSRQ(pd, qp.SRQConfig{Depth: n})) },
		"new CQ":                    func(n int) error { return errorOf(dev.NewCQ(n)) },
		"resize CQ":                 func(n int) error { return cq.Resize(n) },
		"InitiatorDepth is 4":       func(n int) error { return connect(qp.Attr{InitiatorDepth: &n}) },
		"ResponderDepth is 4":       func(n int) error { return connect(qp.Attr{ResponderDepth: &n}) },
	} {
		if limits.QPs = limit; !strings.Contains(words, "QPs") {
			limits.QPs = 0
		}
		dev = rocetest.NewNetwork(t, rocetest.Config{}).NewHost().Open(transport.Config{Addr: "10.0.0.1", Limits: limits})
		pd, cq = dev.NewPD(), must(dev.NewCQ(1))
		for n := 1; n <= limit; n++ {
			if err := try(n); err != nil {
				t.Errorf("%d is within the limit: %v", n, err)
			}
		}
		if err := try(limit + 1); !errors.Is(err, transport.ErrLimit) || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want ErrLimit and %q", err, words)
		}
	}
}

func TestPendingConnectionsAreLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 3
		s := &cmStage{stage: newStage(t, setup{device: transport.Config{Limits: transport.Limits{PendingConnections: limit}}})}
		s.listener = must(s.dev.Listen(":7471"))
		for id := range mad.CommID(limit + 2) {
			s.InjectCM(connectionRequest(s.Self.Addr, ipv4.engine, firstID+id))
		}
		pending := 0
		for s.request() != nil {
			pending++
		}
		if s.dropped(packet.DropRefused, 2); pending != limit {
			t.Errorf("%d requests are pending, want %d", pending, limit)
		}
	})
}

// A flooder sends junk and connection requests from a socket of its own, which
// every request names as the place for its answer.
type flooder struct {
	socket *net.UDPConn
	to     netip.AddrPort
	qpn    packet.QPN // of an established connection
	rand   *rand.Rand
	noise  []byte
}

func (f *flooder) addr() netip.AddrPort { return f.socket.LocalAddr().(*net.UDPAddr).AddrPort() }

func (f *flooder) datagram(i int) []byte {
	p := &packet.Packet{Payload: f.noise[f.rand.IntN(len(f.noise)):]}
	p.Opcode, p.PKey, p.DestQP = packet.RCWriteOnly, 0x1234, f.qpn // the peer has this IP address too
	switch i % 6 {
	case 0:
		return p.Payload
	case 1:
		p.DestQP = packet.QPN(f.rand.Uint32N(uint32(packet.MulticastQPN)))
	case 2:
		p.Opcode, p.PKey, p.DestQP, p.DETH.QKey = packet.UDSendOnly, packet.DefaultPKey, packet.ManagementQPN, mad.QKey
	case 3, 4:
		p = management(connectionRequest(f.addr(), f.to.Addr(), firstID+mad.CommID(i)))
	}
	var flow packet.Flow
	raw := p.Append(nil)
	flow.Reset(f.addr(), f.to)
	flow.Seal(raw, packet.Ident{})
	return raw
}

func heapInUse() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func echo(ctx context.Context, l *transport.Listener) {
	conn, err := l.Accept(ctx)
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	go func() { _, _ = l.Accept(ctx) }() // answers the flood's requests, none of which completes
	for err == nil {
		var m transport.Message
		if m, err = conn.Recv(ctx, nil); err == nil {
			err = conn.Send(ctx, m.Data)
		}
	}
}

func TestConnectionSurvivesAFlood(t *testing.T) {
	const (
		rounds, perRound = 300, 200
		backlog          = 128
		heapBound        = 12 << 20 // of a flood of about 80 MiB, with 20,000 requests
	)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	f := &flooder{socket: must(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})), rand: rand.New(rand.NewPCG(1, 1)), noise: make([]byte, 4096)}
	t.Cleanup(func() { _ = f.socket.Close() })
	must(rand.NewChaCha8([32]byte{}).Read(f.noise))
	open := func(cfg transport.Config) *transport.Device {
		cfg.Addr = "127.0.0.1:0"
		dev := must(transport.Open(cfg))
		t.Cleanup(func() { _ = dev.Close() })
		return dev
	}
	var serverQP atomic.Uint32
	client := open(transport.Config{Tap: func(d packet.Datagram) {
		if qpn := link.DestQP(d.Payload); d.Outbound && qpn != packet.ManagementQPN {
			serverQP.Store(uint32(qpn))
		}
	}})
	server := open(transport.Config{})
	l := must(server.ListenWith(":7471", transport.ListenConfig{Backlog: backlog}))
	go echo(ctx, l)
	conn := must(client.Dial(ctx, l.Addr().String()))
	defer func() { _ = conn.Close() }()

	before, peak := heapInUse(), int64(0)
	for round := range rounds {
		message := bytes.Repeat(f.noise[round:], 4)
		err := conn.Send(ctx, message)
		f.to, f.qpn = server.Addr(), packet.QPN(serverQP.Load())
		for i := range perRound {
			_, _ = f.socket.WriteToUDPAddrPort(f.datagram(round*perRound+i), f.to) // a full buffer is just loss
		}
		if m, failed := conn.Recv(ctx, nil); errors.Join(err, failed) != nil || !bytes.Equal(m.Data, message) {
			t.Fatalf("message %d came back wrong: %v", round, errors.Join(err, failed))
		}
		if round%50 == 49 {
			peak = max(peak, heapInUse()-before)
		}
	}
	stats := server.Stats()
	t.Logf("the heap grew by %d KiB; %d QPs; drops: %v", peak>>10, stats.QPs, stats.Drops)
	if peak > heapBound || stats.QPs > 1+backlog {
		t.Errorf("want at most %d KiB and %d QPs", heapBound>>10, 1+backlog)
	}
	for _, reason := range []packet.DropReason{packet.DropBadICRC, packet.DropBadPKey, packet.DropUnknownQP, packet.DropBadMAD, packet.DropRefused} {
		if stats.Drops[reason] == 0 {
			t.Errorf("the flood caused no drop for %s", reason)
		}
	}
}
