package stream_test

import (
	"context"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

func TestDialThatRunsOutOfTimeIsATimeout(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		if _, err := stream.Dial(t.Context(), w.client, "10.0.0.2:1"); err == nil || os.IsTimeout(err) {
			t.Errorf("a refusal gave %v", err)
		}
		w.Partition(w.clientHost, w.serverHost)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := stream.Dial(ctx, w.client, "10.0.0.2:1")
		if wantError(t, err, context.DeadlineExceeded, transport.ErrUnreachable); !os.IsTimeout(err) {
			t.Errorf("%v is no time-out", err)
		}
	})
}

// A server's handlers close their streams and ignore the result.
func TestDeviceShutdownReportsWhatACloseUnderWayLoses(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, _ := w.pipe(t, stream.Config{})
		w.Partition(w.clientHost, w.serverHost)
		write(t, a, []byte("lost"))
		closed := make(chan error)
		go func() { closed <- a.Close() }()
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := w.client.Shutdown(ctx)
		wantError(t, <-closed, transport.ErrUndelivered)
		wantError(t, err, transport.ErrUndelivered)
	})
}

func TestListenerHonoursItsAttr(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ln := listen(t, w.server, stream.Config{Attr: qp.Attr{MTU: 512}})
		c, err := stream.Dial(t.Context(), w.client, ln.Addr().String())
		check(t, err)
		check(t, c.Close())
		if _, err := stream.ListenWith(w.server, ":0", stream.Config{Attr: qp.Attr{Retries: new(8)}}); err == nil {
			t.Error("a listener took settings that no stream can have")
		}
	})
}
