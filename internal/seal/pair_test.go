package seal

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// A node is an endpoint on a wire that the test controls.
type node struct {
	*Endpoint
	addr netip.AddrPort
	wire *wire

	mu     sync.Mutex
	opened [][]byte
	drops  map[packet.DropReason]int
}

type wire struct {
	client, server *node

	mu   sync.Mutex
	held bool // datagrams are only recorded
	sent []*link.Batch
}

func (n *node) Opened(b *link.Batch) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, datagram := range b.All() {
		n.opened = append(n.opened, datagram)
	}
}

func (n *node) Unsealed(link.Envelope, []byte) {
	n.count(packet.Drop{Reason: packet.DropUnknownSession})
}

func (n *node) SessionEnded(*Session)                        {}
func (n *node) TunnelRefused(*Tunnel, error)                 {}
func (n *node) Displace(*Tunnel, Holder, time.Duration) bool { return false }

func (n *node) count(d packet.Drop) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.drops[d.Reason]++
}

func (n *node) hear(from netip.AddrPort, datagram []byte) {
	n.NewOpener(n).Open(&link.Batch{Envelope: link.Envelope{Src: from, Dst: n.addr}, Buf: slices.Clone(datagram)})
}

func (w *wire) send(b *link.Batch) error {
	b = b.Clone(0, len(b.Buf))
	w.mu.Lock()
	w.sent = append(w.sent, b)
	held := w.held
	w.mu.Unlock()
	for _, n := range []*node{w.client, w.server} {
		if n.addr == b.Dst && !held {
			n.hear(b.Src, b.Buf)
		}
	}
	return nil
}

// capture returns what is sent while f runs, none of which arrives.
func (w *wire) capture(f func()) []*link.Batch {
	w.hold(true)
	f()
	synctest.Wait()
	return w.hold(false)
}

func (w *wire) hold(held bool) (sent []*link.Batch) {
	w.mu.Lock()
	defer w.mu.Unlock()
	sent, w.sent, w.held = w.sent, nil, held
	return sent
}

func onWire(t *testing.T, f func(*testing.T, *wire)) {
	synctest.Test(t, func(t *testing.T) {
		w := new(wire)
		open := func(addr string) *node {
			n := &node{addr: netip.MustParseAddrPort(addr), wire: w, drops: make(map[packet.DropReason]int)}
			n.Endpoint = New(Config{
				TLS: certainly(ConfigFor(bytes.Repeat([]byte{1}, KeyLen))), Port: packet.Port, Send: w.send, Drop: n.count,
				Unanswered: func(link.Envelope, ID) {}, Device: n,
			})
			return n
		}
		w.client, w.server = open("10.0.0.1:4791"), open("10.0.0.2:4791")
		defer w.client.Close()
		defer w.server.Close()
		f(t, w)
	})
}

func (w *wire) connect(t *testing.T) (dialled, accepted *Session) {
	dialled = certainly(w.client.Dial(t.Context(), link.Envelope{Src: w.client.addr, Dst: w.server.addr}, ""))
	synctest.Wait()
	return dialled, w.server.session(dialled.peerID)
}

func say(s *Session, n int) error {
	payload := binary.BigEndian.AppendUint64(make([]byte, link.BTHLen), uint64(n))
	return s.send(&link.Batch{Envelope: s.Route(), Buf: append(payload, 0, 0, 0, 0)})
}

func TestKeysChangeBeforeTheirLimit(t *testing.T) {
	const limit, packets = 64, 1000
	for _, answers := range []bool{false, true} {
		onWire(t, func(t *testing.T, w *wire) {
			w.client.keyLimit, w.server.keyLimit = limit, limit
			a, b := w.connect(t)
			for i := range packets {
				if err := say(a, i); err != nil || a.out.number-a.out.first > limit || answers && say(b, i) != nil {
					t.Fatalf("packet %d: %v", i, err)
				}
			}
			if a.out.generation() < packets/limit || len(w.server.opened) != packets || len(w.server.drops)+len(w.client.drops) > 0 {
				t.Errorf("after %d updates %d packets have come, and the drops are %v", a.out.generation(), len(w.server.opened), w.server.drops)
			}
		})
	}
}

// A client of an earlier release ignores the signal to renew.
func TestAServerVerifiesAgainForAClientThatCannotRenew(t *testing.T) {
	for _, renews := range []bool{false, true} {
		onWire(t, func(t *testing.T, w *wire) {
			a, b := w.connect(t)
			age := func() {
				b.validity.Store(&validity{until: time.Now()})
				if b.Admits(0) {
					t.Error("a stale session admits a connection")
				}
				synctest.Wait()
			}
			b.peerRenews = renews
			if age(); !b.Admits(0) || a.Admits(0) {
				t.Error("a valid certificate is refused, or the client was not told to renew")
			}
			w.server.trust.given.ClientCAs = x509.NewCertPool()
			if age(); b.Admits(0) || (a.Err() == nil) != renews {
				t.Errorf("with an invalid certificate the session admits %t, and has ended with %v", b.Admits(0), a.Err())
			}
		})
	}
}

