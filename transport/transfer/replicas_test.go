package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

// newReplicas returns servers that publish the same data as "r", and their addresses.
func (w *world) newReplicas(data []byte, versions ...string) (sites []*site, addrs []string) {
	for _, version := range versions {
		s := w.newSite(0, transfer.ServerConfig{})
		must(0, s.PublishWith("r", transfer.Offer{Data: data, Access: transfer.ReadWrite, Version: version}))
		sites, addrs = append(sites, s), append(addrs, s.Addr().String())
	}
	return sites, addrs
}

func (s *site) served() int { return int(s.dev.Stats().BytesSent) }

var slowLink = rocetest.Link{Delay: time.Millisecond, Bandwidth: 100e6}

func TestReadsMoveFromAReplicaThatFails(t *testing.T) {
	data := random(1, 6<<20) // which two replicas send in a quarter of a second
	for name, c := range map[string]struct {
		fail   func(*world, *site)
		within time.Duration
	}{
		"killed":    {func(_ *world, s *site) { _ = s.dev.Close() }, time.Second},
		"closed":    {func(_ *world, s *site) { _ = s.Close() }, time.Second},
		"drained":   {func(w *world, s *site) { must(0, s.Drain(w.Context())) }, time.Second},
		"withdrawn": {func(_ *world, s *site) { s.Withdraw("r") }, time.Second},
		"silent":    {func(w *world, s *site) { w.net.Partition(w.host, s.host) }, 3 * time.Second},
	} {
		for victim := range 2 {
			inWorld(t, rocetest.Config{Link: slowLink}, func(w *world) {
				sites, addrs := w.newReplicas(data, "1", "1", "1")
				all, got := must(w.client.OpenReplicas(w.Context(), "r", addrs...)), make([]byte, len(data))
				batch := w.client.Submit(w.Context(), all.Read(0, got))
				w.underWay(batch)
				start := time.Now()
				c.fail(w, sites[victim])
				if err := batch.Wait(); err != nil || !bytes.Equal(got, data) || time.Since(start) > c.within {
					w.Errorf("with replica %d %s: %v after %v", victim, name, err, time.Since(start))
				}
				start = time.Now()
				if _, err := all.ReadAt(got[:100], 0); err != nil || time.Since(start) > 10*time.Millisecond {
					w.Errorf("with replica %d %s, the next read: %v after %v", victim, name, err, time.Since(start))
				}
			})
		}
	}
}

func TestReadsSpreadByTheReplicasSpeeds(t *testing.T) {
	data := random(1, 16<<20)
	inWorld(t, rocetest.Config{Link: slowLink}, func(w *world) {
		sites, addrs := w.newReplicas(data, "", "", "")
		w.net.SetLink(sites[0].host, w.host, rocetest.Link{Delay: 20 * time.Millisecond, Bandwidth: 20e6})
		w.net.Partition(w.host, sites[2].host)
		all, got := must(w.client.OpenReplicas(w.Context(), "r", addrs...)), make([]byte, len(data))
		must(all.ReadAt(got[:50_000], 0))
		if sites[0].served() > 10_000 {
			w.Error("a short read has gone to the far replica")
		}
		must(all.ReadAt(got, 0))
		if share := float64(sites[0].served()) / float64(len(data)); share < 0.1 || share > 0.25 || !bytes.Equal(got, data) {
			w.Errorf("the replica with a sixth of the speed has served %.2f", share)
		}
		w.net.Heal(w.host, sites[2].host)
		time.Sleep(time.Minute)
		if must(all.ReadAt(got, 0)); sites[2].served() < len(data)/4 {
			w.Errorf("the replica that has come late has served %d bytes", sites[2].served())
		}
	})
}

