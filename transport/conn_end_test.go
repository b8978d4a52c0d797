package transport_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// dropData loses all that a sends, apart from connection management.
func (s *connScene) dropData() *rocetest.Rule {
	return s.Drop(rocetest.Match{From: s.hostA, Count: rocetest.All, If: func(p *packet.Packet) bool { return !rocetest.CM[mad.Message](p) }})
}

func (s *connScene) stillWorks() {
	s.t.Helper()
	s.is(s.a.Send(s.ctx, []byte("next")), nil)
	s.receives(s.b, []byte("next"))
}

func TestConnCancel(t *testing.T) {
	const timeout = 10 * time.Millisecond
	for name, body := range map[string]func(s *connScene, outage *rocetest.Rule){
		"before the call": func(s *connScene, outage *rocetest.Rule) {
			s.failed(s.a.Send(s.within(0), []byte("never")), context.DeadlineExceeded, false)
			outage.Release()
		},
		"waiting for room": func(s *connScene, outage *rocetest.Rule) {
			wait := s.start(func() error { return s.a.Do(s.ctx, make([]transport.Op, 3)...) })
			s.failed(s.a.Send(s.within(timeout), []byte("never")), context.DeadlineExceeded, false)
			outage.Release()
			s.is(wait(), nil)
		},
		"posted behind a full window": func(s *connScene, outage *rocetest.Rule) {
			_, remote := s.expose(8 << 20)
			wait := s.start(func() error { return s.a.Write(s.ctx, remote, make([]byte, 8<<20)) })
			s.failed(s.a.Send(s.within(timeout), []byte("never")), context.DeadlineExceeded, false)
			outage.Release()
			s.is(wait(), nil)
		},
		"sending": func(s *connScene, outage *rocetest.Rule) {
			data := randomBytes(qp.MaxCancelCopy)
			s.failed(s.a.Send(s.within(timeout), data), context.DeadlineExceeded, true)
			clear(data)
			outage.Release()
			s.receives(s.b, randomBytes(qp.MaxCancelCopy))
		},
		"reading": func(s *connScene, outage *rocetest.Rule) {
			_, remote := s.expose(2 << 20)
			buf := randomBytes(2 << 20)
			s.failed(s.a.Read(s.within(timeout), remote, buf), context.DeadlineExceeded, true)
			outage.Release()
			if s.stillWorks(); !slices.Equal(buf, randomBytes(2<<20)) {
				s.t.Error("the buffer was written after the call")
			}
		},
		"adding": func(s *connScene, outage *rocetest.Rule) {
			_, remote := s.expose(8)
			_, err := s.a.FetchAdd(s.within(timeout), remote, 1)
			s.failed(err, context.DeadlineExceeded, true)
			outage.Release()
			if sum := must(s.a.FetchAdd(s.ctx, remote, 0)); sum != 1 {
				s.t.Errorf("the sum is %d", sum)
			}
		},
		"receiving half a message": func(s *connScene, outage *rocetest.Rule) {
			outage.Release()
			tail := s.Drop(rocetest.Match{If: rocetest.Opcode(packet.RCSendLast), Count: rocetest.All})
			wait := s.start(func() error { return s.a.Send(s.ctx, randomBytes(10_000)) })
			_, err := s.b.Recv(s.within(timeout), make([]byte, 10_000))
			s.is(err, context.DeadlineExceeded)
			tail.Release()
			s.receives(s.b, randomBytes(10_000))
			s.is(wait(), nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			runConn(t, transport.ConnConfig{SendDepth: 3}, func(s *connScene) {
				body(s, s.dropData())
				s.stillWorks()
				s.dropData()
				s.is(s.a.Close(), nil) // nothing is left behind any more
			})
		})
	}
}

func TestConnCancelOfAHugeWriteEndsIt(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		_, remote := s.expose(2 << 20)
		s.dropData()
		start := time.Now()
		s.failed(s.a.Write(s.within(time.Second), remote, make([]byte, qp.MaxCancelCopy+1)), context.DeadlineExceeded, true)
		s.took(start, time.Second)
		s.ends(s.b, transport.ErrClosedByPeer)
	})
}

