package links

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// What a packet counts in the window is not its size.
func TestPeersShowTheRateOfTheData(t *testing.T) {
	for name, c := range map[string]struct {
		load
		cfg transport.Config
	}{
		"WRITEs with a short last packet": {load: load{op: qp.Write, size: 5000}},
		"READs with a short last packet":  {load: load{op: qp.Read, size: 5000}},
		"READs through a small socket":    {load{op: qp.Read, size: 256 * kib}, transport.Config{SocketBuffer: 208 * kib}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: rocetest.Link{Delay: 200 * us}})
				from, to := newNode(n, c.cfg), newNode(n, c.cfg)
				c.posted = 4 * c.size
				x := newTransfer(t, from, to, c.load)
				defer start(t, x)()
				goodput := observe(100*time.Millisecond, []*transfer{x})[0].goodput / 8
				requester := map[qp.Opcode]node{qp.Write: from, qp.Read: to}[c.op]
				if share := requester.dev.Peers()[0].Rate / goodput; share < 0.95 || share > 1.05 {
					t.Errorf("the rate is shown as %.2f of what it is", share)
				}
			})
		})
	}
}
