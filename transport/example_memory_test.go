package transport_test

import (
	"context"
	"fmt"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
)

// A client uses a server's memory, and the server's program takes no part.
func Example() {
	ctx, server := context.Background(), startMemoryServer()

	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	defer dev.Close()
	conn, err := dev.Dial(ctx, server)
	fatalIf(err)
	m, err := conn.Recv(ctx, nil) // the server says where its buffer is
	fatalIf(err)
	var remote mr.Remote
	fatalIf(remote.UnmarshalBinary(m.Data))
	fatalIf(conn.Write(ctx, remote, []byte("hello")))

	back := make([]byte, 5)
	fatalIf(conn.Read(ctx, remote, back))
	fmt.Printf("%s\n", back)
	// Output: hello
}

// startMemoryServer offers a buffer to one client, and returns where to dial.
func startMemoryServer() string {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	ln, err := dev.Listen(":7471")
	fatalIf(err)
	go func() {
		defer dev.Close()
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		conn, err := ln.Accept(ctx)
		fatalIf(err)
		exposed, err := conn.Expose(make([]byte, 64), mr.Config{Access: mr.RemoteRead | mr.RemoteWrite})
		fatalIf(err)
		descriptor, err := exposed.Remote().MarshalBinary()
		fatalIf(err)
		fatalIf(conn.Send(ctx, descriptor))
		<-conn.Done()
	}()
	return ln.Addr().String()
}
