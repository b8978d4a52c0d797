package stream_test

import (
	"context"
	"io"
	"net"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// An exchanger makes a connection and carries data each way. Conns are tested
// here beside streams, since both stand on the same queues and pages.
type exchanger func(data, buf []byte) (a, b io.Closer)

var kinds = map[string]func(*testing.T, *world) exchanger{
	"stream": func(t *testing.T, w *world) exchanger {
		ln := listen(t, w.server, stream.Config{})
		return func(data, buf []byte) (_, _ io.Closer) {
			a, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
			check(t, err)
			b, err := ln.Accept()
			check(t, err)
			for _, ends := range [][2]net.Conn{{a, b}, {b, a}} {
				write(t, ends[0], data)
				_, err := io.ReadFull(ends[1], buf)
				check(t, err)
			}
			return a, b
		}
	},
	"Conn": func(t *testing.T, w *world) exchanger {
		ctx := context.Background()
		ln, err := w.server.Listen(":0")
		check(t, err)
		return func(data, buf []byte) (_, _ io.Closer) {
			accepted := make(chan *transport.Conn)
			go func() {
				c, _ := ln.Accept(ctx)
				accepted <- c
			}()
			a, err := w.client.Dial(ctx, ln.Addr().String())
			check(t, err)
			b := <-accepted
			for _, ends := range [][2]*transport.Conn{{a, b}, {b, a}} {
				_, err := ends[0].Expose(buf, mr.Config{Access: mr.RemoteRead})
				check(t, err)
				check(t, ends[0].Send(ctx, data))
				_, err = ends[1].Recv(ctx, buf)
				check(t, err)
			}
			return a, b
		}
	},
}

func forEachKind(t *testing.T, f func(*testing.T, *world, exchanger)) {
	for name, prepare := range kinds {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, rocetest.Link{})
				f(t, w, prepare(t, w))
			})
		})
	}
}

func liveHeap() int {
	synctest.Wait()
	runtime.GC()
	runtime.GC() // empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestRoundsLeaveNothing(t *testing.T) {
	rounds := 10_000
	if testing.Short() || race.Enabled {
		rounds = 500
	}
	forEachKind(t, func(t *testing.T, w *world, exchange exchanger) {
		data, buf := noise(100), make([]byte, 100)
		run := func(rounds int) (heap, goroutines int) {
			for range rounds {
				a, b := exchange(data, buf)
				check(t, a.Close())
				check(t, b.Close())
			}
			time.Sleep(time.Minute) // for timewait
			return liveHeap(), runtime.NumGoroutine()
		}
		heapBefore, goroutinesBefore := run(1100) // fills the tables for timewait
		heap, goroutines := run(rounds)
		t.Logf("the heap grew by %d bytes", heap-heapBefore)
		if heap-heapBefore > 256<<10 || goroutines > goroutinesBefore {
			t.Errorf("%d more bytes and %d more goroutines", heap-heapBefore, goroutines-goroutinesBefore)
		}
		for _, dev := range []*transport.Device{w.client, w.server} {
			if stats := dev.Stats(); stats.QPs != 0 || stats.Regions != 0 {
				t.Errorf("%d queue pairs and %d keys are left", stats.QPs, stats.Regions)
			}
		}
	})
}

func TestIdleConnectionsHoldNoBuffers(t *testing.T) {
	forEachKind(t, func(t *testing.T, _ *world, exchange exchanger) {
		const pairs = 16
		data, buf := noise(1<<20), make([]byte, 1<<20)
		before := liveHeap()
		for range pairs {
			a, b := exchange(data, buf)
			defer a.Close()
			defer b.Close()
		}
		each := (liveHeap() - before) / (2 * pairs)
		if t.Logf("%d bytes each", each); each > 128<<10 {
			t.Error("an idle connection keeps its buffers")
		}
		runtime.KeepAlive([][]byte{data, buf})
	})
}

func BenchmarkPingPong(b *testing.B) {
	b.Run("stream", func(b *testing.B) {
		client, server := pipe(b, loopback(b), loopback(b), stream.Config{})
		go io.Copy(server, server) //nolint:errcheck // ends with the benchmark
		buf := make([]byte, 64)
		b.ReportAllocs()
		for b.Loop() {
			_, _ = client.Write(buf)
			if _, err := io.ReadFull(client, buf); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("Conn", func(b *testing.B) {
		client, server := rocetest.ConnectDevices(b, loopback(b), loopback(b), transport.ConnConfig{})
		ctx := context.Background()
		go func() {
			for buf := make([]byte, 64); ; {
				if m, err := server.Recv(ctx, buf); err != nil || server.Send(ctx, m.Data) != nil {
					return
				}
			}
		}()
		buf := make([]byte, 64)
		b.ReportAllocs()
		for b.Loop() {
			_ = client.Send(ctx, buf)
			if _, err := client.Recv(ctx, buf); err != nil {
				b.Fatal(err)
			}
		}
	})
}

func BenchmarkBulk(b *testing.B) {
	client, server := pipe(b, loopback(b), loopback(b), stream.Config{})
	go func() {
		for buf := make([]byte, 64<<10); ; {
			if _, err := server.Read(buf); err != nil {
				return
			}
		}
	}()
	data := noise(64 << 10)
	b.SetBytes(int64(len(data)))
	b.ReportAllocs()
	for b.Loop() {
		write(b, client, data)
	}
}
