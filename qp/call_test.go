package qp_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

// doFor runs Do against a silent peer, and checks how it gives up after 10 ms.
func doFor(t *testing.T, e *end, wantSent bool, wrs ...qp.SendWR) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	start := time.Now()
	err := e.QP.Do(ctx, wrs...)
	wantIs(t, err, context.DeadlineExceeded)
	failed, _ := errors.AsType[*qp.Error](err)
	equal(t, "sent", failed.Sent, wantSent)
	equal(t, "time", time.Since(start), 10*time.Millisecond)
}

func TestCancelledWriteGoesOnFromACopy(t *testing.T) {
	onPair(t, endConfig{Size: 1 << 20}, func(t *testing.T, a, b *end) {
		a.Network.Partition(a.Host, b.Host)
		data := pattern(1, qp.MaxCancelCopy)
		doFor(t, a, true, qp.SendWR{Op: qp.Write, SGL: plain(data), Remote: b.Region.Remote()})
		clear(data)
		a.Network.Heal(a.Host, b.Host)
		ok(t, a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write}))
		wantPrefix(t, b, len(data))
		wantOutcomes(t, a.SendCQ)
	})
}

func TestCancelledFetchKeepsNoResult(t *testing.T) {
	each(t, endConfig{Size: 4 << 20}, map[string]int{"read": 4 << 20, "atomic": 8}, func(t *testing.T, n int, a, b *end) {
		a.Network.Partition(a.Host, b.Host)
		wr, result := qp.SendWR{Op: qp.Read, Remote: b.Region.Remote()}, make([]byte, n)
		if wr.SGL = plain(result); n == 8 {
			wr.Op = qp.FetchAdd
		}
		doFor(t, a, true, wr)
		a.Network.Heal(a.Host, b.Host)
		ok(t, a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write}))
		equal(t, "untouched", bytes.Equal(result, make([]byte, n)), true)
	})
}

func TestCancelWithdrawsWhatHasNotStarted(t *testing.T) {
	onPair(t, endConfig{QP: qp.Config{SendDepth: 2}}, func(t *testing.T, a, b *end) {
		a.Network.Partition(a.Host, b.Host)
		must(a.QP.PostSend(qp.SendWR{Op: qp.Read}))
		fenced := request(qp.Write, a, b, 8)
		fenced.Flags |= qp.Fence
		doFor(t, a, false, fenced)
		doFor(t, a, false, request(qp.Write, a, b, 8)) // finds no room
		a.Network.Heal(a.Host, b.Host)
		ok(t, a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write}, qp.SendWR{Op: qp.Write}))
		wantPrefix(t, b, 0)
		wantOutcomes(t, a.SendCQ)
	})
}

func TestCancellingALongWriteEndsTheQueuePair(t *testing.T) {
	onPair(t, endConfig{Size: 2 << 20}, func(t *testing.T, a, b *end) {
		a.Network.Partition(a.Host, b.Host)
		doFor(t, a, true, request(qp.Write, a, b, qp.MaxCancelCopy+1))
		wantError(t, a.QP.Err(), "cancelled")
	})
}

func TestDoPostsAllOrNothing(t *testing.T) {
	onPair(t, endConfig{QP: qp.Config{SendDepth: 2}}, func(t *testing.T, a, b *end) {
		write := request(qp.Write, a, b, 8)
		wantError(t, a.QP.Do(t.Context(), write, qp.SendWR{Op: 99}), "request 1")
		wantError(t, a.QP.Do(t.Context(), write, write, write), "SendDepth is 2")
		settle()
		wantPrefix(t, b, 0)
	})
}

func TestCallersOfDoShareAShortQueue(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		n.SetLink(nil, nil, rocetest.Link{Delay: time.Millisecond})
		a, b := n.Pair(endConfig{QP: qp.Config{SendDepth: 4}})
		var wg sync.WaitGroup
		for caller := range 20 {
			add := qp.SendWR{Op: qp.FetchAdd, Add: 1, SGL: plain(make([]byte, 8)), Remote: b.Region.Remote()}
			wg.Go(func() {
				for range 5 {
					if err := a.QP.Do(t.Context(), slices.Repeat([]qp.SendWR{add}, caller%4+1)...); err != nil {
						t.Error(err)
					}
				}
			})
		}
		wg.Wait()
		equal(t, "adds", must(b.Region.Word(0)).Load(), 5*5*(1+2+3+4))
	})
}

func TestDestroyEndsEveryCall(t *testing.T) {
	onPair(t, endConfig{QP: qp.Config{SendDepth: 1}}, func(t *testing.T, a, _ *end) {
		results := make(chan error)
		for range 3 {
			go func() { results <- a.QP.Do(t.Context(), qp.SendWR{Op: qp.Send}) }()
		}
		synctest.Wait()
		ok(t, a.QP.Destroy())
		for range 3 {
			wantIs(t, <-results, net.ErrClosed)
		}
	})
}
