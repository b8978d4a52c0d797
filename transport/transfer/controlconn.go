package transfer

import (
	"context"
	"sync"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// A controlConn is a connection, as either end uses it for control messages.
type controlConn struct {
	*transport.Conn
	queue chan []byte
}

// newControlConn starts a worker that sends what is queued, until conn ends.
func newControlConn(conn *transport.Conn, workers *sync.WaitGroup) *controlConn {
	// The queue has room for a window of requests or answers, as many repeated answers, and a
	// final Draining.
	c := &controlConn{conn, make(chan []byte, 2*control.Window+1)}
	workers.Go(c.transmit)
	return c
}

// send queues a message without waiting. Only a peer that has broken the protocol can make the
// queue overflow, and the message is then dropped.
func (c *controlConn) send(m *control.Message) {
	select {
	case c.queue <- m.Encode():
	default:
	}
}

// transmit sends together all that has been queued during the last round trip.
func (c *controlConn) transmit() {
	for ops := []transport.Op(nil); c.Do(context.Background(), ops...) == nil; {
		select {
		case message := <-c.queue:
			ops = append(ops[:0], transport.SendOp(message))
		case <-c.Done():
			return
		}
		for len(c.queue) > 0 && len(ops) < control.Window {
			ops = append(ops, transport.SendOp(<-c.queue))
		}
	}
}

// receive hands each message that arrives to take, until that fails, or ctx or the connection ends.
func (c *controlConn) receive(ctx context.Context, take func(*control.Message) error) error {
	for {
		received, err := c.Recv(ctx, nil)
		if err != nil {
			return err
		}
		m, err := control.Parse(received.Data)
		if err == nil {
			err = take(&m)
		}
		if err != nil {
			return err
		}
	}
}

// abort closes a connection, and keeps it from delivering anything in the background. The next
// connection repeats what is lost.
func abort(c *transport.Conn) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, _ = c.Shutdown(ctx), c.Close()
}
