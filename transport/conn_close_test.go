package transport_test

import (
	"bytes"
	"context"
	"net"
	"strings"
	"testing"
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
	s.took(start, 300*time.Millisecond)
	if s.is(err, transport.ErrUndelivered); !strings.Contains(err.Error(), "under way") {
		s.t.Errorf("Close says: %v", err)
	}
	s.is(c.Close(), err)
	s.ends(c, net.ErrClosed)
}

func TestConnCloseDeliversOverASlowLink(t *testing.T) {
	runConn(t, transport.ConnConfig{Attr: qp.Attr{MTU: 1024}}, func(s *connScene) {
		s.SetLink(s.hostA, s.hostB, rocetest.Link{Delay: time.Millisecond, Bandwidth: 500_000})
		data := noise(1, 1<<20)
		send := s.start(func() error { return s.a.Send(s.ctx, data) })
		s.is(s.a.Close(), nil)
		s.is(send(), nil)
		s.receives(s.b, data)
	})
}

func TestAClosedConnDeliversAfterAnOutage(t *testing.T) {
	runConn(t, transport.ConnConfig{MaxMessage: 2 * qp.MaxCancelCopy}, func(s *connScene) {
		s.Partition(s.hostA, s.hostB)
		data := noise(1, qp.MaxCancelCopy+1)
		own := bytes.Clone(data)
		send := s.start(func() error { return s.a.Send(s.ctx, own) })
		recv := s.start(func() error { _, err := s.a.Recv(s.ctx, nil); return err })
		s.closesEarly(s.a)
		s.failed(send(), net.ErrClosed, true)
		s.is(recv(), net.ErrClosed)
		clear(own)

		time.AfterFunc(5*time.Second, func() { s.Heal(s.hostA, s.hostB) })
		s.is(s.devA.Shutdown(context.Background()), nil)
		s.receives(s.b, data)
		s.ends(s.b, transport.ErrClosedByPeer)
	})
}

// fillInbox leaves a SEND of a under way, since b does not receive.
func (s *connScene) fillInbox() {
	s.is(s.a.Send(s.ctx, []byte("first")), nil)
	s.failed(s.a.Send(s.within(time.Second), []byte("second")), context.DeadlineExceeded, true)
}

func TestAClosedConnWaitsTwoMinutesForItsPeer(t *testing.T) {
	for pause, delivered := range map[time.Duration]bool{115 * time.Second: true, 125 * time.Second: false} {
		runConn(t, transport.ConnConfig{RecvDepth: 1}, func(s *connScene) {
			s.fillInbox()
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
				s.fillInbox()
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