// The client repeats its retry request meanwhile, and takes another ID for the sign of a restart.
func TestASlowHandshakeGoesOnIntoTheNextEpoch(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		w.server.trust.given.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			time.Sleep(time.Second)
			return nil, nil
		}
		time.Sleep(handshakeTime - time.Second/2)
		route := link.Envelope{Src: w.client.addr, Dst: w.server.addr}
		err := w.client.Send(&link.Batch{Envelope: route, Buf: make([]byte, link.BTHLen+icrcLen)})
		time.Sleep(handshakeTime)
		if synctest.Wait(); err != nil || len(w.server.opened) != 1 {
			t.Errorf("the datagram that waited has not come: %v, %v", err, w.client.drops)
		}
	})
}

func TestKeysThatCannotChangeAreNotOverused(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		const limit = 64
		w.client.keyLimit = limit
		a, _ := w.connect(t)
		a.out.proven = false
		var err error
		sent := w.capture(func() {
			for err == nil {
				err = say(a, 0)
			}
		})
		if !errors.Is(err, errWornOut) || len(sent) > limit || a.out.generation() != 0 {
			t.Errorf("after %d packets: %v", len(sent), err)
		}
	})
}

func TestLatePacketsOutliveAnUpdateForAWhile(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		a, _ := w.connect(t)
		late := w.capture(func() { _, _ = say(a, 1), say(a, 2) })
		a.out.update()
		_ = say(a, 3)
		w.server.hear(w.client.addr, late[0].Buf)
		time.Sleep(2 * oldKeysTime)
		w.server.hear(w.client.addr, late[1].Buf)
		if len(w.server.opened) != 2 || w.server.drops[packet.DropForged] != 1 {
			t.Errorf("%d packets have come, and the drops are %v", len(w.server.opened), w.server.drops)
		}
	})
}

func TestACopyFromAnotherAddressDrawsOnlyAChallenge(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		a, b := w.connect(t)
		b.translated = true
		victim, request := netip.MustParseAddrPort("10.0.0.3:53"), w.capture(func() { _ = say(a, 1) })[0].Buf
		drawn := 0
		for _, sent := range w.capture(func() {
			for i := range 100 {
				w.server.hear(victim, request)
				_ = say(b, i)
				time.Sleep(challengeGap)
			}
		}) {
			if sent.Dst == victim {
				drawn += len(sent.Buf)
			}
		}
		if drawn == 0 || drawn > 3*len(request) {
			t.Errorf("%d bytes have drawn %d", len(request), drawn)
		}
	})
}

func TestARelayDoesNotKeepThePath(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		a, b := w.connect(t)
		b.translated = true
		relay, request := netip.MustParseAddrPort("10.0.0.3:53"), w.capture(func() { _ = say(a, 1) })[0].Buf
		challenge := w.capture(func() { w.server.hear(relay, request) })[0].Buf
		w.server.hear(relay, w.capture(func() { w.client.hear(w.server.addr, challenge) })[0].Buf)
		if _ = say(b, 2); len(w.client.opened) != 1 {
			t.Errorf("the server sends to %v", b.out.to)
		}
	})
}

func requestFrom(id ID) []byte {
	k, _ := initialKeys(id)
	return sealLong(k, Header{Src: id}, 0, ID(0).append([]byte{requestFrame}))
}

// enter asks for a retry, and returns what seals frames for the handshake that the answer allows.
func (w *wire) enter(from netip.AddrPort, id ID) func(Kind, []byte) []byte {
	answer, _ := ParseHeader(w.capture(func() { w.server.hear(from, requestFrom(id)) })[0].Buf)
	k, _ := initialKeys(id)
	return func(kind Kind, frame []byte) []byte { return sealLong(k, Header{kind, answer.Src, id}, 1, frame) }
}

func (n *node) underWay() int {
	n.Endpoint.mu.Lock()
	defer n.Endpoint.mu.Unlock()
	return len(n.handshakes) + len(n.accepts)
}

func TestAnUnprovenAddressCostsNothing(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		own, forged := netip.MustParseAddrPort("10.0.0.3:1"), netip.MustParseAddrPort("10.0.0.4:1")
		first := w.enter(own, 7)(Initial, []byte{dataFrame, 0, 0, 1})
		sent := w.capture(func() {
			w.server.hear(forged, requestFrom(7))
			w.server.hear(forged, first)
			time.Sleep(2 * handshakeTime)
			w.server.hear(own, first) // too late
		})
		if len(sent) != 1 || len(sent[0].Buf) > len(requestFrom(7)) || w.server.underWay() != 0 || w.server.drops[packet.DropUnknownSession] != 2 {
			t.Errorf("%d packets were sent, and the drops are %v", len(sent), w.server.drops)
		}
	})
}

