package stream_test

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

func TestDialThatRunsOutOfTimeIsATimeout(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		if _, err := stream.Dial(t.Context(), w.client, "10.0.0.2:1"); err == nil || os.IsTimeout(err) {
			t.Errorf("a refusal gave %v", err)
		}
		w.Partition(w.clientHost, w.serverHost)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := stream.Dial(ctx, w.client, "10.0.0.2:1")
		if wantError(t, err, context.DeadlineExceeded, transport.ErrUnreachable); !os.IsTimeout(err) {
			t.Errorf("%v is no time-out", err)
		}
	})
}

// A server's handlers close their streams and ignore the result.
func TestDeviceShutdownReportsWhatACloseUnderWayLoses(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, _ := w.pipe(t, stream.Config{})
		w.Partition(w.clientHost, w.serverHost)
		write(t, a, []byte("lost"))
		closed := make(chan error)
		go func() { closed <- a.Close() }()
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := w.client.Shutdown(ctx)
		wantError(t, <-closed, transport.ErrUndelivered)
		wantError(t, err, transport.ErrUndelivered)
	})
}

func TestListenerHonoursItsAttr(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ln := listen(t, w.server, stream.Config{Attr: qp.Attr{MTU: 512}})
		c, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
		check(t, err)
		check(t, c.Close())
		if _, err := stream.ListenWith(w.server, ":0", stream.ListenConfig{Conn: stream.Config{Attr: qp.Attr{Retries: new(8)}}}); err == nil {
			t.Error("a listener took settings that no stream can have")
		}
	})
}

// Both ends write with random deadlines on a bad link, until they are closed.
func TestEOFAndCloseTellTheTruthAboutDelivery(t *testing.T) {
	data := noise(1 << 20)
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, rocetest.Link{Delay: time.Millisecond, Loss: 0.05})
			a, b := w.pipe(t, stream.Config{Window: 4096<<(seed%7) + int(seed)})
			var running sync.WaitGroup
			for i, ends := range [][2]*stream.Conn{{a, b}, {b, a}} {
				running.Go(func() {
					from, to := ends[0], ends[1]
					var (
						got     []byte
						readErr error
						reading sync.WaitGroup
					)
					reading.Go(func() { got, readErr = io.ReadAll(to) })
					r, written := rand.New(rand.NewPCG(seed, uint64(i))), 0
					for range r.IntN(30) {
						_ = from.SetWriteDeadline(time.Now().Add(time.Duration(r.IntN(5000)) * time.Microsecond))
						n, _ := from.Write(data[written:][:r.IntN(1<<r.IntN(16))])
						written += n
					}
					var closeErr error
					if i == 0 {
						closeErr = from.Close()
					} else {
						closeErr = from.CloseWrite()
					}
					reading.Wait()
					complete := readErr == nil || i == 0 && closeErr == nil
					if !bytes.HasPrefix(data[:written], got) || complete && (len(got) < written || readErr != nil) {
						t.Errorf("seed %d: wrote %d and %v, read %d and %v", seed, written, closeErr, len(got), readErr)
					}
				})
			}
			running.Wait()
		})
	}
}

func TestCloseDeliversAWholeWindowOverASlowLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, rocetest.Link{Delay: 10 * time.Millisecond, Bandwidth: 2e6})
		a, b := w.pipe(t, stream.Config{})
		data := noise(2 << 20) // over 8 s
		write(t, a, data)
		check(t, a.Close())
		wantAll(t, b, data, nil)
	})
}

func TestBackgroundClose(t *testing.T) {
	data := noise(1 << 20)
	for name, then := range map[string]func(*testing.T, *world, *stream.Conn){
		"delivers and frees": func(t *testing.T, w *world, peer *stream.Conn) {
			wantAll(t, peer, data, nil)
			if time.Sleep(time.Second); w.client.Stats().QPs != 0 {
				t.Error("the queue pair is left")
			}
		},
		"Device.Shutdown waits": func(t *testing.T, w *world, peer *stream.Conn) {
			check(t, w.client.Shutdown(t.Context()))
			wantAll(t, peer, data, nil)
		},
		"Device.Shutdown reports": func(t *testing.T, w *world, _ *stream.Conn) {
			w.Partition(w.clientHost, w.serverHost)
			wantError(t, w.client.Shutdown(t.Context()), transport.ErrUndelivered)
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				a, b := w.pipe(t, stream.Config{BackgroundClose: true})
				write(t, a, data)
				start := time.Now()
				check(t, a.Close())
				if wantError(t, a.Close(), net.ErrClosed); time.Since(start) > 0 {
					t.Errorf("Close took %v", time.Since(start))
				}
				then(t, w, b)
			})
		})
	}
}

func TestListenerThatClosesDuringAHandshakeRefuses(t *testing.T) {
	for name, closer := range map[string]func(*world, net.Listener) io.Closer{
		"listener": func(_ *world, ln net.Listener) io.Closer { return ln },
		"device":   func(w *world, _ net.Listener) io.Closer { return w.server },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				ln := listen(t, w.server, stream.Config{})
				reply := w.Drop(rocetest.Match{If: rocetest.CM[*mad.REP]})
				go func() {
					<-reply.Hit()
					closer(w, ln).Close()
				}()
				_, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
				wantError(t, err, transport.ErrRefused)
			})
		})
	}
}

func TestAStreamCrossesAHopThatDropsLongPacketsSilently(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newWorld(t, rocetest.Link{Delay: time.Millisecond, HiddenMTU: 1450}).pipe(t, stream.Config{})
		data := noise(100_000)
		for _, pair := range [][2]*stream.Conn{{a, b}, {b, a}} {
			write(t, pair[0], data)
			check(t, pair[0].CloseWrite())
			wantAll(t, pair[1], data, nil)
		}
	})
}
