package transport_test

import (
	"bytes"
	"context"
	"io"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/internal/udp"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

// A loneClient is a device that takes itself for the only user of an idle machine, and its server.
type loneClient struct {
	dev, server  *transport.Device
	readByCaller atomic.Bool
}

func isWaiter() bool { return bytes.Contains(debug.Stack(), []byte("Await")) }

func newLoneClient(t *testing.T) *loneClient {
	// A server on the caller's own core would answer before the caller had begun to wait, every time.
	stepAside := func(d packet.Datagram) {
		if d.Outbound {
			time.Sleep(200 * time.Microsecond)
		}
	}
	c := &loneClient{server: must(transport.Open(transport.Config{Addr: "127.0.0.1:0", Tap: stepAside}))}
	idle := func() sched.Load {
		if isWaiter() {
			return sched.Load{Running: 1, Processors: 2}
		}
		return sched.Load{Runnable: 1, Running: 1, Processors: 2} // the reader has woken one
	}
	dev, _, err := transport.OpenOn(engine.Env{Network: udp.Network{}, NewGauge: func() sched.Gauge { return idle }}, transport.Config{
		Addr: "127.0.0.1:0", Poll: new(time.Second),
		Tap: func(d packet.Datagram) {
			if !d.Outbound && isWaiter() {
				c.readByCaller.Store(true)
			}
		},
	})
	c.dev = must(dev, err)
	t.Cleanup(func() { _, _ = c.dev.Close(), c.server.Close() })
	return c
}

// untilCallerReads repeats a call until it has read the socket itself.
func (c *loneClient) untilCallerReads(t *testing.T, call func() error) {
	t.Helper()
	const most = 100_000 // several times the longest pause between two loans
	c.readByCaller.Store(false)
	for i := 0; !c.readByCaller.Load(); i++ {
		if must(0, call()); i == most {
			t.Fatal("no caller has read the socket")
		}
	}
}

// echoConn returns a connection whose peer sends each message back.
func (c *loneClient) echoConn(ctx context.Context) *transport.Conn {
	l := must(c.server.Listen(":0"))
	go func() {
		for conn, err := l.Accept(ctx); err == nil; {
			var m transport.Message
			if m, err = conn.Recv(ctx, nil); err == nil {
				err = conn.Send(ctx, m.Data)
			}
		}
	}()
	return must(c.dev.Dial(ctx, l.Addr().String()))
}

func TestEachKindOfWaitReadsTheSocket(t *testing.T) {
	message := []byte("ping")
	t.Run("CQ.Wait", func(t *testing.T) {
		c := newLoneClient(t)
		e := newPingPong(t, c.dev, c.server).ends[0]
		c.untilCallerReads(t, func() error {
			must(e.qp.PostSend(qp.SendWR{Op: qp.Write, Flags: qp.Signaled}))
			return errOf(e.cq.Wait(t.Context(), make([]qp.Completion, 1)))
		})
	})
	t.Run("Do", func(t *testing.T) {
		c := newLoneClient(t)
		e := newPingPong(t, c.dev, c.server).ends[0]
		c.untilCallerReads(t, func() error { return e.qp.Do(t.Context(), qp.SendWR{Op: qp.Write}) })
	})
	t.Run("Recv", func(t *testing.T) {
		c := newLoneClient(t)
		conn := c.echoConn(t.Context())
		c.untilCallerReads(t, func() error {
			must(0, conn.Send(t.Context(), message))
			c.readByCaller.Store(false)
			return errOf(conn.Recv(t.Context(), nil))
		})
	})
	t.Run("Read", func(t *testing.T) {
		c := newLoneClient(t)
		l := must(stream.Listen(c.server, ":0"))
		conn, peer := must(stream.Dial(t.Context(), c.dev, l.Addr().String())), must(l.Accept())
		go func() { _, _ = io.Copy(peer, peer) }() // until the devices close
		c.untilCallerReads(t, func() error {
			must(conn.Write(message))
			return errOf(io.ReadFull(conn, message))
		})
	})
}

// The program may hold a lock while it waits, which its Store or Region.Do then needs.
func TestAWaiterTakesNoStepThatCouldWaitForTheProgram(t *testing.T) {
	c := newLoneClient(t)
	e, pd := newPingPong(t, c.dev, c.server).ends[0], c.dev.NewPD()
	call := func() error { return e.qp.Do(t.Context(), qp.SendWR{Op: qp.Write}) }
	c.untilCallerReads(t, call)
	whileRegistered := func(r *mr.Region, f func()) {
		f()
		must(0, r.Deregister())
	}
	for name, during := range map[string]func(func()){
		"Region.Do": func(f func()) {
			held, over := make(chan struct{}), make(chan struct{})
			defer close(over)
			go e.region.Do(func([]byte) {
				close(held)
				<-over
			})
			<-held
			f()
		},
		"a Store": func(f func()) { whileRegistered(must(pd.RegisterStore(sliceStore{}, 0, mr.Config{})), f) },
		"Persist": func(f func()) {
			whileRegistered(must(pd.Register(nil, mr.Config{Persist: func(_, _ int) error { return nil }})), f)
		},
	} {
		during(func() {
			c.readByCaller.Store(false)
			for range 50 {
				must(0, call())
			}
			if c.readByCaller.Load() {
				t.Errorf("the socket was lent during %s", name)
			}
		})
		c.untilCallerReads(t, call)
	}
}
