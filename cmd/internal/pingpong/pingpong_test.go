package pingpong

import (
	"context"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/transport"
)

func TestRecord(t *testing.T) {
	const wire = "0000:00002a:c42f27:00000000000000000000ffff0a4d0003\x00"
	r, err := parseRecord([]byte(wire))
	if err != nil || r.qpn != 0x2A || r.psn != 0xC42F27 || r.gid.Addr().String() != "10.77.0.3" || string(r.encode()) != wire {
		t.Errorf("got %+v, %v", r, err)
	}
}

// pair shakes hands between two devices on loopback.
func pair(t *testing.T, cfg Config) (client, server *Side) {
	near, far := net.Pipe()
	var ends sync.WaitGroup
	start := func(s **Side, conn net.Conn, role func(context.Context, *transport.Device, *handshake.Conn, Config) (*Side, error)) {
		dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { dev.Close() })
		ends.Go(func() {
			if *s, err = role(t.Context(), dev, handshake.NewConn(conn), cfg); err != nil {
				t.Error(err)
			}
		})
	}
	start(&client, near, Client)
	start(&server, far, Server)
	if ends.Wait(); t.Failed() {
		t.FailNow()
	}
	return client, server
}

func TestSilentPeerIsGivenUp(t *testing.T) {
	for _, typ := range []Type{RC, UC, UD, SRQ} {
		client, _ := pair(t, Config{Type: typ, Size: 8, MTU: 1024, Iters: 100})
		client.cfg.Timeout = 20 * time.Millisecond
		if _, err := client.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "after 0 of 100 iterations: the peer made no progress") {
			t.Errorf("%s: got %v", typ, err)
		}
	}
}

func TestCheck(t *testing.T) {
	const size = 2*pageSize + 1
	for _, c := range []struct {
		isClient bool
		damaged  int
		want     string
	}{{true, 5, "the reply differs"}, {false, 2 * pageSize, "invalid data in page 2"}} {
		x := exchange{Side: &Side{isClient: c.isClient}, ping: pattern(size)}
		if err := x.check(pattern(size)); err != nil {
			t.Error(err)
		}
		message := pattern(size)
		message[c.damaged]++
		if err := x.check(message); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
