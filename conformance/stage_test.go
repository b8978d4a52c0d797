package conformance

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/conformance/internal/responder"
	"github.com/goroce/roce/conformance/internal/script"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

const (
	mtu = responder.MTU
	ms  = time.Millisecond

	// moment is how long Expect waits and Silence listens. No time-out or
	// probe is that short, so a packet that is expected comes without one.
	moment = 100 * time.Microsecond
)

// A family is the addresses of a stage.
type family struct{ engine, peer, stranger netip.Addr }

var (
	ipv4 = family{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.0.0.3")}
	ipv6 = family{netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd00::2"), netip.MustParseAddr("fd00::3")}
)

// far is memory that the scripted peer pretends to have.
var far = script.Memory{Addr: 0x7F00_1234_5000, Key: packet.RKeyFromUint32(0x01020304)}

// A setup says how a stage differs from the usual one.
type setup struct {
	family family
	device transport.Config
	attr   qp.Attr
	access mr.Access // of the region
	size   int       // of the region
	cqSize int

	packing hello.Versions // that the peer offers beside selective repeat
}

// A stage is a scripted peer facing a device of the real engine.
type stage struct {
	*script.Peer
	t      *testing.T
	dev    *transport.Device
	eng    *engine.Engine
	pd     *mr.PD
	cq     *qp.CQ
	qp     *qp.QP
	region *mr.Region

	packing hello.Versions
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// newStage returns a stage whose RC queue pair is in RESET.
func newStage(t *testing.T, su setup) *stage {
	addrs := cmp.Or(su.family, ipv4)
	n := simnet.New(simnet.Config{})
	t.Cleanup(n.Close)
	here, there := must(n.NewHost(addrs.engine)), must(n.NewHost(addrs.peer))
	s := &stage{t: t, packing: su.packing, Peer: script.NewPeer(t, script.Config{
		Socket: must(there.Listen(netip.AddrPortFrom(addrs.peer, packet.Port), link.Options{})),
		Send:   there.Inject, Timeout: moment, Quiet: moment,
	})}
	su.device.Addr = addrs.engine.String()
	dev, eng, err := transport.OpenOn(engine.Env{Network: here, Seed: new([32]byte)}, su.device)
	s.check(err)
	t.Cleanup(func() { _ = dev.Close() })
	s.dev, s.eng = dev, eng
	s.pd, s.cq = s.dev.NewPD(), must(s.dev.NewCQ(cmp.Or(su.cqSize, 256)))
	access := cmp.Or(su.access, mr.LocalWrite|mr.RemoteWrite|mr.RemoteRead|mr.RemoteAtomic)
	s.region = must(s.pd.Register(make([]byte, cmp.Or(su.size, responder.Size)), mr.Config{Access: access}))
	s.qp = must(s.dev.NewQP(s.pd, qp.Config{SendCQ: s.cq, SignalAll: true}))
	s.Subject.Addr, s.Subject.QPN = dev.Addr(), s.qp.QPN()
	s.Self.QPN, s.Self.PSN = 0x000011, responder.FirstPSN
	return s
}

// connect takes the queue pair to RTS. Both PSNs are about to wrap.
func (s *stage) connect(su setup) *stage {
	s.Subject.PSN = packet.MaxPSN
	su.attr.MTU, su.attr.SendPSN, su.attr.RNRDelay = mtu, &s.Subject.PSN, responder.RNRDelay
	s.check(s.qp.Connect(qp.Endpoint{Addr: s.Self.Addr, QPN: s.Self.QPN, PSN: s.Self.PSN}, su.attr))
	return s
}

// play runs one scenario on a connected stage, in virtual time.
func play(t *testing.T, name string, su setup, scenario func(*stage)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { scenario(newStage(t, su).connect(su)) })
	})
}

func (s *stage) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *stage) memory() script.Memory {
	return script.Memory{Addr: s.region.Remote().Addr, Key: s.region.Remote().Key}
}

// post posts a request between the start of far and as much local memory, which
// holds the pattern unless it is to take a result.
func (s *stage) post(op qp.Opcode, length int) {
	s.t.Helper()
	local := mr.Bytes(script.Pattern(0, length))
	if op == qp.Read || op == qp.FetchAdd {
		local = s.region.Span(0, length)
	}
	s.postWR(qp.SendWR{Op: op, SGL: []mr.Span{local}, Add: 1})
}

func (s *stage) postWR(wr qp.SendWR) {
	s.t.Helper()
	wr.Remote = mr.Remote{Addr: far.Addr, Key: far.Key, Length: 1 << 30}
	_, err := s.qp.PostSend(wr)
	s.check(err)
	synctest.Wait()
}

// ack injects an Acknowledge packet, and lets the engine deal with it.
func (s *stage) ack(psn int, fields ...script.Field) {
	s.Inject(packet.RCAcknowledge, psn, fields...)
	synctest.Wait()
}

// completes requires exactly these completions since the last call.
func (s *stage) completes(want ...qp.Status) {
	s.t.Helper()
	synctest.Wait()
	buf := make([]qp.Completion, 256)
	var got []qp.Status
	for _, c := range buf[:must(s.cq.Poll(buf))] {
		got = append(got, c.Status)
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("completions are %v, want %v", got, want)
	}
}

// fails requires these completions, the error state, and silence for good.
func (s *stage) fails(want ...qp.Status) {
	s.t.Helper()
	s.completes(want...)
	if state := s.qp.State(); state != qp.Err {
		s.t.Fatalf("the state is %v, want ERR", state)
	}
	s.SilenceFor(time.Hour)
}

// holds requires the region to start with length bytes of the pattern.
func (s *stage) holds(length int) {
	s.t.Helper()
	if complaint := script.Differ("the region", s.Contents()[:length], script.Pattern(0, length)); complaint != "" {
		s.t.Fatal(complaint)
	}
}

func (s *stage) dropped(reason packet.DropReason, want uint64) {
	s.t.Helper()
	if drops := s.dev.Stats().Drops; drops[reason] != want {
		s.t.Fatalf("drops are %v, want %d of %s", drops, want, reason)
	}
}

func (s *stage) event(want qp.EventType) {
	s.t.Helper()
	select {
	case e := <-s.dev.Events():
		if e.Type != want {
			s.t.Fatalf("the event is %v, want %v", e.Type, want)
		}
	case <-time.After(moment):
		s.t.Fatalf("no event, want %v", want)
	}
}

// A stage is a [responder.Application].

func (s *stage) PostRecv(offset, length int) {
	s.t.Helper()
	_, err := s.qp.PostRecv(qp.RecvWR{SGL: []mr.Span{s.region.Span(offset, length)}})
	s.check(err)
}

func (s *stage) NextCompletion() qp.Completion {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), moment)
	defer cancel()
	var one [1]qp.Completion
	if _, err := s.cq.Wait(ctx, one[:]); err != nil {
		s.t.Fatalf("no completion: %v", err)
	}
	return one[0]
}

func (s *stage) Put(offset int, data []byte) { must(s.region.WriteAt(data, int64(offset))) }

func (s *stage) Contents() (data []byte) {
	s.region.Do(func(buf []byte) { data = slices.Clone(buf) })
	return data
}
