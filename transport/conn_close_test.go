package transport_test

import (
	"bytes"
	"context"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// closesEarly checks that Close returns soon, and leaves data to the device.
func (s *connScene) closesEarly(c *transport.Conn) {
	s.t.Helper()
	start := time.Now()
	err := c.Close()
	s.took(start, 150*time.Millisecond)
	if s.is(err, transport.ErrUndelivered); !strings.Contains(err.Error(), "under way") {
		s.t.Errorf("Close says: %v", err)
	}
	s.is(c.Close(), err)
	s.ends(c, net.ErrClosed)
}

func TestConnCloseDeliversOverASlowOrLongLink(t *testing.T) {
	for _, link := range []rocetest.Link{
		{Delay: time.Millisecond, Bandwidth: 500_000}, {Delay: time.Millisecond, Bandwidth: 128_000, MTU: 700}, {Delay: 300 * time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			n := rocetest.NewNetwork(t, rocetest.Config{Link: link})
			s := &connScene{t: t, ctx: t.Context()}
			s.a, s.b = rocetest.ConnectDevices(t, n.NewHost().Open(transport.Config{}), n.NewHost().Open(transport.Config{Addr: "10.0.0.2"}), transport.ConnConfig{})
			data := noise(1, 1<<20)
			send := s.start(func() error { return s.a.Send(s.ctx, data) })
			s.is(s.a.Close(), nil)
			s.is(send(), nil)
			s.receives(s.b, data)
		})
	}
}

func TestAClosedConnDeliversAfterAnOutage(t *testing.T) {
	runConn(t, transport.ConnConfig{MaxMessage: 2 * qp.MaxCancelCopy}, func(s *connScene) {
		s.Partition(s.hostA, s.hostB)
		data := noise(1, qp.MaxCancelCopy+1)
		own := bytes.Clone(data)
		send := s.start(func() error { return s.a.Do(s.ctx, transport.SendOp(own), transport.SendOp(own[:10])) })
		behind := s.start(func() error { return s.a.Send(s.ctx, own[:20]) })
		recv := s.start(func() error { _, err := s.a.Recv(s.ctx, nil); return err })
		s.closesEarly(s.a)
		s.failed(send(), net.ErrClosed, true)
		s.failed(behind(), net.ErrClosed, true)
		s.is(recv(), net.ErrClosed)
		clear(own)

		time.AfterFunc(5*time.Second, func() { s.Heal(s.hostA, s.hostB) })
		s.is(s.devA.Shutdown(context.Background()), nil)
		for _, message := range [][]byte{data, data[:10], data[:20]} {
			s.receives(s.b, message)
		}
		s.ends(s.b, transport.ErrClosedByPeer)
	})
}

func TestConnsThatCloseTogetherDoNotWaitForEachOther(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		s.Partition(s.hostA, s.hostB)
		for _, c := range []*transport.Conn{s.a, s.b} {
			s.start(func() error { return c.Send(s.ctx, []byte("bye")) })
			s.closesEarly(c)
		}
		s.Heal(s.hostA, s.hostB)
		start := time.Now()
		s.is(s.devA.Shutdown(context.Background()), transport.ErrUndelivered, transport.ErrClosedByPeer)
		s.took(start, time.Second)
	})
}

// fillReceives leaves a SEND of a under way, since b does not receive.
func (s *connScene) fillReceives() {
	s.is(s.a.Send(s.ctx, []byte("first")), nil)
	s.failed(s.a.Send(s.within(time.Second), []byte("second")), context.DeadlineExceeded, true)
}

func TestAClosedConnWaitsTwoMinutesForItsPeer(t *testing.T) {
	for pause, delivered := range map[time.Duration]bool{115 * time.Second: true, 125 * time.Second: false} {
		runConn(t, transport.ConnConfig{RecvDepth: 1}, func(s *connScene) {
			s.fillReceives()
			s.closesEarly(s.a)
			time.Sleep(pause)
			if s.receives(s.b, []byte("first")); delivered {
				s.receives(s.b, []byte("second"))
			}
			s.ends(s.b, transport.ErrClosedByPeer)
		})
	}
}

// The region outlives the connection, so only the connection can keep the peer away from it.
func TestAClosedConnServesNoRequests(t *testing.T) {
	for name, op := range map[string]func(mr.Remote) transport.Op{
		"write": func(to mr.Remote) transport.Op { return transport.WriteOp(to, []byte("intruder")) },
		"read":  func(from mr.Remote) transport.Op { return transport.ReadOp(from, make([]byte, 8)) },
		"add":   func(word mr.Remote) transport.Op { return transport.FetchAddOp(word, 1, nil) },
		"send":  func(mr.Remote) transport.Op { return transport.SendOp([]byte("unread")) },
	} {
		t.Run(name, func(t *testing.T) {
			runConn(t, transport.ConnConfig{}, func(s *connScene) {
				pd, memory := s.devA.NewPD(), make([]byte, 8)
				remote := must(pd.Register(memory, mr.Config{Access: allRights | mr.LocalWrite})).Remote()
				ln := must(s.devB.ListenWith(":1", transport.ListenConfig{Conn: transport.ConnConfig{RecvDepth: 1}}))
				accept := inBackground(func() (*transport.Conn, error) { return ln.Accept(s.ctx) })
				s.a, s.b = must(s.devA.DialWith(s.ctx, ln.Addr().String(), transport.ConnConfig{PD: pd})), must(accept())
				s.fillReceives()
				s.closesEarly(s.a)

				request := s.start(func() error { return s.b.Do(s.ctx, op(remote)) })
				time.Sleep(time.Minute)
				s.receives(s.b, []byte("first"))
				s.receives(s.b, []byte("second"))
				if s.is(request(), transport.ErrClosedByPeer); !bytes.Equal(memory, make([]byte, 8)) {
					t.Errorf("the memory holds %q", memory)
				}
			})
		})
	}
}

func TestCloseEndsAReadFromASilentPeer(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		_, remote := s.expose(8)
		s.Partition(s.hostA, s.hostB)
		read := s.start(func() error { return s.a.Read(s.ctx, remote, make([]byte, 8)) })
		defer s.took(time.Now(), 150*time.Millisecond)
		s.is(s.a.Close(), nil) // no data is lost
		s.failed(read(), net.ErrClosed, true)
	})
}
