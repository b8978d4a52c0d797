package conformance

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// This file is what the operator of a service sees: errors, logs, counters and limits.

// A service is two devices that log to the same place.
type service struct {
	client, server *transport.Device
	host           *rocetest.Host // the server's
	logs           *observer.ObservedLogs
}

func inService(t *testing.T, server transport.Config, f func(*testing.T, *service)) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.DebugLevel)
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: 50 * time.Microsecond, Bandwidth: 1e9}})
		s := &service{client: n.NewHost().Open(transport.Config{Logger: zap.New(core)}), host: n.NewHost(), logs: logs}
		server.Addr, server.Logger = s.host.Addr().String(), zap.New(core)
		s.server = s.host.Open(server)
		f(t, s)
	})
}

func wantText(t *testing.T, got any, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(fmt.Sprint(got), text) {
			t.Errorf("no %q in: %v", text, got)
		}
	}
}

func TestAPeerThatIsNotReceiving(t *testing.T) {
	inService(t, transport.Config{}, func(t *testing.T, s *service) {
		a, b := rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{})
		remote := must(b.Expose(make([]byte, 8), mr.Config{Access: mr.RemoteRead | mr.RemoteWrite})).Remote()
		for range 64 {
			must(0, a.WriteImm(t.Context(), remote, nil, 0))
		}
		stuck := make(chan error)
		go func() { stuck <- a.WriteImm(t.Context(), remote, nil, 0) }()
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := a.Read(ctx, remote, make([]byte, 8))
		wantText(t, err, "deadline exceeded", "the peer is not receiving")
		if resent, warnings := a.Stats().Retransmitted, s.logs.FilterMessage("the peer is not receiving").Len(); resent > 1000 || warnings != 1 {
			t.Errorf("a minute takes %d resends and %d warnings", resent, warnings)
		}
		must(b.Recv(t.Context(), nil))
		if start := time.Now(); <-stuck != nil || time.Since(start) > 300*time.Millisecond {
			t.Errorf("it resumes after %v, or not at all", time.Since(start))
		}
	})
}

func TestDoNamesTheOperation(t *testing.T) {
	inService(t, transport.Config{}, func(t *testing.T, s *service) {
		a, b := rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{})
		remote, buf := must(b.Expose(make([]byte, 8), mr.Config{Access: mr.RemoteRead})).Remote(), make([]byte, 8)
		wantText(t, a.Do(t.Context(), transport.SendOp(nil), transport.SendOp(make([]byte, 2<<20))), "operation 2 of 2 (SEND)")
		wantText(t, a.Do(t.Context(), transport.SendOp(nil), transport.WriteOp(remote, make([]byte, 9))), "operation 2 of 2 (RDMA_WRITE)")
		wantText(t, a.Do(t.Context(), make([]transport.Op, 200)...), "transport: do: qp: do: 200 requests")
		err := a.Do(t.Context(), transport.SendOp(nil), transport.ReadOp(remote, buf), transport.WriteOp(remote, buf), transport.SendOp(nil))
		wantText(t, err, "operation 3 of 4 (RDMA_WRITE)")
		if failed, _ := errors.AsType[*qp.Error](err); failed.Index != 2 || failed.Status != qp.RemoteAccessError {
			t.Errorf("got %+v", *failed)
		}
	})
}

func TestLogsHaveConnectionsAndNoUserData(t *testing.T) {
	inService(t, transport.Config{}, func(t *testing.T, s *service) {
		_, _ = s.client.DialWith(t.Context(), s.host.Addr().String()+":9", transport.ConnConfig{PrivateData: []byte("secret")})
		a, b := rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{})
		must(0, a.Close())
		<-b.Done()
		synctest.Wait()
		var lines []string
		for _, entry := range s.logs.All() {
			lines = append(lines, fmt.Sprint(entry.Level, " ", entry.Message, " ", entry.ContextMap()))
		}
		wantText(t, lines, "nothing listens", "debug connected", "debug connection ended", "closed by the peer", a.Info().Local.String())
		if all := fmt.Sprint(lines); strings.Contains(all, "secret") || strings.Contains(all, fmt.Sprintf("%x", "secret")) {
			t.Errorf("the log has private data: %s", all)
		}
	})
}

func TestPeerStats(t *testing.T) {
	inService(t, transport.Config{}, func(t *testing.T, s *service) {
		a, b := rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{})
		buf := make([]byte, 8<<20)
		must(0, a.Write(t.Context(), must(b.Expose(slices.Clone(buf), mr.Config{Access: mr.RemoteWrite})).Remote(), buf))
		peers := s.client.Peers()
		if p := peers[0]; len(peers) != 1 || p.Addr != s.server.Addr() || p.QPs != 1 || p.MTU != 4096 || len(p.Extensions) != 3 ||
			p.RTT < 100*time.Microsecond || p.Rate < 110e6 || p.Rate > 140e6 || p.Loss > 0.01 {
			t.Errorf("a link of 125 MB/s shows as %+v", peers)
		}
		if must(0, a.Close()); len(s.client.Peers()) != 0 {
			t.Error("a peer outlasts its connections")
		}
	})
}

