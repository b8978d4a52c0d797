package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func TestBatchesShareAConnection(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		m := w.open(w.newSite(4<<20, transfer.ServerConfig{}), "m")
		var large []*transfer.Batch
		for range 8 {
			large = append(large, w.client.Submit(w.Context(), m.Read(0, make([]byte, m.Size()))))
		}
		time.Sleep(100 * time.Millisecond)
		start := time.Now()
		if must(m.ReadAt(make([]byte, 512), 0)); time.Since(start) > 8*2*farLink.Delay {
			w.Errorf("a small batch takes %v", time.Since(start))
		}
		must(0, large[0].Wait())
		for i, b := range large {
			if moved, total := b.Progress(); moved < total*3/4 {
				w.Errorf("when the first is done, batch %d has moved %d bytes", i, moved)
			}
		}
	})
}

func TestManyShortBatchesTakeTurnsToo(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		m := w.open(w.newSite(64<<10, transfer.ServerConfig{}), "m")
		for range 256 {
			w.client.Submit(w.Context(), m.Read(0, make([]byte, m.Size())))
		}
		time.Sleep(50 * time.Millisecond)
		start := time.Now()
		if must(m.ReadAt(make([]byte, 512), 0)); time.Since(start) > 8*2*farLink.Delay {
			w.Errorf("a tiny batch takes %v", time.Since(start))
		}
	})
}

func TestResultsComeAsOperationsEnd(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(4<<20, transfer.ServerConfig{})
		m, long, short := w.open(s, "m"), make([]byte, 4<<20), make([]byte, 100)
		batch := w.client.Submit(w.Context(), m.Notice(nil), m.Read(0, short), m.Read(0, long), m.Read(-1, short), m.Read(0, nil))
		var got []string
		for i, err := range batch.Results() {
			moved, _ := batch.Progress()
			got = append(got, fmt.Sprint(i, err == nil, moved > int64(len(long))))
			if i == 1 && !bytes.Equal(short, s.memory[:100]) {
				w.Error("a result has come before its data")
			}
		}
		if want := []string{"3 false false", "4 true false", "1 true false", "2 true true", "0 false true"}; !slices.Equal(got, want) {
			w.Errorf("the results are %q, want %q", got, want)
		}
	})
}

func TestASegmentIsAFile(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		s := w.newSite(300, transfer.ServerConfig{})
		m, data := w.open(s, "m"), random(9, 300)
		must(io.NewOffsetWriter(m, 0).Write(data))
		must(0, iotest.TestReader(io.NewSectionReader(m, 0, m.Size()), data))
		for offset, want := range map[int64]int{290: 10, 300: 0, 1 << 62: 0} {
			if n, err := m.ReadAt(make([]byte, 20), offset); n != want || err != io.EOF { //nolint:errorlint // it must not be wrapped
				w.Errorf("at %d: %d bytes and %v", offset, n, err)
			}
		}
		_, reading := m.ReadAt(data, -1)
		if _, writing := m.WriteAt(data, 1); reading == nil || writing == nil {
			w.Errorf("outside the segment: %v and %v", reading, writing)
		}
	})
}

func TestPatienceBoundsTheFirstDial(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		client, nobody := w.newClient(transfer.ClientConfig{Patience: 2 * time.Second}), w.net.NewHost().Addr().String()+":1"
		results := make(chan string, 3)
		for _, timeout := range []time.Duration{time.Second, 1500 * time.Millisecond, time.Hour} {
			go func() {
				ctx, cancel := context.WithTimeout(w.Context(), timeout)
				defer cancel()
				start := time.Now()
				_, err := client.Open(ctx, nobody, "m")
				results <- fmt.Sprint(time.Since(start).Round(100*time.Millisecond) <= min(timeout, 2*time.Second), errors.Is(err, context.DeadlineExceeded),
					errors.Is(err, transport.ErrUnreachable) && strings.Contains(err.Error(), "does not answer"))
			}()
			synctest.Wait()
		}
		for _, want := range []string{"true true true", "true true", "true false true"} {
			if got := <-results; !strings.HasPrefix(got, want) {
				w.Errorf("in time, a deadline, and explained: %s, want %s", got, want)
			}
		}
	})
}

