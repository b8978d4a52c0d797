package transport_test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/transport"
)

// Each listing of the host's addresses allocates, so the bytes tell how often they were listed.
func TestAHostWithManyAddresses(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	const addressesEach = 14
	interfaces := 0
	allocatedByOpen := func(more int) uint64 {
		var commands []string
		for end := interfaces + more; interfaces < end; interfaces++ {
			commands = append(commands, fmt.Sprintf("link add b%d up type bridge", interfaces))
			for i := range addressesEach {
				commands = append(commands, fmt.Sprintf("addr add 10.1.%d.%d/32 dev b%[1]d", interfaces, i+1))
			}
		}
		netnstest.IP(t, commands...)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		defer must(transport.Open(transport.Config{Addr: "0.0.0.0", Queues: 1})).Close()
		runtime.ReadMemStats(&after)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := allocatedByOpen(22), allocatedByOpen(198); many > 15*few {
		t.Errorf("Open allocates %d bytes with 22 interfaces, and %d with 220", few, many)
	}

	// The GID table has no room for the last address.
	dev := must(transport.Open(transport.Config{}))
	defer dev.Close()
	l := must(dev.Listen(fmt.Sprintf("10.1.%d.%d:7471", interfaces-1, addressesEach)))
	go func() { _, _ = l.Accept(t.Context()) }() // the dial tells of a failure
	must(0, must(dev.Dial(t.Context(), l.Addr().String())).Close())
}
