package stream_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// These tests speak the framing from its documentation, through plain verbs.

const (
	kindData = 1 + iota
	kindCredit
	kindEnd
	kindClose
	kindAbort
	kindOpen
	kindAccept
	kindRefer
	kindAsk
	kindGrant
	kindReturn

	recordLen = 16
	maxFrame  = 512 << 10
	assured   = 512 << 10
)

type record struct {
	kind, flags  byte
	stream, a, b uint32
	data         string
}

func dataAt(id, offset uint32, data string) record {
	return record{kindData, 0, id, offset, uint32(len(data)), data}
}

func (r record) charged() record {
	r.flags = 1
	return r
}

func encode(records ...record) (b []byte) {
	for _, r := range records {
		b, _ = binary.Append(append(b, r.kind, r.flags, 0, 0), binary.BigEndian, []uint32{r.stream, r.a, r.b})
		b = append(b, r.data...)
	}
	return b
}

// A rawLane is the far end of a lane. As an mr.Store it keeps all that is written to it.
type rawLane struct {
	*rocetest.End
	t           *testing.T
	own, remote mr.Remote

	mu      sync.Mutex
	arrived []byte
}

func newRawLane(t *testing.T, w *world) *rawLane {
	l := &rawLane{End: w.clientHost.NewEnd(rocetest.EndConfig{}), t: t}
	region, err := l.PD.RegisterStore(l, maxFrame, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite})
	check(t, err)
	l.own = region.Remote()
	return l
}

func (*rawLane) ReadAt([]byte, int64) (int, error) { return 0, io.EOF }

func (l *rawLane) WriteAt(p []byte, _ int64) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.arrived = append(l.arrived, p...)
	return len(p), nil
}

// write sends b in frames of some size.
func (l *rawLane) write(b []byte, size int) error {
	for frame := range slices.Chunk(b, size) {
		if err := l.QP.Do(l.t.Context(), qp.SendWR{Op: qp.Write, Remote: l.remote, SGL: []mr.Span{mr.Bytes(frame)}}); err != nil {
			return err
		}
	}
	return nil
}

func (l *rawLane) send(records ...record) {
	l.t.Helper()
	check(l.t, l.write(encode(records...), maxFrame))
}

// take returns the records that arrive within the next few round trips.
func (l *rawLane) take() (records []record) {
	time.Sleep(5 * time.Millisecond)
	l.mu.Lock()
	defer l.mu.Unlock()
	for b := l.arrived; ; {
		if b = bytes.TrimLeft(b, "\x00"); len(b) == 0 {
			l.arrived = nil
			return records
		}
		r := record{b[0], b[1], binary.BigEndian.Uint32(b[4:]), binary.BigEndian.Uint32(b[8:]), binary.BigEndian.Uint32(b[12:]), ""}
		if b = b[recordLen:]; r.kind == kindData {
			r.data, b = string(b[:r.b]), b[r.b:]
		}
		records = append(records, r)
	}
}

func (l *rawLane) expect(want ...record) {
	l.t.Helper()
	if got := l.take(); !slices.Equal(got, want) {
		l.t.Fatalf("got records %.40v, want %.40v", got, want)
	}
}

// A rawClient is the dialling end of a trunk.
type rawClient struct {
	t           *testing.T
	quick, bulk *rawLane
	ln          net.Listener
	window      uint32 // the server's
}

const rawWindow = 1 << 20

