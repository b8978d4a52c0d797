// Package indirect lets one READ or WRITE move many scattered blocks, as a NIC's indirect memory key does.
//
// A server's indirect region has tables, and a view behind each. A client writes a list of blocks to a table. The view
// is then those blocks, one after another. docs/internals/transfer.md has the layout.
package indirect

import (
	"encoding/binary"
	"errors"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// A region has so many tables, a table so many entries of this length, and a view so many bytes.
const (
	Tables   = 16
	Entries  = 256
	EntryLen = 16
	ViewLen  = 1 << 20

	tableLen = Entries * EntryLen
	stride   = tableLen + ViewLen
)

var errNoBlock = errors.New("no table of the indirect region names a block there")

// A Table is the number of one, from 0.
type Table uint8

// In returns where a table and its view are in the region that has a key.
func (t Table) In(key packet.RKey) (entries, view mr.Remote) {
	start := uint64(t) * stride
	return mr.Remote{Addr: start, Key: key, Length: tableLen}, mr.Remote{Addr: start + tableLen, Key: key, Length: ViewLen}
}

// AppendEntry appends the entry for a block, which must not be empty.
func AppendEntry(entries []byte, block mr.Remote) []byte {
	entries = binary.BigEndian.AppendUint64(entries, block.Addr)
	entries = binary.BigEndian.AppendUint32(entries, block.Key.Uint32())
	return binary.BigEndian.AppendUint32(entries, uint32(block.Length))
}

// A Region is the server's side. Each block is checked as a request of its own would be, at the moment that it is moved.
type Region struct {
	region *mr.Region
	store  store
}

// Register makes a region whose tables may name the other regions of pd.
func Register(eng *engine.Engine, pd *mr.PD) (*Region, error) {
	dma, err := mr.NewDMA(eng, pd)
	if err != nil {
		return nil, err
	}
	r := &Region{store: store{dma: dma}}
	r.region, err = pd.RegisterStore(&r.store, Tables*stride, mr.Config{Access: mr.ZeroBased | mr.LocalWrite | mr.RemoteRead | mr.RemoteWrite})
	if err != nil {
		dma.Close()
		return nil, err
	}
	r.region.Do(func([]byte) { r.store.own = r.Key() })
	return r, nil
}

// Key returns the key for [Table.In].
func (r *Region) Key() packet.RKey { return r.region.Remote().Key }

// Close deregisters the region.
func (r *Region) Close() {
	_ = r.region.Deregister() // fails only if memory windows are bound, and none are
	r.store.dma.Close()
}

// A store is what stands behind the region. The engine makes one call at a time.
type store struct {
	mr.Store // never called, since the engine prefers the methods for runs

	dma    *mr.DMA
	own    packet.RKey
	tables [Tables]*table // each from its first use
}

type table struct {
	entries [tableLen]byte

	// Where the latest access has ended, since the next one most often continues it.
	entry int
	start uint64 // of that entry's block, in the view
}

func (t *table) block(entry int) mr.Remote {
	b := t.entries[entry*EntryLen:][:EntryLen]
	return mr.Remote{Addr: binary.BigEndian.Uint64(b), Key: packet.RKeyFromUint32(binary.BigEndian.Uint32(b[8:])), Length: uint64(binary.BigEndian.Uint32(b[12:]))}
}

// WriteRun implements [verbs.RunWriter].
func (s *store) WriteRun(p verbs.Payloads, offset int) error {
	t, at := s.tableAt(offset)
	if at+p.Len() > tableLen {
		return s.walk(t, at-tableLen, p, func(to mr.Remote, p verbs.Payloads) *verbs.Refusal { return s.dma.Write(to, p, p.Parts()) })
	}
	p.CopyTo(t.entries[at:])
	t.entry, t.start = 0, 0
	for i := at / EntryLen; i < (at+p.Len())/EntryLen; i++ {
		if block := t.block(i); block.Key != s.own {
			s.dma.Prefetch(block)
		}
	}
	return nil
}

// ReadRun implements [verbs.RunReader].
func (s *store) ReadRun(p verbs.Payloads, offset int, repeated bool) error {
	t, at := s.tableAt(offset)
	err := s.walk(t, at-tableLen, p, func(from mr.Remote, p verbs.Payloads) *verbs.Refusal { return s.dma.Read(from, p, repeated) })
	if repeated && errors.Is(err, errNoBlock) {
		return &verbs.Refusal{Reason: packet.DropRKeyRange, Summary: "a late duplicate of a READ finds its table changed", Foreseen: true}
	}
	return err
}

func (s *store) tableAt(offset int) (_ *table, rest int) {
	t := &s.tables[offset/stride]
	if *t == nil {
		*t = new(table)
	}
	return *t, offset % stride
}

// walk calls move for each block that has a part of p, which belongs at an offset of t's view.
func (s *store) walk(t *table, offset int, p verbs.Payloads, move func(mr.Remote, verbs.Payloads) *verbs.Refusal) error {
	if offset < 0 || offset+p.Len() > ViewLen {
		return errNoBlock
	}
	at := uint64(offset)
	if at < t.start {
		t.entry, t.start = 0, 0
	}
	for p.Len() > 0 {
		if t.entry == Entries {
			return errNoBlock
		}
		block := t.block(t.entry)
		end := t.start + block.Length
		if at >= end {
			t.entry, t.start = t.entry+1, end
			continue
		}
		if block.Key == s.own { // which is locked, and would wait for itself
			return errNoBlock
		}
		var part verbs.Payloads
		part, p = p.Cut(int(min(end-at, ViewLen)))
		n := uint64(part.Len())
		if refusal := move(mr.Remote{Addr: block.Addr + at - t.start, Key: block.Key, Length: n}, part); refusal != nil {
			return refusal
		}
		at += n
	}
	return nil
}
