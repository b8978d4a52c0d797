package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

const chunkSize = 8 << 20

// send copies a local file, which may be a pipe, to the receiver, and then sends its checksum as a notice.
func send(ctx context.Context, dev *transport.Device, addr, name string, progress io.Writer) (sum []byte, err error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	client := transfer.NewClient(dev, transfer.ClientConfig{})
	defer client.Close()
	target, err := client.Open(ctx, addr, "file")
	if err != nil {
		return nil, err
	}

	size := int64(-1) // unknown, as it is for a pipe
	if info, err := file.Stat(); err == nil && info.Size() > 0 {
		size = info.Size()
	}
	bar := progressbar.NewOptions64(size, progressbar.OptionSetWriter(progress), progressbar.OptionShowBytes(true),
		progressbar.OptionThrottle(100*time.Millisecond))
	defer fmt.Fprintln(progress)
	defer bar.Exit() //nolint:errcheck // a broken terminal does not fail the copy

	hash, chunk := sha256.New(), make([]byte, chunkSize)
	for offset := int64(0); ; offset += chunkSize {
		n, err := io.ReadFull(io.TeeReader(file, io.MultiWriter(hash, bar)), chunk)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return hash.Sum(nil), client.Submit(ctx, target.Write(offset, chunk[:n]), target.Notice(hash.Sum(nil))).Wait()
		} else if err != nil {
			return nil, err
		}
		if err := client.Submit(ctx, target.Write(offset, chunk)).Wait(); err != nil {
			return nil, err
		}
	}
}
