package stream_test

import (
	"context"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

func (w *world) dialWithin(t *testing.T, d time.Duration, addr string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	defer cancel()
	return stream.Dial(ctx, w.client, addr)
}

// Without extensions nothing tells the client that the server has restarted.
func TestDialLeavesASilentTrunk(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.client = w.NewHost().Open(transport.Config{NoExtensions: true})
		w.pipe(t, stream.Config{})
		w.serverHost.Crash()
		w.serverHost.Restart()
		w.server = w.serverHost.Open(transport.Config{Addr: "10.0.0.2"})
		_, err := w.dialWithin(t, 50*time.Millisecond, "10.0.0.2:1")
		wantError(t, err, context.DeadlineExceeded, transport.ErrUnreachable)
		for _, most := range []time.Duration{120 * time.Millisecond, time.Millisecond} {
			start := time.Now()
			if w.pipe(t, stream.Config{}); time.Since(start) > most {
				t.Errorf("the dial took %v, want at most %v", time.Since(start), most)
			}
		}
	})
}

func TestDialsThatWaitForOneHandshakeEachGetTheirError(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		var dials sync.WaitGroup
		dial := func(timeout, took time.Duration, addr string, want ...error) {
			dials.Go(func() {
				start := time.Now()
				_, err := w.dialWithin(t, timeout, addr)
				if wantError(t, err, want...); time.Since(start).Round(time.Second) != took {
					t.Errorf("%v after %v", err, time.Since(start))
				}
			})
			synctest.Wait()
		}
		const silent, refusing = "10.0.0.9:1", "10.0.0.2:1"
		dial(time.Hour, 70*time.Second, silent, transport.ErrUnreachable)
		dial(time.Hour, 70*time.Second, silent, transport.ErrUnreachable)
		dial(time.Second, time.Second, silent, transport.ErrUnreachable, context.DeadlineExceeded)
		dial(time.Hour, 0, refusing, transport.ErrRefused)
		dial(time.Hour, 0, refusing, transport.ErrRefused)
		dials.Wait()
	})
}

func TestDialsThatGiveUpAreNotAccepted(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ln, err := stream.ListenWith(w.server, ":0", stream.ListenConfig{Backlog: 2, PerPeer: 3})
		check(t, err)
		defer ln.Close()
		dial := func(timeout time.Duration, name string) {
			if c, err := w.dialWithin(t, timeout, ln.Addr().String()); err == nil {
				write(t, c, []byte(name))
				t.Cleanup(func() { c.Close() })
			}
			time.Sleep(time.Millisecond)
		}
		dial(time.Second, "a")
		dial(150*time.Microsecond, "") // gives up with the answer on its way, and has a place
		for range 5 {
			dial(time.Second, "") // gives up waiting for one
		}
		go dial(time.Minute, "b")
		go func() { time.Sleep(time.Second); dial(time.Minute, "c") }()
		time.Sleep(2 * time.Second)
		for _, name := range []string{"a", "b", "c"} {
			c, err := ln.Accept()
			check(t, err)
			defer c.Close()
			wantRead(t, c, name)
		}
		time.Sleep(time.Second)
	})
}
