package main

import (
	"context"
	"errors"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
)

var errNotFound = errors.New("no such key")

// A client is a connection to the server. Any number of gets may run at once, but only one put.
type client struct {
	conn  *transport.Conn
	table mr.Remote
}

func dial(ctx context.Context, dev *transport.Device, addr string) (*client, error) {
	conn, err := dev.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	c := &client{conn: conn}
	if err := c.table.UnmarshalBinary(conn.Info().PrivateData[:mr.RemoteLen]); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return c, nil
}

// get searches the server's memory. Each ReadRecord returns one whole version of
// a slot, even while the server is replacing it.
func (c *client) get(ctx context.Context, key string) (string, error) {
	for i := range probe(key) {
		var e entry
		if _, err := c.conn.ReadRecord(ctx, c.table.Slice(uint64(i)*slotSize, slotSize), e[:]); err != nil {
			return "", err
		}
		switch found, value := e.split(); found {
		case "":
			return "", errNotFound
		case key:
			return value, nil
		}
	}
	return "", errNotFound
}

func (c *client) put(ctx context.Context, key, value string) error {
	e, err := newEntry(key, value)
	if err != nil {
		return err
	}
	if err := c.conn.Send(ctx, e[:]); err != nil {
		return err
	}
	reply, err := c.conn.Recv(ctx, nil)
	if len(reply.Data) > 0 {
		return errors.New(string(reply.Data))
	}
	return err
}
