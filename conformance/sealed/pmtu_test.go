package sealed

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

func TestSilenceDoesNotConfirmASmallerMTU(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		server := w.open(keyed(1))
		acceptAll(server)
		client, eng, err := transport.OpenOn(engine.Env{Network: must(w.NewHost(netip.MustParseAddr("10.0.0.2")))}, keyed(1))
		must(0, err)
		defer client.Close()
		must(client.Dial(t.Context(), "10.0.0.1:1"))
		seen := w.take()
		overheard := seen[slices.IndexFunc(seen, func(d packet.Datagram) bool {
			_, inSession := seal.SessionID(d.Payload)
			return inSession && d.Dst.Addr().String() == "10.0.0.1"
		})]

		w.hosts[0].Crash()
		eng.Peers.ReceiveICMP(link.ICMPError{Dst: overheard.Dst, Quote: overheard.Payload, Cause: link.ErrTooLarge, MTU: 1500})
		time.Sleep(time.Minute)
		if mtu := must(client.Route(overheard.Dst.Addr())).MTU; mtu != 4096 {
			t.Errorf("the path MTU is %d", mtu)
		}
	})
}
