package transfer_test

import (
	"bytes"
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

type opMaker = func(*transfer.Segment, int64, []byte) transfer.Op

var readAndWrite = []opMaker{(*transfer.Segment).Read, (*transfer.Segment).Write}

// inBlocks returns operations that move buf to or from the start of a segment in blocks of a size, the last one first.
func inBlocks(op opMaker, segment *transfer.Segment, buf []byte, size int) (ops []transfer.Op) {
	for at := len(buf) - size; at >= 0; at -= size {
		ops = append(ops, op(segment, int64(at), buf[at:at+size]))
	}
	return ops
}

func TestShortBlocksShareRequests(t *testing.T) {
	const blocks, size = 256, 100
	for _, op := range readAndWrite {
		var packets atomic.Int64
		inWorld(t, rocetest.Config{Tap: func(packet.Datagram) { packets.Add(1) }}, func(w *world) {
			s, buf := w.newSite(blocks*size, transfer.ServerConfig{}), random(0, blocks*size)
			segment := w.open(s, "m")
			packets.Store(0)
			must(0, w.do(inBlocks(op, segment, buf, size)...))
			sent, used := packets.Load(), s.Stats().Total
			if regions := s.dev.Stats().Regions; regions != 3 {
				w.Errorf("the server has %d regions, not one for the segment and two for the client", regions)
			}
			if must(0, s.Close()); sent > blocks/4 || !bytes.Equal(buf, s.memory) || used.BytesRead+used.BytesWritten != blocks*size {
				w.Errorf("%d packets have moved %+v, or the wrong bytes", sent, used)
			}
		})
	}
}

func TestShortBlocksNeedNoRegionOfTheirOwn(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		host, memory, got := w.net.NewHost(), random(0, 1000), make([]byte, 1000)
		s := must(transfer.Listen(host.Open(transport.Config{Limits: transport.Limits{Regions: 2}}), ":1", transfer.ServerConfig{}))
		defer s.Close()
		must(0, s.Publish("m", memory, transfer.ReadOnly))
		segment := must(w.client.Open(w.Context(), host.Addr().String()+":1", "m"))
		if must(0, w.do(inBlocks((*transfer.Segment).Read, segment, got, 10)...)); !bytes.Equal(got, memory) {
			w.Error("the bytes are wrong")
		}
	})
}

func TestARevokedSegmentFailsOnlyItsOwnShortBlocks(t *testing.T) {
	for _, op := range readAndWrite {
		inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
			const size = 40_000
			s, buf := w.newSite(size, transfer.ServerConfig{}), random(0, size)
			must(0, s.Publish("gone", make([]byte, size), transfer.ReadWrite))
			ops, gone := inBlocks(op, w.open(s, "m"), buf, 10), w.open(s, "gone")
			for i := 100; i < len(ops); i += 100 {
				ops = slices.Insert(ops, i, op(gone, int64(i), make([]byte, 10)))
			}
			s.Withdraw("gone")
			for i, err := range w.client.Submit(w.Context(), ops...).Results() {
				var want error
				if i > 0 && i%100 == 0 {
					want = transfer.ErrRevoked
				}
				wantError(w.T, "an operation", err, want)
			}
			drops := s.dev.Stats().Drops
			delete(drops, packet.DropQPState) // of the requests that were on their way behind a refused one
			if must(0, s.Close()); !bytes.Equal(buf, s.memory) || len(drops) > 0 {
				w.Errorf("the bytes are wrong, or the server counts %v", drops)
			}
		})
	}
}

// The server answers cancelled READs all the same, from the tables that they were sent with.
func TestCancellingShortBlocksBreaksNoConnection(t *testing.T) {
	inWorld(t, rocetest.Config{Link: rocetest.Link{Delay: 5 * time.Millisecond}}, func(w *world) {
		const size = 1 << 20
		s := w.newSite(size, transfer.ServerConfig{})
		segment := w.open(s, "m")
		for range 4 { // which opens the client's window
			must(0, w.do(segment.Read(0, make([]byte, size))))
		}
		w.net.SetLink(s.host, w.host, rocetest.Link{Delay: 5 * time.Millisecond, Loss: 1})
		ctx, cancel := context.WithTimeout(w.Context(), time.Millisecond)
		defer cancel()
		wantError(w.T, "the cancelled batch", w.client.Submit(ctx, inBlocks((*transfer.Segment).Read, segment, make([]byte, size/4), 64)...).Wait(), context.DeadlineExceeded)
		got := make([]byte, 4096)
		next := w.client.Submit(w.Context(), inBlocks((*transfer.Segment).Read, segment, got, 1)...)
		time.Sleep(8 * time.Millisecond)
		w.net.SetLink(s.host, w.host, rocetest.Link{Delay: 5 * time.Millisecond})
		if must(0, next.Wait()); !bytes.Equal(got, s.memory[:len(got)]) || len(s.dev.Stats().Drops) > 0 {
			w.Errorf("the bytes are wrong, or the server counts %v", s.dev.Stats().Drops)
		}
	})
}

// Tables would halve the rate, since each READ would wait for the lost requests before it.
func TestShortBlocksAreReadOverALossyPath(t *testing.T) {
	link := rocetest.Link{Delay: 10 * time.Millisecond, Bandwidth: 1e8, Loss: 0.01, MTU: 1500}
	inWorld(t, rocetest.Config{Seed: 1, Link: link}, func(w *world) {
		const size = 16 << 20
		ops := inBlocks((*transfer.Segment).Read, w.open(w.newSite(size, transfer.ServerConfig{}), "m"), make([]byte, size), 4096)
		start := time.Now()
		must(0, w.do(ops...))
		if share := 8 * size / time.Since(start).Seconds() / float64(link.Bandwidth); share < 0.65 {
			w.Errorf("the blocks get %.2f of the link's rate", share)
		}
	})
}

func TestARevocationOfShortBlocksNeedsNoSecondConnection(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(64, transfer.ServerConfig{})
		segment := w.open(s, "m")
		s.Withdraw("m")
		batch := w.client.Submit(w.Context(), inBlocks((*transfer.Segment).Read, segment, make([]byte, 64), 8)...)
		time.Sleep(3 * farLink.Delay / 2)
		must(0, s.Close())
		wantError(w.T, "the batch", batch.Wait(), transfer.ErrRevoked)
	})
}

func TestALateDuplicateOfAReadIsNoFailureOfMemory(t *testing.T) {
	link := rocetest.Link{Delay: 200 * time.Microsecond, Reorder: 0.01, ReorderDelay: 40 * time.Millisecond}
	inWorld(t, rocetest.Config{Seed: 1, Link: link}, func(w *world) {
		s := w.newSite(1<<16, transfer.ServerConfig{})
		segment := w.open(s, "m")
		for i := range 1500 {
			got := make([]byte, 8*(200-i%200)) // so that a table's view is shorter each time
			if must(0, w.do(inBlocks((*transfer.Segment).Read, segment, got, len(got)/8)...)); !bytes.Equal(got, s.memory[:len(got)]) {
				w.Fatal("the bytes are wrong")
			}
		}
		if drops := s.dev.Stats().Drops; drops[packet.DropMemoryFailed] > 0 {
			w.Errorf("the server counts %v", drops)
		}
	})
}
