package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// The receiver lends the sender a few buffers, so that the network can fill one
// while the disk empties another.
//
//	receiver: a message with the descriptor of a free buffer
//	sender:   a WRITE to that buffer, with its number as the immediate
//	...
//	sender:   a message with the SHA-256 of it all
//	receiver: an empty message, if that matches
const (
	buffers    = 4
	bufferSize = 1 << 20
)

var errChecksum = errors.New("the checksums differ")

func receive(ctx context.Context, conn *transport.Conn, file io.Writer) (sum []byte, err error) {
	memory := make([]byte, buffers*bufferSize)
	exposed, err := conn.Expose(memory, mr.Config{Access: mr.RemoteWrite})
	if err != nil {
		return nil, err
	}
	lend := func(i uint32) error {
		descriptor, err := exposed.Remote().Slice(uint64(i)*bufferSize, bufferSize).MarshalBinary()
		if err != nil {
			return err
		}
		return conn.Send(ctx, descriptor)
	}
	for i := range uint32(buffers) {
		if err := lend(i); err != nil {
			return nil, err
		}
	}

	hash := sha256.New()
	for {
		m, err := conn.Recv(ctx, nil)
		switch {
		case err != nil:
			return nil, err
		case m.Op != qp.WriteImm && !bytes.Equal(m.Data, hash.Sum(nil)):
			return nil, errChecksum
		case m.Op != qp.WriteImm:
			_ = conn.Send(ctx, nil) // the file is good even if the sender leaves before its ACK
			return m.Data, nil
		case m.Imm >= buffers || m.Written > bufferSize:
			return nil, fmt.Errorf("the sender claims %d bytes in buffer %d", m.Written, m.Imm)
		}
		// The immediate came after the data, so that is already here.
		if _, err := io.MultiWriter(file, hash).Write(memory[m.Imm*bufferSize:][:m.Written]); err != nil {
			return nil, err
		}
		if err := lend(m.Imm); err != nil {
			return nil, err
		}
	}
}

func send(ctx context.Context, conn *transport.Conn, file io.Reader) (sum []byte, err error) {
	hash, chunk := sha256.New(), make([]byte, bufferSize)
	for i := uint32(0); ; i = (i + 1) % buffers { // buffers come back in order
		n, err := io.ReadFull(io.TeeReader(file, hash), chunk)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, err
		}
		buffer, err := borrow(ctx, conn)
		if err != nil {
			return nil, err
		}
		if err := conn.WriteImm(ctx, buffer, chunk[:n], i); err != nil {
			return nil, err
		}
	}

	sum = hash.Sum(nil)
	if err := conn.Send(ctx, sum); err != nil {
		return nil, err
	}
	for { // past the buffers that are still on offer
		m, err := conn.Recv(ctx, chunk)
		if err != nil {
			return nil, fmt.Errorf("the receiver did not confirm the file: %w", err)
		}
		if len(m.Data) == 0 {
			return sum, nil
		}
	}
}

// borrow waits for a free buffer.
func borrow(ctx context.Context, conn *transport.Conn) (buffer mr.Remote, err error) {
	m, err := conn.Recv(ctx, nil)
	if err == nil {
		err = buffer.UnmarshalBinary(m.Data)
	}
	return buffer, err
}
