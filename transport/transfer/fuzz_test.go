package transfer_test

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
	"github.com/goroce/roce/transport/transfer/internal/control"
	"github.com/goroce/roce/transport/transfer/internal/indirect"
)

// A script is messages, each behind a byte with its length.
func script(messages ...control.Message) (b []byte) {
	for _, m := range messages {
		encoded := m.Encode()
		b = append(append(b, byte(len(encoded))), encoded...)
	}
	return b
}

func play(ctx context.Context, conn *transport.Conn, script []byte) {
	for n := 0; len(script) > 0 && n < 50; n++ {
		end := min(1+int(script[0]), len(script))
		_ = conn.Send(ctx, script[1:end]) // the other end may have hung up
		script = script[end:]
	}
}

// FuzzServer has a client say anything. The server must go on serving another, and let go of all.
func FuzzServer(f *testing.F) {
	open, begin := control.Message{Kind: control.Open, Serial: 1, Name: "m"}, control.Greeting{Purpose: control.Begin}.Encode()
	f.Add(begin, script(open, open, control.Message{Kind: control.Notify, Serial: 2, Segment: 1, Body: []byte("x")},
		control.Message{Kind: control.Close, Serial: 3, Segment: 1}, control.Message{Kind: control.Skip, Serial: 4}, control.Message{Kind: control.Goodbye}))
	f.Add(begin, script(open, control.Message{Kind: control.Notify, Serial: 2, Segment: 7}, control.Message{Kind: control.Open, Serial: 9}))
	f.Add([]byte("rtfr\x02"), []byte{3, 1, 2, 3})
	f.Fuzz(func(t *testing.T, greeting, messages []byte) {
		inWorld(t, rocetest.Config{}, func(w *world) {
			s := w.newSite(8, transfer.ServerConfig{})
			seg, got := w.open(s, "m"), make([]byte, 8)
			if conn, err := w.dev.DialWith(w.Context(), s.Addr().String(), transport.ConnConfig{PrivateData: greeting}); err == nil {
				play(w.Context(), conn, messages)
				_ = conn.Close()
			}
			if must(0, w.do(seg.Read(0, got))); !bytes.Equal(got, s.memory) {
				w.Error("the other client reads wrong bytes")
			}
			if must(0, s.Close()); s.dev.Stats().Regions+s.dev.Stats().QPs != 0 {
				w.Errorf("the server has left %+v", s.dev.Stats())
			}
		})
	})
}

// FuzzClient has a server say anything. The client's calls must end with their context.
func FuzzClient(f *testing.F) {
	opened := control.Message{Kind: control.Answer, Serial: 1, Writable: true, Memory: mr.Remote{Addr: 1 << 63, Length: 1 << 62}, Indirect: packet.RKeyFromUint32(1)}
	welcome := control.Greeting{Purpose: control.Welcome}.Encode()
	f.Add(welcome, script(opened, control.Message{Kind: control.Draining}))
	f.Add(welcome, script(opened))
	f.Add(welcome, script(control.Message{Kind: control.Answer, Serial: 1, Status: 99, Body: []byte("\x1b")}))
	f.Fuzz(func(t *testing.T, greeting, messages []byte) {
		inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
			ctx, cancel := context.WithTimeout(w.Context(), time.Second)
			defer cancel()
			host := w.net.NewHost()
			cfg := transport.ListenConfig{Conn: transport.ConnConfig{PrivateData: greeting[:min(len(greeting), 196)]}}
			l := must(host.Open(transport.Config{Addr: host.Addr().String()}).ListenWith(":1", cfg))
			go func() {
				for conn, err := l.Accept(ctx); err == nil; conn, err = l.Accept(ctx) {
					_, _ = conn.Recv(ctx, nil)
					play(ctx, conn, messages)
				}
			}()
			start := time.Now()
			seg, err := w.client.Open(ctx, l.Addr().String(), "m")
			if err == nil {
				ops := inBlocks((*transfer.Segment).Read, seg, make([]byte, 8), 1)
				err = w.client.Submit(ctx, append(ops, seg.Write(8, make([]byte, 8)), seg.Notice(nil))...).Wait()
			}
			if err == nil || time.Since(start) > time.Second || slices.Contains([]byte(err.Error()), 0x1b) {
				w.Errorf("a server without memory gives %q after %v", err, time.Since(start))
			}
		})
	})
}

// The formats are released, so they are pinned here as docs/internals/transfer.md has them.
func TestFormats(t *testing.T) {
	m := control.Message{Kind: control.Notify, Serial: 2, Segment: 1, Name: "n", Body: []byte("body")}
	const zero4 = "\x00\x00\x00\x00"
	want := "\x04\x00\x00\x00" + zero4 + zero4 + "\x00\x00\x00\x02" + zero4 + "\x00\x00\x00\x01" + zero4 + zero4 + "\x00\x00\x00\x01\x00\x00\x00\x04nbody"
	if got := string(m.Encode()); got != want {
		t.Errorf("a notice is %q, want %q", got, want)
	}
	m = control.Message{Kind: control.Answer, Body: []byte("v"), Indirect: packet.RKeyFromUint32(0x01020304)}
	if got := string(m.Encode()[36:]); got != "\x00\x00\x00\x01v\x01\x02\x03\x04" {
		t.Errorf("an answer ends in %q", got)
	}
	entries, view := indirect.Table(1).In(m.Indirect)
	if got := string(indirect.AppendEntry(nil, entries)); got != zero4+"\x00\x10\x10\x00\x01\x02\x03\x04\x00\x00\x10\x00" || view.Addr != 0x102000 {
		t.Errorf("an entry for the second table is %q, and its view %v", got, view)
	}
	if got := string(control.Greeting{Purpose: control.Resume, ID: control.ID{15: 7}}.Encode()); got != "rtfr\x01\x02\x00\x00"+zero4+zero4+zero4+"\x00\x00\x00\x07" {
		t.Errorf("a greeting is %q", got)
	}
}
