package main

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}

func TestWriteAndRead(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		_, q := h.attach(0)
		for _, blocks := range []int{1, 3, maxTransfer / blockSize} {
			data, first := noise(blocks*blockSize), uint64(testBlocks-blocks)
			q.Region.Do(func(b []byte) { copy(b, data) })
			q.expect(0, transfer(opWrite, first, blocks, q.memory(len(data))))
			if cache, _ := h.disk.contents(); !bytes.HasSuffix(cache, data) {
				t.Errorf("%d blocks were not written", blocks)
			}
			q.Region.Do(func(b []byte) { clear(b) })
			q.expect(0, transfer(opRead, first, blocks, q.memory(len(data))))
			if !bytes.HasPrefix(q.Buf, data) {
				t.Errorf("%d blocks were not read", blocks)
			}
		}
	})
}

func TestFullQueueUnderLoss(t *testing.T) {
	withHost(t, rocetest.Link{Loss: 0.05, Delay: time.Millisecond}, func(t *testing.T, h *host) {
		const blocks, size = 8, 8 * blockSize
		_, q := h.attach(0)
		data := noise(testDepth * size)
		q.Region.Do(func(b []byte) { copy(b, data) })
		for _, op := range []opcode{opWrite, opRead} {
			for i := range uint64(testDepth) {
				q.submit(transfer(op, i*blocks, blocks, keyed(q.Region.Remote().Slice(i*size, size))))
			}
			done := map[uint16]bool{}
			for range testDepth {
				c, _ := q.next()
				if c.Status != 0 || done[c.ID] {
					t.Errorf("completion %+v is a failure or a repeat", c)
				}
				done[c.ID] = true
			}
			q.Region.Do(func(b []byte) {
				if !bytes.Equal(b, data) {
					t.Errorf("the host's memory differs after opcode %d", op)
				}
				clear(b)
			})
		}
	})
}

func TestCompletionInvalidatesKey(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		_, q := h.attach(0)
		window, err := q.PD.NewWindow(mr.Type2)
		h.must(err)
		for _, first := range []uint64{0, testBlocks} { // a success and a failure
			binding := window.Binding(q.Region.Span(0, blockSize), mr.RemoteWrite)
			h.must(q.QP.Do(t.Context(), qp.SendWR{Op: qp.BindWindow, Bind: &binding}))
			data := keyed(binding.Remote())
			data.Type = sglKeyedInvalidate
			q.submit(transfer(opRead, first, 1, data))
			if _, arrival := q.next(); arrival.Invalidated != binding.Remote().Key {
				t.Errorf("invalidated key %v, want %v", arrival.Invalidated, binding.Remote().Key)
			}
		}
	})
}

func TestDurability(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		admin, q := h.attach(0)
		forced := func(c command) command { c.CDW12 |= 1 << 30; return c }
		write := transfer(opWrite, 0, 1, inCapsule(0, blockSize))
		for i, step := range []struct {
			name  string
			flush func(data []byte)
		}{
			{"Flush", func([]byte) { q.expect(0, command{Opcode: opFlush, NSID: namespaceID}) }},
			{"Flush of all namespaces", func([]byte) { q.expect(0, command{Opcode: opFlush, NSID: allNamespaces}) }},
			{"Write with FUA", func(data []byte) { q.expect(0, forced(write), data...) }},
			{"Read with FUA", func([]byte) { q.expect(0, forced(transfer(opRead, 0, 1, q.memory(blockSize)))) }},
			{"shutdown", func([]byte) { admin.expect(0, setCC(ccEnable|1<<14)) }},
		} {
			data := bytes.Repeat([]byte{byte(i + 1)}, blockSize)
			q.expect(0, write, data...)
			_, before := h.disk.contents()
			step.flush(data)
			if _, after := h.disk.contents(); bytes.HasPrefix(before, data) || !bytes.HasPrefix(after, data) {
				t.Errorf("%s is not what made the write durable", step.name)
			}
		}
	})
}

func TestDiskErrors(t *testing.T) {
	withHost(t, rocetest.Link{}, func(_ *testing.T, h *host) {
		_, q := h.attach(0)
		flush := command{Opcode: opFlush, NSID: namespaceID}
		h.disk.fail(errors.New("the disk is broken"))
		q.expect(readError, transfer(opRead, 0, 1, q.memory(blockSize)))
		q.expect(writeFault, transfer(opWrite, 0, 1, q.memory(blockSize)))
		q.expect(writeFault, flush)
		h.disk.fail(nil)
		q.expect(0, transfer(opRead, 0, 1, q.memory(blockSize)))
		q.expect(writeFault, flush) // what the first one lost stays lost
	})
}

