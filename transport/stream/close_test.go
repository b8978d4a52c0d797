package stream_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// onLink runs f over a link, with a server that has some limit on unread data.
func onLink(t *testing.T, link rocetest.Link, unread int, f func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, link)
		w.serverHost = w.NewHost("10.0.0.3")
		w.server = w.serverHost.Open(transport.Config{Addr: "10.0.0.3", Limits: transport.Limits{UnreadMemory: unread}})
		f(t, w)
	})
}

// cancellations are the ways in which a Close comes to cancel something.
var cancellations = map[string]func(*testing.T, net.Conn){
	"a Read waits": func(t *testing.T, c net.Conn) {
		go func() {
			if _, err := c.Read(make([]byte, 1)); err == nil {
				t.Error("Read has succeeded")
			}
		}()
		synctest.Wait()
	},
	"a deadline has passed": func(t *testing.T, c net.Conn) {
		check(t, c.SetReadDeadline(time.Now()))
		_, err := c.Read(make([]byte, 1))
		wantError(t, err, os.ErrDeadlineExceeded)
	},
}

var near = rocetest.Link{Delay: time.Millisecond}

func TestCloseDeliversOverASlowOrLongLink(t *testing.T) {
	for _, link := range []rocetest.Link{
		{Delay: time.Millisecond, Bandwidth: 500_000}, {Delay: time.Millisecond, Bandwidth: 128_000, MTU: 1500}, {Delay: 300 * time.Millisecond},
	} {
		for _, reading := range []bool{false, true} {
			onLink(t, link, 0, func(t *testing.T, w *world) {
				a, b := w.pipe(t, stream.Config{})
				data := noise(1 << 20)
				if write(t, a, data); reading {
					cancellations["a Read waits"](t, a)
				}
				check(t, a.Close())
				check(t, w.client.Close()) // as if the program had ended
				wantAll(t, b, data, nil)
			})
		}
	}
}

func TestACloseWithoutDataDoesNotWaitForASilentPeer(t *testing.T) {
	onLink(t, near, 0, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{})
		w.cutFor(5 * time.Second)
		start := time.Now()
		if check(t, a.Close()); time.Since(start) > 150*time.Millisecond {
			t.Errorf("Close took %v", time.Since(start))
		}
		wantAll(t, b, nil, nil)
	})
}

func TestManyClosingStreamsShareASlowLink(t *testing.T) {
	onLink(t, rocetest.Link{Delay: 5 * time.Millisecond, Bandwidth: 20e6}, 0, func(t *testing.T, w *world) {
		var downloads sync.WaitGroup
		var ends [60][2]net.Conn
		for i := range ends {
			ends[i][0], ends[i][1] = pipe(t, w.clientHost.Open(transport.Config{Addr: ":0"}), w.server, stream.Config{})
		}
		data := noise(400_000)
		for _, e := range ends {
			downloads.Go(func() { wantAll(t, e[0], data, nil) })
			downloads.Go(func() {
				if _, err := e[1].Write(data); err != nil || e[1].Close() != nil {
					t.Errorf("a download is cut off: %v", err)
				}
			})
		}
		downloads.Wait()
	})
}

func (w *world) cutFor(d time.Duration) {
	w.Partition(w.clientHost, w.serverHost)
	time.AfterFunc(d, func() { w.Heal(w.clientHost, w.serverHost) })
}

func TestCloseOutlastsAnOutage(t *testing.T) {
	onLink(t, near, 0, func(t *testing.T, w *world) {
		a, b := w.pipe(t, stream.Config{})
		data := noise(100_000)
		w.cutFor(5500 * time.Millisecond)
		write(t, a, data)
		check(t, a.Close())
		wantAll(t, b, data, nil)
	})
}

func TestACancellingCloseLeavesASilentPeerToTheDevice(t *testing.T) {
	for name, cancel := range cancellations {
		t.Run(name, func(t *testing.T) {
			onLink(t, near, 0, func(t *testing.T, w *world) {
				a, b := w.pipe(t, stream.Config{})
				data := noise(100_000)
				w.cutFor(5500 * time.Millisecond)
				write(t, a, data)
				cancel(t, a)
				start := time.Now()
				err := a.Close()
				if wantError(t, err, transport.ErrUndelivered); time.Since(start) > 150*time.Millisecond || !strings.Contains(err.Error(), "under way") {
					t.Errorf("Close took %v, and said: %v", time.Since(start), err)
				}
				check(t, w.client.Shutdown(context.Background()))
				wantAll(t, b, data, nil)
			})
		})
	}
}

// fillUnreadMemory has another host send the server more than it may hold, and returns the server's ends.
func (w *world) fillUnreadMemory(t *testing.T) (unread []net.Conn) {
	other := w.NewHost().Open(transport.Config{})
	for range 8 {
		a, b := pipe(t, other, w.server, stream.Config{})
		write(t, a, make([]byte, 1<<20))
		unread = append(unread, b)
	}
	time.Sleep(time.Second)
	return unread
}

func TestCloseWaitsForAPeerThatIsFull(t *testing.T) {
	for pause, want := range map[time.Duration]error{110 * time.Second: nil, 130 * time.Second: transport.ErrUndelivered} {
		t.Run(fmt.Sprint(pause), func(t *testing.T) {
			onLink(t, near, 2<<20, func(t *testing.T, w *world) {
				a, b := w.pipe(t, stream.Config{})
				others, data := w.fillUnreadMemory(t), noise(1<<20)
				write(t, a, data)
				var reader sync.WaitGroup
				defer reader.Wait()
				reader.Go(func() {
					time.Sleep(pause)
					for _, c := range others {
						c.Close()
					}
					if want == nil {
						wantAll(t, b, data, nil)
					} else if _, err := io.ReadAll(b); err == nil {
						t.Error("a stream that was cut off ends in EOF")
					}
				})
				start := time.Now()
				if wantError(t, a.Close(), want); time.Since(start) < 110*time.Second || time.Since(start) > 125*time.Second {
					t.Errorf("Close took %v", time.Since(start))
				}
			})
		})
	}
}
