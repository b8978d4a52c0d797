package transport

import (
	"errors"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/qp"
)

const eventBacklog = 256

// An eventQueue holds a device's events. It never makes the engine wait: when it is full, it drops
// its oldest event.
type eventQueue struct {
	log *zap.Logger
	ch  chan qp.Event

	lost atomic.Uint64

	mu     sync.Mutex
	closed bool
}

func newEventQueue(log *zap.Logger) *eventQueue {
	return &eventQueue{log: log, ch: make(chan qp.Event, eventBacklog)}
}

func (q *eventQueue) emit(e qp.Event) {
	fields := []zap.Field{zap.Stringer("type", e.Type), zap.Error(e.Err)}
	if e.QP != nil {
		fields = append(fields, zap.Stringer("qp", e.QP.QPN()))
	}
	switch refusal, _ := errors.AsType[*verbs.Refusal](e.Err); {
	case e.Err != nil && (refusal == nil || !refusal.Foreseen):
		q.log.Warn("event", fields...)
	case e.QP == nil && e.SRQ == nil:
		q.log.Info("event", fields...)
	default:
		q.log.Debug("event", fields...)
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	if len(q.ch) == cap(q.ch) {
		select {
		case <-q.ch:
			q.lost.Add(1)
		default:
		}
	}
	q.ch <- e
}

func (q *eventQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	close(q.ch)
}
