package deadpeer

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// Silence alone ends a connection after 7.5 s. These tests tell the causes apart by their errors.
const timeout = 30 * time.Second

const serverVar = "ROCE_DEADPEER_SERVER"

// The service ports of the server.
const sinkPort, httpPort, streamPort, undecidedPort = 1, 2, 3, 4

func TestMain(m *testing.M) {
	if addr := os.Getenv(serverVar); addr != "" {
		serve(addr)
	}
	m.Run()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// serve runs until it is killed, or its parent has closed its standard input.
func serve(addr string) {
	dev := must(transport.Open(transport.Config{Addr: addr}))
	sinks, pages := must(dev.Listen(fmt.Sprint(":", sinkPort))), must(stream.Listen(dev, fmt.Sprint(":", httpPort)))
	go func() {
		_ = http.Serve(pages, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = w.Write(must(io.ReadAll(r.Body))) }))
	}()
	go func() {
		for {
			go drain(must(sinks.Accept(context.Background())))
		}
	}()
	streams := must(stream.Listen(dev, fmt.Sprint(":", streamPort)))
	go func() { _, _ = io.Copy(io.Discard, must(streams.Accept())) }()
	must(dev.Listen(fmt.Sprint(":", undecidedPort)))
	fmt.Println(dev.Addr())
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

func drain(conn *transport.Conn) {
	for err := error(nil); err == nil; {
		_, err = conn.Recv(context.Background(), nil)
	}
}

type server struct {
	*exec.Cmd
	device string
}

func startServer(t *testing.T, device string) *server {
	s := &server{Cmd: exec.Command(os.Args[0])}
	s.Env, s.Stderr = append(os.Environ(), serverVar+"="+device), os.Stderr
	must(s.StdinPipe())
	printed := must(s.StdoutPipe())
	must(0, s.Start())
	t.Cleanup(s.kill)
	s.device = strings.TrimSpace(must(bufio.NewReader(printed).ReadString('\n')))
	return s
}

func (s *server) kill() {
	_ = s.Process.Kill()
	_ = s.Wait()
}

func (s *server) addr(port int) string {
	return fmt.Sprint(strings.Replace(s.device, ":", "+", 1), ":", port)
}

func open(t *testing.T, cfg transport.Config) (*transport.Device, context.Context) {
	cfg.Addr = "127.0.0.1:0"
	dev := must(transport.Open(cfg))
	t.Cleanup(func() { _ = dev.Close() })
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return dev, ctx
}

func wantGone(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if errors.Is(err, transport.ErrUnreachable) && errors.Is(err, qp.RetryExceeded) && strings.Contains(err.Error(), text) {
			return
		}
	}
	t.Errorf("got %v, want an unreachable peer and one of %q", err, texts)
}

func TestABusyConnectionNotices(t *testing.T) {
	for name, cfg := range map[string]transport.Config{"one queue": {Queues: 1}, "four": {Queues: 4}, "standard": {NoExtensions: true}} {
		dev, ctx := open(t, cfg)
		doomed, spared := startServer(t, "127.0.0.1:0"), startServer(t, "127.0.0.1:0")
		other := must(dev.Dial(ctx, spared.addr(sinkPort))) // first, so that the next gets another source port
		conn, message := must(dev.Dial(ctx, doomed.addr(sinkPort))), make([]byte, 50000)
		must(0, conn.Send(ctx, message))
		failed := make(chan error)
		go func() {
			for {
				if err := conn.Send(ctx, message); err != nil {
					failed <- err
					return
				}
			}
		}()
		start := time.Now()
		doomed.kill()
		for len(failed) == 0 && conn.Err() == nil {
			must(0, other.Send(ctx, message))
		}
		wantGone(t, <-failed, "the peer is gone")
		t.Logf("%s: noticed after %v", name, time.Since(start))
		if must(0, other.Send(ctx, message)); dev.Stats().Drops["send_failed"] > 0 {
			t.Errorf("%s: one peer's errors have failed sends: %v", name, dev.Stats().Drops)
		}
	}
}

func TestABusyStreamNotices(t *testing.T) {
	dev, ctx := open(t, transport.Config{})
	s := startServer(t, "127.0.0.1:0")
	conn, chunk := must(stream.DialWith(ctx, dev, s.addr(streamPort), stream.Config{PeerTimeout: new(time.Duration(0))})), make([]byte, 1<<20)
	defer conn.Close()
	_, err := conn.Write(chunk)
	start := time.Now()
	for s.kill(); err == nil; {
		_, err = conn.Write(chunk)
	}
	wantGone(t, err, "the peer is gone")
	t.Logf("noticed after %v", time.Since(start))
}

// With Portable the client sees no ICMP, as behind a firewall, so only the new instance can tell it.
var withAndWithoutICMP = map[string]transport.Config{"with ICMP": {}, "without": {Portable: true}}

