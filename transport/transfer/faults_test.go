package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

// A block is one READ or WRITE of a job.
type block struct {
	segment *transfer.Segment
	theirs  []byte // the server's memory at that place
	before  []byte // a copy of that
	ours    []byte
	writes  bool
}

// A job is a batch that covers some memories with READs and WRITEs of random sizes, and ends
// with a notice to each.
type job struct {
	*transfer.Batch
	blocks []block
}

type target struct {
	*transfer.Segment
	memory []byte
}

func (w *world) submit(ctx context.Context, name string, targets ...target) *job {
	j, choose := new(job), rand.New(rand.NewPCG(w.net.Seed(), uint64(name[0])))
	var ops []transfer.Op
	for _, to := range targets {
		for at := 0; at < len(to.memory); {
			n := min(1+choose.IntN(1<<(6+choose.IntN(16))), len(to.memory)-at)
			b := block{to.Segment, to.memory[at:][:n], bytes.Clone(to.memory[at:][:n]), random(byte(choose.Uint32()), n), choose.IntN(2) == 0}
			if b.writes {
				ops = append(ops, to.Write(int64(at), b.ours))
			} else {
				ops = append(ops, to.Read(int64(at), b.ours))
			}
			j.blocks, at = append(j.blocks, b), at+n
		}
	}
	for _, to := range targets {
		ops = append(ops, to.Notice([]byte(name)))
	}
	j.Batch = w.client.Submit(ctx, ops...)
	return j
}

// verify checks every byte and result. Only operations on the doomed segment may fail, and some must.
func (w *world) verify(j *job, doomed *transfer.Segment, why error) {
	w.Helper()
	failures := 0
	for i, b := range j.blocks {
		switch err := j.Result(i); {
		case !b.writes && !bytes.Equal(b.theirs, b.before):
			w.Errorf("memory has changed under READ %d", i)
		case err == nil && !bytes.Equal(b.ours, b.theirs):
			w.Errorf("operation %d has succeeded with the wrong bytes", i)
		case err != nil && (b.segment != doomed || !errors.Is(err, why)):
			w.Errorf("operation %d: %v", i, err)
		case err != nil:
			failures++
		}
	}
	if moved, total := j.Progress(); (failures > 0) != (doomed != nil) || (moved == total) != (doomed == nil) {
		w.Errorf("%d operations have failed, and %d of %d bytes have moved", failures, moved, total)
	}
	wantError(w.T, "the batch", j.Wait(), why)
	if notice := j.Result(len(j.blocks)); (notice == nil) != (doomed == nil) {
		w.Errorf("the notice has ended with %v", notice)
	}
}

func TestThreeServersThroughEveryTrouble(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed+1), func(t *testing.T) {
			link := farLink
			link.Loss = 0.01
			inWorld(t, rocetest.Config{Seed: seed + 1, Link: link}, everyTrouble)
		})
	}
}

func everyTrouble(w *world) {
	const size = 6 << 20
	var (
		sites [3]*site
		all   []target
	)
	for i := range sites {
		sites[i] = w.newSite(size, transfer.ServerConfig{})
		all = append(all, target{w.open(sites[i], "m"), sites[i].memory})
	}
	spare := random(9, 3*size)
	openSpare := func() target {
		must(0, sites[0].Publish("spare", spare, transfer.ReadWrite))
		return target{w.open(sites[0], "spare"), spare}
	}
	w.verify(w.submit(w.Context(), "loss", all...), nil, nil)

	j := w.submit(w.Context(), "partition", all...)
	w.underWay(j.Batch)
	w.net.Partition(w.host, sites[1].host)
	time.Sleep(20 * time.Second) // which no connection survives
	w.net.Heal(w.host, sites[1].host)
	w.verify(j, nil, nil)

	revoked := openSpare()
	j = w.submit(w.Context(), "revocation", append([]target{revoked}, all...)...)
	w.underWay(j.Batch)
	sites[0].Withdraw("spare")
	atWithdrawal := bytes.Clone(spare)
	if w.verify(j, revoked.Segment, transfer.ErrRevoked); !bytes.Equal(spare, atWithdrawal) {
		w.Error("memory has changed after it was withdrawn")
	}

	ctx, cancel := context.WithCancel(w.Context())
	cancelled, huge := openSpare(), make([]byte, len(spare))
	victim, bystander := w.client.Submit(ctx, cancelled.Write(0, huge)), w.submit(w.Context(), "bystander", all...)
	w.underWay(victim)
	connections := sites[0].dev.Peers()
	cancel()
	wantError(w.T, "the cancelled WRITE", victim.Wait(), context.Canceled)
	copy(huge, bytes.Repeat([]byte{0xEE}, len(huge))) // which must not be sent
	w.verify(bystander, nil, nil)
	must(0, w.do(cancelled.Notice([]byte("after")))) // and so after all that was left behind
	if bytes.Contains(spare, bytes.Repeat([]byte{0xEE}, 16)) || len(connections) != 1 {
		w.Error("a buffer was read after its batch had ended")
	}

	j = w.submit(w.Context(), "crash", all...)
	w.underWay(j.Batch)
	sites[2].host.Crash()
	sites[2].host.Restart()
	restarted := w.siteOn(sites[2].host, size, transfer.ServerConfig{})
	untouched := bytes.Clone(restarted.memory)
	if w.verify(j, all[2].Segment, transfer.ErrRestarted); !bytes.Equal(restarted.memory, untouched) {
		w.Error("a WRITE for the former instance has reached the new one")
	}
	all[2] = target{w.open(restarted, "m"), restarted.memory}
	w.verify(w.submit(w.Context(), "reopened", all...), nil, nil)

	for s, want := range map[*site][]string{
		sites[0]: {"after", "bystander", "loss", "partition", "reopened"}, sites[1]: {"bystander", "loss", "partition", "reopened"},
		sites[2]: {"bystander", "loss", "partition"}, restarted: {"reopened"},
	} {
		if got := s.noticed(); !slices.Equal(got, want) {
			w.Errorf("%v has had the notices %q, want %q", s.Addr(), got, want)
		}
	}
}
