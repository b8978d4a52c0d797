package rping

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

func TestText(t *testing.T) {
	for _, c := range []struct {
		n, size int
		want    string
	}{{0, 17, "rdma-ping-0: ABC\x00"}, {56, 19, "rdma-ping-56: yzAB\x00"}, {58, 16, "rdma-ping-58: A\x00"}, {0, 3, "rd\x00"}} {
		if got := string(text(c.n, c.size)); got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func open(t *testing.T) *transport.Device {
	dev := must(transport.Open(transport.Config{Addr: "127.0.0.1:0"}))
	t.Cleanup(func() { dev.Close() })
	return dev
}

func background(run func() (Result, error)) <-chan error {
	ended := make(chan error, 1)
	go func() {
		_, err := run()
		ended <- err
	}()
	return ended
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

func TestServerMeetsABadClient(t *testing.T) {
	offer := func(r mr.Remote) func(context.Context, *end) error {
		return func(ctx context.Context, e *end) error { return e.send(ctx, r) }
	}
	for want, misbehave := range map[string]func(context.Context, *end) error{
		"offers 4294967295 bytes": offer(mr.Remote{Length: 1<<32 - 1}),
		"offers 0 bytes":          offer(mr.Remote{}),
		"no rping": func(ctx context.Context, e *end) error {
			return e.do(ctx, qp.Send, []byte("hello"), mr.Remote{})
		},
		"data mismatch": func(ctx context.Context, e *end) error {
			return e.send(ctx, must(e.pd.Register(text(1, 64), mr.Config{Access: mr.RemoteRead})).Remote())
		},
	} {
		near, far := open(t), open(t)
		l := must(far.Listen(":0"))
		ended := background(func() (Result, error) { return Serve(t.Context(), far, l, Config{Validate: true}) })
		e := must(newEnd(near, Config{}))
		must(near.Connect(t.Context(), l.Addr().String(), e.qp, connConfig))
		_ = misbehave(t.Context(), e) // the server may leave before it acknowledges
		wantError(t, <-ended, want)
	}
}

func TestClientNoticesAMissingWrite(t *testing.T) {
	near, far := open(t), open(t)
	l := must(far.Listen(":0"))
	ended := background(func() (Result, error) {
		return Ping(t.Context(), near, l.Addr().String(), Config{Size: 64, Count: 1, Validate: true})
	})
	e, _, err := accept(t.Context(), far, must(l.Request(t.Context())), Config{})
	for err == nil {
		if _, err = e.receive(t.Context()); err == nil {
			err = e.send(t.Context(), mr.Remote{})
		}
	}
	wantError(t, <-ended, "after 0 pings: data mismatch")
}

func TestSilentPeerIsGivenUp(t *testing.T) {
	near, far := open(t), open(t)
	l, cfg := must(far.Listen(":0")), Config{Size: 64, Timeout: 20 * time.Millisecond}
	_, err := Ping(t.Context(), near, l.Addr().String(), cfg)
	wantError(t, err, "no answer within 20ms")

	l = must(far.Listen(":0"))
	ended := background(func() (Result, error) { return Serve(t.Context(), far, l, cfg) })
	must(near.Connect(t.Context(), l.Addr().String(), must(newEnd(near, cfg)).qp, connConfig))
	wantError(t, <-ended, "the peer made no progress")
}
