package qp_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/goroce/roce/internal/dev/emulator"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// The tests of docs/memory-model.md. They use plain loads and stores wherever it
// allows them, so that the race detector checks it. A test network's locks can
// hide a race, which is why they also run over sockets.

// A side is one end of a connection with no more than these tests need.
type side struct {
	dev    *transport.Device
	qp     *qp.QP
	cq     *qp.CQ
	buf    []byte
	region *mr.Region
}

func newSide(dev *transport.Device, shared bool) *side {
	s, pd := &side{dev: dev, cq: must(dev.NewCQ(256)), buf: make([]byte, 1<<17)}, dev.NewPD()
	s.qp = must(dev.NewQP(pd, qp.Config{SendCQ: s.cq}))
	s.region = must(pd.Register(s.buf, mr.Config{Access: readWrite | mr.RemoteAtomic, Shared: shared}))
	return s
}

func openUDP(t testing.TB, cfg transport.Config) *transport.Device {
	cfg.Addr = "127.0.0.1:0"
	cfg.Portable = cpu.IsBigEndian && emulator.Running // which garbles the offloads' segment sizes
	dev := must(transport.Open(cfg))
	t.Cleanup(func() { ok(t, dev.Close()) })
	return dev
}

func connectSides(t testing.TB, first, second *transport.Device, shared bool) (a, b *side) {
	a, b = newSide(first, shared), newSide(second, shared)
	ok(t, a.qp.Connect(b.qp.Endpoint(), qp.Attr{}))
	ok(t, b.qp.Connect(a.qp.Endpoint(), qp.Attr{}))
	return a, b
}

// everywhere runs the two halves of a pattern side by side, over UDP and in memory.
func everywhere(t *testing.T, shared bool, client, owner func(t *testing.T, s *side, peer mr.Remote)) {
	for name, open := range map[string]func(*testing.T) (*transport.Device, *transport.Device){
		"UDP": func(t *testing.T) (_, _ *transport.Device) {
			return openUDP(t, transport.Config{}), openUDP(t, transport.Config{})
		},
		"memory": func(t *testing.T) (_, _ *transport.Device) {
			n := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: rocetest.Link{Duplicate: 0.1}})
			return n.NewHost().NewEnd(endConfig{}).Device, n.NewHost().NewEnd(endConfig{}).Device
		},
	} {
		t.Run(name, func(t *testing.T) {
			first, second := open(t)
			a, b := connectSides(t, first, second, shared)
			var wg sync.WaitGroup
			defer wg.Wait()
			wg.Go(func() { client(t, a, b.region.Remote()) })
			owner(t, b, a.region.Remote())
		})
	}
}

func (s *side) do(t *testing.T, wrs ...qp.SendWR) {
	if err := s.qp.Do(t.Context(), wrs...); err != nil {
		panic(err) // Fatal would leave the other half waiting
	}
}

func (s *side) tell(t *testing.T) { s.do(t, qp.SendWR{Op: qp.Send}) }

func (s *side) hear(t *testing.T) {
	must(s.qp.PostRecv(qp.RecvWR{}))
	must(s.cq.Wait(t.Context(), make([]qp.Completion, 1)))
}

func filled(v, n int) []byte { return bytes.Repeat([]byte{byte(v)}, n) }

func checkFilled(t *testing.T, p []byte, v int) {
	if bytes.Count(p, []byte{byte(v)}) != len(p) {
		t.Errorf("the bytes are not all %d", byte(v))
	}
}

const (
	rounds = 20
	block  = 5*mtu + 3
)

func TestReceiveMakesEarlierWritesVisibleInOrder(t *testing.T) {
	everywhere(t, false, func(t *testing.T, s *side, peer mr.Remote) {
		for i := range rounds {
			s.do(t,
				qp.SendWR{Op: qp.Write, SGL: plain(filled(-1, block)), Remote: peer},
				qp.SendWR{Op: qp.Write, SGL: plain(filled(i, block)), Remote: peer},
				qp.SendWR{Op: qp.Send})
			s.hear(t)
		}
	}, func(t *testing.T, s *side, _ mr.Remote) {
		for i := range rounds {
			s.hear(t)
			checkFilled(t, s.buf[:block], i)
			clear(s.buf)
			s.tell(t)
		}
	})
}

