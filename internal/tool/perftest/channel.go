package perftest

import (
	"context"
	"net/netip"

	"github.com/goroce/roce/internal/tool/handshake"
)

// A channel carries the records by which the two ends keep in step.
type channel interface {
	write(ctx context.Context, record []byte) error
	read(ctx context.Context, record []byte) error
	// peek waits until the next record begins, and leaves it to be read.
	peek(ctx context.Context) error
	ends() (local, remote netip.Addr)
	close()
}

// A tcpChannel is the channel of a run without -R or -z.
type tcpChannel struct {
	*handshake.Conn
	peeked []byte
}

func (c *tcpChannel) write(ctx context.Context, record []byte) error { return c.Write(ctx, record) }

func (c *tcpChannel) read(ctx context.Context, record []byte) error {
	n := copy(record, c.peeked)
	c.peeked = nil
	return c.Read(ctx, record[n:], 0)
}

func (c *tcpChannel) peek(ctx context.Context) error {
	if c.peeked != nil {
		return nil
	}
	first := make([]byte, 1)
	err := c.Read(ctx, first, 0)
	if err == nil {
		c.peeked = first
	}
	return err
}

func (c *tcpChannel) ends() (local, remote netip.Addr) { return c.LocalIP(), c.RemoteIP() }

func (c *tcpChannel) close() { c.Close() }
