package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// A cmScene is a client, and a server that listens, on a network in virtual time.
type cmScene struct {
	*rocetest.Network
	t              *testing.T
	client, server *rocetest.End
	ln             *transport.Listener
}

type cmSetup struct {
	end    rocetest.EndConfig
	listen transport.ListenConfig
}

func runCM(t *testing.T, setup cmSetup, body func(*cmScene)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}})
		s := &cmScene{Network: n, t: t, client: n.NewHost().NewEnd(setup.end), server: n.NewHost().NewEnd(setup.end)}
		s.ln = must(s.server.Device.ListenWith(":0", setup.listen))
		for _, e := range []*rocetest.End{s.client, s.server} {
			s.is(e.QP.Modify(qp.Init, qp.Attr{}), nil)
			must(e.QP.PostRecv(qp.RecvWR{SGL: []mr.Span{mr.Bytes(e.Buf)}}))
		}
		body(s)
	})
}

func (s *cmScene) is(got, want error) {
	s.t.Helper()
	if !errors.Is(got, want) {
		s.t.Fatalf("got error %v, want %v", got, want)
	}
}

// inBackground starts f, and returns a function that waits for its results.
func inBackground[T any](f func() (T, error)) func() (T, error) {
	var (
		v    T
		err  error
		done = make(chan struct{})
	)
	go func() { defer close(done); v, err = f() }()
	return func() (T, error) { <-done; return v, err }
}

func (s *cmScene) dial(opts transport.QPConnConfig) func() (*transport.QPConn, error) {
	return inBackground(func() (*transport.QPConn, error) {
		return s.client.Device.Connect(s.t.Context(), s.ln.Addr().String(), s.client.QP, opts)
	})
}

func (s *cmScene) request() *transport.Request { return must(s.ln.Request(s.t.Context())) }

func (s *cmScene) accept() func() (*transport.QPConn, error) {
	r := s.request()
	return inBackground(func() (*transport.QPConn, error) {
		return r.AcceptQP(s.t.Context(), s.server.QP, transport.QPConnConfig{})
	})
}

func (s *cmScene) connect() (client, server *transport.QPConn) {
	dialed, accepted := s.dial(transport.QPConnConfig{}), s.accept()
	return must(dialed()), must(accepted())
}

// say sends a message and checks that it arrives.
func (s *cmScene) say(from, to *rocetest.End, text string) {
	s.t.Helper()
	s.is(from.QP.Do(s.t.Context(), qp.SendWR{Op: qp.Send, SGL: []mr.Span{mr.Bytes([]byte(text))}}), nil)
	if c := to.NextRecv(); c.Err != nil || string(to.Buf[:c.Len]) != text {
		s.t.Fatalf("received %q, %v", to.Buf[:c.Len], c.Err)
	}
}

func (s *cmScene) noMoreRequests() {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), 2*time.Minute)
	defer cancel()
	_, err := s.ln.Request(ctx)
	s.is(err, context.DeadlineExceeded)
}

func padTo(text string, n int) []byte { return append([]byte(text), make([]byte, n-len(text))...) }

func TestQPConnAgreement(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		hello, welcome := bytes.Repeat([]byte{1}, 56), bytes.Repeat([]byte{2}, 196)
		dialed := s.dial(transport.QPConnConfig{PrivateData: hello, Attr: qp.Attr{InitiatorDepth: new(8), ResponderDepth: new(0), MTU: 2048}})
		r := s.request()
		if i := r.Info(); i.Local != s.ln.Addr() || !bytes.Equal(i.PrivateData, hello) || i.InitiatorDepth != 0 || i.ResponderDepth != 8 {
			s.t.Errorf("request %+v", i)
		}
		server := must(r.AcceptQP(s.t.Context(), s.server.QP, transport.QPConnConfig{PrivateData: welcome, Attr: qp.Attr{ResponderDepth: new(4)}}))
		c, v := must(dialed()).Info(), server.Info()
		if c.Local != v.Remote || c.Remote != v.Local || !bytes.Equal(c.PrivateData, welcome) {
			s.t.Errorf("client %+v\nserver %+v", c, v)
		}
		for want, got := range map[string]string{"2048 4 0 2048 4 0": agreed(c, s.client), "2048 0 4 2048 0 4": agreed(v, s.server)} {
			if got != want {
				s.t.Errorf("MTU and depths of connection and QP are %s, want %s", got, want)
			}
		}
		s.say(s.server, s.client, "server first")
		s.say(s.client, s.server, "then client")
	})
}

