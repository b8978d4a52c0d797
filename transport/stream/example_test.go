package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

func fatalIf(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// This example sends bytes over a stream. One device acts as both hosts.
func Example() {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	defer dev.Close()
	ln, err := stream.Listen(dev, ":7471")
	fatalIf(err)
	defer ln.Close()

	client, err := stream.Dial(context.Background(), dev, ln.Addr().String())
	fatalIf(err)
	fmt.Fprint(client, "hello over RDMA")
	fatalIf(client.Close())

	server, err := ln.Accept()
	fatalIf(err)
	defer server.Close()
	text, err := io.ReadAll(server)
	fatalIf(err)
	fmt.Printf("%s\n", text)
	// Output: hello over RDMA
}