func TestPostPublishesABufferAndAReceiveTakesItBack(t *testing.T) {
	everywhere(t, false, func(t *testing.T, s *side, peer mr.Remote) {
		for i := range rounds {
			s.hear(t)
			s.do(t, qp.SendWR{Op: qp.Read, SGL: plain(s.buf[:block]), Remote: peer}, qp.SendWR{Op: qp.Send, Flags: qp.Fence})
			checkFilled(t, s.buf[:block], i)
		}
	}, func(t *testing.T, s *side, _ mr.Remote) {
		for i := range rounds {
			copy(s.buf, filled(i, block))
			s.tell(t)
			s.hear(t)
		}
	})
}

func TestRegionCallsNeedNoMessage(t *testing.T) {
	everywhere(t, false, func(t *testing.T, s *side, peer mr.Remote) {
		for i := range rounds {
			s.do(t, qp.SendWR{Op: qp.Write, SGL: plain(filled(i+1, 100)), Remote: peer})
		}
	}, func(t *testing.T, s *side, _ mr.Remote) {
		for seen := uint64(0); seen < rounds; {
			seen = must(s.region.WaitWrite(t.Context(), seen))
			s.region.Do(func(buf []byte) { checkFilled(t, buf[:100], int(buf[0])) })
		}
		checkFilled(t, s.buf[:100], rounds)
	})
}

func TestRevokingFencesAnOldWriter(t *testing.T) {
	for name, revoke := range map[string]func(*side) error{
		"deregister":    func(s *side) error { return s.region.Deregister() },
		"region access": func(s *side) error { return s.region.SetAccess(0) },
		"QP access":     func(s *side) error { return s.qp.Modify(qp.RTS, qp.Attr{Access: new(mr.RemoteRead)}) },
		"ERR":           func(s *side) error { return s.qp.Modify(qp.Err, qp.Attr{}) },
	} {
		t.Run(name, func(t *testing.T) {
			writers, stopped := make(chan *side, 1), make(chan struct{})
			everywhere(t, false, func(t *testing.T, s *side, peer mr.Remote) {
				writers <- s
				for s.qp.Do(t.Context(), qp.SendWR{Op: qp.Write, SGL: plain(filled(1, 1<<17)), Remote: peer}) == nil {
					continue
				}
				stopped <- struct{}{}
			}, func(t *testing.T, s *side, _ mr.Remote) {
				must(s.region.WaitWrite(t.Context(), 40))
				ok(t, revoke(s))
				clear(s.buf)
				if writer := <-writers; name == "ERR" {
					writer.qp.Fail(nil) // or it would retry for seconds
				}
				<-stopped
				checkFilled(t, s.buf, 0)
			})
		})
	}
}

func TestRemoteAtomicsAreAtomicWithLocalOnes(t *testing.T) {
	const remoteAdds = 200
	everywhere(t, true, func(t *testing.T, s *side, peer mr.Remote) {
		for range remoteAdds {
			s.do(t, qp.SendWR{Op: qp.FetchAdd, Add: 1 << 32, SGL: plain(make([]byte, 8)), Remote: peer})
		}
	}, func(t *testing.T, s *side, _ mr.Remote) {
		word, localAdds := must(s.region.Word(0)), uint64(0)
		for seen := uint64(0); seen < remoteAdds; seen = must(s.region.WaitWrite(t.Context(), seen)) {
			for range 1000 {
				word.Add(1)
				localAdds++
			}
		}
		equal(t, "the word", word.Load(), remoteAdds<<32+localAdds)
	})
}

