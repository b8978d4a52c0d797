package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"sync/atomic"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer"
)

var errChecksum = errors.New("the checksums differ")

// receive publishes a new file, and waits for the notice with its checksum.
func receive(ctx context.Context, dev *transport.Device, name string, out io.Writer) (sum []byte, err error) {
	file, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err = errors.Join(err, file.Close()); err != nil {
			os.Remove(name)
		}
	}()
	var taken atomic.Bool
	checked := make(chan error, 1)
	server, err := transfer.Listen(dev, ":7471", transfer.ServerConfig{
		Authorize: func(transfer.Peer, string) (transfer.Access, error) {
			if taken.Swap(true) {
				return transfer.NoAccess, errors.New("another sender came first")
			}
			return transfer.ReadWrite, nil
		},
		OnNotice: func(n transfer.Notice) error {
			hash := sha256.New()
			_, err := io.Copy(hash, file)
			if sum = n.Data; err == nil && !bytes.Equal(sum, hash.Sum(nil)) {
				err = errChecksum
			}
			select {
			case checked <- err:
			default:
			}
			return err
		},
	})
	if err != nil {
		return nil, err
	}
	defer server.Close()
	if err := server.PublishStore("file", file, math.MaxInt, transfer.ReadWrite); err != nil {
		return nil, err
	}
	fmt.Fprintln(out, server.Addr())
	select {
	case err = <-checked:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	err = errors.Join(err, server.Drain(ctx)) // so that the sender gets its answer
	return sum, err
}
