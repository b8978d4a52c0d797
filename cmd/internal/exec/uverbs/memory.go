//go:build linux && (amd64 || arm64)

package uverbs

import (
	"errors"
	"iter"
	"sync"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/checker"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// This file has protection domains and the objects in them other than queues: regions, windows and address
// handles.

// A domain is a protection domain.
type domain struct {
	*context
	handle  abi.Handle
	regions map[uint32]*region // by their keys, for the checker
	pd      *mr.PD
	keys    *mr.DMA // finds regions and windows by their keys
	users   int
}

func (c *context) allocPD(child.Caller, *abi.None) (out abi.Object, err error) {
	if err := c.pds.take(1); err != nil {
		return out, err
	}
	d := &domain{context: c, regions: make(map[uint32]*region), pd: c.Transport.NewPD()}
	d.keys, _ = mr.NewDMA(c.Engine, d.pd) // cannot fail for a new domain of this engine
	d.handle = c.add(d)
	return abi.Object{Handle: d.handle}, nil
}

func (d *domain) destroy() error {
	if d.users > 0 {
		return child.Refuse(syscall.EBUSY, "the protection domain still has %d objects", d.users)
	}
	d.keys.Close()
	d.pds.giveBack(1)
	return d.pd.Destroy()
}

// eachSGE yields the first n SGEs in sges.
func eachSGE(sges []byte, n uint32) iter.Seq[abi.SGE] {
	return func(yield func(abi.SGE) bool) {
		for i := range int(n) {
			if sge, _ := abi.Read[abi.SGE](sges[i*abi.Len[abi.SGE]():]); !yield(sge) {
				return
			}
		}
	}
}

// spans appends to list the memory that those name.
func (d *domain) spans(list []mr.Span, sges []byte, n uint32) []mr.Span {
	for sge := range eachSGE(sges, n) {
		if sge.Length > 0 {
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
	access mr.Access
	*mr.Region

	// These are for the checker.
	registrar    child.Process // whose memory it is
	pinned       int64         // the bytes that a NIC would pin
	deregistered bool
}

func (r *region) key() uint32 { return r.Remote().Key.Uint32() }

func (r *region) place(verb string) checker.Place {
	return checker.Place{Process: r.registrar, Verb: verb, Device: r.domain.Name}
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
	if c.Checker != nil {
		r.registrar = caller.Process()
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
	r.access = access
	r.domain.users++
	c.counters.regions.Add(1)
	if c.Checker != nil {
		if page := uint64(syscall.Getpagesize()); in.Access&onDemand == 0 {
			r.pinned = int64((uint64(in.Start)%page + in.Length + page - 1) / page * page)
		}
		r.domain.regions[r.key()] = r
		c.Checker.Registered(r.place("ibv_reg_mr"), r.pinned)
	}
	return abi.MR{Handle: c.add(r), LKey: r.key(), RKey: r.key()}, nil
}

func (c *context) deregMR(caller child.Caller, in *abi.Object) (abi.None, error) {
	if r, is := c.objects[in.Handle].(*region); is && c.Checker != nil {
		for _, o := range c.objects {
			c.checkReceives(o, "ibv_dereg_mr", r)
		}
	}
	return discard[*region](c, caller, in)
}

var errHasWindows = child.Invalid("windows are still bound to the region") // rxe too returns EINVAL

func (r *region) destroy() error {
	key := r.key()
	if err := r.Deregister(); errors.Is(err, mr.ErrBusy) {
		return errHasWindows
	}
	r.memory.Close()
	r.domain.users--
	if check := r.domain.Checker; check != nil {
		r.deregistered = true
		delete(r.domain.regions, key)
		check.Registered(r.place("ibv_dereg_mr"), -r.pinned)
	}
	return nil
}

// A regionStore is a region as the engine sees it. It implements [mr.AtomicStore].
type regionStore region

func (r *regionStore) ReadAt(p []byte, offset int64) (int, error) {
	return r.outcome(len(p), r.memory.Read(p, r.start+abi.Address(offset)))
}

func (r *regionStore) WriteAt(p []byte, offset int64) (int, error) {
	to := r.start + abi.Address(offset)
	if check := r.domain.Checker; check != nil {
		return r.outcome(len(p), check.Write(r.registrar.PID, to, len(p), func() error { return r.memory.Write(p, to) }))
	}
	return r.outcome(len(p), r.memory.Write(p, to))
}

func (r *regionStore) outcome(n int, err error) (int, error) {
	if err == nil {
		return n, nil
	}
	if check := r.domain.Checker; check != nil {
		check.AccessFailed((*region)(r).place("a request of the peer"), err)
	}
	return 0, err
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
	if ah.route, err = c.Engine.Route(c.Transport.Addr().Addr(), peer); err != nil {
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
