package indirect_test

import (
	"bytes"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer/internal/indirect"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

const size = 200

// The keys that an entry may have: of memory that can be written, that can only be read, that is another
// client's, and of the indirect region itself, in either byte order.
const (
	writable = iota
	readOnly
	foreign
	own
	swapped
	keys
)

// FuzzView has a client write any entries, and then use any part of their view. That must succeed exactly if
// a request for each block would, and move the same bytes.
func FuzzView(f *testing.F) {
	entries := []byte{writable, 10, 20, writable, 0, 0, writable, 150, 50, readOnly, 5, 9, foreign, 0, 1, own, 0, 16, writable, 190, 11, swapped, 0, 1}
	for _, part := range [][2]uint16{{0, 70}, {15, 10}, {60, 19}, {79, 1}, {80, 4}, {96, 10}, {96, 11}, {107, 1}, {108, 1}} {
		f.Add(entries, part[0], part[1], false)
		f.Add(entries, part[0], part[1], true)
	}
	f.Fuzz(func(t *testing.T, entries []byte, offset, length uint16, writes bool) {
		synctest.Test(t, func(t *testing.T) {
			useView(t, entries[:min(len(entries)/3, indirect.Entries)*3], int(offset), int(length), writes)
		})
	})
}

func useView(t *testing.T, entries []byte, offset, length int, writes bool) {
	dev := rocetest.NewNetwork(t, rocetest.Config{Seed: 1}).NewHost().Open(transport.Config{})
	eng, pd, noise := engine.Reveal(dev).Engine, dev.NewPD(), rand.NewChaCha8([32]byte{})
	memory, data := make([]byte, own*size), make([]byte, length)
	_, _ = must(noise.Read(memory)), must(noise.Read(data))
	region, all := must(indirect.Register(eng, pd)), mr.Config{Access: mr.ZeroBased | mr.LocalWrite | mr.RemoteRead | mr.RemoteWrite}
	defer region.Close()
	key := [keys]packet.RKey{
		must(pd.Register(memory[:size], all)).Remote().Key,
		must(pd.Register(memory[size:2*size], mr.Config{Access: mr.ZeroBased | mr.RemoteRead})).Remote().Key,
		must(dev.NewPD().Register(memory[2*size:], all)).Remote().Key,
		region.Key(),
		packet.RKeyFromUint32(bits.ReverseBytes32(region.Key().Uint32())),
	}
	var table []byte
	var places []int // in memory, of each byte of the view, or -1
	for e := range slices.Chunk(entries, 3) {
		kind, at, n := int(e[0]%keys), int(e[1]), int(e[2])
		table = indirect.AppendEntry(table, mr.Remote{Addr: uint64(at), Key: key[kind], Length: uint64(n)})
		for i := at; i < at+n; i++ {
			if places = append(places, kind*size+i); i >= size || kind > readOnly || kind == readOnly && writes {
				places[len(places)-1] = -1
			}
		}
	}
	dma := must(mr.NewDMA(eng, pd))
	to, view := indirect.Table(indirect.Tables - 1).In(region.Key())
	if refusal := dma.Write(to, verbs.Payload(table), 1); refusal != nil {
		t.Fatal(refusal)
	}
	if dma.Read(to, verbs.Payload(make([]byte, 1)), false) == nil {
		t.Error("a table can be read")
	}
	_ = dma.Read(view.Slice(uint64(len(places)/2), 1), verbs.Payload(make([]byte, 1)), false) // so that the next may have to go back

	want, wantData, allowed := bytes.Clone(memory), bytes.Clone(data), true
	for i := range data {
		if allowed = offset+i < len(places) && places[offset+i] >= 0; !allowed {
			break
		} else if writes {
			want[places[offset+i]] = data[i]
		} else {
			wantData[i] = memory[places[offset+i]]
		}
	}
	var refusal *verbs.Refusal
	if at := view.Slice(uint64(offset), uint64(length)); writes {
		refusal = dma.Write(at, verbs.Payload(data), 1)
	} else {
		refusal = dma.Read(at, verbs.Payload(data), false)
	}
	if (refusal == nil) != allowed || allowed && (!bytes.Equal(memory, want) || !bytes.Equal(data, wantData)) || !bytes.Equal(memory[size:], want[size:]) {
		t.Errorf("got %v where success should be %v, or the wrong bytes", refusal, allowed)
	}
}
