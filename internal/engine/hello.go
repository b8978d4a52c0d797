package engine

import (
	"crypto/sha256"
	"errors"
	"math/rand/v2"
	"sync"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet"
)

// streamFor returns random numbers for one purpose. With a stream of its own, its timing does not
// disturb a seeded device's keys.
func streamFor(purpose string, seed [32]byte) *rand.ChaCha8 {
	return rand.NewChaCha8(sha256.Sum256(append(seed[:], purpose...)))
}

// self returns what the device says of itself in hellos.
func (e *Engine) self(seed [32]byte) path.Self {
	source := streamFor("hello", seed)
	var mu sync.Mutex
	random := func() uint64 {
		mu.Lock()
		defer mu.Unlock()
		return source.Uint64()
	}
	return path.Self{Extensions: e.Extensions, Instance: hello.Instance(random()), Room: e.MaxInFlight, Random: random}
}

// receiveHello takes an intact packet for QP 0, on a socket's reader.
func (e *Engine) receiveHello(envelope link.Envelope, datagram []byte) {
	drop := packet.Drop{Reason: packet.DropUnknownQP, Peer: envelope.Src}
	var p packet.Packet
	if Decode(&p, datagram) != "" || !hello.Is(&p) {
		e.Drop(drop)
		return
	}
	m, err := hello.Parse(p.Payload)
	switch {
	case err != nil:
		drop.Reason, drop.Actual = reasonFor(err), err.Error()
	case m.Answer && e.Keepalive.TakeAnswer(&m):
		return
	default:
		m.Roll = e.present(envelope, &m)
		drop.Reason, drop.Actual = e.Paths.ReceiveHello(envelope, &m), "a hello"
	}
	if drop.Reason != "" {
		e.Drop(drop)
	}
}

// present returns those of a roll call's connections that the device has, as far as they fit
// in an answer.
func (e *Engine) present(envelope link.Envelope, m *hello.Message) hello.Roll {
	var names []hello.Name
	for name := range m.Roll.All() {
		if s := e.slots.get(name.Asked); s != nil && s.owner.IsConnectedTo(envelope, name.Asker) {
			names = append(names, name)
		}
	}
	return hello.RollOf(names[:min(len(names), hello.MostNames(m.Len))])
}

func reasonFor(badHello error) packet.DropReason {
	switch {
	case errors.Is(badHello, hello.ErrShort):
		return packet.DropTruncated
	case errors.Is(badHello, hello.ErrVersion):
		return packet.DropBadVersion
	default:
		return packet.DropInvalidRequest
	}
}