func agreed(i transport.ConnInfo, e *rocetest.End) string {
	a := e.QP.Query().Attr
	return fmt.Sprint(i.MTU, i.InitiatorDepth, i.ResponderDepth, a.MTU, *a.InitiatorDepth, *a.ResponderDepth)
}

func TestQPConnOverUC(t *testing.T) {
	runCM(t, cmSetup{end: rocetest.EndConfig{QP: qp.Config{Type: qp.UC}}}, func(s *cmScene) {
		s.connect()
		s.say(s.client, s.server, "unreliable")
	})
}

// TestEachCMMessageLostOrRepeated runs every exchange with a fault at each of
// its messages in turn.
func TestEachCMMessageLostOrRepeated(t *testing.T) {
	scripts := map[string]struct {
		setup    cmSetup
		messages int
		run      func(*cmScene)
	}{
		"client disconnects": {cmSetup{}, 5, func(s *cmScene) { converse(s, 0, false) }},
		"server disconnects": {cmSetup{}, 5, func(s *cmScene) { converse(s, 0, true) }},
		"slow decision":      {cmSetup{}, 7, func(s *cmScene) { converse(s, 150*time.Millisecond, false) }},
		"lower MTU":          {cmSetup{listen: transport.ListenConfig{MTU: 512}}, 7, func(s *cmScene) { converse(s, 0, false) }},
		"rejected":           {cmSetup{}, 2, rejectWithData},
		"lookup":             {datagramSetup, 2, lookUpAndSend},
	}
	faults := map[string]func(*cmScene, rocetest.Match) *rocetest.Rule{
		"drop":      func(s *cmScene, m rocetest.Match) *rocetest.Rule { return s.Drop(m) },
		"duplicate": func(s *cmScene, m rocetest.Match) *rocetest.Rule { return s.Duplicate(m) },
		"delay": func(s *cmScene, m rocetest.Match) *rocetest.Rule {
			rule := s.Hold(m)
			time.AfterFunc(time.Second, rule.Release)
			return rule
		},
	}
	for name, script := range scripts {
		for fault, strike := range faults {
			for nth := 1; nth <= script.messages; nth++ {
				t.Run(fmt.Sprint(name, "/", fault, "/", nth), func(t *testing.T) {
					runCM(t, script.setup, func(s *cmScene) {
						rule := strike(s, rocetest.Match{If: rocetest.CM[mad.Message], Nth: nth})
						script.run(s)
						s.noMoreRequests()
						if rule.Hits() != 1 {
							s.t.Errorf("the fault struck %d messages", rule.Hits())
						}
					})
				})
			}
		}
	}
}

func converse(s *cmScene, thinking time.Duration, serverLeaves bool) {
	dialed, r := s.dial(transport.QPConnConfig{}), s.request()
	time.Sleep(thinking)
	stays := must(r.AcceptQP(s.t.Context(), s.server.QP, transport.QPConnConfig{}))
	leaves := must(dialed())
	s.say(s.client, s.server, "ping")
	s.say(s.server, s.client, "pong")
	if serverLeaves {
		stays, leaves = leaves, stays
	}
	s.is(leaves.Disconnect(s.t.Context()), nil)
	<-stays.Done()
	s.is(leaves.Err(), net.ErrClosed)
	s.is(stays.Err(), transport.ErrClosedByPeer)
}

func rejectWithData(s *cmScene) {
	dialed := s.dial(transport.QPConnConfig{})
	s.is(s.request().Reject([]byte("full")), nil)
	_, err := dialed()
	if e, ok := errors.AsType[*transport.RejectError](err); !ok || e.Reason != mad.ReasonConsumer || !bytes.Equal(e.PrivateData, padTo("full", 148)) {
		s.t.Fatalf("got error %v", err)
	}
}

