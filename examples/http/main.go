// Command http serves and fetches a page over RDMA. Server and client are the
// stock ones of net/http: only the listener and the dialer differ. The handler
// knows its client by its certificate.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/goroce/roce/examples/internal/pki"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

func main() {
	if err := run(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer) error {
	// A device is the software counterpart of an RDMA network card. It can dial itself, so this example needs
	// only one. Across hosts, each host opens its own. Without TLS it would not encrypt.
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0", FailFast: true, TLS: pki.Config("gopher", "127.0.0.1")})
	if err != nil {
		return err
	}
	defer dev.Close()

	ln, err := stream.Listen(dev, ":80") // an RDMA service port, not a UDP port, so it needs no privilege
	if err != nil {
		return err
	}
	server := &http.Server{Handler: http.HandlerFunc(greet), ConnContext: stream.NewContext, ReadHeaderTimeout: 10 * time.Second}
	defer server.Close()
	go func() { _ = server.Serve(ln) }() // ends with Close

	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
			return stream.Dial(ctx, dev, addr)
		},
	}}
	resp, err := client.Get("http://" + ln.Addr().String())
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(out, resp.Body)
	return err
}

func greet(w http.ResponseWriter, r *http.Request) {
	client := stream.FromContext(r.Context()).TLS().VerifiedChains[0][0]
	w.Header().Set("Content-Type", "text/plain")
	fmt.Fprintf(w, "hello, %s, by %s\n", client.Subject.CommonName, r.Proto)
}
