package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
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

		synctest.Wait()
		network.Duplicate(rocetest.Match{})
		_, err = conn.Write([]byte("ping"))
		check(t, err)
		_, err = io.ReadFull(conn, make([]byte, 4))
		check(t, err)
		synctest.Wait()

		page := httptest.NewRecorder()
		metricsHandler(dev).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		for _, want := range []string{
			`roce_queue_pairs{device="10.0.0.1:4791"} 2`, // the two lanes of a trunk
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
