package qp

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/goroce/roce/internal/engine"
)

// owner is a QP as its engine sees it: an [engine.Owner].
type owner QP

func (o *owner) Stop() { (*QP)(o).stop(engine.ErrClosed, false) }

func (o *owner) AddressGone(addr netip.Addr) {
	q := (*QP)(o)
	if q.shown.settings().source.WithZone("") != addr.WithZone("") {
		return
	}
	q.lock()
	defer q.unlock()
	q.failWith(EventQPFatal, fmt.Errorf("the source address %v is gone from this host", addr))
}

// Refuse is called within a step of the peer, which must not wait for one of ours.
func (o *owner) Refuse(status uint8) {
	go func() {
		q := (*QP)(o)
		q.lock()
		defer q.unlock()
		q.failWith(eventFor(Status(status)), &Error{Status: Status(status), Cause: errors.New("injected: refused the peer's request")})
	}()
}
