package qp

import (
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
)

// calmPair returns two connected queue pairs in a world without faults.
func calmPair(attr Attr) (w *world, a, b *simDriver) {
	w = newWorld(1)
	w.weather.delay, w.timerLag = 10*time.Microsecond, time.Nanosecond
	for _, d := range []**simDriver{&a, &b} {
		h := w.newHost(hostConfig{socketBuffer: 4 << 20, queues: 1})
		*d = h.newDriver(Config{SendCQ: h.newCQ(256), SendDepth: 256, SignalAll: true})
	}
	succeed(a.q.Connect(b.q.Endpoint(), attr))
	succeed(b.q.Connect(a.q.Endpoint(), attr))
	return w, a, b
}

func TestRequestsBeforeALocalFailureComplete(t *testing.T) {
	w, a, b := calmPair(Attr{Timeout: new(time.Duration(0))})
	target := result(b.host.pd.Register(make([]byte, 100), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}))
	local := result(a.host.pd.Register(make([]byte, 100), mr.Config{Access: mr.WindowBind}))
	binding := result(a.host.pd.NewWindow(mr.Type2)).Binding(local.Span(0, 1), mr.RemoteRead)
	result(a.q.PostSend(
		SendWR{Op: BindWindow, Bind: &binding},
		SendWR{Op: Read, Remote: target.Remote()},
		SendWR{Op: Write, Remote: target.Remote()},
		SendWR{Op: Write, Remote: target.Remote(), SGL: []mr.Span{local.Span(1, 100)}},
	))
	w.run(time.Second)
	got := drainCQ(a.q.cfg.SendCQ)
	if len(got) != 4 || got[2].Status != Success || got[3].Status != LocalProtectionError {
		t.Errorf("got %+v, want three successes and a protection error", got)
	}
}

func TestProbesStopOnAPathThatIsJustSlow(t *testing.T) {
	w, a, _ := calmPair(Attr{})
	exchange := func(times int) (probes uint64) {
		before := a.q.Stats().Probes
		for range times {
			result(a.q.PostSend(SendWR{Op: Write}))
			w.run(time.Hour)
			drainCQ(a.q.cfg.SendCQ)
		}
		return a.q.Stats().Probes - before
	}
	for _, w.weather.delay = range []time.Duration{5 * time.Millisecond, 150 * time.Millisecond} {
		if early, late := exchange(8), exchange(8); early == 0 || late > 0 {
			t.Errorf("delay %v: %d probes at first and %d later, want some and none", w.weather.delay, early, late)
		}
	}
}

// A pattern is a Store whose bytes follow from their place. It takes writes only
// of those bytes, once and in order.
type pattern struct{ written int64 }

func patternAt(offset int64) []byte {
	const period = 200_003 // a prime, so that a packet in the wrong place shows
	return noisePool()[offset%period:]
}

func (*pattern) ReadAt(p []byte, offset int64) (int, error) { return copy(p, patternAt(offset)), nil }

func (s *pattern) WriteAt(p []byte, offset int64) (int, error) {
	if offset != s.written || string(p) != string(patternAt(offset)[:len(p)]) {
		return 0, errors.New("wrong bytes, or in the wrong place")
	}
	s.written += int64(len(p))
	return len(p), nil
}

func (h *simHost) newPattern(size int) (*pattern, *mr.Region) {
	p := new(pattern)
	return p, result(h.pd.RegisterStore(p, size, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}))
}

// hugeSize is 2 GiB with -sim.long, which at MTU 256 is half of all PSNs.
func hugeSize() int {
	if *simLong {
		return longestMessage
	}
	return 16 << 20
}

func TestHugeMessages(t *testing.T) {
	size := hugeSize()
	for _, op := range []Opcode{Write, Send, Read} {
		w, a, b := calmPair(Attr{MTU: 256})
		near, local := a.host.newPattern(size)
		far, remote := b.host.newPattern(size)
		result(b.q.PostRecv(RecvWR{SGL: []mr.Span{remote.Span(0, size)}}))
		result(a.q.PostSend(
			SendWR{Op: op, SGL: []mr.Span{local.Span(0, size)}, Remote: remote.Remote()},
			SendWR{Op: Write}, // the sequence goes on
		))
		w.run(time.Hour)
		got := drainCQ(a.q.cfg.SendCQ)
		if len(got) != 2 || got[0].Len != size || got[1].Err != nil || near.written+far.written != int64(size) {
			t.Errorf("%v placed %d of %d bytes, and completed as %+v", op, near.written+far.written, size, got)
		}
		if got := drainCQ(b.q.cfg.RecvCQ); op == Send && (len(got) != 1 || got[0].Len != size) {
			t.Errorf("the receive completed as %+v", got)
		}
	}
}

