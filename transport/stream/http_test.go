package stream_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// net/http holds a mutex while it closes, so a Close that waited would stop the clock.
// So would a Write that waited, but the bodies fit in one window.
func TestHTTPUnderLoss(t *testing.T) {
	for _, tt := range []struct {
		proto string
		tls   bool
	}{{"HTTP/1.1", false}, {"HTTP/1.1", true}, {"HTTP/2.0", true}} {
		t.Run(fmt.Sprint(tt), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { echoOverHTTP(t, tt.proto, tt.tls) })
		})
	}
}

func echoOverHTTP(t *testing.T, proto string, tls bool) {
	w, cfg := newWorld(t, rocetest.Link{Loss: 0.02, Delay: time.Millisecond}), stream.Config{BackgroundClose: true}
	ln := listen(t, w.server, cfg)
	server := &httptest.Server{Listener: ln, EnableHTTP2: proto == "HTTP/2.0", Config: &http.Server{Handler: http.HandlerFunc(echoBody)}}
	url := "https://example.com/" // the name in the test certificate
	if tls {
		server.StartTLS()
	} else {
		server.Start()
		url = server.URL
	}
	defer server.Close()
	client := server.Client()
	client.Transport.(*http.Transport).DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return stream.DialWith(ctx, w.client, ln.Addr().String(), cfg)
	}
	var wg sync.WaitGroup
	for i := range 4 {
		wg.Go(func() { wantEcho(t, client, url, proto, noise(i*300_000)) })
	}
	if wg.Wait(); w.Stats().Lost == 0 {
		t.Error("nothing was lost")
	}
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}

func wantEcho(t *testing.T, client *http.Client, url, proto string, data []byte) {
	resp, err := client.Post(url, "application/octet-stream", bytes.NewReader(data))
	if err != nil {
		t.Error(err)
		return
	}
	defer resp.Body.Close()
	if got, err := io.ReadAll(resp.Body); err != nil || !bytes.Equal(got, data) || resp.Proto != proto {
		t.Errorf("got %d bytes by %s and %v, want other %d by %s", len(got), resp.Proto, err, len(data), proto)
	}
}
