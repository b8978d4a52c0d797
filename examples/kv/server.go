package main

import (
	"context"
	"errors"
	"sync"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
)

type server struct {
	listener *transport.Listener

	mu      sync.Mutex // for writers only
	keys    [slots]string
	records [slots]*mr.Record
}

func listen(dev *transport.Device, addr string) (*server, error) {
	// A peer reaches registered memory with a key, which is valid only on connections in the same protection
	// domain (PD) as the memory. All connections share one PD, so that one key opens the table to them all.
	// Shared makes it safe for the server to write to the table while clients read it.
	pd := dev.NewPD()
	table, err := pd.Register(make([]byte, slots*slotSize), mr.Config{Access: mr.RemoteRead, Shared: true})
	if err != nil {
		return nil, err
	}
	s := new(server)
	for i := range s.records {
		if s.records[i], err = table.Record(i*slotSize, entrySize); err != nil {
			return nil, err
		}
	}

	// Each client learns the table's address and key from the private data: application bytes that the
	// connection handshake carries.
	descriptor, err := table.Remote().MarshalBinary()
	if err != nil {
		return nil, err
	}
	s.listener, err = dev.ListenWith(addr, transport.ListenConfig{Conn: transport.ConnConfig{
		PD: pd, MaxMessage: entrySize, PrivateData: descriptor,
	}})
	return s, err
}

// serve handles clients until ctx ends.
func (s *server) serve(ctx context.Context) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	for {
		conn, err := s.listener.Accept(ctx)
		switch {
		case ctx.Err() != nil:
			return s.listener.Close()
		case err != nil:
			return err
		}
		clients.Go(func() { s.handle(ctx, conn) })
	}
}

// handle answers each PUT with an empty message, or the text of an error.
func (s *server) handle(ctx context.Context, conn *transport.Conn) {
	defer conn.Close()
	for {
		var e entry
		if _, err := conn.Recv(ctx, e[:]); err != nil {
			return
		}
		var reply []byte
		if err := s.put(&e); err != nil {
			reply = []byte(err.Error())
		}
		if conn.Send(ctx, reply) != nil {
			return
		}
	}
}

func (s *server) put(e *entry) error {
	key, _ := e.split()
	if key == "" {
		return errors.New("malformed entry")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range probe(key) {
		if s.keys[i] == "" || s.keys[i] == key {
			s.keys[i] = key
			_, err := s.records[i].Write(e[:])
			return err
		}
	}
	return errors.New("the table is full")
}