// rxe asks for a whole READ at once.
func TestOneHugeReadRequestIsServedInBoundedMemory(t *testing.T) {
	size := hugeSize()
	w, a, b := calmPair(Attr{MTU: 256})
	_, source := b.host.newPattern(size)
	psn, remote := a.q.Endpoint().PSN, source.Remote()
	request := func(psn packet.PSN, offset, length int) {
		w.weather.loss = 0
		a.q.flow.SendFreely(path.Burst, func(t *path.Turn) {
			p := packet.Packet{BTH: packet.BTH{Opcode: packet.RCReadRequest, PKey: packet.DefaultPKey, DestQP: b.q.QPN(), PSN: psn}}
			p.RETH = packet.RETH{Addr: remote.Addr + uint64(offset), RKey: remote.Key, Length: uint32(length)}
			p.Frame(t.Add(p.Opcode.Len(0), 0), 0)
		})
		a.q.flow.End()
		w.weather.loss = 1 // responses that waited in the network would count in the heap
	}
	var served pattern
	w.onSend = func(to *simHost, p *packet.Packet) {
		if to == a.host && p.PSN == psn.Add(int(served.written/256)) {
			result(served.WriteAt(p.Payload, served.written))
		}
	}
	w.maxPause = time.Microsecond
	var steps, peak uint64
	before := liveHeap()
	b.afterStep = func() {
		if steps++; steps&(steps-1) == 0 {
			peak = max(peak, liveHeap())
		}
	}
	request(psn, 0, size)
	w.run(time.Hour)
	if served.written != int64(size) || steps < uint64(size/path.Burst) || peak > before+2<<20 {
		t.Errorf("served %d of %d bytes in %d steps, while the heap went from %d to %d", served.written, size, steps, before, peak)
	}

	served.written = 0
	request(psn, 0, 256) // as far back as a duplicate can be
	if w.run(time.Hour); served.written != 256 {
		t.Errorf("a retry from the start drew %d bytes, want 256", served.written)
	}
}

func liveHeap() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}

func TestTurnsEndBetweenBatches(t *testing.T) {
	const length, fewestSends = 1 << 20, 18 // the first two packets, and 254 by fifteens
	w, a, b := calmPair(Attr{})
	target := result(b.host.pd.Register(make([]byte, length), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite}))
	for range 4 { // until the window has opened
		a.host.sends = 0
		result(a.q.PostSend(SendWR{Op: Write, Remote: target.Remote(), SGL: []mr.Span{mr.Bytes(make([]byte, length))}}))
		w.run(time.Second)
	}
	if a.host.sends != fewestSends {
		t.Errorf("a WRITE of 1 MiB took %d sends, want %d", a.host.sends, fewestSends)
	}
}

func TestMessagesOfAnyLengthFillTheirSends(t *testing.T) {
	const count, mtu = 250, 1024
	for _, c := range []struct {
		least, most int
		cutsShort   bool
	}{{4096, 4096, false}, {2500, 2500, false}, {1025, 32000, false}, {64, 1000, true}} {
		for _, op := range []Opcode{Write, Read} {
			w, a, b := calmPair(Attr{MTU: mtu})
			target := result(b.host.pd.Register(make([]byte, 1<<20), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}))
			move := func(requests int, length func() int) (bytes int) {
				list := make([]SendWR, requests)
				for i := range list {
					list[i] = SendWR{Op: op, SGL: []mr.Span{mr.Bytes(make([]byte, length()))}, Remote: target.Remote()}
					bytes += list[i].SGL[0].Len()
				}
				result(a.q.PostSend(list...))
				w.run(time.Hour)
				if done := drainCQ(a.q.cfg.SendCQ); len(done) != requests || done[requests-1].Err != nil {
					t.Fatalf("%d of %d requests completed", len(done), requests)
				}
				return bytes
			}
			move(8, target.Len) // which opens the window, and has the ends learn of each other
			set := a.q.set
			set.CutsShort = c.cutsShort
			a.q.setSettings(set)
			sender := map[Opcode]*simDriver{Write: a, Read: b}[op]
			sends, sent := sender.host.sends, sender.q.Stats().BytesSent
			bytes := move(count, func() int { return c.least + w.rand.IntN(c.most-c.least+1) })
			if sends, sent = sender.host.sends-sends, sender.q.Stats().BytesSent-sent; sends > count/10+bytes/(32<<10) || sent > uint64(bytes+bytes/40+64*count) {
				t.Errorf("%v of %+v: %d bytes took %d sends and %d bytes", op, c, bytes, sends, sent)
			}
		}
	}
}
