package transport_test

import (
	"bytes"
	"context"
	"fmt"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// This example connects queue pairs of its own by address. One device acts as both hosts.
func ExampleDevice_Connect() {
	ctx := context.Background()
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	defer dev.Close()
	cq, err := dev.NewCQ(512)
	fatalIf(err)
	clientQP, err := dev.NewQP(dev.NewPD(), qp.Config{SendCQ: cq})
	fatalIf(err)
	serverQP, err := dev.NewQP(dev.NewPD(), qp.Config{SendCQ: cq})
	fatalIf(err)

	ln, err := dev.Listen(":7471")
	fatalIf(err)
	go func() {
		req, err := ln.Request(ctx) // req.Info() has the addresses, private data and depths
		fatalIf(err)
		server, err := req.AcceptQP(ctx, serverQP, transport.QPConnConfig{PrivateData: []byte("welcome")})
		fatalIf(err)
		fatalIf(server.Close())
	}()
	client, err := dev.Connect(ctx, ln.Addr().String(), clientQP, transport.QPConnConfig{})
	fatalIf(err)
	<-client.Done()

	fmt.Printf("%s; %v\n", bytes.TrimRight(client.Info().PrivateData, "\x00"), client.Err())
	// Output: welcome; connection closed by the peer
}
