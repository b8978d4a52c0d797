package udp

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// bufferFactor is the doubling by which Linux allows for its bookkeeping in a buffer's size.
const bufferFactor = 2

// ipNames has one IP version's names for the options and control messages that both versions have.
type ipNames struct {
	level, trafficClass, hopLimit, routeMTU, allGroups               int
	receiveClass, receiveHopLimit, receiveDestination, receiveErrors int
}

var (
	ipv4Names = ipNames{
		level: unix.SOL_IP, trafficClass: unix.IP_TOS, hopLimit: unix.IP_TTL, routeMTU: unix.IP_MTU,
		receiveClass: unix.IP_RECVTOS, receiveHopLimit: unix.IP_RECVTTL, receiveDestination: unix.IP_PKTINFO,
		receiveErrors: unix.IP_RECVERR, allGroups: unix.IP_MULTICAST_ALL,
	}
	ipv6Names = ipNames{
		level: unix.SOL_IPV6, trafficClass: unix.IPV6_TCLASS, hopLimit: unix.IPV6_HOPLIMIT, routeMTU: unix.IPV6_MTU,
		receiveClass: unix.IPV6_RECVTCLASS, receiveHopLimit: unix.IPV6_RECVHOPLIMIT, receiveDestination: unix.IPV6_RECVPKTINFO,
		receiveErrors: unix.IPV6_RECVERR, allGroups: unix.IPV6_MULTICAST_ALL,
	}
)

func (s *socket) ip() *ipNames {
	if s.is4() {
		return &ipv4Names
	}
	return &ipv6Names
}

// configure sets what RoCE needs. A sandbox or an old kernel may refuse the other options, and
// traffic still flows without them. With askDestination, each datagram comes with the address that
// it was sent to.
func (s *socket) configure(askDestination bool) (err error) {
	ip := s.ip()
	_ = s.set(ip.level, ip.receiveClass, 1)
	_ = s.set(ip.level, ip.receiveHopLimit, 1)
	_ = s.set(ip.level, ip.allGroups, 0)
	if askDestination {
		err = s.set(ip.level, ip.receiveDestination, 1)
	}
	if s.is4() {
		// Sets DF and, on an unconnected socket, the ID of 0 that our ICRCs are for. Unlike
		// IP_PMTUDISC_DO, it ignores the MTUs that the kernel has learned from ICMP.
		return cmp.Or(err, s.set(ip.level, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE))
	}
	_ = s.set(ip.level, unix.IPV6_DONTFRAG, 1)
	_ = s.set(ip.level, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE)
	_ = s.set(unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1) // rxe sends checksum 0
	return err
}

// growBuffers goes beyond the system's limit if the process has the privilege.
// Otherwise the kernel clamps the size, and Info shows the shortfall.
func (s *socket) growBuffers(size int) {
	if s.set(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, size) != nil {
		_ = s.conn.SetReadBuffer(size)
	}
	if s.set(unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size) != nil {
		_ = s.conn.SetWriteBuffer(size)
	}
}

// overflows returns the socket's count of drops, or 0 where it cannot be had.
func (s *socket) overflows() uint64 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_ = s.raw.Control(func(fd uintptr) {
		_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	})
	return uint64(info[unix.SK_MEMINFO_DROPS])
}

// Share implements [link.Sharer].
//
// The first socket is bound without SO_REUSEPORT and gets it only here. A second device binds its
// first socket in the same way, and so still finds the port taken.
func (s *socket) Share(opts link.Options) (_ link.Socket, err error) {
	defer wrap(&err, "share %v", s.addr)
	ifindex, err := s.exit(s.addr.Addr(), netip.Addr{})
	if err := cmp.Or(err, s.set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)); err != nil {
		return nil, err
	}
	conn, err := bindWith(unix.SO_REUSEPORT, s.addr, ifindex)
	if err != nil {
		return nil, err
	}
	return adopt(conn, s.addr.Addr(), opts)
}

// bindGroup opens a socket that others may share the group and port with. Package
// net would bind the wildcard instead, which collides with unicast sockets.
func bindGroup(group netip.AddrPort, ifindex int) (*net.UDPConn, error) {
	return bindWith(unix.SO_REUSEADDR, group, ifindex)
}

// bindWith is bind with a socket option that must be set first.
func bindWith(option int, addr netip.AddrPort, ifindex int) (*net.UDPConn, error) {
	domain, port := unix.AF_INET6, int(addr.Port())
	var name unix.Sockaddr = &unix.SockaddrInet6{Port: port, Addr: addr.Addr().As16(), ZoneId: uint32(ifindex)}
	if addr.Addr().Is4() {
		domain, name = unix.AF_INET, &unix.SockaddrInet4{Port: port, Addr: addr.Addr().As4()}
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "udp")
	defer file.Close()
	_ = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 1) // fails for IPv4
	if err := cmp.Or(unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, 1), unix.Bind(fd, name)); err != nil {
		return nil, err
	}
	conn, err := net.FilePacketConn(file)
	udp, _ := conn.(*net.UDPConn)
	return udp, err
}