func TestRefusedIO(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		_, q := h.attach(0)
		block := noise(blockSize)
		q.Region.Do(func(b []byte) { copy(b, block) })
		for _, op := range []opcode{opRead, opWrite} {
			q.expect(outOfRange, transfer(op, testBlocks, 1, q.memory(blockSize)))
			q.expect(outOfRange, transfer(op, testBlocks-1, 2, q.memory(2*blockSize)))
			q.expect(outOfRange, transfer(op, math.MaxUint64, 2, q.memory(2*blockSize)))
			q.expect(outOfRange, transfer(op, 1<<(64-blockShift), 1, q.memory(blockSize)))
			q.expect(invalidField, transfer(op, 0, maxTransfer/blockSize+1, q.memory(maxTransfer)))
			q.expect(invalidSGLLength, transfer(op, 0, 2, q.memory(blockSize)))
			q.expect(invalidSGLType, transfer(op, 0, 1, descriptor{Type: 0x20}))
			q.expect(invalidNamespace, command{Opcode: op, NSID: allNamespaces})
			q.expect(invalidField, command{Opcode: op, NSID: namespaceID, Flags: 1}) // fused
		}
		q.expect(invalidSGLType, transfer(opRead, 0, 1, inCapsule(0, blockSize)))
		q.expect(invalidSGLLength, transfer(opWrite, 0, 1, inCapsule(0, blockSize)), block[1:]...)
		q.expect(invalidSGLLength, transfer(opWrite, 0, 1, inCapsule(1, blockSize)), block...)
		q.expect(invalidSGLLength, transfer(opWrite, 0, 1, inCapsule(0, 512)), block...)
		q.expect(invalidSGLOffset, transfer(opWrite, 0, 1, inCapsule(math.MaxUint64, blockSize)), block...)
		q.expect(invalidNamespace, command{Opcode: opFlush, NSID: 2})
		q.expect(invalidOpcode, command{Opcode: 0x09, NSID: namespaceID}) // Dataset Management
		q.expect(invalidOpcode, setCC(0))

		if cache, _ := h.disk.contents(); !bytes.Equal(cache, make([]byte, len(cache))) {
			t.Error("a refused command changed the disk")
		}
		if !bytes.HasPrefix(q.Buf, block) {
			t.Error("a refused command changed the host's memory")
		}
	})
}

// What cannot be answered ends its queue, and no other.
func TestBrokenCapsules(t *testing.T) {
	badKey := transfer(opWrite, 0, 1, descriptor{Type: sglKeyed, Key: 1, Length: [3]byte{1: blockSize >> 8}})
	badKey.Flags = flagsSGL
	for name, capsule := range map[string][]byte{
		"empty":   nil,
		"short":   make([]byte, commandSize-1),
		"long":    make([]byte, capsuleSize+1),
		"bad key": encode(badKey),
	} {
		t.Run(name, func(t *testing.T) {
			withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
				admin, q := h.attach(0)
				_, err := q.QP.PostSend(qp.SendWR{Op: qp.Send, SGL: sgl(capsule)})
				h.must(err)
				q.ends()
				admin.expect(0, command{Opcode: opKeepAlive})
				if n := h.queuesLeft(); n != 1 {
					t.Errorf("the target has %d queues, want 1", n)
				}
			})
		})
	}
}

func TestRandomCommandsAreAnswered(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		admin, io := h.attach(0)
		random := rand.New(rand.NewPCG(1, 1))
		word := func() uint32 { return random.Uint32() >> random.IntN(33) }
		for i := range 600 {
			q, op := []*hostQueue{admin, io}[i%2], opcode(word())
			if op == opAsyncEvent || op == opFabrics {
				continue
			}
			q.submit(command{Opcode: op, NSID: word(), Data: q.memory(blockSize), CDW10: word(), CDW11: word(), CDW12: word()})
			if c, _ := q.next(); c.ID != q.lastID {
				t.Fatalf("completion %+v, want ID %d", c, q.lastID)
			}
		}
	})
}
