package transfer_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func TestClosingAClientDoesNotWaitForASilentServer(t *testing.T) {
	for _, tt := range []struct {
		silence, deadline time.Duration
		want              error
	}{
		{time.Second, time.Hour, net.ErrClosed},
		{20 * time.Second, time.Hour, net.ErrClosed}, // which the connection does not outlive
		{time.Second, time.Millisecond, context.DeadlineExceeded},
	} {
		inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
			s := w.newSite(8, transfer.ServerConfig{})
			m, before := w.open(s, "m"), string(s.memory)
			w.net.Partition(w.host, s.host)
			ctx, cancel := context.WithTimeout(w.Context(), tt.deadline)
			defer cancel()
			batch := w.client.Submit(ctx, m.Write(0, []byte("too late")))
			time.Sleep(tt.silence)
			start := time.Now()
			if must(0, w.client.Close()); time.Since(start) > 150*time.Millisecond {
				w.Errorf("Close took %v", time.Since(start))
			}
			wantError(w.T, "the batch", batch.Wait(), tt.want)

			w.net.Heal(w.host, s.host)
			time.Sleep(time.Minute)
			if must(0, s.Close()); string(s.memory) != before {
				w.Error("a closed client has written")
			}
		})
	}
}

func TestAClosedServerStillDeliversItsAnswers(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		var s *site
		noticed := make(chan struct{})
		s = w.newSite(8, transfer.ServerConfig{OnNotice: func(transfer.Notice) error {
			w.net.Partition(w.host, s.host)
			close(noticed)
			return nil
		}})
		batch := w.client.Submit(w.Context(), w.open(s, "m").Notice(nil))
		<-noticed
		time.Sleep(time.Millisecond)
		must(0, s.Close())
		time.Sleep(5 * time.Second)
		w.net.Heal(w.host, s.host)
		must(0, batch.Wait())
	})
}

// The bubble fails if a goroutine is left, as it would for a program's test that closes only its devices.
func TestAServerWaitsForNoClientOnceItsDeviceIsClosed(t *testing.T) {
	for _, away := range []time.Duration{0, time.Second, time.Minute} {
		inWorld(t, rocetest.Config{}, func(w *world) {
			dev := w.net.NewHost().Open(transport.Config{})
			s := must(transfer.Listen(dev, ":7471", transfer.ServerConfig{}))
			must(0, s.Publish("m", make([]byte, 8), transfer.ReadOnly))
			must(w.client.Open(w.Context(), "10.0.0.2:7471", "m"))
			if away > 0 {
				must(0, w.dev.Close())
				time.Sleep(away)
			}
			must(0, dev.Close())
		})
	}
}
