package links

import (
	"cmp"
	"context"
	"io"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// A meter is memory that counts the bytes placed in it, and keeps none.
type meter struct{ placed atomic.Int64 }

func (*meter) ReadAt(p []byte, _ int64) (int, error) { return len(p), nil }

func (m *meter) WriteAt(p []byte, _ int64) (int, error) { return m.Write(p) }

func (m *meter) Write(p []byte) (int, error) {
	m.placed.Add(int64(len(p)))
	return len(p), nil
}

// A node is a host with its device.
type node struct {
	*rocetest.Host
	dev *transport.Device
}

func newNode(n *rocetest.Network, cfg transport.Config) node {
	host := n.NewHost()
	return node{host, host.Open(cfg)}
}

// A load says what a transfer moves.
type load struct {
	op     qp.Opcode
	stream bool // instead of op
	mixed  bool // each WRITE is followed by a READ, and both count
	size   int  // of a message
	posted int  // bytes of messages that are outstanding at a time
	attr   qp.Attr
}

func (l load) String() string {
	if l.stream {
		return "stream"
	}
	if l.mixed {
		return "mixed"
	}
	return l.op.String()
}

// A transfer moves data from one node to another, as fast as it can.
type transfer struct {
	meter
	from node
	run  func(context.Context) error // until the context ends
}

func newTransfer(t *testing.T, from, to node, l load) *transfer {
	x := &transfer{from: from}
	if l.stream {
		x.run = x.overStream(t, to)
		return x
	}
	messages := max(2, l.posted/l.size)
	cfg := rocetest.EndConfig{Size: 8, QP: qp.Config{SendDepth: messages}, Attr: l.attr}
	source, sink := from.NewEnd(cfg), to.NewEnd(cfg)
	rocetest.Connect(source, sink)
	opts := mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}
	q, local, remote := source.QP, must(source.PD.RegisterStore(&x.meter, l.size, opts)), must(sink.PD.RegisterStore(&x.meter, l.size, opts))
	if l.op == qp.Read {
		q, local, remote = sink.QP, remote, local
	}
	wrs := []qp.SendWR{{Op: l.op, SGL: []mr.Span{local.Span(0, l.size)}, Remote: remote.Remote()}}
	if l.mixed {
		wrs, messages = append(wrs, qp.SendWR{Op: qp.Read, SGL: wrs[0].SGL, Remote: remote.Remote()}), messages/2
	}
	x.run = func(ctx context.Context) error {
		failures := make(chan error)
		for range messages {
			go func() {
				var err error
				for err == nil {
					err = q.Do(ctx, wrs...)
				}
				failures <- err
			}()
		}
		var first error
		for range messages {
			first = cmp.Or(first, <-failures)
		}
		return first
	}
	return x
}

func (x *transfer) overStream(t *testing.T, to node) func(context.Context) error {
	listener := must(stream.Listen(to.dev, netip.AddrPortFrom(to.Addr(), 0).String()))
	var reading sync.WaitGroup
	reading.Go(func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			_, _ = io.Copy(&x.meter, conn) // the writer reports a failure
		}
	})
	conn := must(stream.Dial(t.Context(), x.from.dev, listener.Addr().String()))
	return func(ctx context.Context) (err error) {
		defer reading.Wait()
		defer listener.Close()
		defer conn.Close()
		for data := make([]byte, 64<<10); err == nil && ctx.Err() == nil; {
			_, err = conn.Write(data)
		}
		return err
	}
}

// A result is what a transfer achieved after its warm-up.
type result struct {
	goodput float64 // in bits per second
	resent  float64 // the share of its sender's packets
}

// start runs transfers until the function that it returns is called.
func start(t *testing.T, transfers ...*transfer) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, x := range transfers {
		running.Go(func() {
			if err := x.run(ctx); ctx.Err() == nil {
				t.Errorf("a transfer has failed: %v", err)
			}
		})
	}
	return func() {
		cancel()
		running.Wait()
	}
}

// measure runs transfers together, and returns their results over a period after a warm-up.
func measure(t *testing.T, warmUp, period time.Duration, transfers ...*transfer) []result {
	defer start(t, transfers...)()
	time.Sleep(warmUp)
	return observe(period, transfers)
}

// observe returns the results of running transfers over a period.
func observe(period time.Duration, transfers []*transfer) []result {
	before := make([]transport.Stats, len(transfers))
	for i, x := range transfers {
		x.placed.Store(0)
		before[i] = x.from.dev.Stats()
	}
	time.Sleep(period)
	results := make([]result, len(transfers))
	for i, x := range transfers {
		now := x.from.dev.Stats()
		results[i].goodput = 8 * float64(x.placed.Load()) / period.Seconds()
		results[i].resent = float64(now.Retransmitted-before[i].Retransmitted) / float64(max(1, now.PacketsSent-before[i].PacketsSent))
	}
	return results
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
