package sealed

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/seal"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/transport"
)

// A scene is a connection that has carried secrets, and a second one that has ended.
type scene struct {
	*world
	server, client   *transport.Device
	accepted         <-chan *transport.Conn
	near, far        *transport.Conn
	memory           []byte
	region           *transport.Exposure
	outside, insides []packet.Datagram
}

var secret = []byte("the crown jewels")

func inScene(t *testing.T, f func(*testing.T, *scene)) {
	inWorld(t, func(t *testing.T, w *world) {
		s, cfg, ctx := &scene{world: w, memory: make([]byte, 1<<14)}, keyed(1), t.Context()
		inside := make(chan packet.Datagram, 1000)
		cfg.Tap = func(d packet.Datagram) {
			if d.Payload = slices.Clone(d.Payload); len(inside) < cap(inside)/2 {
				inside <- d
			}
		}
		s.server, s.client = w.open(cfg), w.open(keyed(1))
		s.accepted = acceptAll(s.server)
		s.near, s.far = must(s.client.DialWith(ctx, "10.0.0.1:1", transport.ConnConfig{PrivateData: secret})), <-s.accepted
		s.region = must(s.far.Expose(s.memory, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}))
		data := bytes.Repeat(secret, len(s.memory)/len(secret))
		must(0, errors.Join(s.near.Write(ctx, s.region.Remote(), data), s.near.Read(ctx, s.region.Remote(), data), s.near.Send(ctx, secret)))
		must(s.far.Recv(ctx, nil))
		must(0, must(s.client.Dial(ctx, "10.0.0.1:1")).Close())
		<-s.accepted
		time.Sleep(200 * time.Millisecond)
		for s.outside = w.take(); len(inside) > 0; {
			s.insides = append(s.insides, <-inside)
		}
		s.region.Do(func(memory []byte) { clear(memory) })
		f(t, s)
	})
}

// expectUntouched fails the test if memory or connections have changed.
func (s *scene) expectUntouched() {
	s.t.Helper()
	time.Sleep(30 * time.Second)
	ctx, back := s.t.Context(), make([]byte, len(s.memory))
	if err := errors.Join(s.near.Read(ctx, s.region.Remote(), back), s.near.Send(ctx, []byte("next"))); err != nil {
		s.t.Fatal(err)
	}
	if got := must(s.far.Recv(ctx, nil)); string(got.Data) != "next" || slices.Max(back) != 0 || len(s.accepted) > 0 || s.server.Stats().QPs != 2 {
		s.t.Errorf("the next message is %q, memory has %d, and the server %d queue pairs", got.Data, slices.Max(back), s.server.Stats().QPs)
	}
}

func TestTheWireShowsNoSecret(t *testing.T) {
	inScene(t, func(t *testing.T, s *scene) {
		remote := s.region.Remote()
		for _, hidden := range [][]byte{secret, binary.BigEndian.AppendUint32(nil, remote.Key.Uint32()), binary.BigEndian.AppendUint64(nil, remote.Addr)} {
			shows := func(d packet.Datagram) bool { return bytes.Contains(d.Payload, hidden) }
			if slices.ContainsFunc(s.outside, shows) || !slices.ContainsFunc(s.insides, shows) {
				t.Errorf("%q is on the wire, or was never sent", hidden)
			}
		}
	})
}

func TestMangledPacketsAreCountedAndChangeNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, mangle := range map[string]func(*packet.Datagram){
		"replayed":  func(*packet.Datagram) {},
		"reflected": func(d *packet.Datagram) { d.Src, d.Dst = d.Dst, d.Src },
		"moved":     func(d *packet.Datagram) { d.Src = netip.MustParseAddrPort("10.6.6.6:6") },
		"cut":       func(d *packet.Datagram) { d.Payload = d.Payload[:1+random.IntN(len(d.Payload)-1)] },
		"padded":    func(d *packet.Datagram) { d.Payload = append(d.Payload, 0) },
		"flipped":   func(d *packet.Datagram) { d.Payload[random.IntN(len(d.Payload))] ^= 1 << random.IntN(8) },
		"misheaded": func(d *packet.Datagram) { d.Payload[random.IntN(14)] ^= 1 << random.IntN(8) },
	} {
		inScene(t, func(t *testing.T, s *scene) {
			const rounds = 20
			before := drops(s.server) + drops(s.client)
			for range rounds {
				for _, i := range random.Perm(len(s.outside)) {
					d := s.outside[i]
					d.Payload = slices.Clone(d.Payload)
					mangle(&d)
					s.attacker.Inject(d)
					time.Sleep(time.Microsecond)
				}
			}
			s.expectUntouched()
			// A retry request from a new address is a new client's, so it is answered instead.
			if counted, sent := drops(s.server)+drops(s.client)-before, rounds*len(s.outside); counted < sent-rounds || name == "replayed" && counted != sent {
				t.Errorf("%s: %d of %d packets are counted", name, counted, sent)
			}
		})
	}
}

