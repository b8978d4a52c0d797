// Command filecopy sends a file by WRITE with immediate, straight into buffers
// that the receiver has exposed, and checks it with SHA-256.
//
//	filecopy receive FILE
//	filecopy send ADDR FILE
//
// The receiver prints its ADDR, takes one file from whoever dials first, and
// never overwrites. Across hosts, give each end -bind with its own IP address.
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
	"time"

	"github.com/schollz/progressbar/v3"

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
	dev, err := transport.Open(transport.Config{Addr: bind})
	if err != nil {
		return err
	}
	defer dev.Close()

	var sum []byte
	switch {
	case len(args) == 2 && args[0] == "receive":
		sum, err = receiveFile(ctx, dev, args[1], out)
	case len(args) == 3 && args[0] == "send":
		sum, err = sendFile(ctx, dev, args[1], args[2], progress)
	default:
		err = errors.New("usage: filecopy [-bind IP] receive FILE | send ADDR FILE")
	}
	if err == nil {
		fmt.Fprintf(out, "sha256 %x\n", sum)
	}
	return err
}

func receiveFile(ctx context.Context, dev *transport.Device, name string, out io.Writer) (sum []byte, err error) {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err = errors.Join(err, file.Close()); err != nil {
			os.Remove(name)
		}
	}()
	ln, err := dev.Listen(":7471")
	if err != nil {
		return nil, err
	}
	fmt.Fprintln(out, ln.Addr())
	conn, err := ln.Accept(ctx)
	if ln.Close(); err != nil {
		return nil, err
	}
	defer conn.Close()
	return receive(ctx, conn, file)
}

func sendFile(ctx context.Context, dev *transport.Device, addr, name string, progress io.Writer) (sum []byte, err error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	conn, err := dev.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	size := info.Size()
	if size == 0 {
		size = -1 // unknown, as a pipe's is
	}
	bar := progressbar.NewOptions64(size, progressbar.OptionSetWriter(progress), progressbar.OptionSetDescription(info.Name()),
		progressbar.OptionShowBytes(true), progressbar.OptionThrottle(100*time.Millisecond))
	defer fmt.Fprintln(progress)
	defer bar.Exit() //nolint:errcheck // a broken terminal does not fail the copy
	return send(ctx, conn, io.TeeReader(file, bar))
}
