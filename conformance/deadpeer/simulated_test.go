package deadpeer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

// A restartable is a server that accepts connections at port 1, and can crash and come back.
type restartable struct {
	*rocetest.Host
	cfg transport.Config
}

func (r restartable) open(t *testing.T) {
	l, err := r.Open(r.cfg).Listen(":1")
	if err != nil {
		t.Error(err)
		return
	}
	go func() {
		for err == nil {
			_, err = l.Accept(context.Background())
		}
	}()
}

func (r restartable) restart(t *testing.T, downFor time.Duration) {
	r.Crash()
	time.Sleep(downFor)
	r.Restart()
	r.open(t)
}

func withServer(t *testing.T, cfg transport.Config, f func(t *testing.T, server restartable, dial func(transport.ConnConfig) *transport.Conn)) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}})
		server, client := restartable{n.NewHost(), cfg}, n.NewHost().Open(cfg)
		server.open(t)
		f(t, server, func(cfg transport.ConnConfig) *transport.Conn {
			conn, err := client.DialWith(t.Context(), server.Addr().String()+":1", cfg)
			if err != nil {
				t.Fatal(err)
			}
			return conn
		})
	})
}

var keyed = transport.Config{Key: bytes.Repeat([]byte{1}, 32)}

func TestARestartInTheMiddleOfAnEncryptedHandshake(t *testing.T) {
	for at := time.Millisecond / 2; at < 9*time.Millisecond; at += time.Millisecond {
		withServer(t, keyed, func(t *testing.T, server restartable, dial func(transport.ConnConfig) *transport.Conn) {
			start := time.Now()
			time.AfterFunc(at, func() { server.restart(t, 7*time.Millisecond) })
			if dial(transport.ConnConfig{}); time.Since(start) > time.Second {
				t.Errorf("with a restart after %v the dial takes %v", at, time.Since(start))
			}
			time.Sleep(time.Second) // until the server is back
		})
	}
}

func TestEachOfSeveralQuickRestartsIsNoticed(t *testing.T) {
	for name, cfg := range map[string]transport.Config{"plain": {}, "encrypted": keyed} {
		for busy, within := range map[bool]time.Duration{true: 300 * time.Millisecond, false: 1200 * time.Millisecond} {
			t.Run(fmt.Sprint(name, " busy ", busy), func(t *testing.T) {
				withServer(t, cfg, func(t *testing.T, server restartable, dial func(transport.ConnConfig) *transport.Conn) {
					for nth := range 4 {
						conn := dial(transport.ConnConfig{})
						server.restart(t, 7*time.Millisecond)
						start := time.Now()
						if busy {
							_ = conn.Send(t.Context(), nil) // its error is the connection's
						}
						<-conn.Done()
						if err := conn.Err(); time.Since(start) > within || !errors.Is(err, transport.ErrUnreachable) || !strings.Contains(err.Error(), "restarted") {
							t.Errorf("restart %d is noticed after %v: %v", nth+1, time.Since(start), err)
						}
					}
				})
			})
		}
	}
}

func TestARestartThatOneConnectionNoticesEndsAll(t *testing.T) {
	withServer(t, transport.Config{}, func(t *testing.T, server restartable, dial func(transport.ConnConfig) *transport.Conn) {
		unwatched := transport.ConnConfig{PeerTimeout: new(time.Duration)}
		busy, idle := dial(unwatched), dial(unwatched)
		server.restart(t, 0)
		later := dial(unwatched)
		_ = busy.Send(t.Context(), nil) // its error is the connection's
		time.Sleep(time.Millisecond)
		if busy.Err() == nil || idle.Err() == nil || later.Send(t.Context(), nil) != nil {
			t.Errorf("the old connections have %v and %v, and the new one %v", busy.Err(), idle.Err(), later.Err())
		}
	})
}

func TestEachConnectionToASilentPeerKeepsItsOwnTimeout(t *testing.T) {
	withServer(t, transport.Config{}, func(t *testing.T, server restartable, dial func(transport.ConnConfig) *transport.Conn) {
		timeouts := []time.Duration{time.Second, 15 * time.Second, 5 * time.Minute}
		var conns []*transport.Conn
		for range 20 {
			for _, timeout := range timeouts {
				conns = append(conns, dial(transport.ConnConfig{PeerTimeout: &timeout}))
			}
		}
		time.Sleep(2 * time.Minute)
		server.Crash()
		var ends sync.WaitGroup
		for i, conn := range conns {
			start, timeout := time.Now(), timeouts[i%len(timeouts)]
			ends.Go(func() {
				if <-conn.Done(); time.Since(start) < timeout/2 || time.Since(start) > timeout {
					t.Errorf("with a time-out of %v a connection ends after %v", timeout, time.Since(start))
				}
			})
		}
		ends.Wait()
	})
}

func TestAPeerThatHasAcceptedIsNotSaidNeverToHaveAnswered(t *testing.T) {
	for _, size := range []int{0, 1, 100_000} {
		withServer(t, transport.Config{}, func(t *testing.T, server restartable, dial func(transport.ConnConfig) *transport.Conn) {
			conn := dial(transport.ConnConfig{})
			if server.Crash(); size > 0 {
				_ = conn.Send(t.Context(), make([]byte, size)) // which fails as the connection does
			}
			if <-conn.Done(); !strings.Contains(conn.Err().Error(), "the peer stopped answering") {
				t.Errorf("with %d bytes to send: %v", size, conn.Err())
			}
		})
	}
}

func TestAFailureClearsWhatWasKnownOfThePathMTU(t *testing.T) {
	for _, op := range []string{"write", "read"} {
		synctest.Test(t, func(t *testing.T) {
			link := rocetest.Link{Delay: time.Millisecond}
			n := rocetest.NewNetwork(t, rocetest.Config{Link: link})
			core, warnings := observer.New(zap.WarnLevel)
			server, err := transfer.Listen(n.NewHost().Open(transport.Config{}), ":1", transfer.ServerConfig{})
			if err != nil {
				t.Fatal(err)
			}
			defer server.Close()
			client := transfer.NewClient(n.NewHost().Open(transport.Config{Logger: zap.New(core)}), transfer.ClientConfig{})
			defer client.Close()
			remote, local := bytes.Repeat([]byte("far "), 1<<18), bytes.Repeat([]byte("near"), 1<<18)
			err = server.Publish("m", remote, transfer.ReadWrite)
			segment, refusal := client.Open(t.Context(), "10.0.0.1:1", "m")
			if err = errors.Join(err, refusal); err != nil {
				t.Fatal(err)
			}
			batch := segment.Write(0, local)
			if op == "read" {
				batch = segment.Read(0, local)
			}

			// The second fall is below the limit that the first has left.
			for _, link.HiddenMTU = range []int{3000, 1450} {
				n.SetLink(nil, nil, link)
				start := time.Now()
				err := client.Submit(t.Context(), batch).Wait()
				if took := time.Since(start); err != nil || took > 10*time.Second || !bytes.Equal(local, remote) {
					t.Errorf("a %s through a hop of %d bytes takes %v: %v", op, link.HiddenMTU, took, err)
				}
				if got := warnings.TakeAll(); len(got) != 1 || !strings.Contains(got[0].Message, "path MTU") {
					t.Errorf("after a %s through a hop of %d bytes the warnings are %v", op, link.HiddenMTU, got)
				}
			}
		})
	}
}
