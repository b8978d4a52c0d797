package mr

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/packet"
)

var errDeregistered = fmt.Errorf("region is deregistered: %w", net.ErrClosed)

// A Config says how memory is registered.
type Config struct {
	_ struct{} // keyed literals only

	// Access is what peers and receives may do. Zero allows only local reading.
	Access Access

	// Base is the address that peers use for the first byte; nil chooses a random one. With
	// RemoteAtomic it must equal the slice's own address modulo 8.
	Base *uint64

	// Key is the rkey, which must be unique in the domain; zero chooses a random one.
	Key packet.RKey

	// Shared marks memory that the application and its peers touch at the same
	// time. The engine then moves aligned 8-byte words atomically, in ascending
	// order, as the region's accessors do. The slice must start on an 8-byte
	// boundary and hold whole words.
	Shared bool

	// Batch is for a [Store] whose calls are expensive. Each call then moves up to 60 KiB, instead of
	// one packet: of one message, or of READs that continue one another, as the pieces of a long one do.
	// Data is still stored before it is acknowledged, but may be read a moment before it is sent.
	Batch bool

	// Persist makes a range durable, for a FLUSH that asks for persistence. The engine does not
	// touch the region while Persist runs. The restrictions on a [Store]'s methods apply to it. An
	// error fails the FLUSH.
	Persist func(offset, length int) error
}

// A Store stands in for a region's slice, so that the memory need not exist until it is used, as
// with buffers from a pool. The engine makes one call at a time for each region, within the
// region's bounds. An error or a panic fails the operation. Store will gain no methods.
//
// A call should be brief, and must not keep the slice that it is given. It may post requests, and
// call getters such as a queue pair's Stats and Err. It must not do anything that waits for the
// engine or the region: it must not call the other methods of the region or its windows, call a
// queue pair's Do, Modify, Fail or Destroy, or post an Inline request from the region.
type Store interface {
	io.ReaderAt
	io.WriterAt
}

// An AtomicStore is a [Store] that also takes atomic operations.
type AtomicStore interface {
	Store

	// UpdateWord replaces the 8 bytes at offset, as a number in host byte order, with update(old),
	// and returns old. The offset plus the region's base is a multiple of 8. If other code uses the
	// same memory, the store itself must make the update atomic with respect to that code.
	UpdateWord(offset int64, update func(old uint64) uint64) (old uint64, err error)
}

// A Region is memory that has been registered, so that peers and work requests can use it.
type Region struct {
	mem *memory
	buf []byte // the owner's view, which outlives the registration
}

// Register lets the domain's queue pairs use buf, as cfg allows, until
// [Region.Deregister]. One slice may be registered many times. It may be a mapped
// file: an operation that meets a memory fault fails, and the process lives on.
func (pd *PD) Register(buf []byte, cfg Config) (*Region, error) {
	if cfg.Shared && (misalignment(buf) != 0 || len(buf)%wordSize != 0) {
		return nil, errors.New("mr: register: a shared region must be made of whole, aligned 8-byte words")
	}
	return pd.register(&memory{buf: buf, size: len(buf)}, cfg)
}

// RegisterStore is [PD.Register] for the first size bytes of store. Such a
// region cannot be Shared, and takes atomic operations only from an [AtomicStore].
func (pd *PD) RegisterStore(store Store, size int, cfg Config) (*Region, error) {
	if store == nil || size < 0 || cfg.Shared {
		return nil, errors.New("mr: register: a store must exist, have a size of 0 or more, and not be Shared")
	}
	_, ours := store.(verbs.RunWriter)
	return pd.register(&memory{store: store, size: size, batch: cfg.Batch, slow: !ours}, cfg)
}

