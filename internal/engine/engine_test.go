package engine

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

var testPath = link.Path{Src: netip.MustParseAddrPort("10.0.0.1:4791"), Dst: netip.MustParseAddrPort("10.0.0.2:4791")}

// recorder is a wire that notes the size of each datagram in each send.
type recorder struct {
	Wire
	recordingSocket
}

type recordingSocket struct {
	link.Socket
	sends   [][]int
	polling bool
	alarms  []link.Waker
}

func (r *recorder) Socket(netip.Addr) link.Socket { return &r.recordingSocket }

func (s *recordingSocket) Send(b *link.Batch) error {
	var sizes []int
	for _, datagram := range b.All() {
		sizes = append(sizes, len(datagram))
	}
	s.sends = append(s.sends, sizes)
	return nil
}

func newHost(t *testing.T, limits Limits) (*Host, *recorder) {
	limits, err := limits.WithDefaults()
	if err != nil {
		t.Fatal(err)
	}
	wire := new(recorder)
	return NewHost(Config{Wire: wire, Limits: limits, SocketBuffer: 4 << 20}), wire
}

func openPort(t *testing.T, h *Host, qpn packet.QPN) *Port {
	p, err := h.OpenPort(qpn, nil)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestWriterKeepsToTheRulesOfSegmentation(t *testing.T) {
	for name, want := range map[string][][]int{
		"a shorter packet ends a send":  {{100, 100, 20}, {20}},
		"a longer one starts a new one": {{20}, {100, 100}},
		"at most 64 segments":           {slices.Repeat([]int{20}, 64), {20}},
		"at most 65,507 bytes":          {slices.Repeat([]int{4112}, 15), {4112}},
	} {
		h, wire := newHost(t, Limits{})
		w := Writer{Host: h}
		for _, n := range slices.Concat(want...) {
			w.Add(n)
		}
		if w.Flush(); !slices.EqualFunc(wire.sends, want, slices.Equal) {
			t.Errorf("%s: sent %v", name, wire.sends)
		}
	}
}

// arrival returns a sealed batch with one SEND for each queue pair.
func arrival(payload int, qpns ...packet.QPN) *link.Batch {
	b := link.NewBatch(link.MaxBytes)
	b.Path, b.Size = testPath, packet.RCSendOnly.Len(payload)
	for _, qpn := range qpns {
		p := packet.Packet{BTH: packet.BTH{Opcode: packet.RCSendOnly, DestQP: qpn}, Payload: make([]byte, payload)}
		b.Buf = p.Append(b.Buf)
	}
	b.Seal(true)
	return b
}

func queued(p *Port) (n int) {
	for _, b := range p.Take(nil) {
		n += b.Len()
	}
	return n
}

func TestOneArrivalServesSeveralQueuePairs(t *testing.T) {
	h, _ := newHost(t, Limits{})
	first, second := openPort(t, h, 20), openPort(t, h, 21)
	b := arrival(64, 20, 20, 21, 99, 20, 20, 20, 21)
	b.Buf[5*b.Size+20] ^= 0xFF
	if (&Ingress{Host: h}).Receive(b) {
		t.Error("a buffer that several share was given away")
	}
	drops := h.Counters().Drops
	if a, b := queued(first), queued(second); a != 4 || b != 2 || drops[packet.DropBadICRC] != 1 || drops[packet.DropUnknownQP] != 1 {
		t.Errorf("queued %d and %d, want 4 and 2; drops %v", a, b, drops)
	}
}

func TestAStalledQueuePairHoldsOnlyItsShare(t *testing.T) {
	h, _ := newHost(t, Limits{ReceiveMemory: 8 << 20})
	stalled, other, in := openPort(t, h, 20), openPort(t, h, 21), Ingress{Host: h}
	const sent = 100 * 15
	for range sent / 15 {
		in.Receive(arrival(4096, slices.Repeat([]packet.QPN{20}, 15)...))
	}
	in.Receive(arrival(64, 21))
	held := h.queued.Load()
	stalled.Close()
	if dropped := stalled.Counters().Drops[packet.DropInboxFull]; held > 1<<20 || dropped == 0 || sent-dropped < uint64(h.Window/4096) {
		t.Errorf("held %d bytes and dropped %d of %d; want a whole window in 1 MiB", held, dropped, sent)
	}
	taken := other.Take(nil)
	if other.Free(taken); len(taken) != 1 || h.queued.Load() != 0 {
		t.Errorf("the other got %d batches, and %d bytes stay charged", len(taken), h.queued.Load())
	}
}

func TestShortArrivalsPinOnlyAFewBuffers(t *testing.T) {
	h, _ := newHost(t, Limits{})
	p, in := openPort(t, h, 20), Ingress{Host: h}
	const sent = 1000
	pinned := 0
	for range sent {
		if in.Receive(arrival(64, 20)) {
			pinned++
		}
	}
	if held := h.queued.Load(); pinned == 0 || held > 1<<20 || queued(p) != sent {
		t.Errorf("%d of %d arrivals kept their buffers, and all hold %d bytes", pinned, sent, held)
	}
}

func TestSharesTakeTurns(t *testing.T) {
	h, _ := newHost(t, Limits{})
	hog, waiter := openPort(t, h, 0).Share(testPath.Dst), openPort(t, h, 0).Share(testPath.Dst)
	use := func(s *Share, inFlight, want int) int {
		allowed := s.Request(inFlight, want)
		s.Settle(allowed)
		return allowed
	}
	if a, b := use(hog, 0, h.Window), use(waiter, 0, h.Window); a != h.Window || b != 0 {
		t.Fatalf("allowed %d and %d, want the whole window and nothing", a, b)
	}
	if got := use(hog, h.Window-turn, h.Window); got != h.Window-turn {
		t.Errorf("the first took back what it had freed: %d", got)
	}
	if got := use(waiter, 0, h.Window); got != turn || len(waiter.port.bell) != 1 {
		t.Errorf("the second is allowed %d, want %d and a wake-up", got, turn)
	}
	peer := hog.peer
	hog.Close()
	if waiter.Close(); peer.free != h.Window || len(h.peers) != 0 {
		t.Errorf("%d of %d bytes came back, and %d peers remain", peer.free, h.Window, len(h.peers))
	}
}

func TestShareThatCannotUseItsTurnSleeps(t *testing.T) {
	h, _ := newHost(t, Limits{})
	hog, fenced := openPort(t, h, 0).Share(testPath.Dst), openPort(t, h, 0).Share(testPath.Dst)
	hog.Settle(hog.Request(0, h.Window))
	fenced.Settle(fenced.Request(0, h.Window))
	hog.Settle(h.Window - turn)
	if !fenced.port.Woken() {
		t.Fatal("no wake-up for its turn")
	}
	fenced.Request(0, h.Window)
	if fenced.Settle(0); fenced.port.Woken() {
		t.Error("woken by the bytes that it gave back")
	}
}

func TestPathMTU(t *testing.T) {
	v4, v6 := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")
	for linkMTU, want := range map[int][2]int{300: {0, 0}, 1500: {1024, 1024}, 4160: {4096, 2048}, 4180: {4096, 4096}, 65536: {4096, 4096}} {
		if got := [2]int{PathMTU(v4, linkMTU), PathMTU(v6, linkMTU)}; got != want {
			t.Errorf("link MTU %d: got %v, want %v", linkMTU, got, want)
		}
	}
}