var datagramSetup = cmSetup{
	end:    rocetest.EndConfig{QP: qp.Config{Type: qp.UD}, Device: transport.Config{Addr: ":0"}},
	listen: transport.ListenConfig{Datagram: true},
}

func (s *cmScene) lookUp(data string) func() (qp.Destination, error) {
	addr := fmt.Sprintf("%v+%d:%d", s.server.Host.Addr(), s.server.Device.Addr().Port(), s.ln.Addr().Port)
	return inBackground(func() (qp.Destination, error) {
		to, reply, err := s.client.Device.Lookup(s.t.Context(), addr, []byte(data))
		if err == nil && !bytes.Equal(reply, padTo("here", 136)) {
			err = fmt.Errorf("reply is %q", reply)
		}
		return to, err
	})
}

func lookUpAndSend(s *cmScene) {
	s.is(s.client.QP.Connect(qp.Endpoint{}, qp.Attr{}), nil)
	s.is(s.server.QP.Connect(qp.Endpoint{}, qp.Attr{QKey: new(transport.DatagramQKey)}), nil)
	found, r := s.lookUp("where"), s.request()
	if i := r.Info(); !bytes.Equal(i.PrivateData, padTo("where", 180)) || i.Remote.Device.Port() != s.client.Device.Addr().Port() {
		s.t.Errorf("request %+v", i)
	}
	s.is(r.Answer(s.server.QP, []byte("here")), nil)
	s.is(s.client.QP.Do(s.t.Context(), qp.SendWR{Op: qp.SendImm, Imm: 7, To: must(s.client.QP.NewAddressHandle(must(found())))}), nil)
	if c := s.server.NextRecv(); c.Imm != 7 {
		s.t.Errorf("received %+v", c)
	}
}

func TestLookupRejectedOrRefused(t *testing.T) {
	runCM(t, datagramSetup, func(s *cmScene) {
		found := s.lookUp("")
		s.is(s.request().Reject([]byte("no")), nil)
		_, err := found()
		if e, ok := errors.AsType[*transport.RejectError](err); !ok || !bytes.Equal(e.PrivateData, padTo("no", 136)) {
			s.t.Errorf("got error %v", err)
		}
		s.is(s.ln.Close(), nil)
		_, err = s.lookUp("")()
		s.is(err, transport.ErrRefused)
	})
}

func TestEveryRTULost(t *testing.T) {
	for name, act := range map[string]func(*cmScene, *transport.QPConn){
		"data": func(s *cmScene, _ *transport.QPConn) { s.say(s.client, s.server, "early") },
		"DREQ": func(_ *cmScene, l *transport.QPConn) { _ = l.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			runCM(t, cmSetup{}, func(s *cmScene) {
				s.Drop(rocetest.Match{If: rocetest.CM[*mad.RTU], Count: rocetest.All})
				start, dialed, accepted := time.Now(), s.dial(transport.QPConnConfig{}), s.accept()
				act(s, must(dialed()))
				if _, err := accepted(); err != nil || time.Since(start) > time.Second {
					s.t.Errorf("Accept returned %v after %v", err, time.Since(start))
				}
			})
		})
	}
	runCM(t, cmSetup{}, func(s *cmScene) {
		s.Drop(rocetest.Match{If: rocetest.CM[*mad.RTU], Count: rocetest.All})
		dialed, accepted := s.dial(transport.QPConnConfig{}), s.accept()
		_, err := accepted()
		s.is(err, transport.ErrUnreachable)
		client := must(dialed())
		<-client.Done()
		s.is(client.Err(), transport.ErrClosedByPeer)
	})
}

func TestLastMessageIsAcknowledgedBeforeTheDisconnect(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		client, server := s.connect()
		must(s.client.QP.PostSend(qp.SendWR{Op: qp.Send, Flags: qp.Signaled}))
		s.server.NextRecv()
		s.is(server.Close(), nil)
		<-client.Done()
		s.is(s.client.NextSend().Err, nil)
		s.is(s.client.NextRecv().Err, transport.ErrClosedByPeer)
	})
}

