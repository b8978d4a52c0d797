package transport_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

func fatalIf(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// This example uses messages and one-sided operations on plain slices. One device acts as both
// hosts.
func Example_conn() {
	ctx := context.Background()
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	defer dev.Close()
	ln, err := dev.Listen(":7471")
	fatalIf(err)

	// The client learns where to write, and writes there.
	var client sync.WaitGroup
	defer client.Wait()
	client.Go(func() {
		conn, err := dev.Dial(ctx, ln.Addr().String())
		fatalIf(err)
		defer conn.Close()
		m, err := conn.Recv(ctx, nil)
		fatalIf(err)
		var remote mr.Remote
		fatalIf(remote.UnmarshalBinary(m.Data))
		fatalIf(conn.WriteImm(ctx, remote, []byte("hello"), 42))
	})

	// The server exposes a slice, and hears when it has been written.
	conn, err := ln.Accept(ctx)
	fatalIf(err)
	defer conn.Close()
	buf := make([]byte, 64)
	exposed, err := conn.Expose(buf, mr.Config{Access: mr.RemoteWrite})
	fatalIf(err)
	descriptor, err := exposed.Remote().MarshalBinary()
	fatalIf(err)
	fatalIf(conn.Send(ctx, descriptor))
	m, err := conn.Recv(ctx, nil)
	fatalIf(err)
	fmt.Printf("%s, with immediate %d\n", buf[:m.Written], m.Imm)
	<-conn.Done() // closing the device sooner would cut off the client too
	// Output: hello, with immediate 42
}

// This example connects two queue pairs by hand, at the verbs level. One device acts as both hosts.
func Example_verbs() {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	defer dev.Close()
	pd := dev.NewPD()
	cq, err := dev.NewCQ(16)
	fatalIf(err)
	a, err := dev.NewQP(pd, qp.Config{SendCQ: cq})
	fatalIf(err)
	b, err := dev.NewQP(pd, qp.Config{SendCQ: cq})
	fatalIf(err)

	// Across hosts, endpoints and descriptors travel by any other channel.
	fatalIf(a.Connect(b.Endpoint(), qp.Attr{}))
	fatalIf(b.Connect(a.Endpoint(), qp.Attr{}))
	region, err := pd.Register(make([]byte, 5), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite})
	fatalIf(err)

	_, err = a.PostSend(qp.SendWR{
		ID: 1, Op: qp.Write, Flags: qp.Signaled,
		SGL: []mr.Span{mr.Bytes([]byte("hello"))}, Remote: region.Remote(),
	})
	fatalIf(err)
	done := make([]qp.Completion, 1)
	_, err = cq.Wait(context.Background(), done)
	fatalIf(err)
	fatalIf(done[0].Err)

	region.Do(func(buf []byte) { fmt.Printf("request %d wrote %s\n", done[0].ID, buf) })
	// Output: request 1 wrote hello
}
