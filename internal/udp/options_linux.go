package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

func (e *endpoint) set(level, name, value int) error {
	return e.withFD(func(fd uintptr) error { return unix.SetsockoptInt(int(fd), level, name, value) })
}

func (e *endpoint) get(level, name int) (value int, err error) {
	err = e.withFD(func(fd uintptr) (err error) {
		value, err = unix.GetsockoptInt(int(fd), level, name)
		return err
	})
	return value, err
}

// configure sets what RoCE needs. A sandbox or an old kernel may refuse the
// other options, and traffic still flows without them.
func (e *endpoint) configure(askDestination bool) error {
	level, destination := unix.SOL_IP, unix.IP_PKTINFO
	if e.is4() {
		// Sets DF and, on an unconnected socket, the ID of 0 that we seal for. Unlike
		// IP_PMTUDISC_DO, it ignores the MTUs that the kernel has learned from ICMP.
		if err := e.set(level, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE); err != nil {
			return fmt.Errorf("forbid fragmentation: %w", err)
		}
		_ = e.set(level, unix.IP_RECVTOS, 1)
		_ = e.set(level, unix.IP_RECVTTL, 1)
		_ = e.set(level, unix.IP_MULTICAST_ALL, 0) // only this socket's groups
	} else {
		level, destination = unix.SOL_IPV6, unix.IPV6_RECVPKTINFO
		_ = e.set(level, unix.IPV6_DONTFRAG, 1)
		_ = e.set(level, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE)
		_ = e.set(level, unix.IPV6_RECVTCLASS, 1)
		_ = e.set(level, unix.IPV6_RECVHOPLIMIT, 1)
		_ = e.set(level, unix.IPV6_MULTICAST_ALL, 0)
		_ = e.set(unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1) // rxe sends checksum 0
	}
	if askDestination {
		if err := e.set(level, destination, 1); err != nil {
			return fmt.Errorf("ask for destination addresses: %w", err)
		}
	}
	return nil
}

// enableBatching turns on the batched path, with the offloads that the kernel has.
func (s *socket) enableBatching(opts link.Options) (err error) {
	if s.file, s.parking, err = detach(s.conn, s.raw); err != nil {
		return fmt.Errorf("set up polling: %w", err)
	}
	s.conn, s.raw = nil, s.parking.socket
	s.granted.Batched = true
	_ = s.raw.Control(func(fd uintptr) { s.fd = fd }) // nobody can have closed it yet
	s.askForErrors(opts.OnICMP)
	if !opts.NoGSO {
		_, err := s.get(unix.SOL_UDP, unix.UDP_SEGMENT)
		s.granted.GSO = err == nil
	}
	if !opts.NoGRO {
		s.granted.GRO = s.set(unix.SOL_UDP, unix.UDP_GRO, 1) == nil
	}
	return nil
}

// growBuffers goes beyond the system's limit if the process has the privilege.
// Otherwise the kernel clamps the size, and Info shows the shortfall.
func (e *endpoint) growBuffers(size int) {
	if e.set(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, size) != nil {
		_ = e.conn.SetReadBuffer(size)
	}
	if e.set(unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size) != nil {
		_ = e.conn.SetWriteBuffer(size)
	}
}

// bufferSizes undoes the doubling by which Linux allows for its bookkeeping.
func (e *endpoint) bufferSizes() (receive, send int, err error) {
	receive, receiveErr := e.get(unix.SOL_SOCKET, unix.SO_RCVBUF)
	send, sendErr := e.get(unix.SOL_SOCKET, unix.SO_SNDBUF)
	return receive / 2, send / 2, errors.Join(receiveErr, sendErr)
}

// overflows returns the socket's count of drops, or 0 where it cannot be had.
func (e *endpoint) overflows() uint64 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_ = e.raw.Control(func(fd uintptr) {
		_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	})
	return uint64(info[unix.SK_MEMINFO_DROPS])
}

// bindGroup opens a socket that others may share the group and port with. Package
// net would bind the wildcard instead, which collides with unicast sockets.
func bindGroup(group netip.AddrPort, ifindex int) (*net.UDPConn, error) {
	domain, port := unix.AF_INET6, int(group.Port())
	var addr unix.Sockaddr = &unix.SockaddrInet6{Port: port, Addr: group.Addr().As16(), ZoneId: uint32(ifindex)}
	if group.Addr().Is4() {
		domain, addr = unix.AF_INET, &unix.SockaddrInet4{Port: port, Addr: group.Addr().As4()}
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "multicast")
	defer func() { _ = file.Close() }()
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
		return nil, err
	}
	if err := unix.Bind(fd, addr); err != nil {
		return nil, err
	}
	conn, err := net.FilePacketConn(file)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UDPConn), nil
}