func TestStalledHandshakesAreBounded(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		stall := func(host byte) {
			for id := range ID(100) {
				from := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 1, 0, host}), 1)
				w.server.hear(from, w.enter(from, id+1)(Initial, []byte{dataFrame, 0, 0, 1}))
			}
		}
		stall(0)
		start := time.Now()
		if w.connect(t); time.Since(start) > 0 {
			t.Errorf("one host has held up another for %v", time.Since(start))
		}
		for host := range byte(8) {
			stall(host + 1)
		}
		if n := w.server.underWay(); n != maxAccepting+maxAccepting/maxAcceptingPerHost {
			t.Errorf("%d handshakes and hosts are kept", n)
		}
		if time.Sleep(handshakeTime + time.Second); w.server.underWay() != 0 {
			t.Error("some have outlasted their time")
		}
	})
}

func TestADeadPeerLeavesRoomForOthers(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		b := link.Batch{Envelope: link.Envelope{Src: w.client.addr, Dst: netip.MustParseAddrPort("10.0.0.3:1")}, Buf: make([]byte, 1000)}
		for w.client.Send(&b) == nil {
		}
		b.Dst = w.server.addr
		err := w.client.Send(&b)
		if synctest.Wait(); err != nil || len(w.server.opened) != 1 {
			t.Errorf("%d packets have come: %v", len(w.server.opened), err)
		}
	})
}

func TestIdleSessionsAreForgotten(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		old, _ := w.connect(t)
		if time.Sleep(5 * idleTime); len(w.client.Sessions())+len(w.server.Sessions()) > 0 {
			t.Error("a session is left")
		}
		if next, _ := w.connect(t); next == old {
			t.Error("a dial has found the old one")
		}
	})
}

func TestAForgedRefusalDoesNotStopAHandshake(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		done := make(chan error)
		request := w.capture(func() {
			go func() {
				_, err := w.client.Dial(t.Context(), link.Envelope{Src: w.client.addr, Dst: w.server.addr}, "")
				done <- err
			}()
		})[0]
		header, _ := ParseHeader(request.Buf)
		_, k := initialKeys(header.Src)
		w.client.hear(w.server.addr, sealLong(k, Header{Dst: header.Src, Src: 1}, 0, []byte{alertFrame, 40}))
		w.client.Explain(header.Src, link.ErrEncryption)
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
}

// The input is frames with a length before each. They go to both roles, as they are and sealed
// with the keys that anybody can derive. A session beside them must carry on.
func FuzzHandshake(f *testing.F) {
	f.Add([]byte{4, dataFrame, 0, 0, 1, 7, dataFrame, 0, 1, 0, 0, 1, 0, 2, alertFrame, 40, 1, retryFrame})
	f.Add(append([]byte{byte(len(requestFrom(9)))}, requestFrom(9)...))
	f.Fuzz(func(t *testing.T, input []byte) {
		onWire(t, func(t *testing.T, w *wire) {
			a, b := w.connect(t)
			stranger := netip.MustParseAddrPort("10.0.0.3:1")
			toServer := w.enter(stranger, 7)
			h := certainly(w.client.current(target{w.client.addr, stranger, "x"}).begin(nil))
			_, k := initialKeys(h.id)
			for rest := input; len(rest) > 1; synctest.Wait() {
				n := min(max(int(rest[0]), 1), len(rest)-1)
				frame, kind := rest[1:1+n], Kind(n/200)
				rest = rest[1+n:]
				w.server.hear(stranger, frame)
				w.server.hear(stranger, toServer(kind, frame))
				w.server.hear(w.client.addr, append(b.id.append([]byte{shortFlags}), frame...))
				w.client.hear(stranger, sealLong(k, Header{kind, h.id, 5}, 0, frame))
			}
			if errors.Join(say(a, 1), say(b, 1)) != nil || len(w.server.opened) != 1 || len(w.client.opened) != 1 || len(w.server.Sessions()) != 1 {
				t.Error("the session has not been left alone")
			}
		})
	})
}

// The input is what an authentic peer may put in a packet.
func FuzzPayload(f *testing.F) {
	f.Add([]byte{controlOpcode, byte(ping), 0, 0, 0, 0, 0, 0, 0, 1})
	f.Add(make([]byte, 40))
	f.Fuzz(func(t *testing.T, payload []byte) {
		onWire(t, func(t *testing.T, w *wire) {
			a, _ := w.connect(t)
			if len(payload) == 0 || len(payload) > maxLongLen {
				return
			}
			_ = a.transmit(&link.Batch{Envelope: a.Route(), Buf: payload}, 0, netip.AddrPort{})
			if got := w.server.opened; len(payload) >= link.BTHLen != (len(got) == 1 && bytes.Equal(got[0], append(slices.Clone(payload), 0, 0, 0, 0))) {
				t.Errorf("%x has come", got)
			}
		})
	})
}
