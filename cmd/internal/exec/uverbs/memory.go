//go:build linux && (amd64 || arm64)

package uverbs

import (
	"sync"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file has protection domains and the objects in them other than queues: regions, windows and address
// handles.

// A domain is a protection domain.
type domain struct {
	*Device
	pd    *mr.PD
	keys  *mr.DMA // finds regions and windows by their keys
	users int
}

func (c *context) allocPD(child.Caller, *abi.None) (out abi.Object, err error) {
	if err := c.pds.take(1); err != nil {
		return out, err
	}
	d := &domain{Device: c.Device, pd: c.dev.NewPD()}
	d.keys, _ = mr.NewDMA(c.eng, d.pd) // cannot fail for a new domain of this engine
	return abi.Object{Handle: c.add(d)}, nil
}

func (d *domain) destroy() error {
	if d.users > 0 {
		return child.Refuse(syscall.EBUSY, "the protection domain still has %d objects", d.users)
	}
	d.keys.Close()
	d.pds.giveBack(1)
	return d.pd.Destroy()
}

// spans appends to list the memory that the first n SGEs in sges name.
func (d *domain) spans(list []mr.Span, sges []byte, n uint32) []mr.Span {
	for i := range int(n) {
		if sge, _ := abi.Read[abi.SGE](sges[i*abi.Len[abi.SGE]():]); sge.Length > 0 {
			list = append(list, d.keys.Span(packet.RKeyFromUint32(sge.LKey), sge.Addr, int(sge.Length)))
		}
	}
	return list
}

// A region is a registered part of a process's memory. The engine accesses it through a regionStore.
type region struct {
	domain *domain
	memory child.Memory
	start  abi.Address
	*mr.Region
}

// Access flags that the engine does not have.
const (
	onDemand = 1 << 6
	hints    = 1<<7 | 0x3ff<<20 // huge pages, and what a device may ignore, such as relaxed ordering
)

func (c *context) regMR(caller child.Caller, in *abi.RegMR) (out abi.MR, err error) {
	r := &region{start: in.Start}
	if r.domain, err = find[*domain](c, in.PD); err != nil {
		return out, err
	}
	access := mr.Access(in.Access &^ (hints | onDemand))
	switch {
	case (uint64(in.Start)^in.IOVA)%uint64(syscall.Getpagesize()) != 0:
		return out, child.Invalid("the iova %#x must have the same offset in its page as the address %#x", in.IOVA, in.Start)
	case access&mr.FlushPersistent != 0:
		return out, child.Invalid("%v needs persistent memory", mr.FlushPersistent)
	case access&mr.ZeroBased != 0:
		in.IOVA = 0
	}
	if in.Access&onDemand != 0 {
		r.memory, err = caller.MemoryOnDemand(in.Start, in.Length)
	} else {
		r.memory, err = caller.Memory(in.Start, in.Length, access&(mr.LocalWrite|mr.RemoteWrite|mr.RemoteAtomic|mr.WindowBind) != 0)
	}
	if err != nil {
		return out, err
	}
	if r.Region, err = r.domain.pd.RegisterStore((*regionStore)(r), int(in.Length), mr.Config{Access: access, Base: &in.IOVA, Batch: true}); err != nil {
		r.memory.Close()
		return out, err
	}
	r.domain.users++
	key := r.Remote().Key.Uint32()
	return abi.MR{Handle: c.add(r), LKey: key, RKey: key}, nil
}

func (r *region) destroy() error {
	if err := r.Deregister(); err != nil {
		return child.Invalid("%v", err) // rxe also returns EINVAL for a region with windows bound to it
	}
	r.memory.Close()
	r.domain.users--
	return nil
}

// A regionStore is a region as the engine sees it. It implements [mr.AtomicStore].
type regionStore region

func (r *regionStore) ReadAt(p []byte, offset int64) (int, error) {
	if err := r.memory.Read(p, r.start+abi.Address(offset)); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (r *regionStore) WriteAt(p []byte, offset int64) (int, error) {
	if err := r.memory.Write(p, r.start+abi.Address(offset)); err != nil {
		return 0, err
	}
	return len(p), nil
}

// atomics serialises the atomic operations on all regions, since regions can overlap and processes can share
// memory.
var atomics sync.Mutex

func (r *regionStore) UpdateWord(offset int64, update func(uint64) uint64) (old uint64, err error) {
	atomics.Lock()
	defer atomics.Unlock()
	if _, err := r.ReadAt(abi.Bytes(&old), offset); err != nil {
		return 0, err
	}
	if word := update(old); word != old {
		_, err = r.WriteAt(abi.Bytes(&word), offset)
	}
	return old, err
}

type window struct {
	domain *domain
	*mr.Window
}

func (c *context) allocMW(_ child.Caller, in *abi.AllocMW) (out abi.MW, err error) {
	w := new(window)
	if w.domain, err = find[*domain](c, in.PD); err != nil {
		return out, err
	}
	if w.Window, err = w.domain.pd.NewWindow(mr.WindowType(in.Type)); err != nil {
		return out, err
	}
	w.domain.users++
	return abi.MW{Handle: c.add(w), RKey: w.domain.keys.WindowKey(w.Window).Uint32()}, nil
}

func (w *window) destroy() error {
	w.domain.users--
	return w.Destroy()
}

type addressHandle struct {
	domain *domain
	route  engine.Route
}

func (c *context) createAH(_ child.Caller, in *abi.CreateAH) (out abi.AH, err error) {
	ah := new(addressHandle)
	if ah.domain, err = find[*domain](c, in.PD); err != nil {
		return out, err
	}
	peer, err := peerOf(in.Vector)
	if err != nil {
		return out, err
	}
	if ah.route, err = c.eng.Route(c.dev.Addr().Addr(), peer); err != nil {
		return out, err
	}
	if err := c.ahs.take(1); err != nil {
		return out, err
	}
	ah.route.TrafficClass, ah.route.HopLimit = in.Vector.TrafficClass, in.Vector.HopLimit
	ah.domain.users++
	handle := c.add(ah)
	return abi.AH{Handle: handle, Number: handle}, nil
}

func (ah *addressHandle) destroy() error {
	ah.domain.users--
	ah.domain.ahs.giveBack(1)
	return nil
}