// In flight, a packet that is altered has not been seen before, so only its seal can stop it.
func TestAnAlteredPacketCannotTakeThePlaceOfTheTrueOne(t *testing.T) {
	inScene(t, func(t *testing.T, s *scene) {
		s.Partition(s.hosts[1], s.hosts[0], true)
		done := make(chan error)
		go func() { done <- s.near.Write(t.Context(), s.region.Remote(), secret) }()
		time.Sleep(time.Microsecond)
		write := s.take()[0]
		for bit := range 8 * len(write.Payload) {
			altered := write
			altered.Payload = slices.Clone(write.Payload)
			altered.Payload[bit/8] ^= 1 << (bit % 8)
			s.attacker.Inject(altered)
		}
		time.Sleep(5 * time.Millisecond)
		s.region.Do(func(memory []byte) {
			if slices.Max(memory) != 0 {
				t.Error("an altered packet has reached memory")
			}
		})
		s.attacker.Inject(write)
		must(0, <-done)
	})
}

// The attacker has even read the packets inside, and sends those in the clear.
func TestNothingIsTakenInTheClear(t *testing.T) {
	inScene(t, func(t *testing.T, s *scene) {
		for _, d := range s.insides {
			s.attacker.Inject(d)
			s.attacker.Inject(packet.Datagram{Src: d.Dst, Dst: d.Src, Payload: seal.NoticeOf(d.Payload)})
		}
		if s.expectUntouched(); s.server.Stats().Drops[packet.DropCleartext] == 0 {
			t.Errorf("the drops are %v", s.server.Stats().Drops)
		}
	})
}

func TestAServerCannotCallItsClientsListeners(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		client := w.open(keyed(1))
		host := must(w.NewHost(netip.MustParseAddr("10.0.0.2")))
		server, eng, _ := transport.OpenOn(engine.Env{Network: host}, keyed(1))
		defer server.Close()
		accepted, l := acceptAll(server), must(client.Listen(":2"))
		must(client.Dial(t.Context(), "10.0.0.2:1"))
		<-accepted
		back := eng.Seal.Sessions()[0].Route()
		eng.Manager.Connect(cm.Call{Path: back, Port: 2, Timeout: time.Second}, mad.REQ{Offer: mad.Offer{QPN: 99}, MTU: 256})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := l.Request(ctx); err == nil || client.Stats().Drops[packet.DropRefused] == 0 {
			t.Errorf("the request has come, or the drops are %v", client.Stats().Drops)
		}
	})
}

// Each datagram goes as it is, and with a right ICRC, to a device that encrypts and one that does not.
func FuzzStrangers(f *testing.F) {
	f.Add(cm.AppendPacket(nil, &mad.REQ{MTU: 256}))
	f.Add(cm.AppendPacket(nil, &mad.REJ{}))
	f.Add(seal.NoticeOf(make([]byte, link.BTHLen)))
	f.Add((&packet.Packet{BTH: packet.BTH{Opcode: packet.RCWriteOnly, PKey: packet.DefaultPKey, DestQP: 99}}).Append(nil))
	f.Fuzz(func(t *testing.T, input []byte) {
		inWorld(t, func(t *testing.T, w *world) {
			server, client := w.open(keyed(1)), w.open(keyed(1))
			w.open(transport.Config{})
			acceptAll(server)
			conn, from := must(client.Dial(t.Context(), "10.0.0.1:1")), netip.MustParseAddrPort("10.6.6.6:4791")
			for _, to := range []string{"10.0.0.3:4791", "10.0.0.1:4791"} {
				w.take()
				b := link.Batch{Envelope: link.Envelope{Src: from, Dst: netip.MustParseAddrPort(to)}, Buf: slices.Clone(input)}
				w.attacker.Inject(b.Datagram(input, packet.Ident{}))
				if len(input) >= packet.MinLen {
					b.SetICRC(false)
					w.attacker.Inject(b.Datagram(b.Buf, packet.Ident{}))
				}
				time.Sleep(time.Second)
			}
			drawn := 0
			for _, d := range w.take() {
				if d.Dst.Addr() == from.Addr() {
					drawn += len(d.Payload)
				}
			}
			if err := conn.Write(t.Context(), mr.Remote{}, nil); err != nil || drawn > 2*len(input) {
				t.Errorf("%d bytes were drawn, and the connection gives %v", drawn, err)
			}
		})
	})
}
