package transport

import (
	"errors"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// This file takes an ICMP error (a bounce) to the part of the device that sent the quoted packet.
// To guard against forged errors, each part checks a number in the quote that only somebody who has
// seen the packet can know.

// receiveBounce is called by any goroutine that uses a socket, and does not wait.
func (d *Device) receiveBounce(b link.ICMPError) {
	tooLarge := errors.Is(b.Cause, link.ErrTooLarge)
	if tooLarge {
		d.eng.TooLarge(b)
	}
	if d.eng.Seal != nil {
		d.eng.Seal.Bounced(b)
		return
	}
	if tooLarge || len(b.Quote) < link.BTHLen {
		return
	}
	switch qpn := link.DestQP(b.Quote); {
	case qpn == packet.ManagementQPN:
		var p packet.Packet
		if engine.Decode(&p, b.Quote) != "" {
			return
		}
		if msg, err := mad.Parse(p.Payload); err == nil {
			d.eng.Manager.Undelivered(b.Dst, msg, b.Cause)
		}

	// Other errors are ignored, since a route may come back before the retries have run out.
	case !errors.Is(b.Cause, link.ErrPortClosed):
	case qpn == hello.QPN:
		if token, ok := hello.QuotedToken(b.Quote); ok {
			d.eng.Keepalive.TakeBounce(token)
		}
	case !packet.Opcode(b.Quote[0]).IsResponse():
		d.eng.Bounced(b.Dst, qpn, link.PSN(b.Quote))
	}
}
