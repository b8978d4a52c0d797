package perftest

import (
	"context"
	"errors"
	"net/netip"

	"github.com/goroce/roce/cmd/internal/handshake"
)

// A channel carries the records by which the two ends keep in step.
type channel interface {
	write(ctx context.Context, record []byte) error
	read(ctx context.Context, record []byte) error
	// peek waits until the next record begins, and leaves it to be read.
	peek(ctx context.Context) error
	// awaitHangUp waits until the peer has hung up or ctx has ended, and says which. It leaves records to be read.
	awaitHangUp(ctx context.Context) error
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
	c.peeked = c.peeked[n:]
	return c.Read(ctx, record[n:], 0)
}

func (c *tcpChannel) peek(ctx context.Context) error { return c.readAhead(ctx, 1) }

func (c *tcpChannel) awaitHangUp(ctx context.Context) error {
	if err := c.readAhead(ctx, keysTextSize+1); err != nil {
		return err
	}
	return errors.New("the peer sent records out of turn; " + sameOptions)
}

// readAhead waits until n bytes have been peeked. It takes them one by one, so that none is lost if ctx ends.
func (c *tcpChannel) readAhead(ctx context.Context, n int) error {
	for len(c.peeked) < n {
		var next [1]byte
		if err := c.Read(ctx, next[:], 0); err != nil {
			return err
		}
		c.peeked = append(c.peeked, next[0])
	}
	return nil
}

func (c *tcpChannel) ends() (local, remote netip.Addr) { return c.LocalIP(), c.RemoteIP() }

func (c *tcpChannel) close() { c.Close() }
