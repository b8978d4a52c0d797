package transfer

import (
	"context"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// A line is one connection of a session, as either end uses it for control messages.
type line struct {
	conn   *transport.Conn
	outbox chan []byte
}

func newLine(conn *transport.Conn) *line {
	// The outbox has room for a window of requests or answers, as many repeated answers, and a
	// final Goodbye or Draining.
	return &line{conn: conn, outbox: make(chan []byte, 2*control.Window+2)}
}

// send queues a message without waiting. Only a peer that has broken the protocol can make the
// queue overflow, and the message is then dropped.
func (l *line) send(m *control.Message) {
	select {
	case l.outbox <- m.Encode():
	default:
	}
}

// run sends what is queued, and hands each message that arrives to take. When the connection ends
// or take fails, it closes the connection and returns why.
func (l *line) run(take func(*control.Message) error) error {
	ctx, cancel := context.WithCancel(context.Background())
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		l.transmit(ctx)
	}()
	defer func() {
		cancel()
		_ = l.conn.Close()
		<-sent
	}()
	for {
		received, err := l.conn.Recv(ctx, nil)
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

// cutOff stops a closed connection from delivering in the background.
func (l *line) cutOff() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = l.conn.Shutdown(ctx) // the next line repeats what is lost
}

// transmit sends together all that has been queued during the last round trip.
func (l *line) transmit(ctx context.Context) {
	for ops := []transport.Op(nil); l.conn.Do(ctx, ops...) == nil; {
		select {
		case message := <-l.outbox:
			ops = append(ops[:0], transport.SendOp(message))
		case <-ctx.Done():
			return
		}
		for len(l.outbox) > 0 && len(ops) < control.Window {
			ops = append(ops, transport.SendOp(<-l.outbox))
		}
	}
}
