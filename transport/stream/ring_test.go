package stream_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// These tests speak version 1 of the framing from its documentation, through plain verbs.

const (
	ringSize        = 8192
	end      uint32 = 1 << 31
)

func notCM(p *packet.Packet) bool { return !rocetest.CM[mad.Message](p) }

func hello(version byte, ring mr.Remote) []byte {
	b := binary.BigEndian.AppendUint64([]byte{'S', 'T', 'R', 'M', version, 0, 0, 0}, ring.Addr)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, ring.Key.Uint32()), uint32(ring.Length))
}

// A rawPeer is the far end of a stream.
type rawPeer struct {
	*rocetest.End
	ring mr.Remote // the stream's
}

func newRawPeer(t *testing.T, w *world, version byte) (*rawPeer, net.Conn) {
	ln := listen(t, w.server, stream.Config{Window: ringSize})
	p := &rawPeer{End: w.clientHost.NewEnd(rocetest.EndConfig{Size: ringSize})}
	qpConn, err := w.client.Connect(t.Context(), ln.Addr().String(), p.QP, transport.QPConnConfig{PrivateData: hello(version, p.Region.Remote())})
	check(t, err)
	_, err = p.QP.PostRecv(make([]qp.RecvWR, 128)...)
	check(t, err)
	reply := qpConn.Info().PrivateData
	check(t, p.ring.UnmarshalBinary(reply[8:24]))
	if !bytes.HasPrefix(reply, hello(1, p.ring)) || p.ring.Length != ringSize {
		t.Fatalf("the reply's hello is %x", reply[:24])
	}
	c, err := ln.Accept()
	check(t, err)
	t.Cleanup(func() { c.Close() })
	return p, c
}

// A step is one request of a rawPeer.
type step struct {
	op        qp.Opcode
	offset, n int
	imm       uint32
}

func (p *rawPeer) do(ctx context.Context, s step) error {
	at := mr.Remote{Addr: p.ring.Addr + uint64(s.offset), Key: p.ring.Key, Length: uint64(s.n)}
	data := bytes.Repeat([]byte{'x'}, s.n)
	return p.QP.Do(ctx, qp.SendWR{Op: s.op, Flags: qp.Solicited, Remote: at, Imm: s.imm, SGL: []mr.Span{mr.Bytes(data)}})
}

func TestFramingOnTheWire(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p, c := newRawPeer(t, w, 9) // a later version falls back to 1
		expect := func(n int, imm uint32) {
			t.Helper()
			if got := p.NextRecv(); got.Op != qp.CompletedRecvWriteImm || got.Len != n || got.Imm != imm {
				t.Fatalf("got %+v, want a frame of %d bytes with %#x", got, n, imm)
			}
		}
		consume := func(offset, n int, imm uint32) {
			t.Helper()
			check(t, p.do(t.Context(), step{qp.WriteImm, offset, n, imm}))
			_, err := io.ReadFull(c, make([]byte, n))
			check(t, err)
		}
		data := noise(ringSize + 100)
		consume(0, 1000, 0)
		write(t, c, data[:8000])
		expect(8000, 1000) // credit rides on data

		consume(1000, 3000, 8000)
		expect(0, 3000) // or travels alone

		write(t, c, data[8000:])
		expect(192, 0) // no frame wraps
		expect(100, 0)
		p.Region.Do(func(ring []byte) {
			if !bytes.Equal(ring[:100], data[ringSize:]) || !bytes.Equal(ring[100:], data[100:ringSize]) {
				t.Error("the ring holds the wrong bytes")
			}
		})

		consume(4000, 7, end)
		wantAll(t, c, nil, nil)
		check(t, c.Close())
		expect(0, end|7)
	})
}

func TestBrokenFraming(t *testing.T) {
	for name, tt := range map[string]struct {
		steps []step
		want  error
	}{
		"gap":               {[]step{{qp.WriteImm, 0, 10, 0}, {qp.WriteImm, 11, 10, 0}}, stream.ErrProtocol},
		"overwrite":         {[]step{{qp.WriteImm, 0, 10, 0}, {qp.WriteImm, 0, 10, 0}}, stream.ErrProtocol},
		"beyond credit":     {[]step{{qp.WriteImm, 0, ringSize, 0}, {qp.WriteImm, 0, 1, 0}}, stream.ErrProtocol},
		"invented credit":   {[]step{{qp.WriteImm, 0, 0, 1}}, stream.ErrProtocol},
		"data after end":    {[]step{{qp.WriteImm, 0, 0, end}, {qp.WriteImm, 0, 1, 0}}, stream.ErrProtocol},
		"two ends":          {[]step{{qp.WriteImm, 0, 0, end}, {qp.WriteImm, 0, 0, end}}, stream.ErrProtocol},
		"unframed data":     {[]step{{qp.Write, 0, 10, 0}, {qp.WriteImm, 0, 0, end}}, stream.ErrProtocol},
		"empty message":     {[]step{{qp.Send, 0, 0, 0}}, stream.ErrProtocol},
		"message":           {[]step{{qp.Send, 0, 1, 0}}, qp.LocalLengthError},
		"outside the ring":  {[]step{{qp.WriteImm, 0, ringSize + 1, 0}}, qp.LocalAccessError},
		"reading from ring": {[]step{{qp.Read, 0, 8, 0}}, qp.LocalAccessError},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p, c := newRawPeer(t, w, 1)
				for _, s := range tt.steps {
					_ = p.do(t.Context(), s)
				}
				<-p.QP.Failed()
				_, err := c.Write([]byte("x"))
				wantError(t, err, tt.want)
				if _, err := io.ReadAll(c); tt.steps[0].imm != end {
					wantError(t, err, tt.want)
				}
			})
		})
	}
}

