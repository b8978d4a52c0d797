package udp

import (
	"encoding/binary"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// A receiving socket accepts any IPv4 ID, so only a capture shows that our ICRCs are
// for the header which the kernel really writes.
func TestICRCMatchesTheHeaderOnTheWire(t *testing.T) {
	if !enterTwoSubnets(t) {
		return
	}
	netnstest.IP(t, "link set near gso_max_segs 1") // or veth passes the batch on whole
	eachFamilyAndMode(t, func(t *testing.T, p plan, opts link.Options) {
		next := capture(t, "far")
		for port, host := range []string{p.near2, p.wildcard} {
			a := open(t, at(host, uint16(port+1)).String(), opts)
			check := func(total int) {
				b := batch(at(p.near2, a.addr.Port()), at(p.silent, 4791), 1040, total)
				b.TrafficClass, b.HopLimit = 0x6A, 33
				must(t, a.Send(b))
				for i, datagram := range b.All() {
					frame := next()
					want, err := packet.ICRC(frame)
					must(t, err)
					got := binary.LittleEndian.Uint32(frame[len(frame)-4:])
					if got != want || got != binary.LittleEndian.Uint32(datagram[len(datagram)-4:]) {
						t.Fatalf("datagram %d of %d has ICRC %#x, want %#x for header %x", i, b.Len(), got, want, frame[:20])
					}
				}
			}
			check(1040)
			check(40*1040 + 20)
			check(2 * 1040)
			must(t, a.set(unix.SOL_SOCKET, unix.SO_NO_CHECK, 1)) // forces the fallback on IPv4
			check(5 * 1040)
		}
	})
}

// capture returns a function that yields each UDP packet to arrive on an interface.
func capture(t *testing.T, name string) (next func() []byte) {
	ifi, err := net.InterfaceByName(name)
	must(t, err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Skipf("needs a packet socket: %v", err)
	}
	file := os.NewFile(uintptr(fd), name)
	t.Cleanup(func() { _ = file.Close() })
	everything := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	must(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everything, Ifindex: ifi.Index}))
	must(t, file.SetReadDeadline(time.Now().Add(testTimeout)))
	return func() []byte {
		for frame := make([]byte, readSize); ; {
			n, err := file.Read(frame)
			must(t, err)
			if version := frame[0] >> 4; version == 4 && frame[9] == unix.IPPROTO_UDP || version == 6 && frame[6] == unix.IPPROTO_UDP {
				return frame[:n]
			}
		}
	}
}
