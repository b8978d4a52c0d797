package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
	"github.com/goroce/roce/transport/transfer"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestScrape(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := rocetest.NewNetwork(t, rocetest.Config{})
		dev := network.NewHost().Open(transport.Config{Addr: "10.0.0.1"})
		ln, err := stream.Listen(dev, ":7471")
		check(t, err)
		go echo(ln)
		conn, err := stream.Dial(t.Context(), network.NewHost().Open(transport.Config{}), ln.Addr().String())
		check(t, err)
		defer conn.Close()

		store, err := publish(dev)
		check(t, err)
		defer store.Close()
		check(t, store.Publish("not\xffUTF-8", make([]byte, 10), transfer.ReadOnly))
		client := transfer.NewClient(network.NewHost().Open(transport.Config{}), transfer.ClientConfig{})
		defer client.Close()
		for _, name := range []string{"scratch", "not\xffUTF-8"} {
			segment, err := client.Open(t.Context(), store.Addr().String(), name)
			check(t, err)
			_, err = segment.ReadAt(make([]byte, 7), 0)
			check(t, err)
		}

		time.Sleep(100 * time.Millisecond) // virtual, for the last acknowledgements
		network.Duplicate(rocetest.Match{})
		_, err = conn.Write([]byte("ping"))
		check(t, err)
		_, err = io.ReadFull(conn, make([]byte, 4))
		check(t, err)
		synctest.Wait()

		page := httptest.NewRecorder()
		metricsHandler(dev, store).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		for _, want := range []string{
			`roce_queue_pairs{device="10.0.0.1:4791"} 3`, // the two lanes of a trunk, and the client
			`roce_transfer_name_read_bytes_total{name="scratch",server="10.0.0.1:7472"} 7`,
			`roce_transfer_name_open_segments{name="not\\xffUTF-8",server="10.0.0.1:7472"} 1`,
			`roce_transfer_client_read_bytes_total{client="10.0.0.3",server="10.0.0.1:7472"} 14`,
			`roce_peer_mtu_bytes{device="10.0.0.1:4791",peer="10.0.0.2:4791"} 4096`,
			`roce_dropped_packets_total{device="10.0.0.1:4791",reason="duplicate"} 1`,
			fmt.Sprintf(`roce_received_bytes_total{device="10.0.0.1:4791"} %d`, dev.Stats().BytesReceived),
		} {
			if !strings.Contains(page.Body.String(), want+"\n") {
				t.Errorf("no %s in\n%s", want, page.Body)
			}
		}
		if problems, err := promlint.New(page.Body).Lint(); err != nil || len(problems) > 0 {
			t.Errorf("promlint: %v, %v", problems, err)
		}
	})
}
