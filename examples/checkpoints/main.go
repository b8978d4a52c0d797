// Command checkpoints serves a directory from three replicas with certificates, and reads a file from all of them at once.
// A read goes on if a replica dies, drains or falls silent.
package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/goroce/roce/examples/internal/pki"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

func main() {
	if err := run(context.Background(), os.Stdout, "go.mod"); err != nil {
		log.Fatal(err)
	}
}

// serve is all that a replica does.
func serve(dev *transport.Device, root *os.Root) (*transfer.Server, error) {
	return transfer.Listen(dev, ":7471", transfer.ServerConfig{Find: transfer.Dir(root, transfer.ReadOnly)})
}

// load is all that a client does.
func load(ctx context.Context, client *transfer.Client, name string, replicas []string) ([]byte, error) {
	file, err := client.OpenReplicas(ctx, name, replicas...)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data := make([]byte, file.Size())
	return data, client.Submit(ctx, file.Read(0, data)).Wait()
}

// run plays three replicas and a client in one process, each with a device of its own.
func run(ctx context.Context, out io.Writer, name string) error {
	root, err := os.OpenRoot(".")
	if err != nil {
		return err
	}
	defer root.Close()
	cfg := transport.Config{Addr: "127.0.0.1:0", TLS: pki.Config("node", "127.0.0.1")}
	var replicas []string
	for range 3 {
		dev, err := transport.Open(cfg)
		if err != nil {
			return err
		}
		defer dev.Close()
		server, err := serve(dev, root)
		if err != nil {
			return err
		}
		defer server.Close()
		replicas = append(replicas, server.Addr().String())
	}

	dev, err := transport.Open(cfg)
	if err != nil {
		return err
	}
	defer dev.Close()
	client := transfer.NewClient(dev, transfer.ClientConfig{})
	defer client.Close()
	data, err := load(ctx, client, name, replicas)
	if err == nil {
		fmt.Fprintf(out, "%x  %s\n", sha256.Sum256(data), name)
	}
	return err
}