// newRawClient makes a trunk, and returns the server's end of stream 1.
func newRawClient(t *testing.T, w *world, cfg stream.Config) (*rawClient, net.Conn) {
	p := &rawClient{t: t, quick: newRawLane(t, w), bulk: newRawLane(t, w), ln: listen(t, w.server, cfg)}
	ours, bulk := hello(2, rawWindow), p.bulk.QP.Endpoint()
	for _, l := range []*rawLane{p.quick, p.bulk} {
		ours = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(ours, l.own.Addr), l.own.Key.Uint32())
	}
	ours = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(ours, uint32(bulk.QPN)), uint32(bulk.PSN))
	conn, err := w.client.Connect(t.Context(), p.ln.Addr().String(), p.quick.QP, transport.QPConnConfig{PrivateData: ours})
	check(t, err)

	info := conn.Info()
	word := func(offset int) uint32 { return binary.BigEndian.Uint32(info.PrivateData[offset:]) }
	if !bytes.HasPrefix(info.PrivateData, []byte("STRM\x02")) {
		t.Fatalf("the reply's hello is %x", info.PrivateData[:56])
	}
	for l, offset := range map[*rawLane]int{p.quick: 24, p.bulk: 36} {
		l.remote = mr.Remote{Addr: binary.BigEndian.Uint64(info.PrivateData[offset:]), Key: packet.RKeyFromUint32(word(offset + 8)), Length: maxFrame}
	}
	p.window = word(20)
	check(t, p.bulk.QP.Connect(qp.Endpoint{Addr: info.Remote.Device, QPN: packet.QPN(word(48)), PSN: packet.PSN(word(52))}, qp.Attr{MTU: info.MTU}))
	check(t, p.quick.write([]byte{0}, 1))
	return p, p.accept()
}

func (p *rawClient) accept() net.Conn {
	c, err := p.ln.Accept()
	check(p.t, err)
	p.t.Cleanup(func() { c.Close() })
	return c
}

func (p *rawClient) request(id uint32) record {
	return record{kind: kindOpen, stream: id, a: rawWindow, b: uint32(p.ln.Addr().(transport.Addr).Port)<<16 | 50_000}
}

func (p *rawClient) open(id uint32) net.Conn {
	p.t.Helper()
	p.quick.send(p.request(id))
	if got := p.quick.take(); len(got) != 1 || got[0].kind != kindAccept || got[0].stream != id || got[0].a != p.window {
		p.t.Fatalf("got records %v, want an Accept", got)
	}
	return p.accept()
}

func wantRead(t testing.TB, c net.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c, got); err != nil || string(got) != want {
		t.Fatalf("read %.40q and %v, want %.40q", got, err, want)
	}
}

func TestRecordsOnTheWire(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p, first := newRawClient(t, w, stream.Config{Window: 64 << 10})
		second := p.open(2)
		if port := second.RemoteAddr().(*net.TCPAddr).Port; port != 50_000 {
			t.Errorf("the client's port is %d", port)
		}
		p.quick.send(record{kind: kindOpen, stream: 3, a: rawWindow, b: 9 << 16})
		p.quick.expect(record{kind: kindRefer, stream: 3})

		// Frames cut records anywhere, and the bulk lane may overtake the quick one.
		p.bulk.send(dataAt(1, 3, "def"))
		check(t, p.quick.write(slices.Concat(encode(dataAt(2, 0, "other")), []byte{0, 0, 0}, encode(dataAt(1, 0, "abc"))), 7))
		wantRead(t, first, "abcdef")
		wantRead(t, second, "other")

		long := string(noise(40_000))
		write(t, first, []byte("short"))
		write(t, second, []byte(long))
		p.quick.expect(dataAt(1, 0, "short"))
		p.bulk.expect(dataAt(2, 0, long))

		p.bulk.send(dataAt(1, 6, long))
		wantRead(t, first, long)
		p.quick.expect(record{kind: kindCredit, stream: 1, a: 40_006})

		p.quick.send(record{kind: kindEnd, stream: 2, a: 9})
		p.bulk.send(dataAt(2, 5, "late"))
		wantAll(t, second, []byte("late"), nil)
		check(t, second.(*stream.Conn).CloseWrite())
		check(t, second.Close())
		p.quick.expect(record{kind: kindEnd, stream: 2, a: 40_000, b: 9}, record{kind: kindClose, stream: 2, a: 40_000, b: 9})

		p.quick.send(dataAt(2, 9, "skipped"), dataAt(1, 40_006, "last"), record{kind: kindAbort, stream: 1, b: 5})
		wantAll(t, first, []byte("last"), transport.ErrClosedByPeer)
		p.quick.expect()
	})
}

