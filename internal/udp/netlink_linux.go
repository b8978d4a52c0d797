package udp

import (
	"encoding/binary"
	"errors"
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
	watcher.Go(func() {
		// That a message came is all that matters, so it may be cut short.
		var head [unix.SizeofNlMsghdr]byte
		for {
			_, err := file.Read(head[:])
			if stopped.Load() {
				return
			}
			changed()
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

// vlanIDs maps the index of each VLAN interface to its ID.
func vlanIDs() (map[int]uint16, error) {
	dump, err := syscall.NetlinkRIB(unix.RTM_GETLINK, unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	return parseVLANs(dump)
}

func parseVLANs(dump []byte) (map[int]uint16, error) {
	messages, err := syscall.ParseNetlinkMessage(dump)
	if err != nil {
		return nil, err
	}
	ids := make(map[int]uint16)
	for _, m := range messages {
		if m.Header.Type != unix.RTM_NEWLINK || len(m.Data) < unix.SizeofIfInfomsg {
			continue
		}
		info := attribute(m.Data[unix.SizeofIfInfomsg:], unix.IFLA_LINKINFO)
		id := attribute(attribute(info, unix.IFLA_INFO_DATA), unix.IFLA_VLAN_ID)
		if unix.ByteSliceToString(attribute(info, unix.IFLA_INFO_KIND)) == "vlan" && len(id) == 2 {
			index := binary.NativeEndian.Uint32(m.Data[4:]) // ifi_index
			ids[int(index)] = binary.NativeEndian.Uint16(id)
		}
	}
	return ids, nil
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
