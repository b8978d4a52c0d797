package transfer_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

var seeds = flag.Uint64("sim.seeds", 12, "how many seeds TestSimulation plays")

const outageLen = 20 * time.Second // which no connection survives

// A sliceStore is memory that a server can only offer as a store.
type sliceStore []byte

func (s sliceStore) ReadAt(p []byte, at int64) (int, error)  { return copy(p, s[at:]), nil }
func (s sliceStore) WriteAt(p []byte, at int64) (int, error) { return copy(s[at:], p), nil }

// A modelled segment has a copy of what its server's memory should hold.
type modelled struct {
	*transfer.Segment
	memory, model []byte
}

// TestSimulation runs batches of scattered blocks side by side, and checks every byte. Each seed draws
// the link, the devices' settings, the kinds of memory, the blocks' sizes, cancellations, and an outage that may outlast the client's patience.
func TestSimulation(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed+1), func(t *testing.T) {
			choose := rand.New(rand.NewPCG(seed, 0))
			sometimes := func(p float64) float64 { return p * float64(choose.IntN(2)) }
			link := rocetest.Link{
				Delay: 200 * time.Microsecond, Bandwidth: 1e9, MTU: []int{1500, 9000}[choose.IntN(2)],
				Loss: sometimes(0.02), Reorder: sometimes(0.02), Duplicate: sometimes(0.02), ReorderDelay: time.Duration(sometimes(5e6)),
			}
			inWorld(t, rocetest.Config{Seed: seed + 1, Link: link}, func(w *world) { simulate(w, choose) })
		})
	}
}

func simulate(w *world, choose *rand.Rand) {
	const share, rounds = 1 << 19, 4
	key, workers := random(1, 32*choose.IntN(2)), 1+choose.IntN(3)
	open := func(host *rocetest.Host) *transport.Device {
		cfg := transport.Config{Addr: host.Addr().String(), NoExtensions: len(key) == 0 && choose.IntN(4) == 0, NoGSO: choose.IntN(4) == 0}
		if cfg.Limits.SGEs = []int{0, 0, 1, 7, 300}[choose.IntN(5)]; len(key) > 0 {
			cfg.Key = key
		}
		return host.Open(cfg)
	}
	here, there := w.net.NewHost(), w.net.NewHost()
	server := must(transfer.Listen(open(there), ":1", transfer.ServerConfig{}))
	patience, outage := time.Minute, choose.IntN(4) == 0
	if outage && choose.IntN(2) == 0 {
		patience = time.Duration(3+choose.IntN(12)) * time.Second
	}
	client := transfer.NewClient(open(here), transfer.ClientConfig{Patience: patience})
	segments := make([]modelled, 1+choose.IntN(2))
	for i := range segments {
		name, memory := fmt.Sprint(i), random(byte(i), workers*share)
		if choose.IntN(6) == 0 {
			must(0, server.PublishStore(name, sliceStore(memory), int64(len(memory)), transfer.ReadWrite))
		} else {
			must(0, server.Publish(name, memory, transfer.ReadWrite))
		}
		segments[i] = modelled{must(client.Open(w.Context(), server.Addr().String(), name)), memory, bytes.Clone(memory)}
	}
	var running sync.WaitGroup
	for worker := range workers {
		own := rand.New(rand.NewPCG(choose.Uint64(), 0))
		running.Go(func() {
			for range rounds {
				w.playBatch(client, drawBlocks(own, segments, worker*share, (worker+1)*share), patience < outageLen, own)
			}
		})
	}
	if outage {
		time.Sleep(time.Duration(choose.IntN(5e6)))
		w.net.Partition(here, there)
		time.Sleep(outageLen)
		w.net.Heal(here, there)
	}
	running.Wait()
	_, _ = client.Close(), server.Close()
	for i, s := range segments {
		if !bytes.Equal(s.memory, s.model) {
			w.Errorf("segment %d holds the wrong bytes", i)
		}
	}
}

// A drawnBlock is a range that a batch reads or writes.
type drawnBlock struct {
	in       *modelled
	from, to int
	writes   bool
}

// drawBlocks returns blocks between two offsets that do not overlap, in any order.
func drawBlocks(choose *rand.Rand, segments []modelled, at, end int) (blocks []drawnBlock) {
	longest, writes := 4<<choose.IntN(15), choose.IntN(3)
	for range 1 << choose.IntN(12) {
		n := 1 + choose.IntN(longest)
		if at += choose.IntN(2) * choose.IntN(longest); at+n > end {
			break
		}
		blocks = append(blocks, drawnBlock{&segments[choose.IntN(len(segments))], at, at + n, choose.IntN(2) < writes})
		at += n
	}
	choose.Shuffle(len(blocks), func(i, j int) { blocks[i], blocks[j] = blocks[j], blocks[i] })
	return blocks
}

// playBatch moves blocks. Now and then it first does so with other data, and cancels that, which must leave no trace.
// Neither must a batch that an impatient client gives up in the outage.
func (w *world) playBatch(client *transfer.Client, blocks []drawnBlock, impatient bool, choose *rand.Rand) {
	submit := func(ctx context.Context) (*transfer.Batch, [][]byte) {
		ops, buffers, noise := make([]transfer.Op, len(blocks)), make([][]byte, len(blocks)), rand.NewChaCha8([32]byte{byte(choose.Uint32())})
		for i, b := range blocks {
			buffers[i] = make([]byte, b.to-b.from)
			must(noise.Read(buffers[i]))
			if ops[i] = b.in.Read(int64(b.from), buffers[i]); b.writes {
				ops[i] = b.in.Write(int64(b.from), buffers[i])
			}
		}
		return client.Submit(ctx, ops...), buffers
	}
	check := func(batch *transfer.Batch, buffers [][]byte, mayFail error) {
		for i, err := range batch.Results() {
			switch b := blocks[i]; {
			case err != nil:
				wantError(w.T, "an operation", err, mayFail)
			case b.writes:
				copy(b.in.model[b.from:], buffers[i])
			case !bytes.Equal(buffers[i], b.in.model[b.from:b.to]):
				w.Errorf("READ %d of %d has the wrong bytes", i, len(blocks))
			}
			clear(buffers[i]) // it is ours again
		}
	}
	if choose.IntN(3) == 0 {
		ctx, cancel := context.WithTimeout(w.Context(), time.Duration(choose.IntN(2e6)))
		defer cancel()
		batch, buffers := submit(ctx)
		check(batch, buffers, context.DeadlineExceeded)
	}
	for start := time.Now(); impatient && time.Since(start) < outageLen; {
		batch, buffers := submit(w.Context())
		if check(batch, buffers, transport.ErrUnreachable); batch.Wait() == nil {
			return
		}
	}
	batch, buffers := submit(w.Context())
	check(batch, buffers, nil)
}
