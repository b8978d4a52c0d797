package sealed

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
	"github.com/goroce/roce/transport/transfer"
)

func noise(n int) []byte {
	b := make([]byte, n)
	must(rand.NewChaCha8([32]byte{}).Read(b))
	return b
}

func TestStreamsAndTransfersCrossBadLinks(t *testing.T) {
	for seed, link := range []rocetest.Link{
		{}, {MTU: 1500, Delay: 200 * time.Millisecond}, {Loss: 0.1, Delay: time.Millisecond},
		{Reorder: 0.2, Duplicate: 0.1, Corrupt: 0.05, Delay: time.Millisecond}, {MTU: 9000, HiddenMTU: 1450, Delay: time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			n, cfg := rocetest.NewNetwork(t, rocetest.Config{Link: link, Seed: uint64(seed + 1)}), keyed(1)
			cfg.Queues = 3
			server, client := n.NewHost().Open(cfg), n.NewHost().Open(cfg)
			data, memory, l := noise(1<<20), make([]byte, 1<<20), must(stream.Listen(server, ":1"))
			go func() {
				conn := must(l.Accept())
				_, _ = conn.Write(data)
				_ = conn.Close()
			}()
			if got := must(io.ReadAll(must(stream.Dial(t.Context(), client, "10.0.0.1:1")))); !bytes.Equal(got, data) {
				t.Errorf("on %+v the stream differs", link)
			}
			s, c := must(transfer.Listen(server, ":2", transfer.ServerConfig{})), transfer.NewClient(client, transfer.ClientConfig{})
			defer s.Close()
			defer c.Close()
			must(0, s.Publish("m", memory, transfer.ReadWrite))
			seg, back := must(c.Open(t.Context(), "10.0.0.1:2", "m")), make([]byte, len(data))
			must(0, c.Submit(t.Context(), seg.Write(0, data)).Wait())
			time.Sleep(10 * time.Minute) // which a session in use outlasts
			if err := c.Submit(t.Context(), seg.Read(0, back)).Wait(); err != nil || !bytes.Equal(back, data) {
				t.Errorf("on %+v the memory differs: %v", link, err)
			}
			if seed == 0 && drops(client)+drops(server) > 0 {
				t.Errorf("the drops are %v and %v", client.Stats().Drops, server.Stats().Drops)
			}
		})
	}
}

func TestHandshakesSurviveTheLossOfAnyPacket(t *testing.T) {
	for nth := 1; nth <= 14; nth++ {
		synctest.Test(t, func(t *testing.T) {
			n, ca := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}}), newAuthority()
			long := ca.device(append([]string{"10.0.0.1"}, strings.Fields(strings.Repeat("a-long-name.example ", 200))...)...)
			long.TLS.CurvePreferences = []tls.CurveID{tls.CurveP256} // so the client has to start again
			server, client := n.NewHost().Open(long), n.NewHost().Open(ca.device("c"))
			acceptAll(server)
			rule, start := n.Drop(rocetest.Match{Nth: nth}), time.Now()
			if _, err := client.Dial(t.Context(), "10.0.0.1:1"); err != nil || rule.Hits() != 1 || time.Since(start) > 300*time.Millisecond {
				t.Errorf("without packet %d: %v after %v", nth, err, time.Since(start))
			}
		})
	}
}

func send(t *testing.T, from, to *rocetest.End) {
	t.Helper()
	wr := qp.SendWR{Op: qp.Send, Flags: qp.Signaled, SGL: []mr.Span{from.Region.Span(0, 100)}}
	if from.QP.Query().Config.Type == qp.UD {
		wr.To = must(from.QP.NewAddressHandle(qp.Destination{Addr: to.QP.Endpoint().Addr, QPN: to.QP.QPN()}))
	}
	must(to.QP.PostRecv(qp.RecvWR{SGL: []mr.Span{to.Region.Span(1000, 1000)}}))
	must(from.QP.PostSend(wr))
	if sent, received := from.NextSend(), to.NextRecv(); sent.Status != qp.Success || received.Status != qp.Success {
		t.Errorf("the completions are %v and %v", sent, received)
	}
}

