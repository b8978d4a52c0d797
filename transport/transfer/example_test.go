package transfer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

func fatalIf(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	defer dev.Close()

	server, err := transfer.Listen(dev, ":7471", transfer.ServerConfig{OnNotice: func(n transfer.Notice) error {
		fmt.Printf("%s: %s\n", n.Name, n.Data)
		return nil
	}})
	fatalIf(err)
	defer server.Close()
	fatalIf(server.Publish("cache", []byte("hello, ....."), transfer.ReadWrite))

	client := transfer.NewClient(dev, transfer.ClientConfig{})
	defer client.Close()
	cache, err := client.Open(ctx, server.Addr().String(), "cache")
	fatalIf(err)
	buf := make([]byte, 5)
	batch := client.Submit(ctx, cache.Read(0, buf), cache.Write(7, []byte("world")), cache.Notice([]byte("stored")))
	fatalIf(batch.Wait())

	fmt.Printf("%s\n", buf)
	// Output:
	// cache: stored
	// hello
}
