package engine

import (
	"time"

	"github.com/goroce/roce/packet"
)

// A peer sends to a connection until it hears of its end. Such packets are no sign of trouble, so
// for a while they are not counted as drops.
const (
	departedTime = 10 * time.Second
	maxDeparted  = 1024
)

// departed has the numbers of the connections that have ended lately.
type departed struct {
	at    table[packet.QPN, time.Duration]
	order []packet.QPN // oldest first; guarded by the engine's lock
}

func (d *departed) add(qpn packet.QPN, now time.Duration) {
	for len(d.order) >= maxDeparted || len(d.order) > 0 && !d.has(d.order[0], now) {
		d.at.remove(d.order[0])
		d.order = d.order[1:]
	}
	d.at.put(qpn, &now)
	d.order = append(d.order, qpn)
}

func (d *departed) has(qpn packet.QPN, now time.Duration) bool {
	at := d.at.get(qpn)
	return at != nil && now-*at < departedTime
}