func TestReplicasThatDifferAreNeverMixed(t *testing.T) {
	data := random(1, 2<<20)
	for _, other := range []transfer.Offer{{Data: make([]byte, len(data)), Version: "2"}, {Data: make([]byte, len(data)+1), Version: "1"}} {
		inWorld(t, rocetest.Config{Link: slowLink}, func(w *world) {
			sites, addrs := w.newReplicas(data, "1", "1", "1")
			other.Access = transfer.ReadOnly
			replace := func(s *site) { s.Withdraw("r"); must(0, s.PublishWith("r", other)) }
			replace(sites[2])
			all, got := must(w.client.OpenReplicas(w.Context(), "r", addrs...)), make([]byte, len(data))
			batch := w.client.Submit(w.Context(), all.Read(0, got))
			w.underWay(batch)
			replace(sites[1])
			if err := batch.Wait(); err != nil || !bytes.Equal(got, data) || all.Version() != "1" {
				w.Errorf("of version %q: %v", all.Version(), err)
			}
			replace(sites[0])
			wantError(w.T, "with none left", w.do(all.Read(0, got)), transfer.ErrDiffers)
		})
	}
}

func TestReplicasWithoutAVersionAreNotOpenedAnew(t *testing.T) {
	inWorld(t, rocetest.Config{Link: slowLink}, func(w *world) {
		sites, addrs := w.newReplicas(random(1, 2<<20), "", "")
		all := must(w.client.OpenReplicas(w.Context(), "r", addrs...))
		batch := w.client.Submit(w.Context(), all.Read(0, make([]byte, all.Size())))
		w.underWay(batch)
		for _, s := range sites {
			s.Withdraw("r")
			must(0, s.Publish("r", random(2, 2<<20), transfer.ReadOnly))
		}
		wantError(w.T, "the read", batch.Wait(), transfer.ErrRevoked)
	})
}

func TestASlowReplicaHoldsNoReadUp(t *testing.T) {
	data := random(1, 16<<20)
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		sites, addrs := w.newReplicas(data, "1", "1")
		w.net.SetLink(sites[0].host, w.host, rocetest.Link{Delay: time.Millisecond, Bandwidth: 200e3})
		all, got := must(w.client.OpenReplicas(w.Context(), "r", addrs...)), make([]byte, len(data))
		start, batch := time.Now(), w.client.Submit(w.Context(), all.Read(0, got))
		w.underWay(batch)
		sites[1].Revoke("r", nil) // after which the fast one must join the same read again
		if err := batch.Wait(); err != nil || !bytes.Equal(got, data) || time.Since(start) > 1500*time.Millisecond {
			w.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

func TestAReadTriesReplicasAnew(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		data := random(1, 100)
		sites, addrs := w.newReplicas(data, "1", "2")
		all := must(w.client.OpenReplicas(w.Context(), "r", addrs...))
		time.Sleep(time.Minute)
		sites[1].Withdraw("r")
		must(0, sites[1].PublishWith("r", transfer.Offer{Data: data, Access: transfer.ReadOnly, Version: "1"}))
		must(0, sites[0].Close())
		must(all.ReadAt(make([]byte, 100), 0))
	})
}

func TestWhatReplicasRefuse(t *testing.T) {
	inWorld(t, rocetest.Config{Link: slowLink}, func(w *world) {
		sites, addrs := w.newReplicas(random(1, 1000), "", "")
		for _, s := range sites {
			must(0, s.PublishStore("holed", holedStore{500}, 1000, transfer.ReadOnly))
		}
		_, err := w.client.OpenReplicas(w.Context(), "none", addrs...)
		wantError(w.T, "a name that none has", err, transfer.ErrNotFound)
		if _, err = w.client.OpenReplicas(w.Context(), "r"); err == nil {
			w.Error("no replica is enough")
		}
		holed, buf := must(w.client.OpenReplicas(w.Context(), "holed", addrs...)), make([]byte, 1000)
		batch := w.client.Submit(w.Context(), holed.Read(0, buf[:600]), holed.Read(600, buf[600:]))
		if wantError(w.T, "a hole at each", batch.Result(0), qp.RemoteOperationError); batch.Result(1) != nil {
			w.Errorf("beside the hole: %v", batch.Result(1))
		}

		all := must(w.newClient(transfer.ClientConfig{Patience: 2 * time.Second, PeerTimeout: new(2 * time.Second)}).OpenReplicas(w.Context(), "r", addrs...))
		_, err = all.WriteAt(buf, 0)
		wantError(w.T, "a write", err, transfer.ErrDenied)
		wantError(w.T, "a notice", w.do(holed.Notice(nil)), transfer.ErrDenied)
		for _, s := range sites {
			w.net.Partition(w.host, s.host)
		}
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		wantError(w.T, "a deadline", w.client.Submit(ctx, holed.Read(600, buf[600:])).Wait(), context.DeadlineExceeded)
		start := time.Now()
		if _, err = all.ReadAt(buf, 0); !errors.Is(err, transport.ErrUnreachable) || errors.Is(err, context.DeadlineExceeded) ||
			time.Since(start) > 2*time.Second*17/16 {
			w.Errorf("with all silent: %v after %v", err, time.Since(start))
		}
		must(0, all.Close())
		_, err = all.ReadAt(buf, 0)
		wantError(w.T, "after Close", err, net.ErrClosed)
	})
}

