package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func TestPatienceBoundsTheWaitForASilentServer(t *testing.T) {
	for _, patience := range []time.Duration{time.Second, 5 * time.Second, 30 * time.Second, 5 * time.Minute} {
		for _, kind := range []string{"open", "read", "write", "notice", "replica"} {
			t.Run(fmt.Sprint(kind, " ", patience), func(t *testing.T) {
				inWorld(t, rocetest.Config{Link: farLink}, func(w *world) { runOutOfPatience(w, kind, patience) })
			})
		}
	}
}

func runOutOfPatience(w *world, kind string, patience time.Duration) {
	cfg := transfer.ClientConfig{Patience: patience}
	if patience < 10*time.Second {
		cfg.PeerTimeout = &patience
	}
	w.client = w.newClient(cfg)
	s := w.newSite(4<<20, transfer.ServerConfig{})
	addr, buf := s.Addr().String(), make([]byte, len(s.memory))
	seg := w.open(s, "m")
	if kind == "replica" {
		seg = must(w.client.OpenReplicas(w.Context(), "m", addr))
	}
	call := func() error {
		switch kind {
		case "open":
			_, err := w.client.Open(w.Context(), addr, "m")
			return err
		case "write":
			return w.do(seg.Write(0, buf))
		case "notice":
			return w.do(seg.Notice(nil))
		}
		return w.do(seg.Read(0, buf))
	}
	w.net.Partition(w.host, s.host)
	start := time.Now()
	err := call()
	if took := time.Since(start); !errors.Is(err, transport.ErrUnreachable) || errors.Is(err, context.DeadlineExceeded) || (took-patience).Abs() > patience/16 {
		w.Errorf("after %v: %v", took, err)
	}
	w.net.Heal(w.host, s.host)
	wantError(w.T, "the same once the server is back", call(), nil)
}

// A server that is known to be gone has used up none of the time.
func TestPatienceLastsForARestart(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(1, transfer.ServerConfig{})
		seg := w.open(s, "m")
		s.host.Crash()
		s.host.Restart()
		start := time.Now()
		if err := w.do(seg.Notice(nil)); !errors.Is(err, transport.ErrUnreachable) || time.Since(start) < 30*time.Second {
			w.Errorf("after %v: %v", time.Since(start), err)
		}
	})
}

func TestPatienceSparesWhatMoves(t *testing.T) {
	const patience = 300 * time.Millisecond
	inWorld(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond, Bandwidth: 1e6}}, func(w *world) {
		w.client = w.newClient(transfer.ClientConfig{Patience: patience})
		s := w.newSite(256<<10, transfer.ServerConfig{
			Authorize: func(transfer.Peer, string) (transfer.Access, error) {
				time.Sleep(patience / 2)
				return transfer.ReadWrite, nil
			},
			OnNotice: func(transfer.Notice) error { time.Sleep(time.Minute); return nil },
		})
		opened := make(chan *transfer.Segment, 10)
		for range cap(opened) { // each waits for those before it
			go func() { opened <- w.open(s, "m") }()
		}
		for range cap(opened) - 1 {
			<-opened
		}
		seg, replicas := <-opened, must(w.client.OpenReplicas(w.Context(), "m", s.Addr().String()))
		data, buf := random(1, len(s.memory)), make([]byte, len(s.memory))
		for _, op := range []transfer.Op{seg.Write(0, data), seg.Read(0, buf), replicas.Read(0, buf), seg.Notice(nil)} {
			start := time.Now()
			if err := w.do(op); err != nil || time.Since(start) < 5*patience {
				w.Errorf("after %v: %v", time.Since(start), err)
			}
		}
		if !bytes.Equal(buf, data) {
			w.Error("the bytes differ")
		}
	})
}