func TestEndAfterAViolationIsNoEOF(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p, c := newRawPeer(t, w, 1)
		// The stream reaps 32 frames at a time, so it finds the end after it has failed.
		frames := slices.Repeat([]qp.SendWR{{Op: qp.WriteImm}}, 40)
		frames[0].Imm, frames[39].Imm, frames[39].Flags = 1, end, qp.Solicited
		_ = p.QP.Do(t.Context(), frames...)
		<-p.QP.Failed()
		wantAll(t, c, nil, stream.ErrProtocol)
	})
}

func TestBadHello(t *testing.T) {
	ring := func(addr, length uint64) mr.Remote { return mr.Remote{Addr: addr, Length: length} }
	for name, data := range map[string][]byte{
		"none":          nil,
		"version 0":     hello(0, ring(0, ringSize)),
		"empty ring":    hello(1, ring(0, 0)),
		"huge ring":     hello(1, ring(0, 1<<30+1)),
		"wrapping ring": hello(1, ring(1<<64-10, ringSize)),
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				cfg := transport.ConnConfig{PrivateData: data}
				_, err := w.client.DialWith(t.Context(), listen(t, w.server, stream.Config{}).Addr().String(), cfg)
				if rejection, ok := errors.AsType[*transport.RejectError](err); !ok || !bytes.HasPrefix(rejection.PrivateData, []byte("STRM\x02")) {
					t.Errorf("got %v, want a rejection with the version", err)
				}
				wantError(t, dialReplier(t, w, data), stream.ErrProtocol)
			})
		})
	}
	simulate(t, func(t *testing.T, w *world) {
		wantError(t, dialReplier(t, w, hello(2, ring(0, ringSize))), stream.ErrProtocol)
	})
}

// dialReplier dials a listener that replies with the given private data.
func dialReplier(t *testing.T, w *world, data []byte) error {
	ln, err := w.server.ListenWith(":0", transport.ListenConfig{Conn: transport.ConnConfig{PrivateData: data}})
	check(t, err)
	defer ln.Close()
	go func() {
		if c, err := ln.Accept(t.Context()); err == nil {
			c.Close()
		}
	}()
	_, err = stream.Dial(t.Context(), w.client, ln.Addr().String())
	return err
}

// FuzzFraming has a peer send anything to a stream that echoes. The stream must
// end, and must read only bytes that were sent to it.
func FuzzFraming(f *testing.F) {
	f.Add([]byte{1, 0, 200, 0, 0, 1, 0, 100, 1, 0, 1, 0, 0, 0, 1})
	f.Add([]byte{1, 0, 255, 0, 0, 1, 3, 9, 0, 0})
	f.Add([]byte{0, 0, 9, 0, 0, 3, 0, 0, 200, 1, 4, 0, 1, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		simulate(t, func(t *testing.T, w *world) {
			p, c := newRawPeer(t, w, 1)
			var read bytes.Buffer
			echoed := make(chan struct{})
			go func() {
				defer close(echoed)
				_, _ = io.Copy(c, io.TeeReader(c, &read))
			}()
			sent := 0
			for b := script[:min(len(script), 500)]; len(b) >= 5; b = b[5:] {
				s := step{qp.Opcode(b[0] % 5), sent%ringSize + int(int8(b[1])), int(b[2]) * 32, uint32(b[3])*32 | uint32(b[4])<<31}
				if sent += s.n; p.do(t.Context(), s) != nil {
					break
				}
			}
			p.QP.Fail(nil)
			select {
			case <-echoed:
			case <-time.After(time.Minute):
				t.Fatal("the stream hangs")
			}
			if read.Len() > sent || len(bytes.Trim(read.Bytes(), "x")) > 0 {
				t.Errorf("read %q, of %d bytes sent", read.Bytes(), sent)
			}
		})
	})
}
