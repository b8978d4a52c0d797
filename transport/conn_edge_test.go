package transport_test

import (
	"context"
	"errors"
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
