package mr

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

// ErrBusy is the error for destroying an object that is still in use. The object keeps working.
var ErrBusy = errors.New("still in use")

var errDestroyed = fmt.Errorf("protection domain is destroyed: %w", net.ErrClosed)

// A PD is a protection domain: a group of regions, windows and queue pairs. A key works only
// through the queue pairs of the domain that it was made in, so separate domains keep peers out of
// each other's memory.
type PD struct {
	eng *engine.Engine

	mu        sync.RWMutex // never held while taking a window's or region's lock
	destroyed bool
	queues    int // queue pairs and shared receive queues
	regions   map[packet.RKey]*memory
	windows   map[keyIndex]*Window
	revoked   []packet.RKey // the latest of Region.Revoke
}

const maxRevoked = 4096

// A keyIndex is a key without its tag, which is the low 8 bits. A window owns all 256 keys of one
// index.
type keyIndex uint32

func indexOf(key packet.RKey) keyIndex { return keyIndex(key.Uint32() >> 8) }

func (i keyIndex) key(tag uint8) packet.RKey {
	return packet.RKeyFromUint32(uint32(i)<<8 | uint32(tag))
}

// NewPD returns an empty domain. It is for package transport; programs call Device.NewPD.
func NewPD(eng *engine.Engine) *PD {
	return &PD{eng: eng, regions: make(map[packet.RKey]*memory), windows: make(map[keyIndex]*Window)}
}

// Destroy ends the domain. It fails with [ErrBusy] while the domain has regions, windows, queue
// pairs or shared receive queues.
func (pd *PD) Destroy() error {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if len(pd.regions)+len(pd.windows)+pd.queues > 0 {
		return fmt.Errorf("mr: destroy PD: %w by %d regions, %d windows and %d queues",
			ErrBusy, len(pd.regions), len(pd.windows), pd.queues)
	}
	pd.destroyed = true
	return nil
}

// addRegion lists m under m.key. If the key is zero, it first chooses a random one.
func (pd *PD) addRegion(m *memory) error {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if pd.destroyed {
		return errDestroyed
	}
	if m.key == (packet.RKey{}) {
		m.key = pd.freshKey()
	} else if pd.taken(m.key) {
		return fmt.Errorf("rkey %v is taken", m.key)
	}
	if err := pd.eng.AddRegion(); err != nil {
		return err
	}
	pd.regions[m.key] = m
	return nil
}

func (pd *PD) addWindow(w *Window) error {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if pd.destroyed {
		return errDestroyed
	}
	if err := pd.eng.AddRegion(); err != nil {
		return err
	}
	for w.key = pd.freshKey(); pd.hasRegionIn(indexOf(w.key)); {
		w.key = pd.freshKey()
	}
	w.index = indexOf(w.key)
	pd.windows[w.index] = w
	return nil
}

func (pd *PD) taken(key packet.RKey) bool {
	return pd.regions[key] != nil || pd.windows[indexOf(key)] != nil
}

func (pd *PD) hasRegionIn(index keyIndex) bool {
	for tag := range 256 {
		if pd.regions[index.key(uint8(tag))] != nil {
			return true
		}
	}
	return false
}

func (pd *PD) freshKey() packet.RKey {
	for {
		if key := packet.RKeyFromUint32(uint32(pd.eng.Random())); indexOf(key) != 0 && !pd.taken(key) {
			return key
		}
	}
}

// forget frees a region's key, or all of a window's.
func (pd *PD) forget(key packet.RKey) {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	delete(pd.regions, key)
	delete(pd.windows, indexOf(key))
	pd.eng.RemoveRegion()
}

// Revoke is [Region.Deregister] for memory that peers are expected to be still using. Their requests are refused
// alike, but neither counted as drops nor logged as warnings. That holds for a domain's latest 4,096 revocations.
func (r *Region) Revoke() error {
	pd := r.mem.pd
	pd.mu.Lock()
	pd.revoked = append(pd.revoked[max(0, len(pd.revoked)+1-maxRevoked):], r.mem.key)
	pd.mu.Unlock()
	return r.Deregister()
}

func (pd *PD) hasRevoked(key packet.RKey) bool {
	pd.mu.RLock()
	defer pd.mu.RUnlock()
	return slices.Contains(pd.revoked, key)
}

// find returns the region or window that key may stand for. The caller must check, under the lock
// of that region or window, whether the key is valid now.
func (pd *PD) find(key packet.RKey) (*memory, *Window) {
	pd.mu.RLock()
	defer pd.mu.RUnlock()
	return pd.regions[key], pd.windows[indexOf(key)]
}
