package udp

import (
	"encoding/binary"
	"net"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/dev/emulator"
	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/internal/link"
)

// wantNoAllocations sends b from a to z, which must not be served yet.
func wantNoAllocations(t *testing.T, a, z *peer, b *link.Batch) {
	t.Helper()
	if race.Enabled {
		t.Skip("under the race detector sync.Pool drops what it is given")
	}
	arrived := make(chan int, link.MaxSegments)
	z.serve(func(got *link.Batch) bool {
		arrived <- len(got.Buf)
		got.Free()
		return true
	})
	if n := testing.AllocsPerRun(200, func() {
		must(t, a.Send(b))
		for n := 0; n < len(b.Buf); {
			n += <-arrived
		}
	}); n != 0 {
		t.Errorf("%v allocations per send and receive", n)
	}
}

func TestNoAllocations(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		a, z := open(t, "127.0.0.1:0", opts), open(t, "127.0.0.1:0", opts)
		b := batch(a.addr, z.addr, 1040, 8*1040)
		b.TrafficClass, b.HopLimit = link.ECNCapable, 9
		wantNoAllocations(t, a, z, b)
	})
}

func TestTrafficClassAndHopLimit(t *testing.T) {
	for _, addr := range []string{"127.0.0.1:0", "[::1]:0"} {
		eachMode(t, func(t *testing.T, opts link.Options) {
			a, z := open(t, addr, opts), listen(t, addr, opts)
			for _, header := range [][2]uint8{{0xB8 | link.ECNCapable, 255}, {link.ECNCongestion, 1}, {0, 0}} {
				b := batch(a.addr, z.addr, 64, 256)
				b.TrafficClass, b.HopLimit = header[0], header[1]
				must(t, a.Send(b))
				z.expect(b)
			}
		})
	}
}

// Without checksums the kernel refuses to segment, as on a device that lacks
// checksum offload.
func TestARefusedSegmentedSendCanGoSingly(t *testing.T) {
	a, z := open(t, "127.0.0.1:0", link.Options{}), listen(t, "127.0.0.1:0", link.Options{})
	if !a.Info().GSO {
		t.Skip("needs GSO")
	}
	must(t, a.set(unix.SOL_SOCKET, unix.SO_NO_CHECK, 1))
	b := batch(a.addr, z.addr, 1040, 5000)
	b.SetICRC(true)
	wantError(t, "segmented", a.outer.Send(b), link.ErrNoGSO)
	b.SetICRC(false)
	must(t, a.outer.Send(b))
	z.expect(b)
}

func TestYieldAlwaysEnds(t *testing.T) {
	r := open(t, "127.0.0.1:0", link.Options{}).outer.Receiver().(*batchReader)
	must(t, r.epoll.SetReadDeadline(time.Now().Add(testTimeout)))
	n := testing.AllocsPerRun(1000, func() { must(t, r.park(unix.EPOLLOUT)) })
	if n != 0 && !race.Enabled {
		t.Errorf("%v allocations a break", n)
	}
}

// The runtime's poller forgets an event that came before the wait, and arming again makes no new one.
func TestWaitSeesADatagramWhoeverHasWatched(t *testing.T) {
	a, z := open(t, "127.0.0.1:0", link.Options{}), open(t, "127.0.0.1:0", link.Options{})
	r := z.outer.Receiver().(*batchReader)
	must(t, r.epoll.SetReadDeadline(time.Now().Add(testTimeout)))
	must(t, a.outer.Send(batch(a.addr, z.addr, 64, 64)))
	isReady := func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(r.epollFD), Events: unix.POLLIN}}, 0)
		return n > 0
	}
	must(t, r.Wait())
	for _, on := range []bool{true, false} {
		if r.Watch(on); isReady() != on {
			t.Errorf("after Watch(%v) the datagram is reported: %v", on, !on)
		}
		a.outer.Receiver().(*batchReader).Yield() // which has the runtime take the event
		must(t, r.Wait())
	}
}

func TestZeroChecksumOverIPv6(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		a, z := open(t, "[::1]:0", opts), listen(t, "[::1]:0", opts)
		must(t, a.set(unix.SOL_UDP, unix.UDP_NO_CHECK6_TX, 1))
		b := batch(a.addr, z.addr, 64, 64)
		must(t, a.Send(b))
		z.expect(b)
	})
}

func TestOverflowsAreCounted(t *testing.T) {
	emulator.Skip(t, "passes on only the first number of SO_MEMINFO")
	const sends = 50
	a, z := open(t, "127.0.0.1:0", link.Options{}), open(t, "127.0.0.1:0", link.Options{Buffer: 16 << 10})
	for range sends {
		must(t, a.Send(batch(a.addr, z.addr, 4096, 4096)))
	}
	if n := z.Info().Overflows; n < sends/2 || n >= sends || a.Info().Overflows != 0 {
		t.Errorf("%d of %d datagrams overflowed, and %d at the sender", n, sends, a.Info().Overflows)
	}
}

func TestParseVLANs(t *testing.T) {
	native := binary.NativeEndian
	attr := func(kind uint16, value []byte) []byte {
		b := append(native.AppendUint16(native.AppendUint16(nil, uint16(4+len(value))), kind), value...)
		return append(b, make([]byte, -len(b)&3)...)
	}
	parsed := func(index int32, kind string, id uint16) iface {
		attrs := append(attr(unix.IFLA_IFNAME, []byte("eth0\x00")), attr(unix.IFLA_LINKINFO|unix.NLA_F_NESTED, append(
			attr(unix.IFLA_INFO_KIND, []byte(kind+"\x00")),
			attr(unix.IFLA_INFO_DATA, attr(unix.IFLA_VLAN_ID, native.AppendUint16(nil, id)))...))...)
		header, err := binary.Append(nil, native, unix.IfInfomsg{Index: index})
		must(t, err)
		return parseLink(header, attrs)
	}
	got := []iface{parsed(2, "vxlan", 9), parsed(3, "vlan", 300)}
	if got[0].Index != 2 || got[0].vlan != 0 || got[1].Index != 3 || got[1].vlan != 300 {
		t.Errorf("got %v", got)
	}
}

func TestInterfacesAreThoseOfTheStandardLibrary(t *testing.T) {
	want, err := net.Interfaces()
	must(t, err)
	got, err := listInterfaces()
	must(t, err)
	if !slices.EqualFunc(got, want, func(g iface, w net.Interface) bool {
		return g.Index == w.Index && g.Name == w.Name && g.MTU == w.MTU && g.Flags == w.Flags&net.FlagUp &&
			(w.HardwareAddr == nil || slices.Equal(g.HardwareAddr, w.HardwareAddr))
	}) {
		t.Errorf("got %v, want %v", got, want)
	}
}
