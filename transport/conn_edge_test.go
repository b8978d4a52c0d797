package transport_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// Messages of mixed sizes leave the window with room for less than a packet.
func TestCancelledAsNeverSentNeverArrives(t *testing.T) {
	runConn(t, transport.ConnConfig{SendDepth: 2048, RecvDepth: 2048}, func(s *connScene) {
		outage := s.dropData()
		sent, unsent := 0, 0
		for size := 600; unsent < 3; size = 1000 {
			failure, _ := errors.AsType[*qp.Error](s.a.Send(s.within(time.Microsecond), make([]byte, size)))
			if failure.Sent {
				sent++
			} else {
				unsent++
			}
		}
		outage.Release()
		s.is(s.a.Shutdown(s.ctx), nil)
		arrived := 0
		for ; ; arrived++ {
			if _, err := s.b.Recv(s.ctx, nil); err != nil {
				break
			}
		}
		if arrived != sent {
			t.Errorf("%d messages arrived, but %d were reported as sent", arrived, sent)
		}
	})
}

func TestDeviceShutdownMakesNoNewConnections(t *testing.T) {
	runConn(t, transport.ConnConfig{RecvDepth: 1}, func(s *connScene) {
		own, peers := must(s.devB.Listen(":1")), must(s.devA.Listen(":1"))
		accept := s.start(func() error { _, err := own.Accept(s.ctx); return err })
		s.is(s.b.Send(s.ctx, nil), nil)
		send := s.start(func() error { return s.b.Send(s.ctx, nil) })
		shutdown := s.start(func() error { return s.devB.Shutdown(s.ctx) })

		_, err := s.devA.Dial(s.within(time.Second), "10.0.0.2:1")
		s.is(err, transport.ErrRefused)
		s.is(accept(), net.ErrClosed)
		_, err = s.devB.Dial(s.within(time.Second), "10.0.0.1:1")
		s.is(err, net.ErrClosed)
		_, err = peers.Request(s.within(time.Second))
		s.is(err, context.DeadlineExceeded)
		_, err = s.devB.Listen(":2")
		s.is(err, net.ErrClosed)

		s.receives(s.a, nil)
		s.is(errors.Join(send(), shutdown()), nil)
	})
}

// The connections to one peer take turns to send, which delays each a little.
func TestManyBusyConnsNoticeADeadPeerInTime(t *testing.T) {
	const timeout = 2 * time.Second
	cfg := transport.ConnConfig{PeerTimeout: new(timeout)}
	runConn(t, cfg, func(s *connScene) {
		var conns []*transport.Conn
		for range 100 {
			c, _ := rocetest.ConnectDevices(s.t, s.devA, s.devB, cfg)
			conns = append(conns, c)
		}
		s.Partition(s.hostA, s.hostB)
		start, data := time.Now(), make([]byte, 1<<20)
		var sending sync.WaitGroup
		for _, c := range conns {
			sending.Go(func() {
				if err := c.Send(s.ctx, data); !errors.Is(err, transport.ErrUnreachable) {
					t.Error(err)
				}
			})
		}
		sending.Wait()
		s.took(start, timeout)
	})
}

func TestDeviceCanBeClosedTwiceAtOnce(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		first := s.start(s.devA.Close) // waits for the peer to confirm
		s.is(errors.Join(s.devA.Close(), first()), nil)
	})
}

func TestCancelledSendThatArrivedIsNotUndelivered(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		outage := s.dropData()
		s.failed(s.a.Send(s.within(time.Millisecond), []byte("late")), context.DeadlineExceeded, true)
		outage.Release()
		s.receives(s.b, []byte("late"))
		time.Sleep(time.Second)
		s.is(s.b.Close(), nil)
		<-s.a.Done()
		s.is(s.a.Close(), nil)
	})
}

func TestListenerNegotiatesTheMTUOfItsConns(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		cfg := transport.ConnConfig{Attr: qp.Attr{MTU: 512}}
		ln := must(s.devB.ListenWith(":1", transport.ListenConfig{Conn: cfg}))
		accept := s.start(func() error { _, err := ln.Accept(s.ctx); return err })
		c, err := s.devA.Dial(s.ctx, "10.0.0.2:1")
		s.is(err, nil)
		if s.is(accept(), nil); c.Info().MTU != 512 {
			t.Errorf("the path MTU is %d", c.Info().MTU)
		}
	})
}

