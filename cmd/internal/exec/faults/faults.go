// Package faults makes a real network lose, delay, reorder and duplicate a device's packets.
package faults

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
)

// A Config says which faults to inject. They apply both to packets that leave and to packets that arrive, but
// only once to a packet that the device sends to itself.
type Config struct {
	Loss, Reorder, Duplicate float64 // probabilities, from 0 to 1
	Delay                    time.Duration
	Seed                     uint64
}

// IsClean reports whether c injects no faults.
func (c Config) IsClean() bool { return c == Config{Seed: c.Seed} }

// Wrap returns a network like n, but with faults.
func Wrap(n link.Network, cfg Config) link.Network { return network{n, cfg} }

type network struct {
	link.Network
	cfg Config
}

// Listen opens a socket without segmentation offloads. Packets are delayed and dropped one by one, so each
// needs the checksum (ICRC) of a datagram that is sent alone, not as part of a batch.
func (n network) Listen(addr netip.AddrPort, opts link.Options) (link.Socket, error) {
	opts.NoGSO, opts.NoGRO = true, true
	inner, err := n.Network.Listen(addr, opts)
	if err != nil {
		return nil, err
	}
	s := &socket{Socket: inner, cfg: n.cfg, closed: make(chan struct{})}
	s.out = newQueue(n.cfg, rand.NewPCG(n.cfg.Seed, 0), s.closed, func(b *link.Batch) {
		_ = inner.Send(b) // a failure is one more loss
		b.Free()
	})
	return s, nil
}

type socket struct {
	link.Socket
	cfg    Config
	out    *queue
	closed chan struct{}
}

func (s *socket) Send(b *link.Batch) error {
	s.out.take(b)
	return nil
}

// Close first sends the packets that are still delayed, so that the device's last packets reach its peers.
func (s *socket) Close() error {
	s.out.drain()
	close(s.closed)
	return s.Socket.Close()
}

func (s *socket) Receiver() link.Receiver { return s.impair(s.Socket.Receiver()) }

func (s *socket) Join(group, local netip.Addr) (link.Receiver, error) {
	r, err := s.Socket.Join(group, local)
	if r != nil {
		r = s.impair(r)
	}
	return r, err
}

// impair reads packets from a receiver until it is closed, and applies the faults to them. It returns a new
// receiver that yields the surviving packets.
func (s *socket) impair(from link.Receiver) link.Receiver {
	const room = 256
	r := receiver{arrivals: make(chan *link.Batch, room), closed: make(chan struct{})}
	deliver := func(b *link.Batch) {
		select {
		case r.arrivals <- b:
		case <-s.closed:
		}
	}
	in, own := newQueue(s.cfg, rand.NewPCG(s.cfg.Seed, 1), r.closed, deliver), s.Info().Addr.Addr()
	go func() {
		defer close(r.closed)
		var batches link.Batches
		defer batches.Free()
		for n, err := from.Receive(&batches); err == nil; n, err = from.Receive(&batches) {
			for _, b := range batches[:n] {
				if b.Src.Addr() == own { // the faults were applied when the packet was sent
					deliver(b.Clone(0, len(b.Buf)))
				} else {
					in.take(b)
				}
			}
		}
	}()
	return r
}

type receiver struct {
	arrivals chan *link.Batch
	closed   chan struct{}
}

func (r receiver) Receive(batches *link.Batches) (n int, _ error) {
	batches.Free()
	select {
	case batches[0] = <-r.arrivals:
	case <-r.closed:
		return 0, net.ErrClosed
	}
	for n = 1; n < len(batches) && len(r.arrivals) > 0; n++ {
		batches[n] = <-r.arrivals
	}
	return n, nil
}
