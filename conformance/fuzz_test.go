package conformance

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

const maxMoves = 64

// A tape is a fuzzer's input, read as a series of choices. Choice 0 is the one
// that a correct peer would make, and is also what an empty tape gives.
type tape []byte

func (t *tape) next() (b byte) {
	if len(*t) > 0 {
		b, *t = (*t)[0], (*t)[1:]
	}
	return b
}

func (t *tape) number(bytes int) (n uint64) {
	for range bytes {
		n = n<<8 | uint64(t.next())
	}
	return n
}

func pick[T any](t *tape, choices ...T) T { return choices[int(t.next())%len(choices)] }

// mostly returns right, or now and then a number near it, or any of so many bytes.
func (t *tape) mostly(right uint64, bytes int) uint64 {
	switch t.next() {
	case 250, 251, 252:
		return right + uint64(int8(t.next()))
	case 253:
		return right ^ 1<<(t.next()%byte(8*bytes))
	case 254, 255:
		return t.number(bytes)
	}
	return right
}

func addRandomTapes(f *testing.F, count int) {
	source := rand.NewChaCha8([32]byte{})
	for i := range count {
		input := make([]byte, 800)
		must(source.Read(input))
		for at, b := range input {
			if int(b) < 40*(i%4) { // some peers are more often right
				input[at] = 0
			}
		}
		f.Add(input)
	}
}

// A victim is a live device on an in-memory network, and what it has sent.
type victim struct {
	t     *testing.T
	tape  tape
	addrs family
	dev   *transport.Device
	wire  *simnet.Host

	mu   sync.Mutex
	sent []packet.Packet
}

func newVictim(t *testing.T, input []byte) *victim {
	v := &victim{t: t, tape: input}
	v.addrs = pick(&v.tape, ipv4, ipv6)
	n := simnet.New(simnet.Config{})
	t.Cleanup(n.Close)
	v.wire = must(n.NewHost(v.addrs.peer))
	env := engine.Env{Network: must(n.NewHost(v.addrs.engine)), Seed: new([32]byte)}
	dev, _, err := transport.OpenOn(env, transport.Config{Addr: v.addrs.engine.String(), Tap: v.tap, OnDrop: func(packet.Drop) {}})
	v.dev = must(dev, err)
	t.Cleanup(func() { _ = dev.Close() })
	return v
}

func (v *victim) tap(d packet.Datagram) {
	if !d.Outbound {
		return
	}
	var p packet.Packet
	if err := p.DecodeFromBytes(slices.Clone(d.Payload), nil); err != nil {
		v.t.Errorf("the device sent %x: %v", d.Payload, err)
	}
	if bytes.Contains(p.Payload, []byte{secret}) && p.Opcode.Operation() == packet.OpReadResponse {
		v.t.Errorf("%v holds memory that the peer may not read", &p)
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.sent = append(v.sent, p)
}

func (v *victim) history() []packet.Packet {
	synctest.Wait()
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.sent
}

// inject sends p with a valid ICRC, and lets the device deal with it.
func (v *victim) inject(from netip.Addr, p *packet.Packet) {
	p.PKey = uint16(v.tape.mostly(packet.DefaultPKey, 2))
	raw := p.Append(nil)
	raw[1] = byte(v.tape.mostly(uint64(raw[1]), 1)) // the pad count and the version
	raw = raw[:min(uint64(len(raw)), max(packet.MinLen, v.tape.mostly(uint64(len(raw)), 1)))]
	d := packet.Datagram{
		Src: netip.AddrPortFrom(from, packet.Port), Dst: v.dev.Addr(),
		TrafficClass: v.tape.next(), Payload: raw,
	}
	var flow packet.Flow
	flow.Reset(d.Src, d.Dst)
	flow.Seal(raw, d.Ident)
	v.wire.Inject(d)
	synctest.Wait()
}

func (v *victim) pause() {
	time.Sleep(pick(&v.tape, ms, 10*ms, time.Second, 40*time.Second))
	synctest.Wait()
}

func (v *victim) check(err error) {
	v.t.Helper()
	if err != nil {
		v.t.Fatal(err)
	}
}
