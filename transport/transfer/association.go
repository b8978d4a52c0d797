package transfer

import (
	"context"
	"crypto/rand"
	"net"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/transport/transfer/internal/control"
	"github.com/goroce/roce/transport/transfer/internal/indirect"
)

// An association is a client's state for one instance of one server, which lasts from the server's
// start to its end and has a random ID. An association outlasts its connections (reconnect.go), and
// each of its requests takes effect once, on whichever connection (requests.go).
type association struct {
	client *Client
	addr   string
	id     control.ID

	over context.Context // ends with the association, and its cause says why
	end  context.CancelCauseFunc

	wanted    chan *attempt // takes an attempt to the goroutine of run
	instance  *control.ID   // of the server, once it has answered; belongs to that goroutine
	fruitless atomic.Int32  // connections since an operation last ended
	draining  atomic.Bool
	gate      gate
	tables    chan indirect.Table // those that are free

	// The client's lock guards the rest.
	users   int // open segments and calls of Open
	batches int
	begun   bool     // it has had a connection
	attempt *attempt // the present or the next connection, or nil if none is wanted
	requests

	lostAt  time.Time     // when the latest connection ended
	silence time.Duration // of the server, before that
}

// join returns the association for an address, and counts the caller among its users.
func (c *Client) join(addr string) (a *association, isNew bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Err() != nil {
		return nil, true, net.ErrClosed
	}
	if a = c.servers[addr]; a != nil && a.refusal() == nil {
		a.users++
		return a, false, nil
	}
	a = &association{client: c, addr: addr, users: 1, wanted: make(chan *attempt, 1), tables: make(chan indirect.Table, indirect.Tables)}
	for table := range indirect.Table(indirect.Tables) {
		a.tables <- table
	}
	a.gate.turn, a.gate.freed = make(chan struct{}, 1), make(chan struct{}, 1)
	a.over, a.end = context.WithCancelCause(c.closed)
	_, _ = rand.Read(a.id[:]) // never fails
	c.servers[addr] = a
	c.workers.Go(func() {
		a.run()
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.servers[addr] == a {
			delete(c.servers, addr)
		}
	})
	return a, true, nil
}

// refusal returns why the association takes no new users or batches, or nil.
func (a *association) refusal() error {
	if err := context.Cause(a.over); err != nil || !a.draining.Load() {
		return err
	}
	return ErrDraining
}

// update calls change under the lock, and ends the association if that leaves it without a purpose.
func (a *association) update(change func()) {
	a.client.mu.Lock()
	defer a.client.mu.Unlock()
	switch change(); {
	case a.batches > 0:
	case a.users == 0:
		a.end(net.ErrClosed)
	case a.draining.Load():
		a.end(ErrDraining)
	}
}

func (a *association) noteProgress() { a.fruitless.Store(0) }

// take handles a message from the server.
func (a *association) take(m *control.Message) (err error) {
	a.update(func() {
		if m.Kind == control.Draining {
			a.draining.Store(true)
		} else {
			a.noteProgress()
			err = a.takeAnswer(m)
		}
	})
	return err
}
