package udp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// subscribe calls changed for the kernel's announcements of links and addresses.
func subscribe(changed func()) (stop func(), err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "netlink")
	raw, _ := file.SyscallConn() // fails only for a nil file
	var watcher sync.WaitGroup
	watcher.Go(func() {
		_ = raw.Read(func(uintptr) (done bool) { // until the file is closed
			// That messages have come is all that matters, so they may be cut short, or lost (ENOBUFS).
			var head [unix.SizeofNlMsghdr]byte
			for news := false; ; news = true {
				if _, err := unix.Read(fd, head[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
					if news {
						changed()
					}
					return false
				}
			}
		})
	})
	return func() {
		_ = file.Close()
		watcher.Wait()
	}, nil
}

// listInterfaces stands in for [net.Interfaces], which omits VLAN IDs, lists all the host's
// addresses for each interface, and fails on any attribute that it cannot parse. An emulator of the
// other byte order (qemu-user 7.2) leaves a link's last attribute unswapped if that is empty.
func listInterfaces() ([]iface, error) {
	links, linksErr := dump(unix.RTM_GETLINK, unix.RTM_NEWLINK, unix.SizeofIfInfomsg)
	addresses, err := dump(unix.RTM_GETADDR, unix.RTM_NEWADDR, unix.SizeofIfAddrmsg)
	byIndex := make(map[int][]net.Addr)
	for _, m := range addresses {
		// On a point-to-point link IFA_ADDRESS is the peer's.
		ip := attribute(m.Data[unix.SizeofIfAddrmsg:], unix.IFA_LOCAL)
		if ip == nil {
			ip = attribute(m.Data[unix.SizeofIfAddrmsg:], unix.IFA_ADDRESS)
		}
		index := nativeInt(m.Data[4:8]) // ifa_index
		byIndex[index] = append(byIndex[index], &net.IPNet{IP: ip})
	}
	all := make([]iface, len(links))
	for i, m := range links {
		all[i] = parseLink(m.Data[:unix.SizeofIfInfomsg], m.Data[unix.SizeofIfInfomsg:])
		all[i].addrs = byIndex[all[i].Index]
	}
	return all, cmp.Or(linksErr, err)
}

// dump returns the answers to a request that are of a kind and have a whole header.
func dump(request int, kind uint16, headerLen int) ([]syscall.NetlinkMessage, error) {
	answer, err := syscall.NetlinkRIB(request, unix.AF_UNSPEC)
	messages, parseErr := syscall.ParseNetlinkMessage(answer)
	isOther := func(m syscall.NetlinkMessage) bool { return m.Header.Type != kind || len(m.Data) < headerLen }
	return slices.DeleteFunc(messages, isOther), cmp.Or(err, parseErr)
}

func parseLink(header, attributes []byte) (ifi iface) {
	ifi.Index = nativeInt(header[4:8])            // ifi_index
	if nativeInt(header[8:12])&unix.IFF_UP != 0 { // ifi_flags
		ifi.Flags |= net.FlagUp
	}
	ifi.Name = unix.ByteSliceToString(attribute(attributes, unix.IFLA_IFNAME))
	ifi.HardwareAddr = attribute(attributes, unix.IFLA_ADDRESS)
	ifi.MTU = nativeInt(attribute(attributes, unix.IFLA_MTU))
	info := attribute(attributes, unix.IFLA_LINKINFO)
	id := attribute(attribute(info, unix.IFLA_INFO_DATA), unix.IFLA_VLAN_ID)
	if unix.ByteSliceToString(attribute(info, unix.IFLA_INFO_KIND)) == "vlan" && len(id) == 2 {
		ifi.vlan = binary.NativeEndian.Uint16(id)
	}
	return ifi
}

// attribute returns the value of one netlink attribute in a list, or nil.
func attribute(list []byte, kind uint16) []byte {
	for len(list) >= unix.SizeofRtAttr {
		size := int(binary.NativeEndian.Uint16(list))
		if size < unix.SizeofRtAttr || size > len(list) {
			break
		}
		if binary.NativeEndian.Uint16(list[2:])&^unix.NLA_F_NESTED == kind {
			return list[unix.SizeofRtAttr:size]
		}
		list = list[min(alignUp(size, unix.RTA_ALIGNTO), len(list)):]
	}
	return nil
}
