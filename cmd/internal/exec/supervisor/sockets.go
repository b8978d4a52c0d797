//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
)

// This file gives programs sockets whose other ends are ours: for RDMA netlink, and to control the job.

// connect gives the caller one end of a pair of Unix sockets, and calls serve with the other on a new goroutine.
func (c *call) connect(kind int, f *file, give func(ours int, theirs *os.File) (int, error), serve func(io.ReadWriter)) (int, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	_ = unix.SetNonblock(ends[0], true) // cannot fail, and lets it wait in the runtime's poller
	ours, theirs := os.NewFile(uintptr(ends[0]), "socket"), os.NewFile(uintptr(ends[1]), "socket")
	defer theirs.Close()
	if err := c.files.add(f, theirs); err != nil {
		return 0, errors.Join(err, ours.Close())
	}
	go func(open *files) {
		defer open.remove(f)
		defer ours.Close()
		serve(ours)
	}(&c.files)
	return give(ends[0], theirs)
}

func (c *call) openControl() (int, error) {
	status := c.report("status")
	if ids := strings.Fields(status.text("Uid")); len(ids) < 2 || ids[1] != fmt.Sprint(os.Geteuid()) {
		return 0, unix.EACCES
	}
	host, pid := c.host(), int(status.number("Tgid", 10))
	give := func(_ int, theirs *os.File) (int, error) { return c.listener.add(c.id, theirs, -1, true) }
	return c.connect(unix.SOCK_STREAM, new(file), give, func(conn io.ReadWriter) { host.ServeControl(conn, pid) })
}

// A netlinkAddr is a sockaddr_nl.
type netlinkAddr struct {
	family, _    uint16
	port, groups uint32
}

// openNetlink answers a request for an RDMA netlink socket with a Unix one, which sends to its peer whatever
// address a call names. So sending and receiving need no trap, but only the calls of [call.onNetlink].
func (c *call) openNetlink(flags int) (int, error) {
	host, port := c.host(), new(atomic.Uint32)
	port.Store(c.thread)
	return c.connect(unix.SOCK_SEQPACKET, &file{netlinkPort: port}, func(ours int, theirs *os.File) (int, error) {
		// The libraries want a sender's address as long as netlink's, and with the kernel's port of 0.
		var err error
		for err = unix.EADDRINUSE; errors.Is(err, unix.EADDRINUSE); {
			err = unix.Bind(ours, &unix.SockaddrUnix{Name: string(abi.Bytes(&netlinkAddr{groups: rand.Uint32()})[2:])})
		}
		if err = errors.Join(err, unix.SetNonblock(int(theirs.Fd()), flags&unix.SOCK_NONBLOCK != 0)); err != nil {
			return 0, err
		}
		return c.addReserved(theirs, flags&unix.SOCK_CLOEXEC != 0)
	}, func(conn io.ReadWriter) { host.ServeNetlink(conn, port.Load) })
}

// onNetlink answers bind, getsockname and netlink's own options.
func (c *call) onNetlink() error {
	f := c.lookUp(c.fd())
	if f == nil || f.netlinkPort == nil {
		return errUnrelated
	}
	addr, at := netlinkAddr{family: unix.AF_NETLINK}, pointer(c.args[1])
	switch length := uint32(abi.Len[netlinkAddr]()); c.call {
	case unix.SYS_BIND:
		if err := c.Read(abi.Bytes(&addr), at); err != nil || uint32(c.args[2]) < length || addr.family != unix.AF_NETLINK {
			return child.Invalid("the address is not netlink's")
		}
		if addr.port != 0 {
			f.netlinkPort.Store(addr.port)
		}
	case unix.SYS_GETSOCKNAME:
		var room uint32
		if err := c.Read(abi.Bytes(&room), pointer(c.args[2])); err != nil {
			return err
		}
		addr.port = f.netlinkPort.Load()
		return errors.Join(c.Write(abi.Bytes(&addr)[:min(room, length)], at), c.Write(abi.Bytes(&length), pointer(c.args[2])))
	}
	return nil
}