func TestPeerStatsOfAREAD(t *testing.T) {
	inService(t, transport.Config{}, func(t *testing.T, s *service) {
		a, b := rocetest.ConnectDevices(t, s.client, s.server, transport.ConnConfig{})
		buf := make([]byte, 8<<20)
		must(0, a.Read(t.Context(), must(b.Expose(slices.Clone(buf), mr.Config{Access: mr.RemoteRead})).Remote(), buf))
		for end, dev := range map[string]*transport.Device{"client": s.client, "server": s.server} {
			if p := dev.Peers()[0]; p.Rate < 110e6 || p.Rate > 140e6 {
				t.Errorf("a link of 125 MB/s shows at the %s as %+v", end, p)
			}
		}
	})
}

func TestAFullServerSaysSo(t *testing.T) {
	dialers := map[string]func(*testing.T, *service, int) func() (release func(), _ error){
		"Conn": func(t *testing.T, s *service, perPeer int) func() (func(), error) {
			l, accepted := must(s.server.ListenWith(":1", transport.ListenConfig{PerPeer: perPeer})), make(chan *transport.Conn, 8)
			go func() {
				for c, err := l.Accept(t.Context()); err == nil; c, err = l.Accept(t.Context()) {
					accepted <- c
				}
			}()
			return func() (func(), error) {
				_, err := s.client.Dial(t.Context(), l.Addr().String())
				return func() { _ = (<-accepted).Close() }, err
			}
		},
		"stream": func(t *testing.T, s *service, perPeer int) func() (func(), error) {
			l := must(stream.ListenWith(s.server, ":1", stream.ListenConfig{PerPeer: perPeer}))
			return func() (func(), error) {
				_, err := stream.Dial(t.Context(), s.client, l.Addr().String())
				return func() { _ = must[net.Conn](l.Accept()).Close() }, err
			}
		},
	}
	for name, listen := range dialers {
		inService(t, transport.Config{}, func(t *testing.T, s *service) {
			dial := listen(t, s, 2)
			must(dial())
			release := must(dial())
			_, err := dial()
			if wantText(t, err, "the server is full"); !errors.Is(err, transport.ErrFull) {
				t.Errorf("a third %s: %v", name, err)
			}
			release()
			time.Sleep(time.Second)
			must(dial())
		})
		inService(t, transport.Config{Limits: transport.Limits{QPs: 2}}, func(t *testing.T, s *service) {
			dial := listen(t, s, 0)
			for range 2 {
				must(s.server.NewQP(s.server.NewPD(), qp.Config{SendCQ: must(s.server.NewCQ(1))}))
			}
			if _, err := dial(); !errors.Is(err, transport.ErrFull) {
				t.Errorf("a %s beyond the device's queue pairs: %v", name, err)
			}
		})
	}
}

// A late ACK sets off a probe, whose echoes are no sign of trouble, even after the connection has ended.
func TestAHealthyServiceCountsNoDrops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: 100 * time.Microsecond}})
		client, server := n.NewHost().Open(transport.Config{}), n.NewHost().Open(transport.Config{})
		for i := range 20 {
			a, b := rocetest.ConnectDevices(t, client, server, transport.ConnConfig{})
			must(0, a.Send(t.Context(), nil))
			held := n.Hold(rocetest.Match{If: rocetest.ACK})
			must(0, a.Send(t.Context(), nil))
			if i%2 == 0 {
				held.Release()
				time.Sleep(3 * time.Second) // of roll calls
			}
			must(0, errors.Join(a.Close(), b.Close()))
			held.Release()
			time.Sleep(time.Millisecond)
		}
		if a, b := client.Stats(), server.Stats(); a.Probes == 0 || len(a.Drops)+len(b.Drops) > 0 {
			t.Errorf("%d probes give the drops %v and %v", a.Probes, a.Drops, b.Drops)
		}
	})
}

func TestTheAnswerToALastRollCallIsNoDrop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{})
		server := n.NewHost()
		client := n.NewHost().Open(transport.Config{})
		a, _ := rocetest.ConnectDevices(t, client, server.Open(transport.Config{}), transport.ConnConfig{})
		held := n.Hold(rocetest.Match{From: server, Count: rocetest.All, If: func(p *packet.Packet) bool { return p.DestQP == 0 }})
		time.Sleep(1100 * time.Millisecond)
		must(0, a.Close())
		held.Release()
		if time.Sleep(time.Second); held.Hits() == 0 || len(client.Stats().Drops) > 0 {
			t.Errorf("%d late hellos give the drops %v", held.Hits(), client.Stats().Drops)
		}
	})
}
