// Command peer is one end of the tests in package released. It may use only what the first
// release has.
//
// Without arguments it prints its address, and echoes streams until its input ends. Given
// such an address, it checks the echo. PEER_CONFIG holds fields of its transport.Config as JSON, so
// that it can be given those that the first release lacks.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

// The longest is several windows, so it needs credit and wraps a ring.
var sizes = []int{0, 1, 300, 5000, 100_003, 7 << 20}

func main() {
	cfg := transport.Config{Addr: "127.0.0.1:0"}
	check(json.Unmarshal([]byte(os.Getenv("PEER_CONFIG")), &cfg))
	dev, err := transport.Open(cfg)
	check(err)
	if len(os.Args) > 1 {
		dialAll(dev, os.Args[1])
	} else {
		serve(dev)
	}
	check(dev.Shutdown(context.Background()))
}

func serve(dev *transport.Device) {
	ln, err := stream.Listen(dev, ":80")
	check(err)
	fmt.Println(ln.Addr())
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
	sent := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(sent)
	written := make(chan error, 1)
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

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
