package engine

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

var testPath = link.Envelope{Src: netip.MustParseAddrPort("10.0.0.1:4791"), Dst: netip.MustParseAddrPort("10.0.0.2:4791")}

// anyAddress are sockets that have every address.
type anyAddress struct{ Sockets }

func (anyAddress) Has(netip.Addr) bool { return true }

func newEngine(t *testing.T, limits Limits) *Engine {
	limits, err := limits.WithDefaults()
	if err != nil {
		t.Fatal(err)
	}
	return New(Config{Sockets: anyAddress{}, Limits: limits, Granted: link.Info{ReceiveBuffer: 4 << 20}})
}

func openSlot(t *testing.T, e *Engine, qpn packet.QPN) *Slot {
	s, err := e.OpenSlot(qpn, nil, e.Sched.NewTask(nil))
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// arrival returns a sealed batch with one SEND for each queue pair.
func arrival(payload int, qpns ...packet.QPN) *link.Batch {
	b := link.NewBatch(link.MaxBytes)
	b.Envelope, b.Segment = testPath, packet.RCSendOnly.Len(payload)
	for _, qpn := range qpns {
		p := packet.Packet{BTH: packet.BTH{Opcode: packet.RCSendOnly, DestQP: qpn}, Payload: make([]byte, payload)}
		b.Buf = p.Append(b.Buf)
	}
	b.SetICRC(true)
	return b
}

func queued(p *Slot) (n int) {
	for _, b := range p.Take(nil) {
		n += b.Len()
	}
	return n
}

func TestOneArrivalServesSeveralQueuePairs(t *testing.T) {
	e := newEngine(t, Limits{})
	first, second := openSlot(t, e, 20), openSlot(t, e, 21)
	b := arrival(64, 20, 20, 21, 99, 20, 20, 20, 21)
	b.Buf[5*b.Size()+20] ^= 0xFF
	if e.NewIngress(nil).sort(b) {
		t.Error("a buffer that several share was given away")
	}
	drops := e.Counters().Drops
	if a, b := queued(first), queued(second); a != 4 || b != 2 || drops[packet.DropBadICRC] != 1 || drops[packet.DropUnknownQP] != 1 {
		t.Errorf("queued %d and %d, want 4 and 2; drops %v", a, b, drops)
	}
}

func TestAStalledQueuePairHoldsOnlyItsShare(t *testing.T) {
	e := newEngine(t, Limits{ReceiveMemory: 8 << 20})
	stalled, other, in := openSlot(t, e, 20), openSlot(t, e, 21), e.NewIngress(nil)
	const sent = 100 * 15
	for range sent / 15 {
		in.sort(arrival(4096, slices.Repeat([]packet.QPN{20}, 15)...))
	}
	in.sort(arrival(64, 21))
	held := e.queued.Load()
	stalled.Close()
	if dropped := stalled.Counters().Drops[packet.DropInboxFull]; held > 1<<20 || dropped == 0 || sent-dropped < uint64(e.MaxInFlight/4096) {
		t.Errorf("held %d bytes and dropped %d of %d; want a whole window in 1 MiB", held, dropped, sent)
	}
	taken := other.Take(nil)
	if other.Free(taken); len(taken) != 1 || e.queued.Load() != 0 {
		t.Errorf("the other got %d batches, and %d bytes stay charged", len(taken), e.queued.Load())
	}
}

func TestTheSmallestInboxHoldsAllThatOneReadBrings(t *testing.T) {
	e := newEngine(t, Limits{ReceiveMemory: minReceiveMemory})
	s, in := openSlot(t, e, 20), e.NewIngress(nil)
	const each = 9 // packets, which fill just over half of a buffer
	for range len(in.batches) {
		in.sort(arrival(4096, slices.Repeat([]packet.QPN{20}, each)...))
	}
	if got, want := queued(s), each*len(in.batches); got != want {
		t.Errorf("it holds %d of %d packets", got, want)
	}
}

func TestShortArrivalsPinOnlyAFewBuffers(t *testing.T) {
	e := newEngine(t, Limits{})
	p, in := openSlot(t, e, 20), e.NewIngress(nil)
	const sent = 1000
	pinned := 0
	for range sent {
		if in.sort(arrival(64, 20)) {
			pinned++
		}
	}
	if held := e.queued.Load(); pinned == 0 || held > 1<<20 || queued(p) != sent {
		t.Errorf("%d of %d arrivals kept their buffers, and all hold %d bytes", pinned, sent, held)
	}
}
