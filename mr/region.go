package mr

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/packet"
)

var errDeregistered = fmt.Errorf("region is deregistered: %w", net.ErrClosed)

// A Config says how memory is registered.
type Config struct {
	_ struct{} // keyed literals only

	// Access is what peers and receives may do. Zero allows only local reading.
	Access Access

	// Base is the address that peers use for the first byte; nil draws a random
	// one. With RemoteAtomic it must equal the slice's own address modulo 8.
	Base *uint64

	// Key is the rkey, unique in the domain; zero draws a random one.
	Key packet.RKey

	// Shared marks memory that the application and its peers touch at the same
	// time. The engine then moves aligned 8-byte words atomically, in ascending
	// order, as the region's accessors do. The slice must start on an 8-byte
	// boundary and hold whole words.
	Shared bool

	// Batch is for a [Store] whose calls are dear. Each then moves up to 60 KiB of one
	// message, instead of one packet. Data is still stored before it is acknowledged, but
	// may be read a moment before it is sent.
	Batch bool

	// Persist makes a range durable, for a FLUSH that asks for persistence. It
	// runs while the engine is held off the region, and has the limits of a
	// [Store]'s methods. An error fails the FLUSH.
	Persist func(offset, length int) error
}

// A Store is memory that need not exist until it is used, such as buffers from
// a pool. The engine makes one call at a time for each region, within its
// bounds. A call should be brief, and must keep no hold of its argument. It may post,
// and call getters such as a queue pair's Stats and Err. It must not call what waits
// for the engine or the region: the region's and its windows' other methods, a queue
// pair's Do, Modify, Fail and Destroy, or an Inline post from the region. An error or a
// panic fails the operation. Store will gain no methods.
type Store interface {
	io.ReaderAt
	io.WriterAt
}

// An AtomicStore is a [Store] that also takes atomic operations.
type AtomicStore interface {
	Store

	// UpdateWord replaces the 8 bytes at offset, as a number in host byte order, with
	// update(old), and returns old. The offset plus the region's base is a multiple of 8.
	// Only the store can make this atomic with its other users.
	UpdateWord(offset int64, update func(old uint64) uint64) (old uint64, err error)
}

// A Region is registered memory.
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
	m := &memory{store: store, size: size, batch: cfg.Batch}
	if holder, ok := store.(engine.AccountHolder); ok {
		m.account = holder.UnreadAccount()
		m.account.Open(pd.eng)
	}
	return pd.register(m, cfg)
}

func (pd *PD) register(m *memory, cfg Config) (*Region, error) {
	m.pd, m.key, m.access, m.shared, m.persist = pd, cfg.Key, cfg.Access, cfg.Shared, cfg.Persist
	r := &Region{mem: m, buf: m.buf}
	switch {
	case cfg.Base != nil:
		m.base = *cfg.Base
	case !cfg.Access.has(ZeroBased):
		// Like a user-space address: 47 bits, which any peer's record can carry.
		m.base = 1<<46 | pd.eng.Random()>>19&^0xFFF | uint64(misalignment(m.buf))
	}
	err := m.checkAccess(cfg.Access)
	if err == nil && uint64(m.size) > math.MaxUint64-m.base {
		err = fmt.Errorf("%d bytes at base %#x wrap the address space", m.size, m.base)
	}
	if err == nil {
		err = pd.addRegion(m)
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

// Span names part of the region for a work request. Its bounds are checked when
// it is used, where a fault is a local protection error.
func (r *Region) Span(offset, length int) Span {
	return Span{mem: r.mem, offset: offset, length: length}
}

// Access returns the region's rights.
func (r *Region) Access() Access {
	r.mem.mu.Lock()
	defer r.mem.mu.Unlock()
	return r.mem.access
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
		m.gone, m.buf, m.store, m.persist = true, nil, nil, nil
		m.wakeWaiters()
		m.pd.forget(m.key)
		if m.account != nil {
			m.account.Close()
		}
	}
	return nil
}

// Do calls f with the region's slice while the engine is held off it. That
// makes it the race-free way to see what a plain WRITE placed, or to change what
// peers may READ. Traffic on the region waits, so f should be brief. It has the
// limits of a [Store]'s methods. The slice is nil for a Store.
func (r *Region) Do(f func(buf []byte)) {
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
	if failed := r.read(p, int(offset)); failed != nil {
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
	if err := r.write(p, int(offset)); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (r *Region) read(p []byte, offset int) error {
	return r.access(
		func() error { return readSlice(p, r.buf, offset, r.mem.shared) },
		func() error { return r.mem.read(p, offset) })
}

func (r *Region) write(p []byte, offset int) error {
	return r.access(
		func() error { return writeSlice(r.buf, offset, p, r.mem.shared) },
		func() error { return r.mem.write(p, offset) })
}

// access calls onSlice if the region has its owner's slice, since that outlives the
// registration, and otherwise onMemory. Shared memory needs no lock.
func (r *Region) access(onSlice, onMemory func() error) error {
	m := r.mem
	if !m.shared {
		m.lock()
		defer m.unlock()
	}
	switch {
	case r.buf != nil || m.shared:
		return onSlice()
	case m.gone:
		return errDeregistered
	}
	return onMemory()
}

// WaitWrite waits until peers have changed the region more than seen times, and
// returns the count, which is the next call's seen. Start with 0. Each packet of
// a WRITE counts, as does each atomic operation. What was counted is visible to
// the caller. It ends with ctx, on Deregister, or when the device closes.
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
