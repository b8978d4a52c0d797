//go:build linux && (amd64 || arm64)

package conformance

import (
	"math/rand/v2"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/loopback"
	"github.com/goroce/roce/cmd/internal/exec/uverbs"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/transport"
)

var deviceAddr = netip.MustParseAddr("10.0.0.1")

// openDevice opens an engine on an in-memory network, within a synctest bubble.
func openDevice(t *testing.T) uverbs.Config {
	n := simnet.New(simnet.Config{})
	t.Cleanup(n.Close)
	host, err := n.NewHost(deviceAddr)
	check(t, err)
	cfg := uverbs.Config{Name: "rxe0", Loop: loopback.New(), Calls: new(faults.Calls)}
	env := engine.Env{Network: cfg.Loop.Wrap(host), Seed: new([32]byte)}
	cfg.Transport, cfg.Engine, err = transport.OpenOn(env, transport.Config{Addr: deviceAddr.String()})
	check(t, err)
	cfg.Loop.Start(cfg.Engine.NewIngress(nil).Deliver)
	t.Cleanup(func() { _ = cfg.Transport.Close() })
	return cfg
}

// A program stands in for a process, as a [child.Caller]. Its address space is a run of bytes from 0,
// with responses at the start. It fails the test if the device strays from what it has registered.
type program struct {
	t          *testing.T
	bytes      []byte
	files      []child.File // by descriptor
	registered atomic.Int64
}

const addressSpace, responseRoom = 1 << 18, 1024

func newProgram(t *testing.T) *program { return &program{t: t, bytes: make([]byte, addressSpace)} }

func fits(at abi.Address, n, room uint64) bool { return uint64(at) <= room && n <= room-uint64(at) }

func (p *program) Read(into []byte, from abi.Address) error {
	if !fits(from, uint64(len(into)), responseRoom) {
		return syscall.EFAULT
	}
	copy(into, p.bytes[from:])
	return nil
}

func (p *program) Write(data []byte, to abi.Address) error {
	if len(data) == 0 {
		return nil
	}
	if !fits(to, uint64(len(data)), responseRoom) {
		return syscall.EFAULT
	}
	copy(p.bytes[to:], data)
	return nil
}

func (p *program) MemoryOnDemand(start abi.Address, length uint64) (child.Memory, error) {
	return p.Memory(start, length, false)
}

func (p *program) Memory(start abi.Address, length uint64, writable bool) (child.Memory, error) {
	if !fits(start, length, addressSpace) {
		return nil, syscall.EFAULT
	}
	p.registered.Add(1)
	return &registration{program: p, start: start, length: length, writable: writable}, nil
}

func (p *program) Give(_ *os.File, f child.File) (int, error) {
	p.files = append(p.files, f)
	return len(p.files) - 1, nil
}

func (p *program) File(fd int) child.File {
	if fd < 0 || fd >= len(p.files) {
		return nil
	}
	return p.files[fd]
}

func (*program) Process() child.Process   { return child.Process{PID: 1} }
func (p *program) Thread() child.Thread   { return p }
func (*program) Progress() child.Progress { return child.Progress{Ended: true} }

func (*program) Wait(<-chan struct{}) error { return syscall.EAGAIN }

// exit closes all files, after which the device must hold nothing of the program.
func (p *program) exit() {
	for _, f := range p.files {
		f.Release()
	}
	if n := p.registered.Load(); n != 0 {
		p.t.Errorf("%d registrations outlive the program", n)
	}
}

// A registration only checks accesses. Its memory reads as whatever the buffer held.
type registration struct {
	program  *program
	start    abi.Address
	length   uint64
	writable bool
	closed   atomic.Bool
}

func (r *registration) access(at abi.Address, n int, allowed bool) error {
	if !allowed || r.closed.Load() || !fits(at-r.start, uint64(n), r.length) {
		r.program.t.Errorf("an access to %d bytes at %#x, through %+v", n, at, r)
	}
	return nil
}

func (r *registration) Read(p []byte, from abi.Address) error { return r.access(from, len(p), true) }
func (r *registration) Write(p []byte, to abi.Address) error  { return r.access(to, len(p), r.writable) }
func (*registration) Check(abi.Address, int) error            { return nil }
func (r *registration) Close()                                { r.closed.Store(true); r.program.registered.Add(-1) }

// A tape is a fuzzer's input, read as a series of choices. An empty one gives zeros.
type tape []byte

func (t *tape) next() (b byte) {
	if len(*t) > 0 {
		b, *t = (*t)[0], (*t)[1:]
	}
	return b
}

func pick[T any](t *tape, choices ...T) T { return choices[int(t.next())%len(choices)] }

// spoil returns a copy of something correct, mostly unchanged, or with other bytes or cut short.
func (t *tape) spoil(correct []byte) []byte {
	b := append([]byte(nil), correct...)
	for len(b) > 0 && t.next() >= 160 {
		at := (int(t.next())<<8 | int(t.next())) % len(b)
		switch how := t.next(); {
		case how < 8:
			b = b[:at]
		case how < 64:
			copy(b[at&^3:], "\xff\xff\xff\xff")
		case how < 128:
			b[at&^3] += how%5 - 2
		default:
			b[at] = t.next()
		}
	}
	return b
}

func addRandomTapes(f *testing.F) {
	source := rand.NewChaCha8([32]byte{})
	for range 100 {
		input := make([]byte, 600)
		_, _ = source.Read(input)
		f.Add(input)
	}
}