func TestRecordsAreRaceFree(t *testing.T) {
	everywhere(t, true, func(t *testing.T, s *side, peer mr.Remote) {
		nudge := qp.SendWR{Op: qp.Write, SGL: plain([]byte{1}), Remote: peer.Slice(1<<16, 1)}
		for p, version := make([]byte, block), uint64(0); version < rounds; s.do(t, nudge) {
			version = must(s.qp.ReadRecord(t.Context(), peer, p))
			checkFilled(t, p, int(version))
		}
	}, func(t *testing.T, s *side, _ mr.Remote) {
		record, seen := must(s.region.Record(0, block)), uint64(0)
		for i := range rounds {
			seen = must(s.region.WaitWrite(t.Context(), seen))
			must(record.Write(filled(i+1, block)))
		}
	})
}

func TestLateDuplicateReadOverUDP(t *testing.T) {
	requests, answered := make(chan []byte, 16), make(chan struct{}, 16)
	client := openUDP(t, transport.Config{Tap: func(d packet.Datagram) {
		if packet.Opcode(d.Payload[0]) == packet.RCReadRequest {
			requests <- bytes.Clone(d.Payload)
		}
	}, OnDrop: func(d packet.Drop) {
		if d.Reason == packet.DropStaleResponse {
			answered <- struct{}{}
		}
	}})
	a, b := connectSides(t, client, openUDP(t, transport.Config{}), false)
	a.do(t, qp.SendWR{Op: qp.Read, SGL: plain(make([]byte, 8)), Remote: b.region.Remote()})
	must(a.qp.PostSend(qp.SendWR{Op: qp.Send}))
	b.hear(t)

	// The duplicate comes from another port, and passes no lock that the owner does.
	replay := newReplayer(t, b.dev.Addr(), <-requests)
	var owner sync.WaitGroup
	owner.Go(func() { clear(b.buf) })
	replay()
	<-answered
	owner.Wait()
	equal(t, "state", b.qp.State(), qp.RTS)
}

func TestLateDuplicateRead(t *testing.T) {
	each(t, endConfig{}, map[string]bool{"key lives": false, "key is gone": true}, func(t *testing.T, gone bool, a, b *end) {
		late := a.Network.Hold(rocetest.Match{If: rocetest.Opcode(packet.RCReadRequest)})
		receive(b, 1)
		ok(t, a.QP.Do(t.Context(), request(qp.Read, a, b, 8), qp.SendWR{Op: qp.Send, Flags: qp.Fence}))
		b.NextRecv()
		if gone {
			ok(t, b.Region.Deregister())
		}
		go late.Release()
		clear(b.Buf)
		wantDrops(t, a, packet.DropStaleResponse, 1)
		equal(t, "refused", b.QP.Stats().NAKsSent == 1, gone)
		wantState(t, qp.RTS, a, b)
		equal(t, "data", string(contents(a)[:8]), string(pattern(2, 8)))
	})
}

func TestUnfencedReadMaySeeALaterWrite(t *testing.T) {
	each(t, endConfig{}, map[string]qp.SendFlags{"unfenced": 0, "fenced": qp.Fence}, func(t *testing.T, flags qp.SendFlags, a, b *end) {
		a.Network.Drop(rocetest.Match{From: b.Host})
		got, write := make([]byte, 8), request(qp.Write, a, b, 8)
		write.Flags = flags
		ok(t, a.QP.Do(t.Context(), qp.SendWR{Op: qp.Read, SGL: plain(got), Remote: b.Region.Remote()}, write))
		equal(t, "the READ saw the WRITE", bytes.Equal(got, pattern(1, 8)), flags == 0)
	})
}

var sharedMemory = endConfig{Region: mr.Config{Shared: true}, Size: 1 << 17}

func TestValueAndCounterTear(t *testing.T) {
	onPair(t, sharedMemory, func(t *testing.T, a, b *end) {
		value, counter := must(b.Region.Word(0)), must(b.Region.Word(mtu))
		publish := func(n uint64) { value.Store(n); counter.Store(n) }
		publish(1)
		second := a.Network.Hold(rocetest.Match{If: rocetest.Opcode(packet.RCReadResponseLast), Count: rocetest.All})
		got := make([]byte, mtu+8)
		must(a.QP.PostSend(qp.SendWR{Op: qp.Read, Flags: qp.Signaled, SGL: plain(got), Remote: b.Region.Remote()}))
		<-second.Hit()
		publish(2)
		a.NextSend() // the retry's response is an Only, which is not held
		equal(t, "value and counter", [2]uint64{binary.NativeEndian.Uint64(got), binary.NativeEndian.Uint64(got[mtu:])}, [2]uint64{1, 2})
	})
}

