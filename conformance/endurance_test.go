package conformance

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/conformance/internal/script"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

const (
	messageSize = 2<<20 + 3
	clients     = 4
	connections = 3 // of each client
	sends       = 3 // on each connection
	messages    = clients * connections * sends
)

// scattered lists buf in three uneven pieces.
func scattered(buf []byte) []mr.Span {
	return []mr.Span{mr.Bytes(buf[:1]), mr.Bytes(buf[1:70001]), mr.Bytes(buf[70001:])}
}

// A sink serves every connection from one SRQ and one CQ.
type sink struct {
	t       *testing.T
	dev     *transport.Device
	pd      *mr.PD
	srq     *qp.SRQ
	cq      *qp.CQ
	source  []byte // message n starts at byte n
	buffers [clients + 1][]byte
	arrived [messages]atomic.Int32
	cut     atomic.Int32 // receives that a disconnect interrupted
	running sync.WaitGroup
}

func (k *sink) message(n uint32) []byte { return k.source[n:][:messageSize] }

func (k *sink) post(id uint64) {
	if _, err := k.srq.PostRecv(qp.RecvWR{ID: id, SGL: scattered(k.buffers[id])}); err != nil {
		k.t.Error(err)
	}
}

func (k *sink) consume(ctx context.Context) {
	for one := make([]qp.Completion, 1); ; k.post(one[0].ID) {
		if _, err := k.cq.Wait(ctx, one); err != nil {
			return
		}
		switch c := one[0]; {
		case c.Status == qp.Flushed:
			k.cut.Add(1)
		case c.Status != qp.Success || !bytes.Equal(k.buffers[c.ID][:c.Len], k.message(c.Imm)):
			k.t.Errorf("a message is damaged: %+v", c)
		default:
			k.arrived[c.Imm].Add(1)
		}
	}
}

func (k *sink) serve(ctx context.Context, l *transport.Listener) {
	for r, err := l.Request(ctx); err == nil; r, err = l.Request(ctx) {
		k.running.Go(func() {
			q := must(k.dev.NewQP(k.pd, qp.Config{SendCQ: k.cq, SRQ: k.srq}))
			defer func() { _ = q.Destroy() }()
			if qpConn, err := r.AcceptQP(ctx, q, transport.QPConnConfig{}); err == nil {
				<-qpConn.Done()
			}
		})
	}
}

// sendUntilCut connects, sends messages from first on, and disconnects after a
// while, done or not. It returns those that were acknowledged.
func (k *sink) sendUntilCut(dev *transport.Device, addr string, first uint32, while time.Duration) (sent []uint32) {
	cq := must(dev.NewCQ(sends))
	q := must(dev.NewQP(dev.NewPD(), qp.Config{SendCQ: cq, SignalAll: true}))
	defer func() { _ = q.Destroy() }()
	qpConn, err := dev.Connect(k.t.Context(), addr, q, transport.QPConnConfig{})
	if err != nil {
		k.t.Error(err)
		return nil
	}
	for n := first; n < first+sends; n++ {
		must(q.PostSend(qp.SendWR{ID: uint64(n), Op: qp.SendImm, Imm: n, SGL: scattered(k.message(n))}))
	}
	time.Sleep(while)
	_ = qpConn.Close()
	done := make([]qp.Completion, sends)
	if n, err := cq.Poll(done); n != sends {
		k.t.Errorf("%d of %d requests completed: %v", n, sends, err)
	}
	for i, c := range done {
		if c.ID != uint64(first)+uint64(i) || c.Status != qp.Success && c.Status != qp.Flushed {
			k.t.Errorf("completion %d is %+v", i, c)
		} else if c.Status == qp.Success {
			sent = append(sent, uint32(c.ID))
		}
	}
	return sent
}

func TestConnectionsComeAndGoUnderLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: rocetest.Link{
			Loss: 0.003, Duplicate: 0.003, Reorder: 0.003, Delay: 20 * time.Microsecond, Bandwidth: 10e9,
		}})
		server := n.NewHost()
		k := &sink{t: t, dev: server.Open(transport.Config{}), source: script.Pattern(0, messageSize+messages)}
		k.pd, k.cq = k.dev.NewPD(), must(k.dev.NewCQ(len(k.buffers)))
		k.srq = must(k.dev.NewSRQ(k.pd, qp.SRQConfig{}))
		ctx, stop := context.WithCancel(t.Context())
		for id := range k.buffers {
			k.buffers[id] = make([]byte, messageSize)
			k.post(uint64(id))
			k.running.Go(func() { k.consume(ctx) })
		}
		listener := must(k.dev.Listen(":7471"))
		k.running.Go(func() { k.serve(ctx, listener) })

		var sent [clients][]uint32
		var load sync.WaitGroup
		for c := range uint32(clients) {
			dev, random := n.NewHost().Open(transport.Config{}), rand.New(rand.NewPCG(n.Seed(), uint64(c)))
			load.Go(func() {
				for i := range uint32(connections) {
					while := time.Duration(random.Int64N(int64(8 * ms)))
					sent[c] = append(sent[c], k.sendUntilCut(dev, server.Addr().String()+":7471", (c*connections+i)*sends, while)...)
				}
			})
		}
		load.Wait()
		time.Sleep(time.Minute) // for lost DREQs
		stop()
		k.running.Wait()
		k.audit(slices.Concat(sent[:]...))
	})
}

func (k *sink) audit(acknowledged []uint32) {
	for n := range uint32(messages) {
		if times := k.arrived[n].Load(); times > 1 || times == 0 && slices.Contains(acknowledged, n) {
			k.t.Errorf("message %d arrived %d times", n, times)
		}
	}
	if posted, qps := k.srq.Query().Posted, k.dev.Stats().QPs; posted != len(k.buffers) || qps != 0 {
		k.t.Errorf("%d of %d receives are posted, and %d queue pairs are left", posted, len(k.buffers), qps)
	}
	if len(acknowledged) == 0 || k.cut.Load() == 0 {
		k.t.Errorf("the load proves nothing: %d messages passed and %d were cut short", len(acknowledged), k.cut.Load())
	}
}
