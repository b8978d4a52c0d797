package transfer

import (
	"container/list"
	"context"
	"fmt"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

// requests holds an association's control requests to its server. Each keeps its serial number when it
// is sent again on a new connection, so that the server can tell whether it has carried the request out
// already.
type requests struct {
	conn    *controlConn // nil while there is none
	asked   []*request   // sent and not yet answered, oldest first
	waiting list.List    // of those not yet sent
	last    control.Serial
}

type request struct {
	message *control.Message
	answer  chan *control.Message // nil if nobody waits
	place   *list.Element         // among the waiting
}

func (q *requests) enqueue(r *request) {
	r.place = q.waiting.PushBack(r)
	q.advance()
}

func (q *requests) advance() {
	for q.conn != nil && q.waiting.Len() > 0 && len(q.asked) < control.Window {
		r := q.waiting.Remove(q.waiting.Front()).(*request)
		q.asked = append(q.asked, r)
		q.last++
		r.message.Serial = q.last
		q.conn.send(r.message)
	}
}

// moveTo switches to a new connection, and sends the unanswered requests again.
func (q *requests) moveTo(c *controlConn) {
	q.conn = c
	for _, r := range q.asked {
		c.send(r.message)
	}
	q.advance()
}

func (q *requests) takeAnswer(m *control.Message) error {
	if m.Kind != control.Answer || len(q.asked) == 0 || q.asked[0].message.Serial != m.Serial {
		return control.ErrMalformed
	}
	if answer := q.asked[0].answer; answer != nil {
		answer <- m
	}
	q.asked[0], q.asked = nil, q.asked[1:]
	q.advance()
	return nil
}

// abandon keeps r from being carried out, unless it is answered or on its way already. An Open that may have
// been carried out is followed by a Close.
func (q *requests) abandon(r *request) {
	serial := r.message.Serial
	if len(r.answer) > 0 {
		return
	}
	if serial == 0 {
		q.waiting.Remove(r.place)
		return
	}
	if r.message.Kind == control.Open {
		q.enqueue(&request{message: &control.Message{Kind: control.Close, Segment: serial}})
	}
	r.message = &control.Message{Kind: control.Skip, Serial: serial}
}

// call sends a request and waits for its answer, on as many connections as that takes.
func (a *association) call(ctx context.Context, m *control.Message) (*control.Message, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	r := &request{message: m, answer: make(chan *control.Message, 1)}
	a.update(func() { a.enqueue(r) })
	for len(r.answer) == 0 {
		try, err := a.connection(ctx)
		if err != nil {
			if a.update(func() { a.abandon(r) }); len(r.answer) == 0 {
				return nil, err
			}
			break
		}
		select {
		case answer := <-r.answer:
			return answer, errorIn(answer)
		case <-try.retired:
		case <-ctx.Done():
		}
	}
	answer := <-r.answer
	return answer, errorIn(answer)
}

// explainTimeout adds to a bare deadline what a request was waiting for. The caller holds the client's lock.
func (q *requests) explainTimeout(err error) error {
	switch {
	case err != context.DeadlineExceeded: //nolint:errorlint // one that is wrapped is explained already
		return err
	case q.conn == nil:
		return fmt.Errorf("%w: %w (there is no connection yet)", transport.ErrUnreachable, err)
	}
	return fmt.Errorf("%w (the server has not answered the request)", err)
}
