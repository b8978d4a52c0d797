package transport_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

const allRights = mr.RemoteRead | mr.RemoteWrite | mr.RemoteAtomic

// A connScene is a connection from a to b, on a network in virtual time.
type connScene struct {
	*rocetest.Network
	t            *testing.T
	ctx          context.Context
	hostA, hostB *rocetest.Host
	devA, devB   *transport.Device
	a, b         *transport.Conn
}

func runConn(t *testing.T, cfg transport.ConnConfig, body func(*connScene)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}})
		s := &connScene{Network: n, t: t, ctx: t.Context(), hostA: n.NewHost(), hostB: n.NewHost()}
		s.devA, s.devB = s.hostA.Open(transport.Config{}), s.hostB.Open(transport.Config{Addr: "10.0.0.2"})
		s.a, s.b = rocetest.ConnectDevices(t, s.devA, s.devB, cfg)
		body(s)
	})
}

func (s *connScene) is(got error, wants ...error) {
	s.t.Helper()
	for _, want := range wants {
		if !errors.Is(got, want) {
			s.t.Fatalf("got error %v, want %v", got, want)
		}
	}
}

// failed checks an operation's cause, and whether it may have taken effect.
func (s *connScene) failed(got, want error, sent bool) {
	s.t.Helper()
	s.is(got, want)
	if e, ok := errors.AsType[*qp.Error](got); !ok || e.Sent != sent {
		s.t.Fatalf("got %#v, want Sent %t", e, sent)
	}
}

func (s *connScene) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(s.ctx, d)
	s.t.Cleanup(cancel)
	return ctx
}

func (s *connScene) took(start time.Time, most time.Duration) {
	s.t.Helper()
	if d := time.Since(start); d > most {
		s.t.Errorf("took %v, want at most %v", d, most)
	}
}

func (s *connScene) receives(c *transport.Conn, want []byte) {
	s.t.Helper()
	if m, err := c.Recv(s.ctx, nil); err != nil || m.Op != qp.Send || !bytes.Equal(m.Data, want) {
		s.t.Fatalf("received %v of %d bytes (%.20q) and %v, want %d bytes (%.20q)", m.Op, len(m.Data), m.Data, err, len(want), want)
	}
}

// ends checks that c has nothing more to receive, however often it is asked.
func (s *connScene) ends(c *transport.Conn, want error) {
	s.t.Helper()
	for range 100 {
		_, err := c.Recv(s.ctx, nil)
		s.is(err, want)
	}
	<-c.Done()
	s.is(c.Err(), want)
}

func (s *connScene) expose(size int) (*transport.Exposure, mr.Remote) {
	e := must(s.b.Expose(make([]byte, size), mr.Config{Access: allRights, Shared: true}))
	return e, e.Remote()
}

// start runs f until it blocks, and returns a function that waits for its result.
func (s *connScene) start(f func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	synctest.Wait()
	return func() error { return <-result }
}

func randomBytes(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(p)
	return p
}

func TestConnMessages(t *testing.T) {
	a, b := rocetest.ConnPair(t)
	buf := make([]byte, 4096, 8192)
	for _, size := range []int{0, 1, 4096, 4097, 100_000, 1 << 20} {
		data := randomBytes(size)
		if err := a.Send(t.Context(), data); err != nil {
			t.Fatal(err)
		}
		m := must(b.Recv(t.Context(), buf))
		if !bytes.Equal(m.Data, data) || size > 0 && (&m.Data[0] == &buf[0]) != (size <= len(buf)) {
			t.Errorf("a message of %d bytes is wrong, or in the wrong place", size)
		}
	}
	if a.Info().Local != b.Info().Remote || a.Stats().BytesSent < 1<<20 {
		t.Errorf("got %+v and %+v", a.Info(), a.Stats())
	}
}

