package transport

import (
	"net"
	"net/netip"
	"sync"

	"github.com/goroce/roce/internal/link"
)

// maxDoors is how many doors a device opens for each IP version. A door is a further UDP port from
// which the device dials. A forwarded address, such as a load balancer's, leads all packets from
// one UDP port to the same server, so the device dials such an address from each door in turn.

const maxDoors = 32

// doors holds the doors of one IP version. They are opened as they are needed, and last as long as
// the device. It is safe for concurrent use.
type doors struct {
	byPort sync.Map // maps a port to its link.Socket; senders read it without a lock

	mu     sync.Mutex
	open   []link.Socket
	turn   int
	closed bool
}

func (ds *doors) at(port uint16) link.Socket {
	found, _ := ds.byPort.Load(port)
	socket, _ := found.(link.Socket)
	return socket
}

// next returns the port of the next door, and calls open if that door has no socket yet.
func (ds *doors) next(open func() (link.Socket, error)) (uint16, error) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if ds.closed {
		return 0, net.ErrClosed
	}
	if ds.turn == len(ds.open) {
		socket, err := open()
		if err != nil {
			return 0, err
		}
		ds.open = append(ds.open, socket)
		ds.byPort.Store(socket.Info().Addr.Port(), socket)
	}
	socket := ds.open[ds.turn]
	ds.turn = (ds.turn + 1) % maxDoors
	return socket.Info().Addr.Port(), nil
}

// close returns the sockets, and lets no more be opened.
func (ds *doors) close() []link.Socket {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	ds.closed = true
	return ds.open
}

// chooseDoor makes a route start at the next door, if its destination is known to be forwarded.
func (d *Device) chooseDoor(route *link.Envelope) {
	if said := d.eng.Paths.LastSaid(*route); said == nil || !said.Forwarded {
		return
	}
	f := d.sockets.forFamily(route.Src.Addr())
	port, err := f.doors.next(func() (link.Socket, error) {
		socket, err := d.network.Listen(netip.AddrPortFrom(f.receiving[0].Info().Addr.Addr(), 0), d.sockets.opts)
		if err == nil {
			d.eng.StartReader(socket.Receiver())
		}
		return socket, err
	})
	if err == nil { // without a door, the device's own port still reaches one of the servers
		route.Src = netip.AddrPortFrom(route.Src.Addr(), port)
	}
}
