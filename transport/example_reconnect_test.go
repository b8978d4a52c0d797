package transport_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/goroce/roce/transport"
)

// stayConnected calls use with one connection after another, until use returns nil or an error of
// its own.
func stayConnected(ctx context.Context, dev *transport.Device, addr string, use func(*transport.Conn) error) error {
	for {
		conn, err := dev.Dial(ctx, addr)
		if err == nil {
			err = use(conn)
			_ = conn.Close()
		}
		if !errors.Is(err, transport.ErrUnreachable) && !errors.Is(err, transport.ErrClosedByPeer) &&
			!errors.Is(err, transport.ErrRefused) && !errors.Is(err, transport.ErrFull) {
			return err
		}
		select {
		case <-time.After(rand.N(200 * time.Millisecond)):
		case <-ctx.Done():
			return errors.Join(ctx.Err(), err)
		}
	}
}

func Example_reconnecting() {
	ctx := context.Background()
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0"})
	fatalIf(err)
	defer dev.Close()
	ln, err := dev.Listen(":0")
	fatalIf(err)
	go func() {
		first, err := ln.Accept(ctx)
		fatalIf(err)
		fatalIf(first.Close())
		second, err := ln.Accept(ctx)
		fatalIf(err)
		_ = second.Send(ctx, []byte("the second try")) // the client may leave first
	}()

	fatalIf(stayConnected(ctx, dev, ln.Addr().String(), func(conn *transport.Conn) error {
		m, err := conn.Recv(ctx, nil)
		fmt.Printf("%s", m.Data)
		return err
	}))
	// Output: the second try
}