func TestQueuePairsThatAreConnectedByHand(t *testing.T) {
	for _, typ := range []qp.Type{qp.RC, qp.UC, qp.UD} {
		synctest.Test(t, func(t *testing.T) {
			n, ca := rocetest.NewNetwork(t, rocetest.Config{}), newAuthority()
			end := func(addr string) *rocetest.End {
				cfg := ca.device(addr)
				cfg.TLS.ClientAuth = tls.NoClientCert
				return n.NewHost(addr).NewEnd(rocetest.EndConfig{Device: cfg, QP: qp.Config{Type: typ}})
			}
			a, b := end("fd00::1"), end("fd00::2")
			rocetest.Connect(a, b)
			for range 2 {
				send(t, a, b)
				send(t, b, a)
				time.Sleep(10 * time.Minute)
			}
		})
	}
}

func TestADatagramService(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := rocetest.NewNetwork(t, rocetest.Config{}).Pair(rocetest.EndConfig{Device: keyed(1), QP: qp.Config{Type: qp.UD}})
		l := must(b.Device.ListenWith(":1", transport.ListenConfig{Datagram: true}))
		go func() { must(0, must(l.Request(t.Context())).Answer(b.QP, nil)) }()
		if to, _, err := a.Device.Lookup(t.Context(), "10.0.0.2:1", nil); err != nil || to.QPN != b.QP.QPN() {
			t.Errorf("got %v, %v", to, err)
		}
		group := netip.MustParseAddr("239.1.1.1")
		_, err := a.QP.NewAddressHandle(qp.Destination{Addr: netip.AddrPortFrom(group, 0)})
		for _, err := range []error{err, a.QP.Attach(group)} {
			if err == nil || !strings.Contains(err.Error(), "cannot use multicast") {
				t.Errorf("got %v", err)
			}
		}
	})
}

func TestThePathMTUAllowsForTheOverhead(t *testing.T) {
	const needed = 20 + 8 + 32 + 4096 + 4 + 25
	for linkMTU, want := range map[int]int{needed: 4096, needed - 1: 2048} {
		synctest.Test(t, func(t *testing.T) {
			a, b := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{MTU: linkMTU}}).Pair(rocetest.EndConfig{Device: keyed(1)})
			must(b.QP.PostRecv(qp.RecvWR{}))
			must(0, a.QP.Do(t.Context(), qp.SendWR{Op: qp.WriteImm, SGL: []mr.Span{a.Region.Span(0, want)}, Remote: b.Region.Remote()}))
			if a.Device.Port().MTU != want || a.QP.Query().Attr.MTU != want {
				t.Errorf("link MTU %d gives %d", linkMTU, a.Device.Port().MTU)
			}
		})
	}
}

func TestARestartIsFoundAtOnce(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		server, client := w.open(keyed(1)), w.open(keyed(1))
		restart := func() {
			w.hosts[0].Crash()
			_ = server.Close()
			w.hosts[0].Restart()
			server = w.openAt(w.hosts[0], keyed(1))
			acceptAll(server)
		}
		acceptAll(server)
		conn := must(client.Dial(t.Context(), "10.0.0.1:1"))
		restart()
		ctx, cancel := context.WithTimeout(t.Context(), 400*time.Millisecond)
		defer cancel()
		if err := conn.Write(ctx, mr.Remote{}, nil); !errors.Is(err, transport.ErrUnreachable) || !strings.Contains(err.Error(), "restarted") {
			t.Errorf("a request gives %v", err)
		}
		restart()
		if _, err := client.Dial(ctx, "10.0.0.1:1"); err != nil {
			t.Errorf("a dial gives %v", err)
		}
	})
}

func TestAnOutageIsNoRestart(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		server, client := w.open(keyed(1)), w.open(keyed(1))
		acceptAll(server)
		conn := must(client.Dial(t.Context(), "10.0.0.1:1"))
		w.Partition(w.hosts[0], w.hosts[1], true)
		time.AfterFunc(3*time.Second, func() { w.Partition(w.hosts[0], w.hosts[1], false) })
		must(0, conn.Write(t.Context(), mr.Remote{}, nil))
		if time.Sleep(time.Minute); conn.Err() != nil {
			t.Error(conn.Err())
		}
	})
}

func TestAClientMayStartFirst(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		_ = w.open(keyed(1)).Close()
		client := w.open(keyed(1))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := client.Dial(ctx, "10.0.0.1:1"); !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, transport.ErrUnreachable) {
			t.Errorf("got %v", err)
		}
		time.AfterFunc(25*time.Second, func() { acceptAll(w.openAt(w.hosts[0], keyed(1))) })
		must(client.Dial(t.Context(), "10.0.0.1:1"))
	})
}
