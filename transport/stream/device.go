package stream

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/peer"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
)

// A device is what the streams of one transport.Device share. It lets dials find its trunks, and
// trunks its listeners. It is safe for concurrent use.
type device struct {
	*conn.Device
	ports ports.Table

	mu        sync.Mutex // is taken before a trunk's
	listeners []*listener
	trunks    map[trunkKey]*trunkSet
	attempts  map[attemptKey]*attempt
}

func deviceOf(dev *transport.Device) *device {
	shared := engine.Reveal(dev)
	shared.StreamsOnce.Do(func() {
		shared.Streams = &device{Device: shared, trunks: make(map[trunkKey]*trunkSet), attempts: make(map[attemptKey]*attempt)}
	})
	return shared.Streams.(*device)
}

// A trunkKey has all that streams must agree in to share a trunk, as the client sees it.
type trunkKey struct {
	peer     netip.AddrPort
	settings trunkSettings
	verified string // the host as it was dialled, if the device encrypts
}

// A trunkSet is the trunks with one key. A forwarded address, such as a load balancer's, may lead to
// several servers. Dials to it therefore make new trunks until fruitlessTries in a row have found no
// new server.
type trunkSet struct {
	open      []*trunk // in the order in which to try them
	fruitless int
}

// If each try reaches one of five servers at random, a given server is missed 3 times in 100.
const fruitlessTries = 16

// pick returns a trunk that is not among those tried, if there is one.
func (s *trunkSet) pick(tried []*trunk) *trunk {
	s.dropRetired()
	i := slices.IndexFunc(s.open, func(t *trunk) bool { return !slices.Contains(tried, t) })
	if i < 0 {
		return nil
	}
	t := s.open[i]
	if t.peer().Forwarded {
		s.open = append(slices.Delete(s.open, i, i+1), t) // so that the servers take turns
	}
	return t
}

func (s *trunkSet) dropRetired() {
	s.open = slices.DeleteFunc(s.open, func(t *trunk) bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.takesDials() {
			return false
		}
		s.fruitless = 0 // its server has to be found again
		return true
	})
}

// peer returns what the server has said of itself, as far as that is known.
func (t *trunk) peer() peer.Info { return t.quick.Member().Info() }

// list offers a client's new trunk to further dials, unless another leads to the same server.
func (d *device) list(key trunkKey, t *trunk) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := cmp.Or(d.trunks[key], new(trunkSet))
	s.dropRetired()
	if peer := t.peer(); peer.Forwarded && slices.ContainsFunc(s.open, func(other *trunk) bool { return other.peer().Instance == peer.Instance }) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.retire()
		return
	}
	d.trunks[key], s.open, s.fruitless = s, slices.Insert(s.open, 0, t), 0
}

// unlist forgets a trunk that has ended.
func (d *device) unlist(key trunkKey, t *trunk) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := d.trunks[key]; s != nil {
		if s.open = without(s.open, t); len(s.open) == 0 {
			delete(d.trunks, key)
		}
	}
}

func without[T comparable](list []T, gone T) []T {
	return slices.DeleteFunc(list, func(v T) bool { return v == gone })
}

// listenerFor returns the listener for a stream that a client has asked for on a trunk, or nil.
func (d *device) listenerFor(c *Conn, settings trunkSettings) *listener {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range d.listeners {
		if l.requests.Addr().Port == c.local.Port && l.settings == settings && l.takes(c) {
			return l
		}
	}
	return nil
}