func TestAllowanceOnTheWire(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p, c := newRawClient(t, w, stream.Config{})
		data := string(noise(assured + 1000))
		p.quick.send(record{kind: kindAsk, a: 20_000})
		p.quick.expect(record{kind: kindGrant, a: 20_000})
		p.bulk.send(dataAt(1, 0, data[:assured]), dataAt(1, assured, data[assured:]).charged())
		p.quick.send(record{kind: kindReturn, a: 19_000})
		wantRead(t, c, data)
		p.quick.take()

		write(t, c, []byte(data))
		sent := func() (n uint32) {
			for _, r := range p.bulk.take() {
				if n += r.b; (r.a+r.b > assured) != (r.flags == 1) {
					t.Errorf("%d bytes at %d have flags %d", r.b, r.a, r.flags)
				}
			}
			return n
		}
		if n, asked := sent(), p.quick.take(); n != assured || len(asked) != 1 || asked[0].kind != kindAsk {
			t.Fatalf("without an allowance it sent %d bytes and %v", n, asked)
		}
		p.quick.send(record{kind: kindGrant, a: 64 << 20})
		if n := sent(); n != 1000 {
			t.Fatalf("with an allowance it sent %d more bytes", n)
		}
		time.Sleep(10 * time.Second)
		p.quick.expect(record{kind: kindReturn, a: 64<<20 - 1000})
	})
}

func TestViolationOnOneStreamSparesTheOthers(t *testing.T) {
	full := string(make([]byte, assured))
	for name, records := range map[string][]record{
		"beyond credit":    {dataAt(2, 2<<20, "x")},
		"beyond assurance": {dataAt(2, 0, full), dataAt(2, assured, "x")},
		"data twice":       {dataAt(2, 0, "abc"), dataAt(2, 2, "c")},
		"two early runs":   {dataAt(2, 5, "x"), dataAt(2, 9, "x")},
		"into the run":     {dataAt(2, 2, "x"), dataAt(2, 0, "abc")},
		"data after end":   {{kind: kindEnd, stream: 2, a: 1}, dataAt(2, 0, "ab")},
		"end before data":  {dataAt(2, 0, "ab"), {kind: kindEnd, stream: 2, a: 1}},
		"two ends":         {{kind: kindEnd, stream: 2, a: 1}, {kind: kindEnd, stream: 2, a: 2}},
		"invented credit":  {{kind: kindCredit, stream: 2, a: 1}},
		"huge window":      {{kind: kindCredit, stream: 2, b: 1 << 30}},
		"answer":           {{kind: kindAccept, stream: 2, a: rawWindow}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p, spared := newRawClient(t, w, stream.Config{})
				c := p.open(2)
				p.quick.send(append(records, dataAt(1, 0, "well"))...)
				if got := p.quick.take(); len(got) != 1 || got[0].kind != kindAbort || got[0].stream != 2 {
					t.Errorf("got records %v, want an Abort", got)
				}
				_, err := io.ReadAll(c)
				wantError(t, err, stream.ErrProtocol)
				wantRead(t, spared, "well")
			})
		})
	}
}

func TestViolationThatEndsTheTrunk(t *testing.T) {
	for name, r := range map[string]record{
		"unknown kind":       {kind: kindReturn + 1},
		"stream 0":           dataAt(0, 0, "x"),
		"stream not opened":  dataAt(3, 0, "x"),
		"open again":         {kind: kindOpen, stream: 2, a: rawWindow},
		"open out of turn":   {kind: kindOpen, stream: 4, a: rawWindow},
		"huge record":        {kind: kindData, stream: 1, b: maxFrame + 1},
		"invented allowance": dataAt(1, 0, "x").charged(),
		"invented return":    {kind: kindReturn, a: 1},
		"grant without ask":  {kind: kindGrant, a: 1},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p, first := newRawClient(t, w, stream.Config{})
				second := p.open(2)
				if p.quick.write(encode(r), maxFrame) == nil {
					t.Error("the frame was acknowledged")
				}
				wantAll(t, first, nil, stream.ErrProtocol)
				wantAll(t, second, nil, stream.ErrProtocol)
			})
		})
	}
}