func TestReconnectingFailsFast(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		client := transfer.NewClient(w.net.NewHost().Open(transport.Config{FailFast: true}), transfer.ClientConfig{})
		defer client.Close()
		s := w.newSite(10, transfer.ServerConfig{})
		m := must(client.Open(w.Context(), s.Addr().String(), "m"))
		must(0, s.Close())
		start := time.Now()
		if _, err := m.ReadAt(make([]byte, 10), 0); !errors.Is(err, transport.ErrUnreachable) || time.Since(start) > time.Second {
			w.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

func TestAProgramDecidesAndIsTold(t *testing.T) {
	inWorld(t, rocetest.Config{}, func(w *world) {
		core, logged := observer.New(zap.InfoLevel)
		var released, unused atomic.Int32
		host := w.net.NewHost()
		s := must(transfer.Listen(host.Open(transport.Config{Addr: host.Addr().String(), Logger: zap.New(core)}), ":1", transfer.ServerConfig{
			Authorize: func(client transfer.Peer, name string) (transfer.Access, error) {
				if name == "hidden" || client.Server == nil {
					return transfer.NoAccess, fmt.Errorf("a secret: %w", transfer.ErrNotFound)
				}
				return transfer.ReadOnly, nil
			},
			Find: func(_ transfer.Peer, name string) (transfer.Offer, error) {
				return transfer.Offer{Data: []byte(name), Access: transfer.ReadWrite, Version: name, Release: func() { released.Add(1) }}, nil
			},
			OnUnused: func(string) { unused.Add(1) },
		}))
		defer s.Close()
		open := func(name string) (*transfer.Segment, error) {
			return w.client.Open(w.Context(), s.Addr().String(), name)
		}
		want := func(when string, releases, unuseds int32) {
			if time.Sleep(time.Second); released.Load() != releases || unused.Load() != unuseds {
				w.Errorf("%s: %d releases, and %d names unused", when, released.Load(), unused.Load())
			}
		}
		if _, err := open("hidden"); !errors.Is(err, transfer.ErrNotFound) || strings.Contains(err.Error(), "secret") {
			w.Errorf("a hidden name: %v", err)
		}
		_, err := open(strings.Repeat("v", 300))
		wantError(w.T, "an invalid offer", err, transfer.ErrDenied)
		want("after that", 1, 0)
		first, second, third := must(open("a")), must(open("a")), must(open("b"))
		if first.Writable() || first.Version() != "a" {
			w.Errorf("writable %v, version %q", first.Writable(), first.Version())
		}
		must(0, first.Close())
		want("with one user left", 2, 0)

		lift := s.Ban(nil)
		want("after the ban", 4, 2)
		wantError(w.T, "a banned client's read", w.do(second.Read(0, []byte{0}), third.Read(0, []byte{0})), transfer.ErrRevoked)
		_, err = open("a")
		wantError(w.T, "its opening", err, transfer.ErrDenied)
		lift()
		must(0, s.Publish("a", []byte{0}, transfer.ReadOnly))
		must(open("a"))
		s.Withdraw("a")
		w.host.Crash()
		time.Sleep(time.Minute)
		for message, n := range map[string]int{"a segment is opened": 4, "a segment is revoked": 3, "a name is denied": 2, "a client is gone without a goodbye": 1} {
			if got := logged.FilterMessage(message).FilterFieldKey("client").Len(); got != n {
				w.Errorf("%q is logged %d times, want %d", message, got, n)
			}
		}
	})
}

func TestARevocationIsNoIncident(t *testing.T) {
	for _, size := range []int{1, 100_000, 8 << 20} {
		for _, op := range []func(*transfer.Segment, int64, []byte) transfer.Op{(*transfer.Segment).Read, (*transfer.Segment).Write} {
			inWorld(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond, Bandwidth: 1e9}}, func(w *world) {
				core, warned := observer.New(zap.WarnLevel)
				var devices [2]*transport.Device
				for i := range devices {
					host := w.net.NewHost()
					devices[i] = host.Open(transport.Config{Addr: host.Addr().String(), Logger: zap.New(core)})
				}
				s, client := must(transfer.Listen(devices[0], ":1", transfer.ServerConfig{})), transfer.NewClient(devices[1], transfer.ClientConfig{})
				defer s.Close()
				defer client.Close()
				must(0, s.Publish("a", make([]byte, size), transfer.ReadWrite))
				segment := must(client.Open(w.Context(), s.Addr().String(), "a"))
				batch := client.Submit(w.Context(), op(segment, 0, make([]byte, size)))
				time.Sleep(time.Duration(size) * 4) // the longest is then half done
				s.Revoke("a", nil)
				wantError(w.T, "the batch", batch.Wait(), transfer.ErrRevoked)
				time.Sleep(time.Second)
				for i, dev := range devices {
					if drops := dev.Stats().Drops; len(drops) > 0 {
						w.Errorf("%d bytes: device %d counts %v", size, i, drops)
					}
				}
				if warned.Len() > 0 {
					w.Errorf("%d bytes: %v", size, warned.All())
				}
			})
		}
	}
}

