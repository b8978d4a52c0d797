package rping

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

type server struct{ *end }

// Serve accepts the first client of l, closes l, and answers that client until it disconnects.
func Serve(ctx context.Context, dev *transport.Device, l *transport.Listener, cfg Config) (Result, error) {
	defer l.Close()
	request, err := l.Request(ctx)
	if err != nil {
		return Result{}, err
	}
	return serve(ctx, dev, request, cfg, l.Close)
}

// ServeAll answers any number of clients at once, until ctx ends. It calls ended when each client is done,
// possibly from several goroutines at once.
func ServeAll(ctx context.Context, dev *transport.Device, l *transport.Listener, cfg Config, ended func(Result, error)) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	for {
		request, err := l.Request(ctx)
		if err != nil {
			return err
		}
		clients.Go(func() { ended(serve(ctx, dev, request, cfg, func() error { return nil })) })
	}
}

func serve(ctx context.Context, dev *transport.Device, request *transport.Request, cfg Config, accepted func() error) (Result, error) {
	e, qpConn, err := accept(ctx, dev, request, cfg)
	if e != nil {
		defer e.destroy()
	}
	if err := errors.Join(err, accepted()); err != nil {
		return Result{}, err
	}
	r, err := e.repeat(ctx, qpConn, 0, server{e}.ping)
	if errors.Is(err, transport.ErrClosedByPeer) {
		return r, nil
	}
	return r, err
}

func accept(ctx context.Context, dev *transport.Device, request *transport.Request, cfg Config) (*end, *transport.QPConn, error) {
	e, err := newEnd(dev, cfg)
	if err != nil {
		return nil, nil, err
	}
	qpConn, err := request.AcceptQP(ctx, e.qp, connConfig)
	return e, qpConn, err
}

func (s server) ping(ctx context.Context, pings *int) error {
	data, err := s.fetch(ctx, *pings)
	if err != nil {
		return err
	}
	if err := s.send(ctx, mr.Remote{}); err != nil {
		return err
	}
	sink, err := s.receive(ctx)
	if err != nil {
		return err
	}
	if nul := bytes.IndexByte(data, 0); nul >= 0 {
		data = data[:nul+1]
	}
	if err := s.do(ctx, qp.Write, data, sink); err != nil {
		return err
	}
	*pings++ // counted now, since the client may leave without acknowledging the next message
	return s.send(ctx, mr.Remote{})
}

func (s server) fetch(ctx context.Context, n int) ([]byte, error) {
	source, err := s.receive(ctx)
	if err != nil {
		return nil, err
	}
	if source.Length < 1 || source.Length > MaxSize {
		return nil, fmt.Errorf("the client offers %d bytes, which is not from 1 to %d", source.Length, MaxSize)
	}
	data := make([]byte, source.Length)
	if err := s.do(ctx, qp.Read, data, source); err != nil {
		return nil, err
	}
	if s.Validate && !bytes.Equal(data, text(n, len(data))) {
		return nil, fmt.Errorf("%w: read %.40q, which is not the text of this ping", errMismatch, data)
	}
	s.show(data)
	return data, nil
}
