package pipe

import (
	"fmt"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/transport"
)

// Addrs are the two addresses of a stream.
type Addrs struct {
	Local, Remote transport.Addr

	release func() // nil unless they are taken
}

// TakeAddrs returns addresses that no other open stream of the device has. The client's port
// differs from the one that is given only if that is in use. At a server that is rare: the client
// has then closed or lost a stream that the server still has.
func TakeAddrs(eng *engine.Engine, local, remote transport.Addr, dialled bool) (Addrs, error) {
	client, server := &remote, &local
	if dialled {
		client, server = server, client
	}
	pair, err := eng.StreamPorts.Take(ports.Pair{Client: ports.Addr(*client), Server: ports.Addr(*server), Dialled: dialled})
	if err != nil {
		return Addrs{}, fmt.Errorf("%w: %w", transport.ErrLimit, err)
	}
	client.Port = pair.Client.Port
	return Addrs{local, remote, sync.OnceFunc(func() { eng.StreamPorts.Release(pair) })}, nil
}

// Release lets another stream have the addresses. It may be called again, from any goroutine.
func (a *Addrs) Release() {
	if a.release != nil {
		a.release()
	}
}
