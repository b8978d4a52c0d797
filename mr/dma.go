package mr

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/prefetch"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// A DMA makes one queue pair's accesses to the memory of a protection domain, as a NIC's direct
// memory access would. It is for package qp: programs cannot make one, and its methods are no part
// of the stable API. Batches, Check, Gather, Inline, Portion, Scatter, Span, Window and WindowKey
// are safe for concurrent use; the other methods are not.
type DMA struct {
	pd *PD

	// These fields cache the latest key and what it stood for, since packets come in runs with one
	// key.
	key    packet.RKey
	region *memory
	window *Window
	view   view

	hasBound bool
}

// NewDMA returns a DMA for pd, which cannot be destroyed until the DMA is closed. It is for package
// qp.
func NewDMA(eng *engine.Engine, pd *PD) (*DMA, error) {
	if pd == nil || pd.eng != eng {
		return nil, errors.New("the protection domain is not this device's")
	}
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if pd.destroyed {
		return nil, errDestroyed
	}
	pd.queues++
	return &DMA{pd: pd}, nil
}

// Close unbinds the queue pair's type 2 windows, and ends its use of the domain.
func (d *DMA) Close() {
	d.UnbindAll()
	d.pd.mu.Lock()
	defer d.pd.mu.Unlock()
	d.pd.queues--
}

// UnbindAll unbinds the queue pair's type 2 windows.
func (d *DMA) UnbindAll() {
	if !d.hasBound {
		return
	}
	d.pd.mu.RLock()
	windows := slices.Collect(maps.Values(d.pd.windows))
	d.pd.mu.RUnlock()
	for _, w := range windows {
		w.mu.Lock()
		if w.owner == d {
			w.unbind()
		}
		w.mu.Unlock()
	}
}

// Check returns an error if any span in list cannot be read now.
func (d *DMA) Check(list []Span, waiting verbs.Waiting) error {
	for i := range list {
		if s := &list[i]; s.length > 0 {
			if _, err := s.move(transfer{pd: d.pd, waiting: waiting}, verbs.Payloads{}, 0); err != nil {
				return spanError(i, err)
			}
		}
	}
	return nil
}

// Gather fills p from list, starting at offset.
func (d *DMA) Gather(p verbs.Payloads, list []Span, offset int, waiting verbs.Waiting) error {
	if len(list) == 1 && list[0].mem == nil { // by far the most common list
		return spanError(0, readSlice(p, list[0].buf, offset, false))
	}
	return moveList(transfer{pd: d.pd, waiting: waiting}, p, list, offset)
}

// Inline fills p from list, whatever domain its regions are in.
func (d *DMA) Inline(p []byte, list []Span, waiting verbs.Waiting) error {
	return moveList(transfer{waiting: waiting}, verbs.Payload(p), list, 0)
}

// Scatter copies p into list, starting at offset.
func (d *DMA) Scatter(list []Span, offset int, p verbs.Payloads) error {
	if len(list) == 1 && list[0].mem == nil {
		return spanError(0, writeSlice(list[0].buf, offset, p, false))
	}
	return moveList(transfer{pd: d.pd, need: LocalWrite}, p, list, offset)
}

// Portion cuts off what a caller should move to or from list under one hold of a lock of its own.
func (*DMA) Portion(list []Span, p verbs.Payloads) (now, later verbs.Payloads) {
	for i := range list {
		if m := list[i].mem; m != nil && m.slow && !m.batch {
			return m.portion(p)
		}
	}
	return p, verbs.Payloads{}
}

// Batches reports whether list begins in a region that was registered with [Config.Batch].
func (d *DMA) Batches(list []Span) bool {
	return len(list) > 0 && list[0].mem != nil && list[0].mem.batch
}

// LatestBatches reports whether the region of the latest Read or Write, which must have succeeded,
// was registered with [Config.Batch].
func (d *DMA) LatestBatches() bool { return d.view.mem.batch }

// Span names memory as libibverbs does, by a region's key and an address in the region. If the
// domain has no such region, the request that uses the span fails.
func (d *DMA) Span(key packet.RKey, addr uint64, length int) Span {
	m, _ := d.pd.find(key)
	if m == nil {
		return Span{mem: &memory{key: key, gone: true}, length: length}
	}
	return Span{mem: m, offset: int(min(addr-m.base, math.MaxInt)), length: length}
}

