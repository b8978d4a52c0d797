package udp

import (
	"bytes"
	"errors"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// testTimeout only bounds a test that is failing anyway.
const testTimeout = 10 * time.Second

var ip = netip.MustParseAddr

func eachMode(t *testing.T, test func(*testing.T, link.Options)) {
	const buffer = 1 << 20
	t.Run("GSO", func(t *testing.T) { test(t, link.Options{Buffer: buffer}) })
	t.Run("NoGSO", func(t *testing.T) { test(t, link.Options{Buffer: buffer, NoGSO: true, NoGRO: true}) })
	t.Run("Portable", func(t *testing.T) { test(t, link.Options{Buffer: buffer, Portable: true}) })
}

// A peer is a socket whose arrivals queue up for the test.
type peer struct {
	*socket
	outer    link.Socket // the same, or the batched socket around it
	t        *testing.T
	arrivals chan *link.Batch
}

// open returns a peer that is not yet served.
func open(t *testing.T, addr string, opts link.Options) *peer {
	t.Helper()
	parsed := netip.MustParseAddrPort(addr)
	s, err := Network{}.Listen(parsed, opts)
	if err != nil && parsed.Addr() == netip.IPv6Loopback() {
		t.Skipf("needs IPv6: %v", err)
	}
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return &peer{s.(interface{ portable() *socket }).portable(), s, t, make(chan *link.Batch, 4096)}
}

func (s *socket) portable() *socket { return s }

func (p *peer) Close() error { return p.outer.Close() }

func listen(t *testing.T, addr string, opts link.Options) *peer {
	t.Helper()
	p := open(t, addr, opts)
	p.serve(p.queue)
	return p
}

func (p *peer) queue(b *link.Batch) bool {
	p.arrivals <- b
	return true
}

// serve hands each arrival to receive, which reports whether it keeps the batch.
func (p *peer) serve(receive func(*link.Batch) bool) { p.read(p.outer.Receiver(), receive) }

func (p *peer) read(from link.Receiver, receive func(*link.Batch) bool) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		var batches link.Batches
		for {
			n, err := from.Receive(&batches)
			if err != nil {
				return
			}
			for i, b := range batches[:n] {
				if receive(b) {
					batches[i] = nil
				}
			}
		}
	}()
	p.t.Cleanup(func() {
		_ = p.Close()
		await(p.t, done)
	})
}

// Join queues the group's arrivals with the others.
func (p *peer) Join(group, local netip.Addr) error {
	from, err := p.socket.Join(group, local)
	if from != nil {
		p.read(from, p.queue)
	}
	return err
}

// Send sets the ICRCs of b and sends it, segmented where that works.
func (p *peer) Send(b *link.Batch) error {
	b.SetICRC(b.Len() > 1 && p.granted.GSO)
	err := p.outer.Send(b)
	if errors.Is(err, link.ErrNoGSO) {
		b.SetICRC(false)
		err = p.outer.Send(b)
	}
	return err
}

// expect checks that the next datagrams to arrive are those of sent, on its path
// and with good ICRCs, and returns in how many batches they came.
func (p *peer) expect(sent *link.Batch) (batches int) {
	p.t.Helper()
	var flow packet.Flow
	flow.Reset(sent.Src, sent.Dst)
	for rest := sent.Buf; len(rest) > 0; batches++ {
		got, want := await(p.t, p.arrivals), sent.Envelope
		if want.HopLimit == 0 {
			want.HopLimit = got.HopLimit
		}
		if got.Envelope != want {
			p.t.Fatalf("%v got path %+v, want %+v", p.addr, got.Envelope, want)
		}
		for _, datagram := range got.All() {
			n := min(sent.Size(), len(rest))
			if _, intact := flow.Verify(datagram, packet.Ident{}); !intact || !bytes.Equal(datagram, rest[:n]) {
				p.t.Fatalf("got %d bytes (ICRC good: %v) that are not the next %d sent", len(datagram), intact, n)
			}
			rest = rest[n:]
		}
		got.Free()
	}
	return batches
}

// batch returns total bytes in datagrams of size, no two alike.
func batch(src, dst netip.AddrPort, size, total int) *link.Batch {
	b := &link.Batch{Envelope: link.Envelope{Src: src, Dst: dst}, Segment: size, Buf: make([]byte, total)}
	for i := range b.Buf {
		b.Buf[i] = byte(i % 251)
	}
	return b
}

func await[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(testTimeout):
		t.Fatal("timed out")
	}
	return value
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got error %v, want %v", what, got, want)
	}
}