// Otherwise Accept would wait for ever, and reject every peer.
func TestListenRefusesSettingsThatNoConnCanHave(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		configs := []transport.ConnConfig{{SendDepth: 1 << 20}, {RecvDepth: 1 << 20, MaxMessage: 1}}
		for _, attr := range []qp.Attr{
			{MTU: 1500}, {Source: s.hostB.Addr()}, {Peer: qp.Endpoint{QPN: 9}}, {Retries: new(8)}, {RNRRetries: new(-1)},
			{InitiatorDepth: new(999)}, {ResponderDepth: new(-1)}, {Timeout: new(-time.Second)}, {RNRDelay: -1},
		} {
			configs = append(configs, transport.ConnConfig{Attr: attr})
		}
		for i, cfg := range configs {
			if _, err := s.devB.ListenWith(":0", transport.ListenConfig{Conn: cfg}); err == nil {
				t.Errorf("settings %d were taken", i)
			}
		}
	})
}

// Goroutines send and give up at random on a bad link, until one end closes.
func TestEveryErrorTellsTheTruthAboutDelivery(t *testing.T) {
	const senders, each = 4, 40
	for seed := range uint64(20) {
		runConn(t, transport.ConnConfig{SendDepth: 8, RecvDepth: 2}, func(s *connScene) {
			bad := rocetest.Link{Delay: time.Millisecond, Loss: 0.03}
			s.SetLink(s.hostA, s.hostB, bad)
			s.SetLink(s.hostB, s.hostA, bad)
			var (
				errs    [senders * each]error
				arrived [senders * each]int
				running sync.WaitGroup
			)
			for sender := range senders {
				running.Go(func() {
					r := rand.New(rand.NewPCG(seed, uint64(sender)))
					for id := sender * each; id < (sender+1)*each; id++ {
						data := bytes.Repeat([]byte{byte(id)}, 1+r.IntN(1<<r.IntN(18)))
						errs[id] = s.a.Send(s.within(time.Duration(r.IntN(20_000))*time.Microsecond), data)
						clear(data)
					}
				})
			}
			running.Go(func() {
				for m, err := s.b.Recv(s.ctx, nil); err == nil; m, err = s.b.Recv(s.ctx, nil) {
					if arrived[m.Data[0]]++; bytes.Count(m.Data, m.Data[:1]) != len(m.Data) {
						t.Errorf("seed %d: message %d is damaged", seed, m.Data[0])
					}
					time.Sleep(time.Millisecond)
				}
			})
			time.Sleep(time.Duration(seed) * 20 * time.Millisecond)
			_ = []*transport.Conn{s.a, s.b}[seed%2].Shutdown(s.ctx)
			running.Wait()
			delivered := s.a.Close() == nil
			for id, err := range errs {
				least, most := 1, 1
				if failure, failed := errors.AsType[*qp.Error](err); failed && !failure.Sent {
					least, most = 0, 0
				} else if failed && (!delivered || !errors.Is(err, context.DeadlineExceeded)) {
					least = 0
				}
				if arrived[id] < least || arrived[id] > most {
					t.Errorf("seed %d: message %d arrived %d times after %v", seed, id, arrived[id], err)
				}
			}
		})
	}
}

func TestOrdinaryEndsDoNotReadLikeFaults(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		cancelled := s.a.Send(s.within(0), nil)
		s.is(s.a.Close(), nil)
		for want, err := range map[string]error{
			"transport: send: context deadline exceeded":           cancelled,
			"transport: send: use of closed network connection":    s.a.Send(s.ctx, nil),
			"transport: receive: use of closed network connection": errOf(s.a.Recv(s.ctx, nil)),
			"transport: receive: connection closed by the peer":    errOf(s.b.Recv(s.ctx, nil)),
			"transport: send: connection closed by the peer":       s.b.Send(s.ctx, nil),
		} {
			if s.failed(err, qp.Flushed, false); err.Error() != want {
				t.Errorf("got %q, want %q", err, want)
			}
		}
	})
}

func TestCrashOfAConnectedHostTakesNoTime(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		start := time.Now()
		s.hostB.Crash()
		s.took(start, 0)
		s.ends(s.b, net.ErrClosed)
		s.ends(s.a, transport.ErrUnreachable)
	})
}