func TestClosingAClientClosesItsReplicas(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		_, addrs := w.newReplicas(random(1, 100), "1", "1")
		all, buf := must(w.client.OpenReplicas(w.Context(), "r", addrs...)), make([]byte, 100)
		must(0, w.client.Close())
		_, err := all.ReadAt(buf, 0)
		wantError(w.T, "ReadAt", err, net.ErrClosed)
		for _, err := range w.client.Submit(w.Context(), all.Read(0, buf)).Results() {
			wantError(w.T, "a batch's result", err, net.ErrClosed)
		}
	})
}

func TestAReplicaReturnsAfterAnotherProgramHadItsPort(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		data := random(1, 100)
		sites, addrs := w.newReplicas(data, "1")
		all := must(w.client.OpenReplicas(w.Context(), "r", addrs...))
		must(0, sites[0].Close())
		other := must(sites[0].dev.Listen(":7471"))
		if conn, err := other.Accept(w.Context()); err == nil {
			defer conn.Close()
		}
		must(0, other.Close())
		again := must(transfer.Listen(sites[0].dev, ":7471", transfer.ServerConfig{}))
		defer again.Close()
		must(0, again.PublishWith("r", transfer.Offer{Data: data, Access: transfer.ReadOnly, Version: "1"}))
		time.Sleep(time.Minute)
		if _, err := all.ReadAt(make([]byte, 100), 0); err != nil {
			w.Error(err)
		}
	})
}

