package stream_test

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// These tests are of streams that share a trunk.

func TestFurtherStreamCostsARoundTripAndNoQP(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.pipe(t, stream.Config{})
		time.Sleep(time.Millisecond)
		start := time.Now()
		a, b := w.pipe(t, stream.Config{})
		if took, qps := time.Since(start), w.client.Stats().QPs; took != 200*time.Microsecond || qps != 2 {
			t.Errorf("it took %v, and the client has %d queue pairs", took, qps)
		}
		if addrsOf(a) != [2]string{addrsOf(b)[1], addrsOf(b)[0]} {
			t.Errorf("one end is from %v to %v, the other from %v to %v", a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr())
		}
		w.pipe(t, stream.Config{Attr: qp.Attr{MTU: 512}})
		if qps := w.client.Stats().QPs; qps != 4 {
			t.Errorf("with other settings the client has %d queue pairs", qps)
		}
	})
}

func TestRefusalsAreTheSameOnATrunk(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.pipe(t, stream.Config{})
		_, err := stream.ListenWith(w.server, ":80", stream.ListenConfig{Allow: []netip.Prefix{netip.MustParsePrefix("10.0.1.0/24")}})
		check(t, err)
		for _, addr := range []string{"10.0.0.2:80", "10.0.0.2:81"} {
			_, err := stream.Dial(t.Context(), w.client, addr)
			wantError(t, err, transport.ErrRefused)
		}
	})
}

func TestUnreadStreamsBlockNoOther(t *testing.T) {
	const limit, unread, each = 4 << 20, 8, 2 << 20
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, rocetest.Link{Delay: 100 * time.Microsecond})
		w.server = w.NewHost("10.0.0.3").Open(transport.Config{Addr: "10.0.0.3", Limits: transport.Limits{UnreadMemory: limit}})
		data := noise(each)
		var readers []net.Conn
		for range unread {
			a, b := w.pipe(t, stream.Config{})
			write(t, a, data)
			readers = append(readers, b)
		}
		time.Sleep(time.Second)
		if held := w.client.Stats().BytesSent; held > limit+unread*assured+1<<20 {
			t.Errorf("the server has taken %d bytes", held)
		}
		a, b := w.pipe(t, stream.Config{})
		go func() {
			write(t, a, data)
			write(t, a, data)
		}()
		wantRead(t, b, string(data)+string(data))
		for _, c := range readers {
			wantRead(t, c, string(data))
		}
	})
}

func TestBulkDoesNotDelayCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, rocetest.Link{Delay: time.Millisecond, Bandwidth: 100e6, Queue: 8 << 20})
		source, sink := w.pipe(t, stream.Config{})
		client, server := w.pipe(t, stream.Config{})
		go io.Copy(io.Discard, sink)          //nolint:errcheck // ends with the test
		go io.Copy(server, server)            //nolint:errcheck // ends with the test
		go source.Write(make([]byte, 16<<20)) //nolint:errcheck // ends with the test
		time.Sleep(300 * time.Millisecond)
		for range 50 {
			start := time.Now()
			write(t, client, []byte("call"))
			wantRead(t, client, "call")
			// A window of bulk takes 170 ms.
			if took := time.Since(start); took > 15*time.Millisecond {
				t.Fatalf("a call took %v", took)
			}
		}
	})
}

func TestManyStreamsOnABadLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, rocetest.Link{Delay: time.Millisecond, Loss: 0.03, Reorder: 0.05, Duplicate: 0.02})
		data := noise(1 << 20)
		var all sync.WaitGroup
		for i := range 24 {
			a, b := w.pipe(t, stream.Config{Window: []int{0, 4096, 100_000}[i%3]})
			random := rand.New(rand.NewPCG(w.Seed(), uint64(i)))
			own := data[i : i+random.IntN(len(data)/4)]
			all.Go(func() {
				for rest := own; len(rest) > 0; time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond) {
					n := min(len(rest), 1+random.IntN(1<<random.IntN(18))) // for both lanes in turn
					write(t, a, rest[:n])
					rest = rest[n:]
				}
				check(t, a.CloseWrite())
			})
			all.Go(func() {
				_, err := io.Copy(b, b)
				check(t, err)
				check(t, b.Close())
			})
			all.Go(func() { wantAll(t, a, own, nil) })
		}
		all.Wait()
	})
}

func TestAbortSparesTheOthers(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{})
		c, d := w.pipe(t, stream.Config{})
		data := noise(2 << 20)
		write(t, a, data)
		write(t, c, data)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		wantError(t, a.Shutdown(ctx), transport.ErrUndelivered)
		_, err := io.ReadAll(b)
		wantError(t, err, transport.ErrClosedByPeer)
		wantRead(t, d, string(data))
	})
}

func TestDialReachesAServerThatHasRestarted(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		old, _ := w.pipe(t, stream.Config{})
		w.serverHost.Crash()
		w.serverHost.Restart()
		w.server = w.serverHost.Open(transport.Config{Addr: "10.0.0.2"})
		start := time.Now()
		a, b := w.pipe(t, stream.Config{})
		if took := time.Since(start); took > 500*time.Millisecond {
			t.Errorf("the dial took %v", took)
		}
		write(t, a, []byte("new"))
		wantRead(t, b, "new")
		wantAll(t, old, nil, transport.ErrUnreachable)
	})
}

func TestIdleStreamIsSmallAndHasNoGoroutine(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		const pairs = 1000
		exchange := kinds["stream"](t, w)
		data, buf := noise(5000), make([]byte, 5000)
		run := func(pairs int) (heap, goroutines int) {
			for range pairs {
				a, b := exchange(data, buf)
				t.Cleanup(func() { a.Close(); b.Close() })
			}
			time.Sleep(time.Second)
			return liveHeap(), runtime.NumGoroutine()
		}
		heapBefore, goroutinesBefore := run(1)
		heap, goroutines := run(pairs)
		each := (heap - heapBefore) / (2 * pairs)
		if t.Logf("%d bytes each", each); each > 8<<10 || goroutines > goroutinesBefore {
			t.Errorf("there are %d more goroutines", goroutines-goroutinesBefore)
		}
	})
}
