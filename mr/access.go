package mr

import (
	"fmt"

	"github.com/goroce/roce/internal/enum"
)

// Access is a set of rights, with libibverbs' numbers. Reading locally is
// always allowed.
type Access uint32

// These are the rights, which may be combined.
const (
	LocalWrite      Access = 1 << 0 // receives and READ results may land here
	RemoteWrite     Access = 1 << 1 // on a region, needs LocalWrite
	RemoteRead      Access = 1 << 2
	RemoteAtomic    Access = 1 << 3 // on a region, needs LocalWrite
	WindowBind      Access = 1 << 4 // windows may be bound to the region
	ZeroBased       Access = 1 << 5 // remote addresses are offsets
	FlushGlobal     Access = 1 << 8
	FlushPersistent Access = 1 << 9 // on a region, needs [Config.Persist]
)

const (
	remoteRights = RemoteWrite | RemoteRead | RemoteAtomic | FlushGlobal | FlushPersistent
	allRights    = remoteRights | LocalWrite | WindowBind | ZeroBased
)

var accessNames = []string{
	"LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND", "ZERO_BASED",
	8: "FLUSH_GLOBAL", "FLUSH_PERSISTENT",
}

// String lists the rights by their libibverbs names.
func (a Access) String() string { return enum.Flags(a, accessNames) }

func (a Access) has(rights Access) bool { return a&rights == rights }

// checkBacked returns an error if m cannot support the remote rights in a. The region's own rights
// are own, and base is the address that peers would use for the byte at offset.
func (a Access) checkBacked(m *memory, own Access, base uint64, offset int) error {
	switch {
	case a&^allRights != 0:
		return fmt.Errorf("unknown rights %v", a&^allRights)
	case a&(RemoteWrite|RemoteAtomic) != 0 && !own.has(LocalWrite):
		return fmt.Errorf("%v needs LOCAL_WRITE on the region", a&(RemoteWrite|RemoteAtomic))
	case a.has(FlushPersistent) && m.persist == nil:
		return fmt.Errorf("%v needs a Persist hook on the region", FlushPersistent)
	case a.has(RemoteAtomic) && m.store != nil:
		if _, ok := m.store.(AtomicStore); !ok {
			return fmt.Errorf("%v needs a region over a slice or an AtomicStore", RemoteAtomic)
		}
	case a.has(RemoteAtomic) && base%wordSize != uint64(misalignment(m.buf)+offset)%wordSize:
		return fmt.Errorf("%v needs the base %#x to be aligned like the memory, modulo 8", RemoteAtomic, base)
	}
	return nil
}
