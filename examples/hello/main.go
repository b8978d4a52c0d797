// Command hello is the README's program. One device plays both hosts.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

func main() {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	check(err)
	defer dev.Close()

	// The server publishes a slice, and its code takes no further part.
	server, err := transfer.Listen(dev, ":7471", transfer.ServerConfig{})
	check(err)
	check(server.Publish("greeting", []byte("hello, RDMA"), transfer.ReadOnly))

	// The client reads the server's memory.
	ctx, client := context.Background(), transfer.NewClient(dev, transfer.ClientConfig{})
	remote, err := client.Open(ctx, server.Addr().String(), "greeting")
	check(err)
	buf := make([]byte, remote.Size())
	check(client.Submit(ctx, remote.Read(0, buf)).Wait())
	fmt.Printf("%s\n", buf)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
