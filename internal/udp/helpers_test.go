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

// patience only bounds a test that is failing anyway.
const patience = 10 * time.Second

var ip = netip.MustParseAddr

func eachMode(t *testing.T, test func(*testing.T, link.Options)) {
	const buffer, poll = 1 << 20, 50 * time.Microsecond
	t.Run("GSO", func(t *testing.T) { test(t, link.Options{Buffer: buffer, Poll: poll}) })
	t.Run("NoGSO", func(t *testing.T) { test(t, link.Options{Buffer: buffer, NoGSO: true}) })
	t.Run("Portable", func(t *testing.T) { test(t, link.Options{Buffer: buffer, Poll: poll, Portable: true}) })
}

// A peer is a socket whose arrivals queue up for the test.
type peer struct {
	*socket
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
	return &peer{s.(*socket), t, make(chan *link.Batch, 4096)}
}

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

func (p *peer) serve(receive link.Receiver) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		p.Serve(receive)
	}()
	p.t.Cleanup(func() {
		_ = p.Close()
		await(p.t, done)
	})
}

// expect checks that the next datagrams to arrive are those of sent, on its path
// and with good ICRCs, and returns in how many batches they came.
func (p *peer) expect(sent *link.Batch) (batches int) {
	p.t.Helper()
	var flow packet.Flow
	flow.Reset(sent.Src, sent.Dst)
	for rest := sent.Buf; len(rest) > 0; batches++ {
		got, want := await(p.t, p.arrivals), sent.Path
		if want.HopLimit == 0 {
			want.HopLimit = got.HopLimit
		}
		if got.Path != want {
			p.t.Fatalf("%v got path %+v, want %+v", p.addr, got.Path, want)
		}
		for _, datagram := range got.All() {
			n := min(sent.Size, len(rest))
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
	b := &link.Batch{Path: link.Path{Src: src, Dst: dst}, Size: size, Buf: make([]byte, total)}
	for i := range b.Buf {
		b.Buf[i] = byte(i % 251)
	}
	return b
}

func await[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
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
