package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
	"github.com/goroce/roce/transport/transfer"
)

func TestAlternatingOperationsAreNotFenced(t *testing.T) {
	const oneWay = 5 * time.Millisecond
	inWorld(t, rocetest.Config{Link: rocetest.Link{Delay: oneWay}}, func(w *world) {
		seg := w.open(w.newSite(1<<16, transfer.ServerConfig{}), "m")
		var ops []transfer.Op
		for at := int64(0); len(ops) < 512; at += 128 {
			ops = append(ops, seg.Read(at, make([]byte, 64)), seg.Write(at+64, make([]byte, 64)))
		}
		for _, most := range []float64{7, 4} { // the first batch on a path also has to grow its window
			start := time.Now()
			must(0, w.do(ops...))
			trips := time.Since(start).Seconds() / (2 * oneWay).Seconds()
			if w.Logf("%.1f round trips", trips); trips > most {
				w.Errorf("want at most %v", most)
			}
		}
	})
}

// A holedStore has any size, and fails at one offset.
type holedStore struct{ hole int64 }

func (s holedStore) ReadAt(p []byte, at int64) (int, error) {
	if at <= s.hole && s.hole < at+int64(len(p)) {
		return 0, io.ErrUnexpectedEOF
	}
	p[0] = byte(at >> 32)
	return len(p), nil
}

func (s holedStore) WriteAt(p []byte, at int64) (int, error) {
	return s.ReadAt(make([]byte, len(p)), at)
}

func TestABadOperationFailsAlone(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(1000, transfer.ServerConfig{})
		must(0, s.Publish("fixed", s.memory, transfer.ReadOnly))
		must(0, s.PublishStore("store", holedStore{500}, min(1<<40, math.MaxInt), transfer.ReadWrite))
		m, fixed, store, closed := w.open(s, "m"), w.open(s, "fixed"), w.open(s, "store"), w.open(s, "m")
		must(0, closed.Close())
		last := make([]byte, 1)
		cases := []struct {
			op   transfer.Op
			want error
			text string
		}{
			{op: m.Read(0, make([]byte, 1000))},
			{op: m.Read(1, make([]byte, 1000)), text: "outside the segment's 1000 bytes"},
			{op: m.Read(-1, nil), text: "outside"},
			{op: m.Write(math.MaxInt64, last), text: "outside"},
			{op: m.Write(1000, nil)},
			{op: fixed.Write(0, last), want: transfer.ErrDenied},
			{op: store.Read(400, make([]byte, 200)), want: qp.RemoteOperationError, text: "a store returns an error"},
			{op: store.Write(400, make([]byte, 200)), want: qp.RemoteOperationError, text: `WRITE of 200 bytes at 400 in "store"`},
			{op: store.Write(0, make([]byte, 200))},
			{op: store.Read(store.Size()-1, last)},
			{op: closed.Read(0, last), want: net.ErrClosed},
			{op: transfer.Op{}, text: "the zero Op"},
			{op: new(transfer.Segment).Read(0, nil), text: "has not opened its segment"},
			{op: m.Notice(make([]byte, 4097)), text: "at most 4096"},
			{op: m.Notice(nil), want: transfer.ErrIncomplete},
		}
		var ops []transfer.Op
		for _, c := range cases {
			ops = append(ops, c.op)
		}
		b := w.client.Submit(w.Context(), ops...)
		for i, c := range cases {
			if err := b.Result(i); !strings.Contains(fmt.Sprint(err), c.text) || (c.want != nil || c.text == "") && !errors.Is(err, c.want) {
				w.Errorf("operation %d: got %v, want %v %q", i, err, c.want, c.text)
			}
		}
		if last[0] != byte((store.Size()-1)>>32) || b.Result(len(ops)) == nil {
			w.Errorf("the end of the store reads as %d, or a result beyond the batch as nil", last[0])
		}
	})
}

func TestTheServerDecidesForEachClient(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		s := w.newSite(100, transfer.ServerConfig{Authorize: func(p transfer.Peer, _ string) (transfer.Access, error) {
			if p.Token == "" || p.Addr != w.host.Addr() {
				return transfer.ReadWrite, errors.New("who\x1b[2J?")
			}
			return map[string]transfer.Access{"reader": transfer.ReadOnly, "writer": transfer.ReadWrite}[p.Token], nil
		}})
		open := func(token, name string) (*transfer.Client, *transfer.Segment, error) {
			c := w.newClient(transfer.ClientConfig{Token: token})
			seg, err := c.Open(w.Context(), s.Addr().String(), name)
			return c, seg, err
		}
		if _, _, err := open("", "m"); !errors.Is(err, transfer.ErrDenied) || !strings.Contains(err.Error(), `"who\x1b[2J?"`) {
			w.Errorf("without a token: %v", err)
		}
		_, _, err := open("other", "m")
		wantError(w.T, "another token", err, transfer.ErrDenied)
		_, _, err = open("reader", "none")
		wantError(w.T, "another name", err, transfer.ErrNotFound)
		reader, readable, _ := open("reader", "m")
		writer, writable, _ := open("writer", "m")
		if readable.Writable() || !writable.Writable() || readable.Size() != 100 {
			w.Error("the segments have the wrong rights or size")
		}
		s.Revoke("m", func(p transfer.Peer) bool { return p.Token == "writer" })
		wantError(w.T, "the writer's notice", writer.Submit(w.Context(), writable.Notice(nil)).Wait(), transfer.ErrRevoked)
		wantError(w.T, "the writer", writer.Submit(w.Context(), writable.Write(0, []byte{1})).Wait(), transfer.ErrRevoked)
		wantError(w.T, "the reader", reader.Submit(w.Context(), readable.Read(0, []byte{1})).Wait(), nil)
	})
}

