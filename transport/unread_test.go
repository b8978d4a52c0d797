package transport_test

import (
	"bytes"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

const mib = 1 << 20

// twoDevices runs body with a client, and a server that may hold so much unread data.
func twoDevices(t *testing.T, unread int, body func(t *testing.T, client, server *transport.Device)) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: 100 * time.Microsecond}})
		client := n.NewHost().Open(transport.Config{})
		server := n.NewHost().Open(transport.Config{Limits: transport.Limits{UnreadMemory: unread}})
		body(t, client, server)
		stats := server.Stats()
		if lost := stats.Drops[packet.DropInboxFull] + stats.SocketOverflows + client.Stats().Timeouts; lost > 0 {
			t.Errorf("senders should only have waited: %+v", stats)
		}
	})
}

// A flood is connections that are each sent messages of 1 MiB.
type flood struct {
	receivers []*transport.Conn
	senders   sync.WaitGroup
	delivered atomic.Int64
}

// newFlood returns once the senders have finished or are held up.
func newFlood(t *testing.T, client, server *transport.Device, cfg transport.ConnConfig, conns, messages int) *flood {
	f, message := new(flood), bytes.Repeat([]byte{7}, mib)
	for range conns {
		a, b := rocetest.ConnectDevices(t, client, server, cfg)
		f.receivers = append(f.receivers, b)
		f.senders.Go(func() {
			for i := 0; i < messages && a.Send(t.Context(), message) == nil; i++ {
				f.delivered.Add(1)
			}
		})
	}
	for before := int64(-1); f.delivered.Load() != before; time.Sleep(20 * time.Millisecond) {
		before = f.delivered.Load()
	}
	return f
}

func readMessages(t *testing.T, c *transport.Conn, n int) {
	t.Helper()
	buf := make([]byte, mib)
	for range n {
		if m, err := c.Recv(t.Context(), buf); err != nil || bytes.Count(m.Data, []byte{7}) != mib {
			t.Fatalf("received %d bytes and %v", len(m.Data), err)
		}
	}
}

func TestUnreadMessagesStopAtTheDefaultLimit(t *testing.T) {
	if race.Enabled || testing.Short() {
		t.Skip("holds 512 MiB")
	}
	const conns, messages, limit = 32, 64, 512
	twoDevices(t, 0, func(t *testing.T, client, server *transport.Device) {
		f := newFlood(t, client, server, transport.ConnConfig{}, conns, messages)
		if held := f.delivered.Load(); held < limit || held > limit+conns || server.Stats().RNRNAKsSent == 0 {
			t.Errorf("%d MiB are held, want %d and at most one message more for each connection", held, limit)
		}

		// Settings outrank the default limit, even though that has been reached.
		for _, cfg := range []transport.ConnConfig{{RecvDepth: 8}, {MaxMessage: 2 * mib}} {
			if held := newFlood(t, client, server, cfg, 1, 8).delivered.Load(); held != 8 {
				t.Errorf("with %+v, %d of 8 messages were taken", cfg, held)
			}
		}
		dialed, _ := streamPair(t, client, server, stream.Config{Window: 4 * mib})
		must(dialed.Write(make([]byte, 4*mib)))
		if err := dialed.Close(); err != nil {
			t.Errorf("a stream's own Window was not honoured: %v", err)
		}
		_ = client.Close() // which spares each Conn its wait for the peer
	})
}

func TestAConnThatIsReadIsNotStalledByOthers(t *testing.T) {
	const conns, messages, limit = 4, 10, 8
	twoDevices(t, limit*mib, func(t *testing.T, client, server *transport.Device) {
		f := newFlood(t, client, server, transport.ConnConfig{RecvDepth: 64}, conns, messages)
		if held := f.delivered.Load(); held < limit || held > limit+conns {
			t.Errorf("%d MiB are held under a limit of %d that was set", held, limit)
		}
		latecomer := newFlood(t, client, server, transport.ConnConfig{}, 1, messages)
		if held := latecomer.delivered.Load(); held != 1 {
			t.Errorf("a new connection was admitted %d messages, want 1", held)
		}
		readMessages(t, latecomer.receivers[0], messages)

		// Both reading and closing give the memory back.
		readMessages(t, f.receivers[0], messages)
		for _, c := range f.receivers {
			_ = c.Shutdown(t.Context())
		}
		f.senders.Wait()
		if held := newFlood(t, client, server, transport.ConnConfig{}, 1, limit).delivered.Load(); held != limit {
			t.Errorf("afterwards %d MiB fit, want %d", held, limit)
		}
	})
}

func streamPair(t *testing.T, client, server *transport.Device, cfg stream.Config) (dialed, accepted net.Conn) {
	l := must(stream.ListenWith(server, ":80", stream.ListenConfig{Conn: cfg}))
	defer l.Close()
	dialed, accepted = must(stream.DialWith(t.Context(), client, "10.0.0.2:80", cfg)), must(l.Accept())
	t.Cleanup(func() { _, _ = accepted.Close(), dialed.Close() })
	return dialed, accepted
}

func TestUnreadStreamDataCountsToo(t *testing.T) {
	const streams, length, limit, frame = 8, 2 * mib, 2 * mib, mib / 2
	twoDevices(t, limit, func(t *testing.T, client, server *transport.Device) {
		var readers []net.Conn
		for range streams {
			dialed, accepted := streamPair(t, client, server, stream.Config{})
			must(dialed.Write(bytes.Repeat([]byte{7}, length)))
			readers = append(readers, accepted)
		}
		time.Sleep(100 * time.Millisecond)
		stats := server.Stats()
		placed := stats.PacketsReceived
		for _, dropped := range stats.Drops {
			placed -= dropped
		}
		if held := placed * 4096; held < limit || held > limit+streams*frame {
			t.Errorf("about %d bytes are held under a limit of %d", held, limit)
		}
		for _, r := range readers {
			if got := must(io.ReadAll(io.LimitReader(r, length))); bytes.Count(got, []byte{7}) != length {
				t.Errorf("read %d bytes, or the wrong ones", len(got))
			}
		}
	})
}

// The credit for the server's writes comes behind data that the server is not reading.
func TestAStreamAtTheLimitStillGetsItsCredit(t *testing.T) {
	const length = 8 * mib
	twoDevices(t, 1, func(t *testing.T, client, server *transport.Device) {
		dialed, accepted := streamPair(t, client, server, stream.Config{})
		must(dialed.Write(make([]byte, mib)))
		go func() { _, _ = accepted.Write(make([]byte, length)) }()
		_ = dialed.SetReadDeadline(time.Now().Add(time.Second))
		if n, err := io.CopyN(io.Discard, dialed, length); err != nil {
			t.Errorf("read %d bytes, and then %v", n, err)
		}
	})
}
