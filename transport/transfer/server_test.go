package transfer_test

import (
	"context"
	"errors"
	"net"
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func TestAStaleDecisionGrantsNothing(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		var (
			s     *site
			asked atomic.Int32
		)
		s = w.newSite(1, transfer.ServerConfig{Authorize: func(transfer.Peer, string) (transfer.Access, error) {
			if asked.Add(1) > 1 {
				return transfer.NoAccess, nil
			}
			s.Withdraw("m")
			return transfer.ReadWrite, s.Publish("m", []byte("secret"), transfer.ReadOnly)
		}})
		_, err := w.client.Open(w.Context(), s.Addr().String(), "m")
		wantError(w.T, "Open", err, transfer.ErrDenied)
	})
}

func TestAuthorizeCanRevokeFromOthers(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		var s *site
		s = w.newSite(1, transfer.ServerConfig{Authorize: func(holder transfer.Peer, name string) (transfer.Access, error) {
			s.Revoke(name, func(p transfer.Peer) bool { return p != holder })
			return transfer.ReadWrite, nil
		}})
		former := w.open(s, "m")
		must(w.newClient(transfer.ClientConfig{Token: "next"}).Open(w.Context(), s.Addr().String(), "m"))
		wantError(w.T, "the former holder", w.do(former.Read(0, []byte{0})), transfer.ErrRevoked)
	})
}

// withRevoked returns a segment in order, and one whose use breaks the connection.
func (w *world) withRevoked(s *site) (good, revoked *transfer.Segment) {
	must(0, s.Publish("gone", []byte{0}, transfer.ReadOnly))
	good, revoked = w.open(s, "m"), w.open(s, "gone")
	s.Revoke("gone", nil)
	return good, revoked
}

func TestAClientThatReconnectsKeepsItsPlace(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(1, transfer.ServerConfig{MaxClients: 1})
		good, revoked := w.withRevoked(s)
		wantError(w.T, "the revoked segment", w.do(revoked.Read(0, []byte{0})), transfer.ErrRevoked)
		_, err := w.newClient(transfer.ClientConfig{}).Open(w.Context(), s.Addr().String(), "m")
		wantError(w.T, "another client", err, transport.ErrFull)
		wantError(w.T, "the other segment", w.do(good.Read(0, []byte{0})), nil)
	})
}

func TestASlowNoticeHoldsUpNoData(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(1, transfer.ServerConfig{OnNotice: func(transfer.Notice) error { time.Sleep(time.Minute); return nil }})
		good, revoked := w.withRevoked(s)
		notice := w.client.Submit(w.Context(), good.Notice(nil))
		time.Sleep(time.Second)
		start := time.Now()
		if err := w.client.Submit(w.Context(), revoked.Read(0, []byte{0}), good.Read(0, []byte{0})).Result(1); err != nil || time.Since(start) > time.Second {
			w.Errorf("after %v: %v", time.Since(start), err)
		}
		wantError(w.T, "the notice", notice.Wait(), nil)
	})
}

func TestWithdrawnMemoryIsLetGo(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		s, memory := w.newSite(1, transfer.ServerConfig{}), make([]byte, 1<<20)
		held := weak.Make(&memory[0])
		must(0, s.Publish("big", memory, transfer.ReadOnly))
		w.open(s, "big")
		s.Withdraw("big")
		if runtime.GC(); held.Value() != nil {
			w.Error("the server still holds it")
		}
		must(0, s.Close())
		wantError(w.T, "publishing after Close", s.Publish("late", nil, transfer.ReadOnly), net.ErrClosed)
	})
}

func TestADeadServerHoldsUpNoOthersNotices(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		dead, live := w.newSite(1, transfer.ServerConfig{}), w.newSite(1, transfer.ServerConfig{})
		ops, lost := []transfer.Op(nil), w.open(dead, "m")
		for range 640 {
			ops = append(ops, lost.Notice(nil))
		}
		ops = append(ops, w.open(live, "m").Notice(nil))
		w.net.Partition(w.host, dead.host)
		start, b := time.Now(), w.client.Submit(w.Context(), ops...)
		if time.Sleep(time.Second); len(live.noticed()) != 1 || !errors.Is(b.Result(639), transport.ErrUnreachable) || time.Since(start) > 40*time.Second {
			w.Errorf("after %v: %v", time.Since(start), b.Wait())
		}
	})
}

func TestAClientSaysGoodbyeAfterABrokenConnection(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(1, transfer.ServerConfig{})
		_, revoked := w.withRevoked(s)
		wantError(w.T, "the revoked segment", w.do(revoked.Read(0, []byte{0})), transfer.ErrRevoked)
		time.Sleep(time.Second)
		must(0, w.client.Close())
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		wantError(w.T, "Drain", s.Drain(ctx), nil)
	})
}
