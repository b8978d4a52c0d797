package transport_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// A longOperation is 8 MiB on their way between a and b, at a's request.
type longOperation struct {
	*connScene
	here, there []byte
	result      chan error
}

func beginLongOperation(t *testing.T, op qp.Opcode, link rocetest.Link, body func(longOperation)) {
	const size = 8 << 20
	runConn(t, transport.ConnConfig{MaxMessage: size}, func(s *connScene) {
		s.SetLink(nil, nil, link)
		x := longOperation{s, bytes.Repeat([]byte{1}, size), bytes.Repeat([]byte{2}, size), make(chan error, 1)}
		remote := must(s.b.Expose(x.there, mr.Config{Access: allRights})).Remote()
		ops := map[qp.Opcode]transport.Op{
			qp.Write: transport.WriteOp(remote, x.here), qp.Read: transport.ReadOp(remote, x.here), qp.Send: transport.SendOp(x.here),
		}
		go func() { x.result <- s.a.Do(s.ctx, ops[op]) }()
		time.Sleep(link.Delay * 3 / 2) // the first packets have just arrived
		body(x)
	})
}

func TestShutdownWaitsForThePeersOperation(t *testing.T) {
	for _, op := range []qp.Opcode{qp.Write, qp.Read, qp.Send} {
		for _, link := range []rocetest.Link{
			{Delay: time.Millisecond, Bandwidth: 1e9},
			{Delay: 40 * time.Millisecond, Bandwidth: 20e6, Queue: 4 << 20},
			{Delay: 400 * time.Millisecond},
		} {
			beginLongOperation(t, op, link, func(x longOperation) {
				x.is(x.devB.Shutdown(x.within(time.Minute)), nil)
				x.is(<-x.result, nil)
				if op == qp.Send {
					x.receives(x.b, x.here)
				} else if !bytes.Equal(x.here, x.there) {
					t.Errorf("%v over %+v was cut off", op, link)
				}
			})
		}
	}
}

func TestShutdownSaysThatItGaveUpOnThePeersOperation(t *testing.T) {
	link := rocetest.Link{Delay: time.Millisecond, Bandwidth: 1e9}
	for _, op := range []qp.Opcode{qp.Write, qp.Read} {
		beginLongOperation(t, op, link, func(x longOperation) {
			x.is(x.b.Shutdown(x.within(time.Millisecond)), transport.ErrUndelivered, context.DeadlineExceeded)
			x.failed(<-x.result, transport.ErrClosedByPeer, true)
		})
	}
	beginLongOperation(t, qp.Write, link, func(x longOperation) {
		x.hostA.Crash()
		defer x.took(time.Now(), 25*time.Second)
		x.is(x.devB.Shutdown(x.ctx), transport.ErrUndelivered)
	})
}

func TestShutdownEndsBetweenTwoOperationsOfABusyPeer(t *testing.T) {
	const size, depth = 1 << 20, 100
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond, Bandwidth: 1e9}})
		a, b := n.Pair(rocetest.EndConfig{Size: size})
		for i := range depth {
			data := bytes.Repeat([]byte{byte(i + 1)}, size)
			must(a.QP.PostSend(qp.SendWR{Flags: qp.Signaled, SGL: []mr.Span{mr.Bytes(data)}, Remote: b.Region.Remote()}))
		}
		time.Sleep(20 * time.Millisecond)
		if err := b.Device.Shutdown(t.Context()); err != nil {
			t.Fatal(err)
		}
		done := 0
		c := a.NextSend()
		for ; c.Err == nil; c = a.NextSend() {
			done++
		}
		if !errors.Is(c.Err, qp.RetryExceeded) || done > 5 || bytes.Count(b.Buf, []byte{byte(done)}) != size {
			t.Errorf("%d WRITEs succeeded before %v, and the target holds bytes %d to %d", done, c.Err, b.Buf[0], b.Buf[size-1])
		}
	})
}

func TestShutdownAfterAReadThatIsOver(t *testing.T) {
	const piece = 8 << 10
	for _, timeout := range []time.Duration{10 * time.Millisecond, time.Minute} {
		runConn(t, transport.ConnConfig{PeerTimeout: new(100 * time.Millisecond)}, func(s *connScene) {
			remote := must(s.b.Expose(make([]byte, 3*piece), mr.Config{Access: allRights})).Remote()
			for i := range uint64(2) {
				time.Sleep(20 * time.Millisecond)
				s.is(s.a.Read(s.ctx, remote.Slice(i*piece, piece), make([]byte, piece)), nil)
			}
			s.is(s.b.Shutdown(s.within(timeout)), nil)
			_, err := s.a.Recv(s.ctx, nil)
			s.is(err, transport.ErrClosedByPeer) // and not that its keepalives went unanswered
		})
	}
}

// A pausingStore takes its time over one read.
type pausingStore struct{ reads int }

func (*pausingStore) WriteAt(p []byte, _ int64) (int, error) { return len(p), nil }

func (s *pausingStore) ReadAt(p []byte, _ int64) (int, error) {
	s.reads++
	if s.reads == 100 {
		time.Sleep(600 * time.Millisecond)
	}
	return len(p), nil
}

func TestShutdownWaitsForAReadFromASlowStore(t *testing.T) {
	const size = 8 << 20
	synctest.Test(t, func(t *testing.T) {
		a, b := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}}).Pair(rocetest.EndConfig{Size: size})
		source := must(b.PD.RegisterStore(new(pausingStore), size, mr.Config{Access: mr.RemoteRead}))
		must(a.QP.PostSend(qp.SendWR{Op: qp.Read, Flags: qp.Signaled, SGL: []mr.Span{a.Region.Span(0, size)}, Remote: source.Remote()}))
		time.Sleep(2 * time.Millisecond)
		if err := errors.Join(b.Device.Shutdown(t.Context()), a.NextSend().Err); err != nil {
			t.Error(err)
		}
	})
}

func TestShutdownWaitsForRequestsThatArePostedMeanwhile(t *testing.T) {
	for first := range 2 { // whichever queue pair the device looks at first
		synctest.Test(t, func(t *testing.T) {
			n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: rocetest.Link{Delay: 10 * time.Millisecond}})
			here, there := n.NewHost(), n.NewHost()
			var ends [2]*rocetest.End
			for i := range ends {
				ends[i] = here.NewEnd(rocetest.EndConfig{})
				rocetest.Connect(ends[i], there.NewEnd(rocetest.EndConfig{}))
			}
			must(ends[first].QP.PostSend(qp.SendWR{Op: qp.Write}))
			shutdown := inBackground(func() (int, error) { return 0, ends[0].Device.Shutdown(t.Context()) })
			time.Sleep(10 * time.Millisecond)
			must(ends[1-first].QP.PostSend(qp.SendWR{Op: qp.Write, Flags: qp.Signaled}))
			must(shutdown())
			if err := ends[1-first].NextSend().Err; err != nil {
				t.Errorf("Shutdown has reported no loss, but a request has ended with %v", err)
			}
		})
	}
}