func (pd *PD) register(m *memory, cfg Config) (*Region, error) {
	m.pd, m.key, m.access, m.shared, m.persist = pd, cfg.Key, cfg.Access, cfg.Shared, cfg.Persist
	r := &Region{mem: m, buf: m.buf}
	switch {
	case cfg.Base != nil:
		m.base = *cfg.Base
	case !cfg.Access.has(ZeroBased):
		// The base looks like a user-space address of 47 bits, so that any peer's format can carry
		// it.
		m.base = 1<<46 | pd.eng.Random()>>19&^0xFFF | uint64(misalignment(m.buf))
	}
	err := m.checkAccess(cfg.Access)
	if err == nil && uint64(m.size) > math.MaxUint64-m.base {
		err = fmt.Errorf("%d bytes at base %#x wrap the address space", m.size, m.base)
	}
	if err == nil {
		m.excludeWaiters()
		if err = pd.addRegion(m); err != nil {
			m.admitWaiters()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("mr: register: %w", err)
	}
	return r, nil
}

// Len returns the size of the region in bytes.
func (r *Region) Len() int { return r.mem.size }

// Remote returns the descriptor with which a peer addresses the whole region.
func (r *Region) Remote() Remote {
	return Remote{Addr: r.mem.base, Key: r.mem.key, Length: uint64(r.mem.size)}
}

// Span names part of the region for a work request. The bounds are checked when the span is used.
// If they are wrong, the request fails with a local protection error.
func (r *Region) Span(offset, length int) Span {
	return Span{mem: r.mem, offset: offset, length: length}
}

// Access returns the region's rights.
func (r *Region) Access() Access {
	r.mem.mu.Lock()
	defer r.mem.mu.Unlock()
	return r.mem.access
}

// Traffic is what peers' READs and WRITEs have moved. Bytes that are moved again after a loss count again.
type Traffic struct {
	_ struct{} // keyed literals only

	BytesRead, BytesWritten uint64
}

// Traffic returns the region's counters, which include its windows' and outlive its registration.
func (r *Region) Traffic() Traffic {
	r.mem.mu.Lock()
	defer r.mem.mu.Unlock()
	return r.mem.traffic
}

// SetAccess replaces the region's rights. It is a barrier: once it returns, a
// right that was taken away is never used again, even by a transfer under way.
// It fails with [ErrBusy] while a window is bound to the region.
func (r *Region) SetAccess(access Access) error {
	m := r.mem
	m.lock()
	defer m.unlock()
	err := errors.Join(m.checkUnbound(), m.checkAccess(access))
	if m.gone {
		err = errDeregistered
	}
	if err != nil {
		return fmt.Errorf("mr: set access: %w", err)
	}
	m.access = access
	return nil
}

// Deregister revokes the region. It is a barrier: once it returns, the engine
// never touches the memory again, even for a transfer under way. It fails with
// [ErrBusy] while a window is bound to the region. A second call does nothing.
func (r *Region) Deregister() error {
	m := r.mem
	m.lock()
	defer m.unlock()
	if err := m.checkUnbound(); err != nil {
		return fmt.Errorf("mr: deregister: %w", err)
	}
	if !m.gone {
		m.admitWaiters()
		m.gone, m.buf, m.store, m.persist = true, nil, nil, nil
		m.wakeWaiters()
		m.pd.forget(m.key)
	}
	return nil
}

// Do calls f with the region's slice, and keeps the engine from touching the region meanwhile. It
// is the race-free way to see what a plain WRITE placed, or to change what peers may READ. Traffic
// on the region waits, so f should be brief. The restrictions on a [Store]'s methods apply to f.
// The slice is nil if the region is backed by a Store.
func (r *Region) Do(f func(buf []byte)) {
	r.mem.pd.eng.Sched.ExcludeWaiters()
	defer r.mem.pd.eng.Sched.AdmitWaiters()
	r.mem.lock()
	defer r.mem.unlock()
	r.mem.lend()
	defer r.mem.reclaim()
	f(r.buf)
}

// ReadAt implements [io.ReaderAt] without racing the engine.
func (r *Region) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset < 0 {
		return 0, fmt.Errorf("mr: read at negative offset %d", offset)
	}
	if left := int64(r.Len()) - offset; left < int64(len(p)) {
		p, err = p[:max(left, 0)], io.EOF
	}
	if len(p) == 0 {
		return 0, err
	}
	if failed := r.access(p, int(offset), false); failed != nil {
		return 0, failed
	}
	return len(p), err
}

// WriteAt implements [io.WriterAt] without racing the engine. It writes nothing
// unless all of p fits.
func (r *Region) WriteAt(p []byte, offset int64) (int, error) {
	if offset < 0 || !within(uint64(offset), uint64(len(p)), r.Len()) {
		return 0, fmt.Errorf("mr: %d bytes at offset %d do not fit a region of %d", len(p), offset, r.Len())
	}
	if err := r.access(p, int(offset), true); err != nil {
		return 0, err
	}
	return len(p), nil
}

// access copies between p and the region. It uses the owner's slice if there is one, since that stays
// usable after deregistration. Shared memory needs no lock.
func (r *Region) access(bytes []byte, offset int, writing bool) error {
	m, p := r.mem, verbs.Payload(bytes)
	if !m.shared {
		m.lock()
		defer m.unlock()
	}
	switch onSlice := r.buf != nil || m.shared; {
	case onSlice && writing:
		return writeSlice(r.buf, offset, p, m.shared)
	case onSlice:
		return readSlice(p, r.buf, offset, m.shared)
	case m.gone:
		return errDeregistered
	case writing:
		return m.write(p, offset)
	}
	return m.read(p, offset)
}

// WaitWrite waits until peers have changed the region more than seen times, and returns the number
// of changes. Pass 0 at first, and then the previous result. Each packet of a WRITE counts, as does
// each atomic operation. The changes that were counted are visible to the caller. The wait fails
// when ctx ends, the region is deregistered, or the device closes.
func (r *Region) WaitWrite(ctx context.Context, seen uint64) (uint64, error) {
	for {
		count, changed, err := r.mem.watch(seen)
		if changed == nil {
			return count, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			err = ctx.Err()
		case <-r.mem.pd.eng.Done():
			err = engine.ErrClosed
		}
		r.mem.unwatch(changed)
		if err != nil {
			return count, err
		}
	}
}