func TestPeerIsToldOfEveryEnd(t *testing.T) {
	for name, end := range map[string]func(*rocetest.End) error{
		"device closes":   func(e *rocetest.End) error { return e.Device.Close() },
		"QP is destroyed": func(e *rocetest.End) error { return e.QP.Destroy() },
		"QP is reset":     func(e *rocetest.End) error { return e.QP.Modify(qp.Reset, qp.Attr{}) },
	} {
		t.Run(name, func(t *testing.T) {
			runCM(t, cmSetup{}, func(s *cmScene) {
				client, server := s.connect()
				s.Drop(rocetest.Match{If: rocetest.CM[*mad.DREQ]})
				s.is(end(s.server), nil)
				<-client.Done()
				<-server.Done()
				s.is(client.Err(), transport.ErrClosedByPeer)
				if server.Err() == nil {
					s.t.Error("the connection ended without a reason")
				}
			})
		})
	}
}

func TestDisconnectFromSilentPeerIsBounded(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		client, server := s.connect()
		s.Partition(s.client.Host, s.server.Host)
		start := time.Now()
		s.is(server.Close(), nil)
		s.is(s.server.Device.Close(), nil)
		if d := time.Since(start); d > time.Second {
			s.t.Errorf("closing took %v", d)
		}
		s.is(client.Disconnect(s.t.Context()), transport.ErrUnreachable)
	})
}

func TestQPConnSurvivesAPause(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		// These are the values of a C program that zeroes its parameters.
		dialed := s.dial(transport.QPConnConfig{Attr: qp.Attr{Retries: new(0), RNRRetries: new(0), Timeout: new(time.Millisecond)}})
		must(s.accept()())
		must(dialed())
		s.Partition(s.client.Host, s.server.Host)
		time.AfterFunc(4*time.Second, func() { s.Heal(s.client.Host, s.server.Host) })
		s.say(s.server, s.client, "still there")
	})
}

func TestStaleConnectionGivesWay(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		client, old := s.connect()
		s.Drop(rocetest.Match{From: s.client.Host, If: rocetest.CM[*mad.DREQ], Count: rocetest.All})
		s.is(client.Close(), nil)
		s.is(s.client.QP.Modify(qp.Reset, qp.Attr{}), nil)
		s.server = s.server.Host.NewEnd(rocetest.EndConfig{})
		s.connect()
		<-old.Done()
		s.is(old.Err(), transport.ErrClosedByPeer)
	})
}

func TestJunkOnQP1IsCounted(t *testing.T) {
	dev := must(transport.Open(transport.Config{Addr: "127.0.0.1:0"}))
	defer dev.Close()
	drops := make(chan packet.Drop, 1)
	victim := must(transport.Open(transport.Config{Addr: "127.0.0.1:0", OnDrop: func(d packet.Drop) { drops <- d }}))
	defer victim.Close()
	q := must(dev.NewQP(dev.NewPD(), qp.Config{Type: qp.UD, SendCQ: must(dev.NewCQ(1))}))
	to := must(q.NewAddressHandle(qp.Destination{Addr: victim.Addr(), QPN: packet.ManagementQPN}))
	if err := errors.Join(q.Connect(qp.Endpoint{}, qp.Attr{QKey: new(mad.QKey)}), q.Do(t.Context(), qp.SendWR{Op: qp.Send, To: to})); err != nil {
		t.Fatal(err)
	}
	if d := <-drops; d.Reason != packet.DropBadMAD {
		t.Errorf("dropped as %v", d)
	}
}

func TestDataConfirmsAConnectionAtOnce(t *testing.T) {
	runCM(t, cmSetup{}, func(s *cmScene) {
		s.Drop(rocetest.Match{If: rocetest.CM[*mad.RTU], Count: rocetest.All})
		dialed, accepted := s.dial(transport.QPConnConfig{}), s.accept()
		must(dialed())
		start := time.Now()
		must(s.client.QP.PostSend(qp.SendWR{Op: qp.Send}))
		if must(accepted()); time.Since(start) != time.Millisecond {
			s.t.Errorf("AcceptQP returned %v after the message left", time.Since(start))
		}
	})
}
