package transport_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A pingPong has no time-outs, so that no probe makes up for a packet
// that was dropped on its way from one reader to the next.
type pingPong struct{ ends [2]*udpEnd }

func newPingPong(t *testing.T, a, b *transport.Device) (r pingPong) {
	for i, dev := range []*transport.Device{a, b} {
		pd, e := dev.NewPD(), &udpEnd{cq: must(dev.NewCQ(8)), buf: make([]byte, 64)}
		e.qp, e.region = must(dev.NewQP(pd, qp.Config{SendCQ: e.cq})), must(pd.Register(e.buf, mr.Config{Access: mr.LocalWrite}))
		r.ends[i] = e
	}
	for i, e := range r.ends {
		if err := e.qp.Connect(r.ends[1-i].qp.Endpoint(), qp.Attr{Timeout: new(time.Duration(0))}); err != nil {
			t.Fatal(err)
		}
	}
	return r
}

// play has one side return the ball until n is reached or a call fails. Now and
// then it sends twice, so that the other side holds an ACK for a reply in vain.
func (r pingPong) play(ctx context.Context, side, n int, each func(round int)) (err error) {
	e := r.ends[side]
	sgl := []mr.Span{e.region.Span(0, len(e.buf))}
	for round := 0; round < n && err == nil; round++ {
		each(round)
		if _, err = e.qp.PostRecv(qp.RecvWR{SGL: sgl}); err != nil {
			break
		}
		for turn := 0; turn < 2 && err == nil; turn++ {
			if turn != side {
				var c [1]qp.Completion
				_, err = e.cq.Wait(ctx, c[:])
				continue
			}
			if round%7 == 0 {
				err = e.qp.Do(ctx, qp.SendWR{Op: qp.Write})
			}
			err = errors.Join(err, e.qp.Do(ctx, qp.SendWR{Op: qp.Send, SGL: sgl}))
		}
	}
	return err
}

func TestPingPongsOutlastStallsAndEndOnClose(t *testing.T) {
	const rounds = 150
	for name, poll := range map[string]*time.Duration{"polling": nil, "parking": new(time.Duration(0))} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			a, b := udpPair(t, transport.Config{Poll: poll}, 8)
			var finite, endless sync.WaitGroup
			cutShort := newPingPong(t, a.dev, b.dev)
			for side := range 2 {
				endless.Go(func() {
					if err := cutShort.play(ctx, side, 1<<30, func(int) {}); !errors.Is(err, net.ErrClosed) {
						t.Errorf("closing the devices ended a ping-pong with %v", err)
					}
				})
			}
			for range 2 {
				r := newPingPong(t, a.dev, b.dev)
				for side := range 2 {
					// Holding the other side's region for this long has its reader replaced.
					stall := func(round int) {
						if round%50 == 25 {
							finite.Go(func() { r.ends[1-side].region.Do(func([]byte) { time.Sleep(15 * time.Millisecond) }) })
						}
					}
					finite.Go(func() {
						if err := r.play(ctx, side, rounds, stall); err != nil {
							t.Error(err)
						}
					})
				}
			}
			finite.Wait()
			if err := errors.Join(a.dev.Close(), b.dev.Close()); err != nil {
				t.Error(err)
			}
			endless.Wait()
		})
	}
}
