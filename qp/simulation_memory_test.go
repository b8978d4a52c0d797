package qp

import (
	"bytes"
	"encoding/binary"

	"github.com/goroce/roce/mr"
)

const guardLen = 16

// A simStore is a slice behind the interface of a store.
type simStore []byte

func (s simStore) ReadAt(p []byte, offset int64) (int, error) {
	return copy(p, s[offset:][:len(p)]), nil
}

func (s simStore) WriteAt(p []byte, offset int64) (int, error) {
	return copy(s[offset:][:len(p)], p), nil
}

func (s simStore) UpdateWord(offset int64, update func(uint64) uint64) (uint64, error) {
	old := binary.NativeEndian.Uint64(s[offset:])
	binary.NativeEndian.PutUint64(s[offset:], update(old))
	return old, nil
}

// register makes a region of any kind from whole words.
func (h *simHost) register(memory []byte, access mr.Access) *mr.Region {
	w := h.world
	if w.waiting < 1 && w.chance(0.5) { // one store is enough to keep all waiters away
		return result(h.pd.RegisterStore(simStore(memory), len(memory), mr.Config{Access: access, Batch: w.chance(0.7)}))
	}
	return result(h.pd.Register(memory, mr.Config{Access: access, Shared: w.chance(0.3)}))
}

// A localBuffer is an SGL with guard bytes around each entry. Its entries may be of different kinds.
type localBuffer struct {
	memory, before []byte
	pieces         [][2]int // offset and length in memory
	regions        []*mr.Region
	sgl            []mr.Span
}

func (h *simHost) newBuffer(length int) *localBuffer {
	w, b := h.world, new(localBuffer)
	end := guardLen
	for left, entries := length, min(oneOf(w, 1, 1, 2, 5), h.Limits.SGEs); entries > 0; entries-- {
		n := left
		if entries > 1 {
			n = w.rand.IntN(left + 1)
		}
		b.pieces = append(b.pieces, [2]int{end, n})
		left, end = left-n, end+n+guardLen
	}
	b.memory = w.noise((end + wordSize - 1) &^ (wordSize - 1))
	b.before = bytes.Clone(b.memory)
	for i, p := range b.pieces {
		if i == 0 || w.chance(0.5) {
			b.regions = append(b.regions, h.register(b.memory, mr.LocalWrite))
		}
		b.sgl = append(b.sgl, b.regions[len(b.regions)-1].Span(p[0], p[1]))
	}
	return b
}

// useSlices has some or all entries name plain slices.
func (b *localBuffer) useSlices(w *world) {
	for i, p := range b.pieces {
		if w.chance(0.8) {
			b.sgl[i] = mr.Bytes(b.memory[p[0]:][:p[1]])
		}
	}
}

func (b *localBuffer) deregister() {
	for _, region := range b.regions {
		succeed(region.Deregister())
	}
}

func (b *localBuffer) contents() (data []byte) {
	for _, p := range b.pieces {
		data = append(data, b.memory[p[0]:][:p[1]]...)
	}
	return data
}

// holds reports whether data has been placed at the start, and nothing else changed.
func (b *localBuffer) holds(data []byte) bool {
	want := bytes.Clone(b.before)
	for _, p := range b.pieces {
		data = data[copy(want[p[0]:][:p[1]], data):]
	}
	return len(data) == 0 && bytes.Equal(b.memory, want)
}
