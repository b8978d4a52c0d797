//go:build linux

package main

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ceiling names the fastest way that was found to carry checksummed payloads over a UDP socket. Both ends
// poll with raw system calls, the kernel gathers the payloads straight from the sender's memory, and there is
// no protocol.
const ceiling = "limit-gather-crc"

const (
	ceilingMTU, ceilingSegments = 4096, 15
	ceilingWire                 = ceilingMTU + overhead
	headerLen, crcLen           = 12, 4
)

func ceilingServer() {
	c := socket()
	defer c.Close()
	check(unix.SetsockoptInt(fd(c), unix.SOL_UDP, unix.UDP_GRO, 1))
	fmt.Println(c.LocalAddr())
	f, region, buf, at := fd(c), make([]byte, mib), make([]byte, 64*kib), 0
	_, from, err := c.ReadFromUDPAddrPort(buf) // the greeting
	check(err)
	for got := 1; ; got++ {
		for p := buf[:poll(f, buf)]; len(p) > 0; p = p[ceilingWire:] {
			if crc32.ChecksumIEEE(p[:ceilingWire-crcLen]) != binary.LittleEndian.Uint32(p[ceilingWire-crcLen:]) {
				panic("bad crc")
			}
			at = (at + copy(region[at:], p[headerLen:ceilingWire-crcLen])) % len(region)
		}
		if got%ackEvery == 0 {
			must(c.WriteToUDPAddrPort(buf[:20], from))
		}
	}
}

func ceilingClient(addr string) float64 {
	c := socket()
	defer c.Close()
	f, to := fd(c), netip.MustParseAddrPort(addr)
	check(unix.Connect(f, &unix.SockaddrInet4{Port: int(to.Port()), Addr: to.Addr().As4()}))
	must(unix.Write(f, []byte("hello")))
	check(unix.SetsockoptInt(f, unix.SOL_UDP, unix.UDP_SEGMENT, ceilingWire))

	region, at := make([]byte, mib), 0
	for i := range region {
		region[i] = byte(i) // untouched pages would all map to the kernel's one page of zeros
	}
	between := make([]byte, ceilingSegments*overhead) // header, CRC, header, CRC and so on
	pieces := make([]unix.Iovec, 2*ceilingSegments+1)
	set := func(i int, b []byte) { pieces[i].Base = &b[0]; pieces[i].SetLen(len(b)) }
	send := func() {
		set(0, between[:headerLen])
		for i := range ceilingSegments {
			header, rest, payload := between[i*overhead:][:headerLen], between[i*overhead+headerLen:], region[at:at+ceilingMTU]
			at = (at + ceilingMTU) % len(region)
			binary.LittleEndian.PutUint32(rest, crc32.Update(crc32.ChecksumIEEE(header), crc32.IEEETable, payload))
			set(2*i+1, payload)
			set(2*i+2, rest[:min(overhead, len(rest))])
		}
		if _, _, errno := unix.RawSyscall(unix.SYS_WRITEV, uintptr(f), uintptr(unsafe.Pointer(&pieces[0])), uintptr(len(pieces))); errno != 0 {
			panic(errno)
		}
	}
	sent, acked, ack, start := 0, 0, make([]byte, small), time.Now()
	for ; time.Since(start) < *span; acked += ackEvery {
		for ; sent-acked < window; sent++ {
			send()
		}
		poll(f, ack)
	}
	return float64(acked) * ceilingSegments * ceilingMTU * 8 / 1e9 / time.Since(start).Seconds()
}

// poll spins until a datagram comes, and returns its length.
func poll(f int, buf []byte) int {
	for tries, start := 1, time.Now(); ; tries++ {
		n, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(f), uintptr(unsafe.Pointer(&buf[0])), uintptr(len(buf)))
		if errno == 0 {
			return int(n)
		}
		if tries%4096 == 0 && time.Since(start) > 5*time.Second {
			panic("no datagram for 5 s; is net.core.rmem_max under 4 MiB?")
		}
	}
}
