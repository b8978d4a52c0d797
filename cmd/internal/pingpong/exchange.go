package pingpong

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goroce/roce/cmd/internal/stall"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

// A stock server that runs with -c checks that every pageSize-th byte of a message is zero.
const pageSize = 4096

// An exchange is the state of a run. The server echoes each message, as the stock
// one does by sending from its receive buffer, so a client can check every byte.
type exchange struct {
	*Side
	ping                   []byte // the client's message
	posted, sent, received int
}

// Run exchanges the messages, and returns how long that took.
func (s *Side) Run(ctx context.Context) (time.Duration, error) {
	ctx, stop := stall.Watch(ctx, s.cfg.Timeout, func() qp.Counters { return s.dev.Stats().Counters })
	defer stop()
	x := exchange{Side: s}
	if s.isClient {
		x.ping = pattern(s.cfg.Size)
	}
	start := time.Now()
	if err := x.run(ctx); err != nil {
		return 0, fmt.Errorf("after %d of %d iterations: %w", min(x.sent, x.received), s.cfg.Iters, stall.Cause(ctx, err))
	}
	return time.Since(start), nil
}

func pattern(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		if i%pageSize != 0 {
			b[i] = byte(1 + i%251)
		}
	}
	return b
}

func (x *exchange) run(ctx context.Context) error {
	for _, l := range x.lanes {
		if err := x.sendIfDue(l); err != nil {
			return err
		}
	}
	completions := make([]qp.Completion, x.cq.Size())
	for x.sent < x.cfg.Iters || x.received < x.cfg.Iters {
		n, err := x.cq.Wait(ctx, completions)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		for _, c := range completions[:n] {
			if err := x.complete(c); err != nil {
				return err
			}
		}
	}
	return nil
}

func (x *exchange) complete(c qp.Completion) (err error) {
	l := x.lanes[max(0, slices.IndexFunc(x.lanes, func(l *lane) bool { return l.qp.QPN() == c.QPN }))]
	switch {
	case c.Err != nil:
		return c.Err
	case c.Op&qp.CompletedRecv != 0:
		err = x.onReceive(l, c)
	default:
		err = x.onSent(l)
	}
	if err != nil {
		return err
	}
	return x.sendIfDue(l)
}

func (x *exchange) onSent(l *lane) error {
	x.sent++
	l.sending = false
	if x.isClient {
		return nil
	}
	id := l.held[0]
	l.held = slices.Delete(l.held, 0, 1)
	return x.postReceive(id)
}

func (x *exchange) onReceive(l *lane, c qp.Completion) error {
	if size := c.Len - x.header; size != x.cfg.Size {
		return fmt.Errorf("the peer sent %d bytes, not %d; both ends need the same -s", size, x.cfg.Size)
	}
	if x.cfg.Check {
		if err := x.check(x.buffers[c.ID][x.header:]); err != nil {
			return err
		}
	}
	x.received++
	if !x.isClient {
		l.held = append(l.held, c.ID)
		return nil
	}
	l.awaited = false
	return x.postReceive(c.ID)
}

func (x *exchange) check(message []byte) error {
	if x.isClient {
		if !bytes.Equal(message, x.ping) {
			return errors.New("the reply differs from what was sent")
		}
		clear(message) // so that stale data cannot pass for the next reply
		return nil
	}
	for i := 0; i < len(message); i += pageSize {
		if message[i] != 0 {
			return fmt.Errorf("invalid data in page %d; does the client have -c too?", i/pageSize)
		}
	}
	return nil
}

func (x *exchange) sendIfDue(l *lane) error {
	if l.sending || l.awaited || x.posted == x.cfg.Iters || !x.isClient && len(l.held) == 0 {
		return nil
	}
	message := x.ping
	if !x.isClient {
		message = x.buffers[l.held[0]][x.header:]
	}
	x.posted++
	l.sending, l.awaited = true, x.isClient
	_, err := l.qp.PostSend(qp.SendWR{Op: qp.Send, SGL: []mr.Span{mr.Bytes(message)}, To: l.to})
	return err
}

func (s *Side) postReceive(id uint64) error {
	_, err := s.receives.PostRecv(qp.RecvWR{ID: id, SGL: []mr.Span{mr.Bytes(s.buffers[id])}})
	return err
}