func TestConnOneSided(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		e, remote := s.expose(4 << 20)
		data, got := randomBytes(3<<20), make([]byte, 3<<20)
		s.is(s.a.WriteImm(s.ctx, remote.Slice(64, 3<<20), data, 42), nil)
		if m := must(s.b.Recv(s.ctx, got)); m.Op != qp.WriteImm || m.Imm != 42 || m.Written != len(data) || m.Data != nil {
			t.Errorf("got %+v", m)
		}
		s.is(s.a.Read(s.ctx, remote.Slice(64, 3<<20), got), nil)
		if !bytes.Equal(got, data) {
			t.Error("read other bytes than were written")
		}

		s.is(s.a.Write(s.ctx, remote, binary.NativeEndian.AppendUint64(nil, 5)), nil)
		olds := [...]uint64{
			must(s.a.FetchAdd(s.ctx, remote, 2)), must(s.a.CompareSwap(s.ctx, remote, 6, 0)),
			must(s.a.CompareSwap(s.ctx, remote, 7, 9)), must(e.Word(0)).Load(),
		}
		if olds != [...]uint64{5, 7, 7, 9} {
			t.Errorf("the word held %v", olds)
		}

		record := must(e.Record(8, 5))
		must(record.Write([]byte("hello")))
		if version := must(s.a.ReadRecord(s.ctx, record.Remote(), got[:5])); version != 1 || string(got[:5]) != "hello" {
			t.Errorf("read %q at version %d", got[:5], version)
		}
	})
}

func TestConnBatch(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		_, remote := s.expose(16)
		start := time.Now()
		s.is(s.a.Do(s.ctx, transport.WriteOp(remote, []byte("old")), transport.SendOp([]byte("done"))), nil)
		s.took(start, 2*time.Millisecond)
		s.receives(s.b, []byte("done"))

		// The READ has to run twice, and must still not see the WRITE behind it.
		s.Drop(rocetest.Match{If: rocetest.Opcode(packet.RCReadResponseOnly)})
		got, word := make([]byte, 3), remote.Slice(8, 8)
		var old uint64
		s.is(s.a.Do(s.ctx,
			transport.ReadOp(remote, got), transport.WriteImmOp(remote, []byte("new"), 1),
			transport.FetchAddOp(word, 3, nil), transport.CompareSwapOp(word, 0, 0, &old),
		), nil)
		if string(got) != "old" || old != 3 {
			t.Errorf("got %q and %d", got, old)
		}
	})
}

func TestConnPipelinesGoroutines(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		const senders = 300
		start, seen := time.Now(), make([]int, senders)
		var wg sync.WaitGroup
		_, remote := s.expose(8)
		for range senders {
			wg.Go(func() { s.is(s.a.Write(s.ctx, remote, []byte("x")), nil) })
		}
		wg.Wait()
		s.took(start, 20*time.Millisecond)

		s.SetLink(nil, nil, rocetest.Link{Loss: 0.02, Delay: time.Millisecond})
		for i := range senders {
			wg.Go(func() { s.is(s.a.Send(s.ctx, randomBytes(i*100)), nil) })
			wg.Go(func() {
				if m := must(s.b.Recv(s.ctx, nil)); bytes.Equal(m.Data, randomBytes(len(m.Data))) {
					seen[len(m.Data)/100]++
				}
			})
		}
		wg.Wait()
		for i, n := range seen {
			if n != 1 {
				t.Errorf("message %d arrived intact %d times", i, n)
			}
		}
	})
}

