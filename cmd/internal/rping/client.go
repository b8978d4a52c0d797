package rping

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
)

type client struct {
	*end
	source, sink *mr.Region
}

// Ping connects to the server at addr, pings it, and disconnects.
func Ping(ctx context.Context, dev *transport.Device, addr string, cfg Config) (Result, error) {
	e, err := newEnd(dev, cfg)
	if err != nil {
		return Result{}, err
	}
	source, sourceErr := e.pd.Register(make([]byte, cfg.Size), mr.Config{Access: mr.RemoteRead})
	sink, sinkErr := e.pd.Register(make([]byte, cfg.Size), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite})
	if err := errors.Join(sourceErr, sinkErr); err != nil {
		return Result{}, err
	}
	connecting, cancel := context.WithTimeout(ctx, e.Timeout)
	defer cancel()
	qpConn, err := dev.Connect(connecting, addr, e.qp, connConfig)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer within %v: %w", e.Timeout, err)
	}
	if err != nil {
		return Result{}, err
	}
	return e.repeat(ctx, qpConn, cfg.Count, client{e, source, sink}.ping)
}

func (c client) ping(ctx context.Context, pings *int) (err error) {
	sent := text(*pings, c.Size)
	c.source.Do(func(b []byte) { copy(b, sent) })
	for _, region := range []*mr.Region{c.source, c.sink} {
		if err := c.send(ctx, region.Remote()); err != nil {
			return err
		}
		if _, err := c.receive(ctx); err != nil {
			return err
		}
	}
	var echo []byte
	c.sink.Do(func(b []byte) { echo = bytes.Clone(b) })
	if c.Validate && !bytes.Equal(echo, sent) {
		return fmt.Errorf("%w: sent %.40q, got back %.40q", errMismatch, sent, echo)
	}
	c.show(echo)
	*pings++
	return nil
}
