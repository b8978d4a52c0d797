package main

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/goroce/roce/examples/internal/pki"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

func TestRun(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), &out); err != nil || out.String() != "unary: hello, gopher\nstreaming: [one two three]\n" {
		t.Errorf("got %q and %v", &out, err)
	}
}

func TestStreamingUnderLoss(t *testing.T) {
	network := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Loss: 0.02}})
	cfg := transport.Config{TLS: pki.Config("node", "10.0.0.1")}
	ln, err := stream.Listen(network.NewHost("10.0.0.1").Open(cfg), ":7471")
	if err != nil {
		t.Fatal(err)
	}
	defer serve(ln).Stop()
	conn, err := dial(network.NewHost("10.0.0.2").Open(cfg), "10.0.0.1:7471")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()

	random, bodies := rand.NewChaCha8([32]byte{}), make([][]byte, 100)
	for i := range bodies {
		bodies[i] = make([]byte, i*1000)
		_, _ = random.Read(bodies[i])
	}
	answers, err := chat(t.Context(), pb.NewTestServiceClient(conn), bodies...)
	if err != nil || !slices.EqualFunc(answers, bodies, bytes.Equal) {
		t.Errorf("got %d answers, not all right, and %v", len(answers), err)
	}
	if network.Stats().Lost == 0 {
		t.Error("nothing was lost")
	}
}