func TestConnDeadPeer(t *testing.T) {
	for _, timeout := range []time.Duration{15 * time.Second, 100 * time.Millisecond, time.Minute} {
		cfg := transport.ConnConfig{PeerTimeout: &timeout}
		runConn(t, cfg, func(s *connScene) {
			time.Sleep(3 * timeout)
			s.Partition(s.hostA, s.hostB)
			time.Sleep(timeout * 2 / 5)
			s.Heal(s.hostA, s.hostB)
			s.stillWorks()

			s.Partition(s.hostA, s.hostB)
			start := time.Now()
			s.ends(s.a, transport.ErrUnreachable)
			s.ends(s.b, transport.ErrUnreachable)
			s.took(start, timeout)
			s.failed(s.a.Send(s.ctx, nil), qp.RetryExceeded, false)
		})
	}
}

func TestABusyConnOutlastsAnOutageAndResumesAtOnce(t *testing.T) {
	const ms = time.Millisecond
	for _, outage := range []time.Duration{600 * ms, 2200 * ms, 4400 * ms, 6600 * ms, 7499 * ms} {
		for _, op := range []func(mr.Remote, []byte) transport.Op{transport.WriteOp, transport.ReadOp} {
			runConn(t, transport.ConnConfig{}, func(s *connScene) {
				_, remote := s.expose(1 << 20)
				transfer := s.start(func() error { return s.a.Do(s.ctx, op(remote, make([]byte, 1<<20))) })
				time.Sleep(3 * ms)
				s.Partition(s.hostA, s.hostB)
				time.Sleep(outage)
				s.Heal(s.hostA, s.hostB)
				defer s.took(time.Now(), 500*ms)
				s.is(transfer(), nil)
			})
		}
	}
}

func TestConnWithoutKeepalive(t *testing.T) {
	runConn(t, transport.ConnConfig{PeerTimeout: new(time.Duration(0))}, func(s *connScene) {
		s.hostB.Crash()
		if time.Sleep(time.Hour); s.a.Stats().PacketsSent > 0 {
			t.Error("an idle connection sent packets")
		}
		s.failed(s.a.Send(s.ctx, nil), transport.ErrUnreachable, true)
	})
}

func TestConnMessagesOutliveThePeer(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		s.is(s.a.Send(s.ctx, []byte("last words")), nil)
		s.is(s.b.Send(s.ctx, []byte("unread")), nil)
		s.is(s.a.Close(), nil)
		s.ends(s.a, net.ErrClosed)
		s.failed(s.a.Send(s.ctx, nil), net.ErrClosed, false)

		<-s.b.Done()
		s.failed(s.b.Send(s.ctx, nil), transport.ErrClosedByPeer, false)
		s.receives(s.b, []byte("last words"))
		s.ends(s.b, transport.ErrClosedByPeer)
		s.is(s.b.Close(), nil)
	})
}

func TestShutdownDelivers(t *testing.T) {
	for name, shutdown := range map[string]func(*connScene) error{
		"Conn":   func(s *connScene) error { return s.a.Shutdown(s.ctx) },
		"Device": func(s *connScene) error { return s.devA.Shutdown(s.ctx) },
	} {
		for _, cancelLast := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				runConn(t, transport.ConnConfig{RecvDepth: 1}, func(s *connScene) {
					s.is(s.b.Send(s.ctx, []byte("unread")), nil)
					s.is(s.a.Send(s.ctx, []byte("first")), nil)
					ctx, cancel := context.WithCancel(s.ctx)
					defer cancel()
					send := s.start(func() error { return s.a.Send(ctx, []byte("second")) })
					var want error
					if cancelLast {
						cancel()
						want = context.Canceled
					}
					wait := s.start(func() error { return shutdown(s) })
					s.failed(s.a.Send(s.ctx, nil), net.ErrClosed, false)

					time.Sleep(2 * time.Second)
					s.receives(s.b, []byte("first"))
					s.receives(s.b, []byte("second"))
					s.ends(s.b, transport.ErrClosedByPeer)
					s.is(send(), want)
					s.is(wait(), nil)
					s.receives(s.a, []byte("unread"))
					s.ends(s.a, net.ErrClosed)
				})
			})
		}
	}
}

