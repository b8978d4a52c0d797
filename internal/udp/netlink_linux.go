package udp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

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
	var stopped atomic.Bool
	var watcher sync.WaitGroup
	news := make(chan struct{}, 1) // all that comes during one call shares the next
	watcher.Go(func() {
		for range news {
			changed()
		}
	})
	watcher.Go(func() {
		defer close(news)
		// That a message came is all that matters, so it may be cut short.
		var head [unix.SizeofNlMsghdr]byte
		for {
			_, err := file.Read(head[:])
			if stopped.Load() {
				return
			}
			select {
			case news <- struct{}{}:
			default:
			}
			if err != nil && !errors.Is(err, unix.ENOBUFS) { // ENOBUFS: messages were lost
				time.Sleep(watchInterval)
			}
		}
	})
	return func() {
		stopped.Store(true)
		_ = file.Close()
		watcher.Wait()
	}, nil
}

// listInterfaces stands in for [net.Interfaces], which omits VLAN IDs, lists all the host's
// addresses for each interface, and fails on any attribute that it cannot parse. An emulator of the
// other byte order (qemu-user 7.2) leaves a link's last attribute unswapped if that is empty.
func listInterfaces() ([]iface, error) {
	dump, err := syscall.NetlinkRIB(unix.RTM_GETLINK, unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	all, linksErr := parseLinks(dump)
	addrs, err := listAddresses()
	for i := range all {
		all[i].addrs = addrs[all[i].Index]
	}
	return all, cmp.Or(linksErr, err)
}

// listAddresses returns the host's addresses by the index of their interface.
func listAddresses() (map[int][]net.Addr, error) {
	dump, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	addrs := make(map[int][]net.Addr)
	for _, m := range messages {
		if m.Header.Type != unix.RTM_NEWADDR || len(m.Data) < unix.SizeofIfAddrmsg {
			continue
		}
		// On a point-to-point link IFA_ADDRESS is the peer's.
		ip := attribute(m.Data[unix.SizeofIfAddrmsg:], unix.IFA_LOCAL)
		if ip == nil {
			ip = attribute(m.Data[unix.SizeofIfAddrmsg:], unix.IFA_ADDRESS)
		}
		index := int(binary.NativeEndian.Uint32(m.Data[4:])) // ifa_index
		addrs[index] = append(addrs[index], &net.IPNet{IP: ip})
	}
	return addrs, err
}

func parseLinks(dump []byte) ([]iface, error) {
	messages, err := syscall.ParseNetlinkMessage(dump)
	if err != nil {
		return nil, err
	}
	var all []iface
	for _, m := range messages {
		if m.Header.Type == unix.RTM_NEWLINK && len(m.Data) >= unix.SizeofIfInfomsg {
			all = append(all, parseLink(m.Data[:unix.SizeofIfInfomsg], m.Data[unix.SizeofIfInfomsg:]))
		}
	}
	return all, nil
}

func parseLink(header, attributes []byte) (ifi iface) {
	ifi.Index = int(binary.NativeEndian.Uint32(header[4:])) // ifi_index
	flags := binary.NativeEndian.Uint32(header[8:])         // ifi_flags
	if flags&unix.IFF_UP != 0 {
		ifi.Flags |= net.FlagUp
	}
	ifi.Name = unix.ByteSliceToString(attribute(attributes, unix.IFLA_IFNAME))
	ifi.HardwareAddr = attribute(attributes, unix.IFLA_ADDRESS)
	ifi.MTU = uint32In(attribute(attributes, unix.IFLA_MTU))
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
