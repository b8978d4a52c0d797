package transfer_test

import (
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
	"github.com/goroce/roce/transport/transfer"
)

// A stallingStore takes the start of each client's data, so that their windows open, and then stalls.
type stallingStore struct {
	io.ReaderAt
	from  int64
	until time.Time
}

func (s stallingStore) WriteAt(p []byte, offset int64) (int, error) {
	if offset >= s.from {
		time.Sleep(time.Until(s.until))
	}
	return len(p), nil
}

func TestStalledQueuePairsLeaveRoomForOthers(t *testing.T) {
	const stall, chunk = 12 * time.Second, 256 << 10
	for clients, memory := range map[int]int{20: 64 << 20, 100: 2 << 20} {
		synctest.Test(t, func(t *testing.T) {
			n := rocetest.NewNetwork(t, rocetest.Config{})
			dev := n.NewHost().Open(transport.Config{Addr: "10.0.0.1", Limits: transport.Limits{ReceiveMemory: memory}})
			server, data := must(transfer.Listen(dev, ":7471", transfer.ServerConfig{})), make([]byte, memory/4)
			defer server.Close()
			end := time.Now().Add(stall)
			must(0, server.PublishStore("disk", stallingStore{from: int64(len(data) / 3), until: end}, int64(len(data)), transfer.ReadWrite))
			var writers sync.WaitGroup
			defer writers.Wait()
			for range clients {
				client := transfer.NewClient(n.NewHost().Open(transport.Config{}), transfer.ClientConfig{})
				writers.Go(func() {
					defer client.Close()
					disk := must(client.Open(t.Context(), "10.0.0.1:7471", "disk"))
					if err := client.Submit(t.Context(), disk.Write(0, data)).Wait(); err != nil {
						t.Errorf("a client fails although the store has come back: %v", err)
					}
				})
			}

			ln := must(stream.Listen(dev, ":80"))
			defer ln.Close()
			ends := []net.Conn{must(stream.Dial(t.Context(), n.NewHost().Open(transport.Config{}), "10.0.0.1:80")), must(ln.Accept())}
			for _, c := range ends {
				defer c.Close()
				must(0, c.SetDeadline(end.Add(time.Second)))
			}
			for ; time.Now().Before(end); time.Sleep(500 * time.Millisecond) {
				start := time.Now()
				must(ends[0].Write(data[:chunk]))
				if _, err := io.CopyN(io.Discard, ends[1], chunk); err != nil || time.Since(start) > 200*time.Millisecond {
					t.Fatalf("beside %d clients, another host's stream takes %v: %v", clients, time.Since(start), err)
				}
			}
		})
	}
}