func TestFloodOfRequestsTakesBoundedMemory(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p, first := newRawClient(t, w, stream.Config{})
		var requests []record
		for id := range uint32(140_000) {
			requests = append(requests, p.request(id+2))
		}
		flood := encode(requests...)
		w.Drop(rocetest.Match{From: w.serverHost, Count: rocetest.All, If: func(p *packet.Packet) bool { return len(p.Payload) > 0 }})
		before := liveHeap()
		check(t, p.quick.write(flood[:120_000*recordLen], maxFrame))
		if grown := liveHeap() - before; grown > 32<<20 {
			t.Errorf("the heap grew by %d bytes", grown)
		}
		_ = p.quick.write(flood[120_000*recordLen:], maxFrame)
		wantAll(t, first, nil, stream.ErrProtocol)
	})
}

// FuzzRecords has a client send anything to a server that echoes. Every stream must end, must
// read only bytes that were sent to it, and must leave nothing behind.
func FuzzRecords(f *testing.F) {
	f.Add([]byte{kindData, 1, 0, 200, kindOpen, 2, 0, 0, kindData | 0x80, 2, 0, 9, kindCredit, 1, 3, 1, kindClose, 2, 0, 0})
	f.Add([]byte{kindAsk, 0, 255, 0, kindData | 0x40, 1, 4, 1, kindData, 1, 252, 1, kindReturn, 0, 1, 0, kindEnd, 1, 0, 0})
	f.Add([]byte{kindOpen, 2, 0, 0, kindAbort | 0x40, 2, 0, 0, kindGrant, 0, 1, 0, kindRefer, 1, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		simulate(t, func(t *testing.T, w *world) {
			p, first := newRawClient(t, w, stream.Config{})
			var echoes sync.WaitGroup
			echo := func(c net.Conn, own byte) {
				var read bytes.Buffer
				_, _ = io.Copy(c, io.TeeReader(c, &read))
				if c.Close(); bytes.Count(read.Bytes(), []byte{own}) != read.Len() {
					t.Errorf("stream %d read %q", own, read.Bytes())
				}
			}
			echoes.Go(func() { echo(first, 1) })
			echoes.Go(func() {
				for c, err := p.ln.Accept(); err == nil; c, err = p.ln.Accept() {
					echoes.Go(func() { echo(c, byte(c.RemoteAddr().(*net.TCPAddr).Port)) })
				}
			})
			var sent [256]uint32
			for move := range slices.Chunk(script[:min(len(script), 400)&^3], 4) {
				lane := map[bool]*rawLane{false: p.quick, true: p.bulk}[move[0]&0x80 != 0]
				if lane.write(encode(p.improvise(move, &sent)), 1000*(1+int(move[3]))) != nil {
					break
				}
			}
			p.quick.QP.Fail(nil)
			check(t, p.ln.Close())
			ended, cancel := context.WithCancel(t.Context())
			go func() { echoes.Wait(); cancel() }()
			select {
			case <-ended.Done():
			case <-time.After(time.Minute):
				t.Fatal("a stream hangs")
			}
			time.Sleep(time.Minute)
			synctest.Wait()
			if stats := w.server.Stats(); stats.QPs != 0 || stats.Regions != 0 {
				t.Errorf("%d queue pairs and %d keys are left", stats.QPs, stats.Regions)
			}
		})
	})
}

// improvise makes a record from four bytes of a fuzzer's: kind and flag, stream, A and B. Small
// numbers give a record that is nearly right. Each stream's data is its number, over and over.
func (p *rawClient) improvise(move []byte, sent *[256]uint32) record {
	id := move[1]
	r := record{kind: max(1, move[0]&0x0f), flags: move[0] >> 6 & 1, stream: uint32(id), a: uint32(move[2]) << 8, b: uint32(move[3]) << 10}
	switch near := sent[id] + uint32(int8(move[2]))<<8; r.kind {
	case kindData:
		r.a, r.data = near, string(bytes.Repeat([]byte{id}, int(r.b)))
		sent[id] = r.a + r.b
	case kindEnd, kindClose:
		r.a = near
	case kindOpen:
		r.a, r.b = rawWindow>>(move[2]%16), p.request(0).b&^0xffff+uint32(move[3]&1)<<16+uint32(id)
	}
	return r
}