func TestANoticeIsNotRepeated(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		var (
			s     *site
			calls atomic.Int32
		)
		s = w.newSite(1, transfer.ServerConfig{OnNotice: func(transfer.Notice) error {
			if calls.Add(1) == 1 { // so the answers are lost with the connection
				w.net.Partition(w.host, s.host)
				time.AfterFunc(20*time.Second, func() { w.net.Heal(w.host, s.host) })
				return errors.New("the disk is full")
			}
			return nil
		}})
		seg := w.open(s, "m")
		var ops []transfer.Op
		for range 200 {
			ops = append(ops, seg.Notice(nil))
		}
		err := w.do(ops...)
		if !errors.Is(err, transfer.ErrRejected) || !strings.Contains(err.Error(), "the disk is full") || calls.Load() != 200 {
			w.Errorf("200 notices give %d calls and %v", calls.Load(), err)
		}
	})
}

// The old connection's WRITE is held in the network until the new one has written over it.
func TestALateWriteCannotOverwriteNewerData(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(3, transfer.ServerConfig{PeerTimeout: new(time.Duration(0))})
		seg := w.open(s, "m")
		var oldQP atomic.Uint32
		held := w.net.Hold(rocetest.Match{Count: rocetest.All, If: func(p *packet.Packet) bool {
			if p.Opcode == packet.RCWriteOnly {
				oldQP.CompareAndSwap(0, uint32(p.DestQP))
			}
			return p.Opcode == packet.RCWriteOnly && uint32(p.DestQP) == oldQP.Load()
		}})
		w.net.Drop(rocetest.Match{Count: rocetest.All, If: rocetest.CM[*mad.DREQ]})
		must(0, w.do(seg.Write(0, []byte("old"))))
		must(0, w.do(seg.Write(0, []byte("new"))))
		held.Release()
		time.Sleep(time.Second)
		if must(0, w.do(seg.Notice(nil))); string(s.memory) != "new" || held.Hits() == 0 {
			w.Errorf("the memory holds %q after %d late packets", s.memory, held.Hits())
		}
	})
}

func TestDrain(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(8<<20, transfer.ServerConfig{})
		seg, data := w.open(s, "m"), random(0, len(s.memory))
		idle := w.newClient(transfer.ClientConfig{})
		must(idle.Open(w.Context(), s.Addr().String(), "m"))
		running, drained := w.client.Submit(w.Context(), seg.Write(0, data), seg.Notice([]byte("last"))), make(chan error)
		w.underWay(running)
		go func() { drained <- s.Drain(w.Context()) }()
		time.Sleep(20 * time.Millisecond)
		wantError(w.T, "a new batch", w.do(seg.Read(0, make([]byte, 1))), transfer.ErrDraining)
		_, err := idle.Open(w.Context(), s.Addr().String(), "m")
		wantError(w.T, "a new opening", err, transfer.ErrDraining)
		wantError(w.T, "the running batch", running.Wait(), nil)
		start := time.Now()
		if wantError(w.T, "Drain", <-drained, nil); time.Since(start) > 100*time.Millisecond || !bytes.Equal(s.memory, data) || len(s.noticed()) != 1 {
			w.Errorf("Drain has taken %v more, or the batch is not whole", time.Since(start))
		}
		if stats := s.dev.Stats(); stats.QPs+stats.Regions != 0 {
			w.Errorf("%d QPs and %d regions are left", stats.QPs, stats.Regions)
		}
	})
}

