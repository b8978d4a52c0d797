package transfer_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func wantError(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func random(seed byte, n int) []byte {
	b := make([]byte, n)
	must(rand.NewChaCha8([32]byte{seed}).Read(b))
	return b
}

// A world is a client on a network.
type world struct {
	*testing.T
	net    *rocetest.Network
	host   *rocetest.Host
	dev    *transport.Device
	client *transfer.Client
}

// farLink makes a transfer of a few megabytes last long enough to be disturbed.
var farLink = rocetest.Link{Delay: time.Millisecond, Bandwidth: 1e9}

func inWorld(t *testing.T, cfg rocetest.Config, f func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, net: rocetest.NewNetwork(t, cfg)}
		w.host = w.net.NewHost()
		w.dev = w.host.Open(transport.Config{})
		w.client = w.newClient(transfer.ClientConfig{})
		f(w)
	})
}

func (w *world) newClient(cfg transfer.ClientConfig) *transfer.Client {
	c := transfer.NewClient(w.dev, cfg)
	w.Cleanup(func() { _ = c.Close() })
	return c
}

// A site is a server that has published its memory as "m", and keeps its notices.
type site struct {
	*transfer.Server
	host   *rocetest.Host
	dev    *transport.Device
	memory []byte

	mu      sync.Mutex
	notices []string
}

func (w *world) newSite(size int, cfg transfer.ServerConfig) *site {
	return w.siteOn(w.net.NewHost(), size, cfg)
}

func (w *world) siteOn(host *rocetest.Host, size int, cfg transfer.ServerConfig) *site {
	s := &site{host: host, memory: random(host.Addr().As4()[3], size), dev: host.Open(transport.Config{Addr: host.Addr().String()})}
	if cfg.OnNotice == nil {
		cfg.OnNotice = func(n transfer.Notice) error {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.notices = append(s.notices, string(n.Data))
			return nil
		}
	}
	s.Server = must(transfer.Listen(s.dev, ":7471", cfg))
	w.Cleanup(func() { _ = s.Close() })
	must(0, s.Publish("m", s.memory, transfer.ReadWrite))
	return s
}

func (s *site) noticed() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(slices.Values(s.notices))
}

func (w *world) open(s *site, name string) *transfer.Segment {
	return must(w.client.Open(w.Context(), s.Addr().String(), name))
}

func (w *world) do(ops ...transfer.Op) error { return w.client.Submit(w.Context(), ops...).Wait() }

// underWay returns once a batch has moved some of its data, and fails if it has ended by then.
func (w *world) underWay(b *transfer.Batch) {
	w.Helper()
	for moved := int64(0); moved == 0; moved, _ = b.Progress() {
		select {
		case <-b.Done():
			w.Fatalf("the batch has ended too soon: %v", b.Wait())
		case <-time.After(100 * time.Microsecond):
		}
	}
}
