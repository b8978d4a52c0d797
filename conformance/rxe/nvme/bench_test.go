package nvme

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

// BenchmarkThroughput has one guest write and read each target in turn. The
// kernel's target can only run in a second guest, so ours runs there too, on the
// same file in memory, as well as on the host.
func BenchmarkThroughput(b *testing.B) {
	const guestImage = "/run/tmp/disk.img"
	l := lab.New(b, lab.Options{Guests: 2, CPUs: 2})
	program := buildTarget(b, l)
	l.Guest2.Run(b, "fallocate", "-l", fmt.Sprint(diskSize), guestImage)

	b.Run("nvmeof-on-host", func(b *testing.B) {
		startTarget(b, l.Nobody, program, l.Host.IPv4, newImage(b, l))
		measure(b, l, l.Host.IPv4)
	})
	b.Run("nvmet-in-guest", func(b *testing.B) {
		startKernelTarget(b, l.Guest2, guestImage)
		measure(b, l, l.Guest2.IPv4)
	})
	b.Run("nvmeof-in-guest", func(b *testing.B) {
		// rxe holds the UDP port until it is unloaded.
		shell(b, l.Guest2, fmt.Sprintf("rdma link delete rxe0; rmmod rdma_rxe; cp %q /run/tmp/nvmeof", program))
		startTarget(b, l.Guest2, "/run/tmp/nvmeof", l.Guest2.IPv4, guestImage)
		measure(b, l, l.Guest2.IPv4)
	})
}

func startKernelTarget(b *testing.B, on *lab.Node, image string) {
	shell(b, on, fmt.Sprintf(`
		modprobe nvmet-rdma
		mount -t configfs none /sys/kernel/config
		cd /sys/kernel/config/nvmet
		disk=$PWD/subsystems/%s
		mkdir $disk $disk/namespaces/1 ports/1
		echo 1 >$disk/attr_allow_any_host
		echo -n %s >$disk/namespaces/1/device_path
		echo 1 >$disk/namespaces/1/buffered_io
		echo 1 >$disk/namespaces/1/enable
		cd ports/1
		echo rdma >addr_trtype
		echo ipv4 >addr_adrfam
		echo %v >addr_traddr
		echo %d >addr_trsvcid
		ln -s $disk subsystems/`, nqn, image, on.IPv4, port))
	b.Cleanup(func() { shell(b, on, "rm /sys/kernel/config/nvmet/ports/1/subsystems/*") })
}

var ddSummary = regexp.MustCompile(`(\d+) bytes .* copied, ([\d.]+) s`)

// measure moves 64 MiB per iteration with direct I/O, 4 MiB at a time. It goes by
// dd's own clock, which leaves out the cost of starting a command in a guest.
func measure(b *testing.B, l *lab.Lab, addr netip.Addr) {
	device := attach(b, l, addr)
	for _, way := range []struct{ name, operands string }{
		{"write", "if=/dev/zero oflag=direct of=" + device},
		{"read", "of=/dev/null iflag=direct if=" + device},
	} {
		b.Run(way.name, func(b *testing.B) {
			var bytes, seconds float64
			for b.Loop() {
				out := shell(b, l.Guest, "dd bs=4M count=16 "+way.operands)
				match := ddSummary.FindStringSubmatch(out)
				if match == nil {
					b.Fatalf("no summary from dd:\n%s", out)
				}
				n, _ := strconv.ParseFloat(match[1], 64)
				s, _ := strconv.ParseFloat(match[2], 64)
				bytes, seconds = bytes+n, seconds+s
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(bytes/seconds/1e6, "MB/s")
		})
	}
	detach(b, l)
}