// The first response to the data READ loses its second half, and the response to
// the last counter READ is late. Unfenced, that old counter vouches for data that
// was read again after a write.
func TestRecordReadsTearWithoutTheFence(t *testing.T) {
	const size = 2 * mtu
	for name, read := range map[string]func(a *end, record mr.Remote, p []byte) (trusted bool){
		"fenced": func(a *end, record mr.Remote, p []byte) bool {
			must(a.QP.ReadRecord(context.Background(), record, p))
			return true
		},
		"unfenced": func(a *end, record mr.Remote, p []byte) bool {
			var before, after [8]byte
			err := a.QP.Do(context.Background(),
				qp.SendWR{Op: qp.Read, SGL: plain(before[:]), Remote: record},
				qp.SendWR{Op: qp.Read, SGL: plain(p), Remote: record.Slice(8, size)},
				qp.SendWR{Op: qp.Read, SGL: plain(after[:]), Remote: record})
			return err == nil && before == after && before[0]%2 == 0
		},
	} {
		onPair(t, sharedMemory, func(t *testing.T, a, b *end) {
			must(b.Region.WriteAt(make([]byte, 8), 0))
			record := must(b.Region.Record(0, size))
			must(record.Write(filled(1, size)))
			lost := a.Network.Drop(rocetest.Match{If: rocetest.Opcode(packet.RCReadResponseLast)})
			late := a.Network.Hold(rocetest.Match{Nth: 2, If: func(p *packet.Packet) bool { return len(p.Payload) == 8 }})
			go func() {
				<-lost.Hit()
				time.Sleep(time.Microsecond)
				must(record.Write(filled(2, size)))
				time.Sleep(1500 * time.Microsecond) // one probe, for the rest of the data
				late.Release()
			}()
			p := make([]byte, size)
			trusted := read(a, record.Remote(), p)
			equal(t, name+" trusts a torn record", trusted && p[0] != p[size-1], name == "unfenced")
			settle()
		})
	}
}

func TestRecordsNeverTearUnderFaults(t *testing.T) {
	for _, size := range []int{16, 1000, mtu + 1, 64 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				link := rocetest.Link{Loss: 0.02, Duplicate: 0.05, Reorder: 0.05, Delay: 10 * time.Microsecond}
				a, b := rocetest.NewNetwork(t, rocetest.Config{Seed: 3, Link: link}).Pair(sharedMemory)
				record, stop := must(b.Region.Record(0, size)), make(chan struct{})
				defer close(stop)
				go func() {
					for v := 1; ; v++ {
						must(record.Write(filled(v, size)))
						select {
						case <-stop:
							return
						case <-time.After(300 * time.Microsecond):
						}
					}
				}()
				versions, reads := map[uint64]bool{}, uint64(0)
				for p := make([]byte, size); len(versions) < 100; reads++ {
					version := must(a.QP.ReadRecord(t.Context(), record.Remote(), p))
					checkFilled(t, p, int(version))
					versions[version] = true
				}
				served := b.QP.Stats()
				if fresh := served.PacketsReceived - served.Drops[packet.DropDuplicate] - served.Drops[packet.DropOutOfSequence]; fresh <= 3*reads {
					t.Errorf("%d reads took %d READs, so none was retried", reads, fresh)
				}
			})
		})
	}
}

// newReplayer returns a function that sends datagram to a device from a socket of
// the test's own.
func newReplayer(t *testing.T, to netip.AddrPort, datagram []byte) func() {
	socket := must(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	t.Cleanup(func() { ok(t, socket.Close()) })
	var flow packet.Flow
	flow.Reset(netip.MustParseAddrPort(socket.LocalAddr().String()), to)
	flow.Seal(datagram, packet.Ident{})
	return func() { must(socket.WriteToUDPAddrPort(datagram, to)) }
}
