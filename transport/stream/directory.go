package stream

import (
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream/internal/trunk"
)

// This file lets dials find the trunks of their device, and lets trunks find the device's
// listeners. An entry lasts only as long as its trunk or listener, so a closed device leaves
// nothing here.

var (
	trunks    = trunkDirectory{open: make(map[trunkKey][]*trunk.Trunk), pending: make(map[attemptKey]*attempt), fruitless: make(map[trunkKey]int)}
	listeners = listenerDirectory{byPort: make(map[portKey][]*listener)}
)

// A trunkKey has all that streams must agree in to share a trunk, as the client sees it.
type trunkKey struct {
	dev      *transport.Device
	peer     netip.AddrPort
	settings trunkSettings
	verified string // the host as it was dialled, if the device encrypts
}

type attemptKey struct {
	trunkKey
	port uint16 // a listener that is slow to answer must not hold up dials to another
}

// An attempt is a handshake that other dials may wait for.
type attempt struct {
	key  attemptKey
	done chan struct{} // is closed once the fields below may be read

	tryAgain bool // it has made a trunk, or its failure says nothing about the peer
	err      error
}

type trunkDirectory struct {
	mu        sync.Mutex
	open      map[trunkKey][]*trunk.Trunk // the latest first
	pending   map[attemptKey]*attempt
	fruitless map[trunkKey]int // tries since the last that found a server
}

// A forwarded address, such as a load balancer's, may lead to several servers. Dials to it
// therefore make new trunks until fruitlessTries in a row have found no new server. If each try
// reaches one of five servers at random, a given server is missed 3 times in 100.
const fruitlessTries = 16

// next tells a dial how to reach one of the targets. There are three cases:
//
//   - With only a trunk, which is not among those tried, the caller is to use that trunk.
//   - With only an attempt, the caller is to make and finish the attempt if leads is set, and
//     otherwise to wait for it.
//   - With both, the caller is to look for another server, and to fall back on the trunk.
func (d *trunkDirectory) next(dev *transport.Device, targets []transport.Addr, host string, settings trunkSettings, tried []*trunk.Trunk) (t *trunk.Trunk, _ *attempt, leads bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	key := attemptKey{trunkKey{dev, targets[0].Device, settings, host}, targets[0].Port}
	for _, target := range targets {
		own := trunkKey{dev, target.Device, settings, host}
		if d.open[own] == nil {
			own.verified = ""
		}
		for _, t := range tried {
			if t.IsRetired() && slices.Contains(d.open[own], t) {
				removeFrom(d.open, own, t)
				delete(d.fruitless, own) // its server has to be found again
			}
		}
		open := d.open[own]
		i := slices.IndexFunc(open, func(t *trunk.Trunk) bool { return !slices.Contains(tried, t) })
		if i < 0 {
			continue
		}
		if t = open[i]; !t.Peer().Forwarded {
			return t, nil, false
		}
		open[i+copy(open[i:], open[i+1:])] = t // so that the servers take turns
		if len(tried) > 0 || d.pending[key] != nil || d.fruitless[own] >= fruitlessTries {
			return t, nil, false
		}
		d.fruitless[own]++
		break
	}
	if a := d.pending[key]; a != nil {
		return nil, a, false
	}
	d.pending[key] = &attempt{key: key, done: make(chan struct{})}
	return t, d.pending[key], true
}

func (d *trunkDirectory) finish(a *attempt, tryAgain bool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.pending, a.key)
	a.tryAgain, a.err = tryAgain, err
	close(a.done)
}

// hostIn returns the host of an address that has been dialled. The result includes the colon, so it
// is never empty.
func hostIn(addr string) string { return addr[:strings.LastIndexByte(addr, ':')+1] }

// start starts a client's trunk, and lists it until it ends.
func (d *trunkDirectory) start(key trunkKey, t *trunk.Trunk, conn *transport.QPConn) {
	listed := make(chan struct{})
	defer close(listed)
	t.Start(conn, func() {
		<-listed
		d.mu.Lock()
		defer d.mu.Unlock()
		if removeFrom(d.open, key, t); d.open[key] == nil {
			delete(d.fruitless, key)
		}
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	if peer := t.Peer(); peer.Forwarded && slices.ContainsFunc(d.open[key], func(other *trunk.Trunk) bool { return other.Serves(peer.Instance) }) {
		t.Retire()
		return
	}
	delete(d.fruitless, key)
	d.open[key] = slices.Insert(d.open[key], 0, t)
}

type portKey struct {
	dev  *transport.Device
	port uint16
}

type listenerDirectory struct {
	mu     sync.Mutex
	byPort map[portKey][]*listener
}

func (d *listenerDirectory) add(l *listener) {
	d.mu.Lock()
	defer d.mu.Unlock()
	key := portKey{l.dev, l.requests.Addr().Port}
	d.byPort[key] = append(d.byPort[key], l)
}

func (d *listenerDirectory) remove(l *listener) {
	d.mu.Lock()
	defer d.mu.Unlock()
	removeFrom(d.byPort, portKey{l.dev, l.requests.Addr().Port}, l)
}

// door returns the function that a server's trunk with these settings calls for each new stream.
// That function hands the stream to its listener.
func (d *listenerDirectory) door(dev *transport.Device, settings trunkSettings) func(*trunk.Stream) {
	return func(s *trunk.Stream) {
		if l := d.find(dev, s, settings); l != nil {
			l.offer(s)
		} else {
			s.Refer()
		}
	}
}

func (d *listenerDirectory) find(dev *transport.Device, s *trunk.Stream, settings trunkSettings) *listener {
	d.mu.Lock()
	defer d.mu.Unlock()
	local, _ := s.Addrs()
	for _, l := range d.byPort[portKey{dev, local.Port}] {
		if l.takes(s, settings) {
			return l
		}
	}
	return nil
}

func removeFrom[K, V comparable](lists map[K][]V, key K, gone V) {
	if lists[key] = slices.DeleteFunc(lists[key], func(v V) bool { return v == gone }); len(lists[key]) == 0 {
		delete(lists, key)
	}
}