// Window returns the window that owns key, whatever the key's tag is. If the domain has no such window,
// the request that binds the result fails.
func (d *DMA) Window(key packet.RKey) *Window {
	if _, w := d.pd.find(key); w != nil {
		return w
	}
	return new(Window)
}

// WindowKey returns the key of a window's latest binding, or its first key.
func (d *DMA) WindowKey(w *Window) packet.RKey {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.key
}

// Bind binds a window as b says.
func (d *DMA) Bind(b *Binding) error {
	d.hasBound = true
	return b.Window.bind(b, d)
}

// Invalidate unbinds the type 2 window that this queue pair bound under key.
func (d *DMA) Invalidate(key packet.RKey) error {
	if _, w := d.pd.find(key); w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.typ == Type2 && w.admits(key, d) {
			w.unbind()
			return nil
		}
	}
	return fmt.Errorf("rkey %v is no type 2 window that this QP has bound", key)
}

// Write places p at the start of the range at, and counts that as so many changes. The key must cover
// the whole range.
func (d *DMA) Write(at Remote, p verbs.Payloads, changes int) *verbs.Refusal {
	for {
		g, refusal := d.open(at, RemoteWrite)
		if refusal != nil {
			return refusal
		}
		now, later := g.mem.portion(p)
		err, counted := g.mem.write(now, g.offset), changes*now.Parts()/p.Parts()
		g.mem.noteWrites(counted)
		if err == nil {
			g.mem.traffic.BytesWritten += uint64(now.Len())
		}
		if refusal := g.close(err); refusal != nil || later.Len() == 0 {
			return refusal
		}
		at, p, changes = at.after(now), later, changes-counted
	}
}

// Read fills p from the start of the range at. The key must cover the whole range. Set repeated if
// the peer has asked for these bytes before.
func (d *DMA) Read(at Remote, p verbs.Payloads, repeated bool) *verbs.Refusal {
	for {
		g, refusal := d.open(at, RemoteRead)
		if refusal != nil {
			return refusal
		}
		var err error
		now, later := g.mem.portion(p)
		switch {
		case now.Len() == 0:
		case repeated:
			err = g.mem.reread(now, g.offset)
		default:
			err = g.mem.read(now, g.offset)
		}
		if err == nil {
			g.mem.traffic.BytesRead += uint64(now.Len())
		}
		if refusal := g.close(err); refusal != nil || later.Len() == 0 {
			return refusal
		}
		at, p = at.after(now), later
	}
}

// Prefetch is a hint that a peer will soon use the range at.
func (d *DMA) Prefetch(at Remote) {
	if v := d.lock(at.Key); v != nil {
		if v.mem.buf != nil && v.covers(at) {
			prefetch.Block(v.mem.buf[v.offset+int(at.Addr-v.base):][:at.Length])
		}
		v.mem.unlock()
	}
}

// after returns the rest of r, behind p.
func (r Remote) after(p verbs.Payloads) Remote {
	return r.Slice(uint64(p.Len()), r.Length-uint64(p.Len()))
}

// Atomic applies change to the aligned word that at names, and returns the word's old value.
func (d *DMA) Atomic(at Remote, need Access, change verbs.Change) (old uint64, _ *verbs.Refusal) {
	g, refusal := d.open(at, need)
	if refusal != nil {
		return 0, refusal
	}
	old, err := g.mem.changeWord(g.offset, change)
	if err == nil {
		g.mem.noteWrites(1)
	}
	return old, g.close(err)
}

// Flush carries out a FLUSH of the range at or, if whole is set, of all that its key covers.
func (d *DMA) Flush(at Remote, need Access, whole bool) *verbs.Refusal {
	if whole {
		if v := d.lock(at.Key); v != nil {
			at.Addr, at.Length = v.base, uint64(v.length)
			v.mem.unlock()
		}
	}
	g, refusal := d.open(at, need)
	if refusal != nil {
		return refusal
	}
	var err error
	if need.has(FlushPersistent) {
		err = g.mem.callOut(func() error { return g.mem.persist(g.offset, g.length) })
	}
	return g.close(err)
}