func TestADirectoryIsServed(t *testing.T) {
	outer := t.TempDir()
	dir := filepath.Join(outer, "served")
	must(0, os.MkdirAll(filepath.Join(dir, "sub dir"), 0o755))
	files := map[string][]byte{"empty": {}, "sub dir/été": random(1, 100_000), "../secret": {1}}
	for name, data := range files {
		must(0, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}
	_ = os.Symlink("../secret", filepath.Join(dir, "link")) // which Windows may not allow
	root := must(os.OpenRoot(dir))
	defer root.Close()
	inWorld(t, rocetest.Config{}, func(w *world) {
		s := w.newSite(0, transfer.ServerConfig{Find: transfer.Dir(root, transfer.ReadOnly)})
		for _, name := range []string{"empty", "sub dir/été"} {
			if m := w.open(s, name); m.Writable() || !bytes.Equal(must(io.ReadAll(io.NewSectionReader(m, 0, m.Size()))), files[name]) {
				w.Errorf("%q is writable, or reads wrong", name)
			}
		}
		changed := w.open(s, "sub dir/été")
		must(0, os.Chtimes(filepath.Join(dir, "sub dir/été"), time.Time{}, time.Unix(1, 0)))
		wantError(w.T, "a read of a file that has changed", w.do(changed.Read(0, []byte{0})), qp.RemoteOperationError)
		for _, name := range []string{"../secret", "link", filepath.Join(outer, "secret"), "sub dir", "", "none", "empty/x", "a\x00b"} {
			if _, err := w.client.Open(w.Context(), s.Addr().String(), name); !errors.Is(err, transfer.ErrNotFound) && !errors.Is(err, transfer.ErrDenied) {
				w.Errorf("%q: %v", name, err)
			}
		}
	})
}

func TestABadRequestLeavesAnIdleClientConnected(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		unused := make(chan string, 2)
		s := w.newSite(10, transfer.ServerConfig{OnUnused: func(name string) { unused <- name }})
		must(0, s.PublishStore("holed", holedStore{0}, 10, transfer.ReadOnly))
		m, holed := w.open(s, "m"), w.open(s, "holed")
		wantError(w.T, "the hole", w.do(holed.Read(0, []byte{0})), qp.RemoteOperationError)
		must(0, holed.Close())
		if time.Sleep(time.Second); len(unused) != 1 {
			w.Errorf("%d names are unused", len(unused))
		}
		time.Sleep(time.Hour)
		if err := w.do(m.Read(0, []byte{0})); err != nil {
			w.Errorf("the other segment: %v", err)
		}
	})
}

func TestATimedOutOpenSaysWhatItWasWaitingFor(t *testing.T) {
	inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
		s := w.newSite(10, transfer.ServerConfig{Find: func(transfer.Peer, string) (transfer.Offer, error) {
			time.Sleep(2 * time.Second)
			return transfer.Offer{}, transfer.ErrNotFound
		}})
		want := func(when, name, text string, unreachable bool) {
			ctx, cancel := context.WithTimeout(w.Context(), time.Second)
			defer cancel()
			_, err := w.client.Open(ctx, s.Addr().String(), name)
			if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, transport.ErrUnreachable) != unreachable || !strings.Contains(err.Error(), text) {
				w.Errorf("%s: %v", when, err)
			}
		}
		w.open(s, "m")
		want("with a slow program", "slow", "has not answered", false)
		w.net.Partition(w.host, s.host)
		time.Sleep(time.Minute)
		want("without a connection", "m", "no connection", true)
	})
}
