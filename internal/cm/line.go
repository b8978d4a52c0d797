package cm

import (
	"container/heap"
	"net/netip"
)

// mostAsking is how many of our requests may hold a place in the line for one service. More would
// overflow the service's backlog, and then spend seconds waiting to be sent again.
const mostAsking = 64

// A line holds our requests for one remote service. Each has a place from when it is sent until it
// is answered or first repeated, so a listener that is slow to decide delays the others only a
// little.
type line struct {
	service remoteService
	asking  int
	waiting []*Exchange // some of them may have ended
}

type remoteService struct {
	device netip.AddrPort
	port   uint16
}

// lineUp sends x's request as soon as the line for a service has a place.
func (m *Machine) lineUp(x *Exchange, service remoteService) {
	l := m.lines[service]
	if l == nil {
		l = &line{service: service}
		m.lines[service] = l
	}
	l.waiting = append(l.waiting, x)
	m.wakeAfter(x, x.deadline.Sub(m.now))
	m.serve(l)
}

// leaveLine gives up x's place, if it has one.
func (m *Machine) leaveLine(x *Exchange) {
	if l := x.placeIn; l != nil {
		x.placeIn = nil
		l.asking--
		m.serve(l)
	}
}

func (m *Machine) serve(l *line) {
	for l.asking < mostAsking && len(l.waiting) > 0 {
		x := l.waiting[0]
		l.waiting[0], l.waiting = nil, l.waiting[1:]
		if x.state == requesting || x.state == lookingUp {
			heap.Remove(&m.timers, x.index)
			x.placeIn = l
			l.asking++
			m.transmit(x)
		}
	}
	if l.asking == 0 {
		delete(m.lines, l.service)
	}
}