func TestAReadMovesFromASilentReplicaToOneThatReturns(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		data := random(1, 100)
		sites, addrs := w.newReplicas(data, "1", "1")
		sites[1].Withdraw("r")
		all := must(w.client.OpenReplicas(w.Context(), "r", addrs...))
		w.net.Partition(w.host, sites[0].host)
		batch := w.client.Submit(w.Context(), all.Read(0, make([]byte, 100)))
		time.Sleep(4 * time.Second)
		must(0, sites[1].PublishWith("r", transfer.Offer{Data: data, Access: transfer.ReadOnly, Version: "1"}))
		start := time.Now()
		if err := batch.Wait(); err != nil || time.Since(start) > 3*time.Second {
			w.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

func TestRevokingOneNameLeavesAReplicaOfAnother(t *testing.T) {
	inWorld(t, rocetest.Config{Link: slowLink}, func(w *world) {
		data := random(1, 2<<20)
		sites, addrs := w.newReplicas(nil, "")
		must(0, sites[0].Publish("kept", data, transfer.ReadOnly))
		must(0, sites[0].Publish("taken", data, transfer.ReadOnly))
		kept, got := must(w.client.OpenReplicas(w.Context(), "kept", addrs...)), make([]byte, len(data))
		for range 8 {
			taken, batch := w.open(sites[0], "taken"), w.client.Submit(w.Context(), kept.Read(0, got))
			w.underWay(batch)
			sites[0].Revoke("taken", nil)
			wantError(w.T, "the revoked name", w.do(taken.Read(0, []byte{0})), transfer.ErrRevoked)
			if err := batch.Wait(); err != nil || !bytes.Equal(got, data) {
				w.Fatalf("the other name: %v", err)
			}
		}
	})
}

func TestTheLastReplicasFinishABatchBeforeTheyHaveDrained(t *testing.T) {
	for _, versions := range [][]string{{"1"}, {"1", "1", "1"}, {"", ""}} {
		inWorld(t, rocetest.Config{Link: slowLink}, func(w *world) {
			data := random(1, 6<<20)
			sites, addrs := w.newReplicas(data, versions...)
			all, got := must(w.client.OpenReplicas(w.Context(), "r", addrs...)), make([]byte, len(data))
			batch := w.client.Submit(w.Context(), all.Read(0, got))
			w.underWay(batch)
			var drains sync.WaitGroup
			for _, s := range sites {
				drains.Go(func() { must(0, s.Drain(w.Context())) })
			}
			time.Sleep(50 * time.Millisecond)
			late := w.client.Submit(w.Context(), all.Read(0, make([]byte, 100)))
			if err := batch.Wait(); err != nil || !bytes.Equal(got, data) {
				w.Errorf("with %d replicas: %v", len(sites), err)
			}
			if drains.Wait(); late.Wait() == nil {
				w.Error("a draining server has taken a new batch")
			}
		})
	}
}

// A shrunkStore is a file that has lost its end since it was published.
type shrunkStore struct {
	*bytes.Reader
	io.WriterAt
}

func TestReadsBeyondTheEndOfEveryReplicaFailSoon(t *testing.T) {
	const size, left = 16 << 20, 1 << 20
	for _, c := range []struct{ batches, ops int }{{1, 1}, {15, 1}, {1, 60}} {
		inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
			data := random(1, left)
			sites, addrs := w.newReplicas(nil, "1", "1")
			for _, s := range sites {
				must(0, s.PublishStore("shrunk", shrunkStore{Reader: bytes.NewReader(data)}, size, transfer.ReadOnly))
			}
			all, got, start := must(w.client.OpenReplicas(w.Context(), "shrunk", addrs...)), make([]byte, size), time.Now()
			var batches []*transfer.Batch
			for at, each := left, (size-left)/c.batches/c.ops; at < size; {
				var ops []transfer.Op
				for ; len(ops) < c.ops; at += each {
					ops = append(ops, all.Read(int64(at), got[at:at+each]))
				}
				batches = append(batches, w.client.Submit(w.Context(), ops...))
			}
			if _, err := all.ReadAt(got[:left], 0); err != nil || !bytes.Equal(got[:left], data) {
				w.Errorf("%+v: what is left of the file: %v", c, err)
			}
			for _, b := range batches {
				for _, err := range b.Results() {
					wantError(w.T, "what is gone", err, qp.RemoteOperationError)
				}
			}
			if took := time.Since(start); took > time.Second+time.Duration(c.batches*c.ops)*100*time.Millisecond {
				w.Errorf("%+v: it takes %v", c, took)
			}
		})
	}
}

func TestASlowReplicaServesWhatAFastOneHasLost(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		data := random(1, 1<<20)
		sites, addrs := w.newReplicas(nil, "1", "1")
		w.net.SetLink(sites[1].host, w.host, rocetest.Link{Delay: 20 * time.Millisecond, Bandwidth: 200e3})
		for i, left := range []int{1000, len(data)} {
			must(0, sites[i].PublishStore("shrunk", shrunkStore{Reader: bytes.NewReader(data[:left])}, int64(len(data)), transfer.ReadOnly))
		}
		all, got := must(w.client.OpenReplicas(w.Context(), "shrunk", addrs...)), make([]byte, len(data))
		if _, err := all.ReadAt(got, 0); err != nil || !bytes.Equal(got, data) {
			w.Errorf("the read is wrong: %v", err)
		}
	})
}
