package mr

import (
	"fmt"
	"math/bits"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

// A grant is a range of a region that a key opens.
type grant struct {
	mem            *memory
	offset, length int
}

// A view is all that a key opens, and how.
type view struct {
	grant
	base   uint64
	access Access
}

// open checks a peer's access to at. Unless it is refused, the memory stays
// locked until close.
func (d *DMA) open(at Remote, need Access) (grant, *engine.Refusal) {
	v, ok := d.lock(at.Key)
	if !ok {
		return grant{}, d.unknown(at.Key)
	}
	if v.access.has(need) && at.Addr >= v.base && within(at.Addr-v.base, at.Length, v.length) {
		return grant{v.mem, v.offset + int(at.Addr-v.base), int(at.Length)}, nil
	}
	v.mem.unlock()
	if !v.access.has(need) {
		return grant{}, engine.Refuse(packet.DropRKeyRights, fmt.Sprintf("rkey %v lacks a right", at.Key), v.access, need)
	}
	const extent = "%d bytes at %#x"
	return grant{}, engine.Refuse(packet.DropRKeyRange, fmt.Sprintf("the request is out of range for rkey %v", at.Key),
		fmt.Sprintf("within "+extent, v.length, v.base), fmt.Sprintf(extent, at.Length, at.Addr))
}

// close unlocks g, and turns an error of its memory into a refusal.
func (g grant) close(err error) *engine.Refusal {
	g.mem.unlock()
	if err != nil {
		return engine.Refuse(packet.DropMemoryFailed, "the region's memory failed", "success", err)
	}
	return nil
}

// unknown explains a key that opens nothing.
func (d *DMA) unknown(key packet.RKey) *engine.Refusal {
	swapped := packet.RKeyFromUint32(bits.ReverseBytes32(key.Uint32()))
	if v, ok := d.lock(swapped); ok {
		v.mem.unlock()
		return engine.Refuse(packet.DropRKeySwapped, "the rkey looks byte-swapped: the peer converted its byte order once too often or too seldom",
			swapped, fmt.Sprintf("%v, which looks byte-swapped", key))
	}
	return engine.Refuse(packet.DropRKeyUnknown, "the rkey is unknown: it is revoked, mistyped, or for another protection domain or QP",
		"a live rkey", key)
}

// lock locks what key opens, if anything.
func (d *DMA) lock(key packet.RKey) (view, bool) {
	if key == d.key {
		if v, ok := d.lockLatest(); ok {
			return v, true
		}
	}
	d.key = key
	d.region, d.window = d.pd.find(key)
	return d.lockLatest()
}

// lockLatest is lock for the key that was looked up last.
func (d *DMA) lockLatest() (view, bool) {
	if m := d.region; m != nil {
		m.lock()
		if !m.gone {
			return view{grant{m, 0, m.size}, m.base, m.access}, true
		}
		m.unlock()
	} else if w := d.window; w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.admits(d.key, d) {
			w.span.mem.lock()
			return view{grant{w.span.mem, w.span.offset, w.span.length}, w.base, w.access}, true
		}
	}
	return view{}, false
}