func TestConnRefusesWhatCannotWork(t *testing.T) {
	cfg := transport.ConnConfig{MaxMessage: 1000, SendDepth: 3}
	runConn(t, cfg, func(s *connScene) {
		_, remote := s.expose(16)
		cfg.Attr.ResponderDepth = new(0)
		noReads, _ := rocetest.ConnectDevices(s.t, s.devA, s.devB, cfg)
		second := func(_ uint64, err error) error { return err }
		for text, err := range map[string]error{
			"MaxMessage is 1000": s.a.Do(s.ctx, transport.SendOp(nil), transport.SendOp(make([]byte, 1001))),
			"does not fit":       s.a.Write(s.ctx, remote, make([]byte, 17)),
			"multiple of 8":      second(s.a.FetchAdd(s.ctx, remote.Slice(4, 8), 1)),
			"SendDepth is 3":     s.a.Do(s.ctx, make([]transport.Op, 4)...),
			"serves no READs":    noReads.Read(s.ctx, remote, nil),
			"no READs":           second(noReads.ReadRecord(s.ctx, remote, nil)),
		} {
			if err == nil || !strings.Contains(err.Error(), text) {
				t.Errorf("got %v, want %q", err, text)
			}
		}
		s.is(noReads.Send(s.ctx, nil), nil)
		s.is(s.a.Send(s.ctx, randomBytes(1000)), nil)
		s.receives(s.b, randomBytes(1000))

		for _, bad := range []transport.ConnConfig{
			{MaxMessage: -1}, {RecvDepth: -1}, {SendDepth: 2}, {SendDepth: 1 << 30}, {PeerTimeout: new(-time.Second)},
			{PD: s.devA.NewPD()}, {Attr: qp.Attr{MTU: 1000}}, {PrivateData: make([]byte, 197)},
		} {
			if _, err := s.devB.ListenWith(":0", transport.ListenConfig{Conn: bad}); err == nil {
				t.Errorf("Listen took %+v", bad)
			}
		}
		before := s.devA.Stats()
		if _, err := s.devA.DialWith(s.ctx, "10.0.0.2:1", transport.ConnConfig{SendDepth: 1 << 30}); err == nil || s.devA.Stats().Regions != before.Regions {
			t.Errorf("an absurd depth gave %v, or left a region", err)
		}
	})
}

func TestConnMessageTooLongForItsReceiver(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		ln := must(s.devB.Listen(":0"))
		dial := inBackground(func() (*transport.Conn, error) { return s.devA.Dial(s.ctx, ln.Addr().String()) })
		small := must(must(ln.Request(s.ctx)).Accept(s.ctx, transport.ConnConfig{MaxMessage: 5000}))
		s.failed(must(dial()).Send(s.ctx, make([]byte, 5001)), qp.RemoteInvalidRequest, true)
		if s.ends(small, qp.LocalLengthError); !strings.Contains(small.Err().Error(), "5000") {
			t.Errorf("%v does not name the limit", small.Err())
		}
	})
}

func TestConnExposure(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		e, remote := s.expose(8)
		other, _ := rocetest.ConnectDevices(s.t, s.devA, s.devB, transport.ConnConfig{})
		s.failed(other.Write(s.ctx, remote, []byte("x")), qp.RemoteAccessError, true)

		s.is(s.a.Write(s.ctx, remote, []byte("x")), nil)
		s.is(e.Deregister(), nil)
		s.failed(s.a.Write(s.ctx, remote, []byte("x")), qp.RemoteAccessError, true)
		s.failed(s.a.Send(s.ctx, nil), qp.RemoteAccessError, false)
	})
}

func TestConnsShareADomain(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		cfg := transport.ConnConfig{PD: s.devB.NewPD()}
		first, owner := rocetest.ConnectDevices(s.t, s.devB, s.devB, cfg)
		second, _ := rocetest.ConnectDevices(s.t, s.devB, s.devB, cfg)
		remote := must(owner.Expose(make([]byte, 8), mr.Config{Access: mr.RemoteWrite})).Remote()
		s.is(first.Write(s.ctx, remote, []byte("x")), nil)
		s.is(second.Write(s.ctx, remote, []byte("x")), nil)
		s.is(owner.Close(), nil)
		s.is(second.Write(s.ctx, remote, []byte("x")), qp.RemoteAccessError)
		_, err := owner.Expose(nil, mr.Config{})
		s.is(err, net.ErrClosed)
	})
}

