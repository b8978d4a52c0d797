// Command peer is one end of the tests in package released. It may use only what the last release has.
//
// Without arguments it prints two addresses, and until its input ends it echoes streams at the first and
// publishes memory at the second. Given such addresses, it checks both. It encrypts if PEER_KEY holds a key.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
	"github.com/goroce/roce/transport/transfer"
)

// The longest is several windows, so it needs credit.
var sizes = []int{0, 1, 300, 5000, 100_003, 7 << 20}

func main() {
	cfg := transport.Config{Addr: "127.0.0.1:0"}
	if key := os.Getenv("PEER_KEY"); key != "" {
		cfg.Key = []byte(key)
	}
	dev, err := transport.Open(cfg)
	check(err)
	if len(os.Args) > 1 {
		dialAll(dev, os.Args[1])
		storeAndFetch(dev, os.Args[2])
	} else {
		serve(dev)
	}
	check(dev.Shutdown(context.Background()))
}

func serve(dev *transport.Device) {
	ln, err := stream.Listen(dev, ":80")
	check(err)
	server, err := transfer.Listen(dev, ":81", transfer.ServerConfig{OnNotice: func(transfer.Notice) error { return nil }})
	check(err)
	check(server.Publish("memory", make([]byte, 8<<20), transfer.ReadWrite))
	fmt.Println(ln.Addr(), server.Addr())
	go func() {
		for {
			c, err := ln.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			check(err)
			go func() {
				_, err := io.Copy(c, c)
				check(err)
				_ = c.Close() // the client checks what has arrived
			}()
		}
	}()
	_, err = io.Copy(io.Discard, os.Stdin)
	check(err)
}

// dialAll echoes each size with each window, all at once, and then does so again, when a device
// may remember its peer.
func dialAll(dev *transport.Device, addr string) {
	windows := []int{0, 64 << 10}
	for range 2 {
		results := make(chan error)
		for _, size := range sizes {
			for _, window := range windows {
				go func() { results <- echo(dev, addr, size, window) }()
			}
		}
		for range len(sizes) * len(windows) {
			check(<-results)
		}
	}
}

func echo(dev *transport.Device, addr string, size, window int) error {
	c, err := stream.DialWith(context.Background(), dev, addr, stream.Config{Window: window})
	if err != nil {
		return err
	}
	sent, written := noise(size), make(chan error, 1)
	go func() {
		_, err := c.Write(sent)
		written <- errors.Join(err, c.(*stream.Conn).CloseWrite())
	}()
	got, err := io.ReadAll(c)
	if err == nil && !bytes.Equal(got, sent) {
		err = fmt.Errorf("the echo of %d bytes is other %d bytes", size, len(got))
	}
	return errors.Join(err, <-written, c.Close())
}

func storeAndFetch(dev *transport.Device, addr string) {
	ctx, client := context.Background(), transfer.NewClient(dev, transfer.ClientConfig{})
	memory, err := client.Open(ctx, addr, "memory")
	check(err)
	for i, size := range sizes {
		stored, fetched, offset := noise(size), make([]byte, size), int64(1000*i+1)
		check(client.Submit(ctx, memory.Write(offset, stored), memory.Notice([]byte("stored"))).Wait())
		check(client.Submit(ctx, memory.Read(offset, fetched)).Wait())
		if !bytes.Equal(fetched, stored) {
			log.Fatalf("%d bytes were stored, and others fetched", size)
		}
	}
	stored, fetched := noise(10_000), make([]byte, 10_000)
	var writes, reads []transfer.Op
	for at := 0; at < len(stored); at += 100 {
		writes, reads = append(writes, memory.Write(int64(2*at), stored[at:at+100])), append(reads, memory.Read(int64(2*at), fetched[at:at+100]))
	}
	check(client.Submit(ctx, writes...).Wait())
	if check(client.Submit(ctx, reads...).Wait()); !bytes.Equal(fetched, stored) {
		log.Fatal("short blocks were stored, and others fetched")
	}
	check(client.Close())
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
