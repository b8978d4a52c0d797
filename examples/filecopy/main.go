// Command filecopy sends a file with package transfer, and checks it with SHA-256. The receiver publishes an
// empty file, and the sender writes into it with RDMA. The sender then sends the checksum in a notice, which
// is a short message that the receiver gets once the data is in place.
//
//	filecopy receive FILE
//	filecopy send ADDR FILE
//
// The receiver prints its ADDR, takes one file from whoever dials first, and never overwrites an existing
// file. Across hosts, give each end -bind with its own IP address.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"

	"github.com/goroce/roce/transport"
)

func main() {
	bind := flag.String("bind", "127.0.0.1:0", "the device's `IP[:UDPPORT]`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *bind, flag.Args(), os.Stdout, os.Stderr)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, bind string, args []string, out, progress io.Writer) error {
	dev, err := transport.Open(transport.Config{Addr: bind, FailFast: true})
	if err != nil {
		return err
	}
	defer dev.Close()

	var sum []byte
	switch {
	case len(args) == 2 && args[0] == "receive":
		sum, err = receive(ctx, dev, args[1], out)
	case len(args) == 3 && args[0] == "send":
		sum, err = send(ctx, dev, args[1], args[2], progress)
	default:
		err = errors.New("usage: filecopy [-bind IP] receive FILE | send ADDR FILE")
	}
	if err == nil {
		fmt.Fprintf(out, "sha256 %x\n", sum)
	}
	return err
}