func TestAPostAfterARestart(t *testing.T) {
	for name, cfg := range withAndWithoutICMP {
		dev, ctx := open(t, cfg)
		s, closed := startServer(t, "127.0.0.1:0"), make(chan struct{}, 2)
		client := http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := stream.Dial(ctx, dev, s.addr(httpPort))
			return &watchedConn{conn, closed}, err
		}}}
		post := func() {
			response, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodPost, "http://server/", strings.NewReader("body"))))
			must(0, err)
			defer response.Body.Close()
			if echo := string(must(io.ReadAll(response.Body))); echo != "body" {
				t.Errorf("%s: the answer is %q", name, echo)
			}
		}
		post()
		start := time.Now()
		s.kill()
		startServer(t, s.device)
		<-closed
		if t.Logf("%s: the idle connection was dropped after %v", name, time.Since(start)); time.Since(start) > 7*time.Second {
			t.Error("it took a time-out to notice")
		}
		post()
	}
}

type watchedConn struct {
	net.Conn
	closed chan<- struct{}
}

func (c *watchedConn) Close() error {
	c.closed <- struct{}{}
	return c.Conn.Close()
}

// A raft leader sends heartbeats, and dials again when one fails.
func TestARestartedFollowerIsReached(t *testing.T) {
	for name, cfg := range withAndWithoutICMP {
		dev, ctx := open(t, cfg)
		s, reached := startServer(t, "127.0.0.1:0"), make(chan error)
		conn := must(dev.Dial(ctx, s.addr(sinkPort)))
		s.kill()
		go func() {
			err := conn.Send(ctx, nil)
			again, refusal := dev.Dial(ctx, s.addr(sinkPort))
			for errors.Is(refusal, transport.ErrRefused) { // the follower's device opens before it listens
				again, refusal = dev.Dial(ctx, s.addr(sinkPort))
			}
			must(0, must(again, refusal).Send(ctx, nil))
			reached <- err
		}()
		select { // which is how long the follower stays down
		case err := <-reached:
			t.Fatalf("%s: a dead server was reached: %v", name, err)
		case <-time.After(time.Second):
		}
		start := time.Now()
		startServer(t, s.device)
		wantGone(t, <-reached, "the peer is gone", "the peer has restarted")
		t.Logf("%s: reached after %v", name, time.Since(start))
	}
}

func TestDialingAClosedPort(t *testing.T) {
	s := startServer(t, "127.0.0.1:0")
	s.kill()
	dev, ctx := open(t, transport.Config{FailFast: true})
	if _, err := stream.Dial(ctx, dev, s.addr(httpPort)); !errors.Is(err, transport.ErrUnreachable) || ctx.Err() != nil ||
		!strings.Contains(err.Error(), "its UDP port is closed") {
		t.Errorf("with FailFast: %v", err)
	}
	dev, ctx = open(t, transport.Config{})
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	if _, err := dev.Dial(ctx, s.addr(sinkPort)); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "its UDP port is closed") {
		t.Errorf("by default: %v", err)
	}
}

func TestAQueuePairConnectedByHandKeepsItsRetries(t *testing.T) {
	s := startServer(t, "127.0.0.1:0")
	s.kill()
	dev, ctx := open(t, transport.Config{FailFast: true})
	q := must(dev.NewQP(dev.NewPD(), qp.Config{SendCQ: must(dev.NewCQ(1))}))
	must(0, q.Connect(qp.Endpoint{Addr: netip.MustParseAddrPort(s.device), QPN: 17}, qp.Attr{Timeout: new(10 * time.Millisecond)}))
	if err := q.Do(ctx, qp.SendWR{Op: qp.Write}); !errors.Is(err, qp.RetryExceeded) || q.Stats().Timeouts != 8 {
		t.Errorf("after %d time-outs: %v", q.Stats().Timeouts, err)
	}
}

func TestAServerThatDiesBeforeItDecides(t *testing.T) {
	s, acknowledged := startServer(t, "127.0.0.1:0"), make(chan struct{}, 100)
	dev, ctx := open(t, transport.Config{FailFast: true, Tap: func(d packet.Datagram) {
		var p packet.Packet
		if !d.Outbound && p.DecodeFromBytes(d.Payload, nil) == nil && rocetest.CM[*mad.MRA](&p) {
			acknowledged <- struct{}{}
		}
	}})
	failed := make(chan error)
	go func() {
		_, err := dev.Dial(ctx, s.addr(undecidedPort))
		failed <- err
	}()
	<-acknowledged
	s.kill()
	if err := <-failed; !errors.Is(err, transport.ErrUnreachable) || !strings.Contains(err.Error(), "its UDP port is closed") {
		t.Errorf("got %v", err)
	}
}
