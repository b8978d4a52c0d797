package mr

import (
	"fmt"
	"math/bits"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

// A grant is a range of a region that a key gives access to.
type grant struct {
	mem            *memory
	offset, length int
}

// A view is the whole range that a key gives access to, with its base address and its rights.
type view struct {
	grant
	base   uint64
	access Access
}

// open checks a peer's access to at. Unless it is refused, the memory stays
// locked until close.
func (d *DMA) open(at Remote, need Access) (grant, *verbs.Refusal) {
	v := d.lock(at.Key)
	if v == nil {
		return grant{}, d.unknown(at.Key)
	}
	if v.access.has(need) && v.covers(at) {
		return grant{v.mem, v.offset + int(at.Addr-v.base), int(at.Length)}, nil
	}
	v.mem.unlock()
	return grant{}, v.explain(at, need)
}

func (v *view) covers(at Remote) bool {
	return at.Addr >= v.base && within(at.Addr-v.base, at.Length, v.length)
}

// explain says why v does not allow an access.
func (v *view) explain(at Remote, need Access) *verbs.Refusal {
	if !v.access.has(need) {
		return verbs.Refuse(packet.DropRKeyRights, fmt.Sprintf("rkey %v lacks a right", at.Key), v.access, need)
	}
	const extent = "%d bytes at %#x"
	return verbs.Refuse(packet.DropRKeyRange, fmt.Sprintf("the request is out of range for rkey %v", at.Key),
		fmt.Sprintf("within "+extent, v.length, v.base), fmt.Sprintf(extent, at.Length, at.Addr))
}

// close unlocks g's region. If err, the result of accessing the memory, is set, it returns a
// refusal.
func (g grant) close(err error) *verbs.Refusal {
	g.mem.unlock()
	if refusal, ok := err.(*verbs.Refusal); ok || err == nil { //nolint:errorlint // as a store of the library's own returns it
		return refusal
	}
	return verbs.Refuse(packet.DropMemoryFailed, "the region's memory failed", "success", err)
}

// unknown returns the refusal for a key that stands for no region or window.
func (d *DMA) unknown(key packet.RKey) *verbs.Refusal {
	if d.pd.hasRevoked(key) {
		refusal := verbs.Refuse(packet.DropRKeyUnknown, "the rkey is revoked", "a live rkey", key)
		refusal.Foreseen = true
		return refusal
	}
	swapped := packet.RKeyFromUint32(bits.ReverseBytes32(key.Uint32()))
	if d.knows(swapped) {
		return verbs.Refuse(packet.DropRKeySwapped, "the rkey looks byte-swapped: the peer converted its byte order once too often or too seldom",
			swapped, fmt.Sprintf("%v, which looks byte-swapped", key))
	}
	return verbs.Refuse(packet.DropRKeyUnknown, "the rkey is unknown: it is revoked, mistyped, or for another protection domain or QP",
		"a live rkey", key)
}

// knows reports whether key stands for a region or a window. It does not wait for the region, which may be lent
// to the very store that is asking.
func (d *DMA) knows(key packet.RKey) bool {
	region, w := d.pd.find(key)
	if region != nil || w == nil {
		return region != nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.admits(key, d)
}

// lock locks the region that key gives access to, or returns nil if there is none. The view is
// valid until the next call.
func (d *DMA) lock(key packet.RKey) *view {
	if key == d.key && d.lockLatest() {
		return &d.view
	}
	d.key = key
	d.region, d.window = d.pd.find(key)
	if d.lockLatest() {
		return &d.view
	}
	return nil
}

// lockLatest locks the region that d.key gives access to, describes it in d.view, and reports
// whether there is such a region.
func (d *DMA) lockLatest() bool {
	v := &d.view
	if m := d.region; m != nil {
		m.lock()
		if m.gone {
			m.unlock()
			return false
		}
		v.mem, v.offset, v.length, v.base, v.access = m, 0, m.size, m.base, m.access
		return true
	}
	return d.window != nil && d.lockWindow(d.window)
}

func (d *DMA) lockWindow(w *Window) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.admits(d.key, d) {
		return false
	}
	w.span.mem.lock()
	d.view = view{grant{w.span.mem, w.span.offset, w.span.length}, w.base, w.access}
	return true
}
