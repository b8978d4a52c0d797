// Command cache stores scattered blocks at two cache servers with package transfer, and fetches them again.
// Each server publishes a named piece of memory, which the client writes and reads directly with RDMA. One
// batch of operations stores all the blocks, and another fetches them. The first batch also holds a notice
// for each server: a short message that the server receives once the batch's data is in place.
//
// To keep the example short, the servers run in the client's process.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

const blockSize, slots, blocks = 64 << 10, 256, 100

func main() {
	if err := run(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func serve(dev *transport.Device, notices chan<- string) (*transfer.Server, error) {
	server, err := transfer.Listen(dev, ":0", transfer.ServerConfig{OnNotice: func(n transfer.Notice) error {
		notices <- string(n.Data) // a real cache would enter the blocks in its index
		return nil
	}})
	if err != nil {
		return nil, err
	}
	return server, server.Publish("cache", make([]byte, slots*blockSize), transfer.ReadWrite)
}

func run(ctx context.Context, out io.Writer) error {
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0", FailFast: true})
	if err != nil {
		return err
	}
	defer dev.Close()
	client := transfer.NewClient(dev, transfer.ClientConfig{})
	defer client.Close()

	var caches [2]*transfer.Segment
	notices := make(chan string, len(caches))
	for i := range caches {
		server, err := serve(dev, notices)
		if err != nil {
			return err
		}
		defer server.Close()
		if caches[i], err = client.Open(ctx, server.Addr().String(), "cache"); err != nil {
			return err
		}
	}

	stored, fetched := make([]byte, blocks*blockSize), make([]byte, blocks*blockSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(stored) // never fails
	puts := []transfer.Op{caches[0].Notice([]byte("the even blocks")), caches[1].Notice([]byte("the odd blocks"))}
	var gets []transfer.Op
	for i, slot := range rand.Perm(slots)[:blocks] {
		cache, offset := caches[i%2], int64(slot*blockSize)
		puts = append(puts, cache.Write(offset, stored[i*blockSize:][:blockSize]))
		gets = append(gets, cache.Read(offset, fetched[i*blockSize:][:blockSize]))
	}
	if err := client.Submit(ctx, puts...).Wait(); err != nil {
		return err
	}
	fmt.Fprintf(out, "the servers have %s and %s\n", <-notices, <-notices)
	if err := client.Submit(ctx, gets...).Wait(); err != nil {
		return err
	}
	if !bytes.Equal(fetched, stored) {
		return errors.New("the blocks have changed")
	}
	fmt.Fprintln(out, "fetched", blocks, "blocks")
	return nil
}