func TestClosingReportsUndeliveredData(t *testing.T) {
	for name, end := range map[string]func(*connScene) error{
		"Close":           func(s *connScene) error { return s.a.Close() },
		"Shutdown":        func(s *connScene) error { return s.a.Shutdown(s.within(time.Second)) },
		"Device.Shutdown": func(s *connScene) error { return s.devA.Shutdown(s.within(time.Second)) },
	} {
		for _, timeout := range []time.Duration{time.Millisecond, time.Hour} {
			t.Run(name, func(t *testing.T) {
				runConn(t, transport.ConnConfig{}, func(s *connScene) {
					s.dropData()
					send := s.start(func() error { return s.a.Send(s.within(timeout), []byte("lost")) })
					recv := s.start(func() error { _, err := s.a.Recv(s.ctx, nil); return err })
					time.Sleep(time.Second)
					start := time.Now()
					s.is(end(s), transport.ErrUndelivered)
					s.took(start, 1010*time.Millisecond)
					s.failed(send(), qp.Flushed, true)
					s.is(recv(), net.ErrClosed)
					s.ends(s.b, transport.ErrClosedByPeer)
				})
			})
		}
	}
}

func TestDeviceShutdownWaitsForQueuePairs(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		a, b := s.Pair(rocetest.EndConfig{})
		must(a.QP.PostSend(qp.SendWR{Op: qp.Send}))
		wait := s.start(func() error { return a.Device.Shutdown(s.ctx) })
		time.Sleep(100 * time.Millisecond)
		_, err := a.Device.OnShutdown(func(context.Context) error { return nil })
		s.is(err, net.ErrClosed)
		must(b.QP.PostRecv(qp.RecvWR{}))
		s.is(b.NextRecv().Err, nil)
		s.is(wait(), nil)

		must(b.QP.PostSend(qp.SendWR{Op: qp.Send}))
		s.is(b.Device.Shutdown(s.within(100*time.Millisecond)), transport.ErrUndelivered, context.DeadlineExceeded)
	})
}

func TestDeviceCloseEndsConns(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		recv := s.start(func() error { _, err := s.a.Recv(s.ctx, nil); return err })
		s.is(s.devA.Close(), nil)
		s.is(recv(), net.ErrClosed)
		s.ends(s.a, net.ErrClosed)
		s.ends(s.b, transport.ErrClosedByPeer)
	})
}

func TestAClosedDeviceTakesNoShutdownHook(t *testing.T) {
	dev := rocetest.NewNetwork(t, rocetest.Config{}).NewHost().Open(transport.Config{})
	if err := dev.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := dev.OnShutdown(func(context.Context) error { return nil }); !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v for a hook that would never run", err)
	}
}

func TestErrAndDoneAreSetOnceACallHasReportedTheEnd(t *testing.T) {
	revoked := func(s *connScene) mr.Remote {
		e := must(s.b.Expose(make([]byte, 8), mr.Config{Access: allRights}))
		s.is(e.Deregister(), nil)
		return e.Remote()
	}
	for name, call := range map[string]func(*connScene) error{
		"refused": func(s *connScene) error { return s.a.Read(s.ctx, revoked(s), make([]byte, 8)) },
		"closed by the peer": func(s *connScene) error {
			s.is(s.b.Close(), nil)
			_, err := s.a.Recv(s.ctx, nil)
			return err
		},
		"unreachable": func(s *connScene) error {
			s.hostB.Crash()
			return s.a.Send(s.ctx, nil)
		},
		"cancelled too late": func(s *connScene) error {
			data := make([]byte, 8*qp.MaxCancelCopy)
			return s.a.Write(s.within(time.Microsecond), must(s.b.Expose(data, mr.Config{Access: allRights})).Remote(), data)
		},
	} {
		for range 20 { // it is a race against the goroutine that follows the queue pair
			runConn(t, transport.ConnConfig{}, func(s *connScene) {
				err := call(s)
				select {
				case <-s.a.Done():
				default:
					t.Fatalf("%s: Done is open after %v", name, err)
				}
				if err == nil || s.a.Err() == nil {
					t.Fatalf("%s: the call gave %v, and Err %v", name, err, s.a.Err())
				}
			})
		}
	}
}