func TestConnSlowReceiver(t *testing.T) {
	runConn(t, transport.ConnConfig{RecvDepth: 4, PeerTimeout: new(time.Second)}, func(s *connScene) {
		sent := make(chan int, 10)
		wait := s.start(func() (err error) {
			for i := 0; i < cap(sent) && err == nil; i++ {
				err = s.a.Send(s.ctx, randomBytes(i))
				sent <- i
			}
			return err
		})
		if time.Sleep(3 * time.Second); len(sent) != 4 {
			t.Errorf("%d messages were taken, with room for 4", len(sent))
		}
		for i := range cap(sent) {
			s.receives(s.b, randomBytes(i))
		}
		s.is(wait(), nil)
	})
}

func TestAcceptTakesNoRequestThatItHasNoPlaceFor(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		ln, deaf := must(s.devB.ListenWith(":0", transport.ListenConfig{Backlog: 1})), s.NewHost()
		dialFrom := func(dev *transport.Device) func() error {
			return s.start(func() error { _, err := dev.Dial(s.within(time.Second), ln.Addr().String()); return err })
		}
		unheard := s.Drop(rocetest.Match{To: deaf, Count: rocetest.All})
		stalled := dialFrom(deaf.Open(transport.Config{}))
		accept := s.start(func() error { _, err := ln.Accept(s.within(100 * time.Millisecond)); return err })
		<-unheard.Hit()
		second := dialFrom(s.devA)
		s.is(accept(), context.DeadlineExceeded)

		r, err := ln.Request(s.within(time.Second))
		s.is(err, nil)
		s.is(r.RejectAsFull(), nil)
		s.is(second(), transport.ErrFull)
		s.is(stalled(), context.DeadlineExceeded)
	})
}

func TestAcceptIsNotHeldUpByAStalledPeer(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		ln := must(s.devB.Listen(":0"))
		accept := inBackground(func() (*transport.Conn, error) { return ln.Accept(s.ctx) })
		deaf := s.NewHost()
		unheard := s.Drop(rocetest.Match{To: deaf, Count: rocetest.All})
		stalled := s.start(func() error {
			_, err := deaf.Open(transport.Config{}).Dial(s.within(time.Second), ln.Addr().String())
			return err
		})
		<-unheard.Hit()
		start := time.Now()
		c := must(s.devA.Dial(s.ctx, ln.Addr().String()))
		accepted := must(accept())
		s.took(start, 10*time.Millisecond)

		s.is(ln.Close(), nil)
		_, err := ln.Accept(s.ctx)
		s.is(err, net.ErrClosed)
		s.is(c.Send(s.ctx, []byte("alive")), nil)
		s.receives(accepted, []byte("alive"))
		if qps := s.devB.Stats().QPs; qps != 2 {
			t.Errorf("%d queue pairs for 2 connections", qps)
		}
		s.is(stalled(), context.DeadlineExceeded)
	})
}

func TestDialErrors(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		start := time.Now()
		_, err := s.devA.Dial(s.ctx, "10.0.0.2:1")
		s.is(err, transport.ErrRefused)
		s.took(start, 2*time.Millisecond)

		_, err = s.devA.Dial(s.within(time.Second), "10.0.0.99:1")
		s.is(err, context.DeadlineExceeded)
		_, err = s.devA.Dial(s.ctx, "10.0.0.99:1")
		s.is(err, transport.ErrUnreachable)

		ln := must(s.devB.Listen(":0"))
		s.start(func() error { return must(ln.Request(s.ctx)).Reject([]byte("full")) })
		_, err = s.devA.Dial(s.ctx, ln.Addr().String())
		if rejection, ok := errors.AsType[*transport.RejectError](err); !ok || !bytes.HasPrefix(rejection.PrivateData, []byte("full")) {
			t.Errorf("got %v, want a rejection with its data", err)
		}
		if stats := s.devA.Stats(); stats.QPs != 1 || stats.Regions != 1 {
			t.Errorf("failed dials left %d queue pairs and %d regions", stats.QPs-1, stats.Regions-1)
		}
	})
}