func TestPatienceEnds(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(40<<20, transfer.ServerConfig{})
		seg, start := w.open(s, "m"), time.Now()
		w.net.Partition(w.host, s.host)
		err := w.do(seg.Write(0, make([]byte, len(s.memory))))
		if !errors.Is(err, transport.ErrUnreachable) || errors.Is(err, context.DeadlineExceeded) || time.Since(start) > 30*time.Second*17/16 {
			w.Errorf("after %v: %v", time.Since(start), err)
		}
		w.net.Heal(w.host, s.host)
		wantError(w.T, "a later batch", w.do(seg.Read(0, make([]byte, 1))), nil)

		w.net.Partition(w.host, s.host)
		time.Sleep(11 * time.Minute)
		w.net.Heal(w.host, s.host)
		wantError(w.T, "a batch after a long absence", w.do(seg.Read(0, make([]byte, 1))), transfer.ErrRevoked)
		wantError(w.T, "one after opening again", w.do(w.open(s, "m").Read(0, make([]byte, 1))), nil)
	})
}

func TestLimitsOfAServer(t *testing.T) {
	for _, cfg := range []transfer.ServerConfig{{MaxClients: 1}, {PerPeer: 1}} {
		inWorld(t, rocetest.Config{}, func(w *world) {
			s := w.newSite(1, cfg)
			first, other := w.open(s, "m"), w.newClient(transfer.ClientConfig{})
			_, err := other.Open(w.Context(), s.Addr().String(), "m")
			wantError(w.T, "a second client", err, transport.ErrFull)
			must(0, first.Close())
			time.Sleep(time.Second)
			_, err = other.Open(w.Context(), s.Addr().String(), "m")
			wantError(w.T, "the same once the first has left", err, nil)
		})
	}
}

func TestClosingTheClientEndsItsWork(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(40<<20, transfer.ServerConfig{})
		seg := w.open(s, "m")
		b := w.client.Submit(w.Context(), seg.Read(0, make([]byte, len(s.memory))))
		w.underWay(b)
		must(0, w.client.Close())
		wantError(w.T, "the batch", b.Wait(), net.ErrClosed)
		wantError(w.T, "a later one", w.do(seg.Notice(nil)), net.ErrClosed)
		_, err := w.client.Open(w.Context(), s.Addr().String(), "m")
		wantError(w.T, "Open", err, net.ErrClosed)
		if n := w.dev.Stats().QPs; n != 0 {
			w.Errorf("%d QPs are left", n)
		}
	})
}

func TestAnotherKindOfServer(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		host := w.net.NewHost()
		l := must(host.Open(transport.Config{Addr: host.Addr().String()}).Listen(":1"))
		go func() { _, _ = l.Accept(w.Context()) }()
		if _, err := w.client.Open(w.Context(), l.Addr().String(), "m"); !strings.Contains(fmt.Sprint(err), "does not speak the transfer protocol") {
			w.Errorf("got %v", err)
		}
		_, err := w.client.Open(w.Context(), host.Addr().String()+":2", "m")
		wantError(w.T, "an unused port", err, transport.ErrRefused)
	})
}

func TestABatchFillsALongPath(t *testing.T) {
	inWorld(t, rocetest.Config{Link: rocetest.Link{Delay: 40 * time.Millisecond, Bandwidth: 1e9}}, func(w *world) {
		s := w.newSite(1, transfer.ServerConfig{})
		const size = 64 << 20
		must(0, s.PublishStore("store", holedStore{-1}, size, transfer.ReadWrite))
		write := w.open(s, "store").Write(0, make([]byte, size))
		must(0, w.do(write)) // to grow the window
		start := time.Now()
		must(0, w.do(write, write))                                                 // long enough that the round trips to repair a loss at its end weigh little
		if share := 2 * size * 8 / time.Since(start).Seconds() / 1e9; share < 0.6 { // 4 MiB a round trip would be 0.4
			w.Errorf("it has %.2f of the link", share)
		}
	})
}

func TestNoDevice(t *testing.T) {
	_, listening := transfer.Listen(nil, ":1", transfer.ServerConfig{})
	_, opening := transfer.NewClient(nil, transfer.ClientConfig{}).Open(t.Context(), "10.0.0.1:1", "m")
	_, listeningForStreams := stream.Listen(nil, ":1")
	_, dialling := stream.Dial(t.Context(), nil, "10.0.0.1:1")
	for i, err := range []error{listening, opening, listeningForStreams, dialling} {
		if !strings.Contains(fmt.Sprint(err), "the device is nil") {
			t.Errorf("call %d: %v", i, err)
		}
	}
}

func TestAnotherProtocolIsNamed(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		s := w.newSite(1, transfer.ServerConfig{})
		streams := must(stream.Listen(s.dev, ":80"))
		defer streams.Close()
		_, opening := w.client.Open(w.Context(), streams.Addr().String(), "m")
		_, dialling := stream.Dial(w.Context(), w.dev, s.Addr().String())
		for protocol, err := range map[string]error{"transfer": opening, "stream": dialling} {
			if _, ok := errors.AsType[*transport.RejectError](err); !ok || !strings.Contains(err.Error(), "does not speak the "+protocol) {
				w.Errorf("%s: %v", protocol, err)
			}
		}
	})
}
