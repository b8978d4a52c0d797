package cm

import (
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet/mad"
)

const (
	inboxDepth = 1024

	// ClosePatience is the usual wait of Close, which is long enough to send a DREQ three times.
	ClosePatience = 500 * time.Millisecond
)

// A Driver runs a Machine on a goroutine. It is safe for concurrent use.
type Driver struct {
	inbox         chan *delivery
	calls         chan func(*Machine)
	stop, stopped chan struct{}
	stopOnce      sync.Once
	patience      time.Duration // may be read once stop is closed
}

type delivery struct {
	path link.Envelope
	msg  mad.Message
	fate error // if set, the message is ours, and this is why it has not arrived
}

// Start runs a new machine until Close. The functions in cfg are called from
// its goroutine.
func Start(cfg Config) *Driver {
	d := &Driver{
		inbox: make(chan *delivery, inboxDepth), calls: make(chan func(*Machine)),
		stop: make(chan struct{}), stopped: make(chan struct{}),
	}
	go d.run(NewMachine(cfg, time.Now()))
	return d
}

// Deliver queues a message that arrived on path. It never blocks, and returns
// false if it had to drop the message.
func (d *Driver) Deliver(path link.Envelope, msg mad.Message) bool {
	return d.queue(&delivery{path: path, msg: msg})
}

// Undelivered queues a call of [Machine.Undelivered], unless there is no room. It never blocks.
func (d *Driver) Undelivered(to netip.AddrPort, msg mad.Message, why error) {
	d.queue(&delivery{link.Envelope{Dst: to}, msg, why})
}

func (d *Driver) queue(in *delivery) bool {
	select {
	case d.inbox <- in:
		return true
	default:
		return false
	}
}

// Do calls f on the machine's goroutine and returns its result, or
// [net.ErrClosed] if the machine has stopped. By then every exchange is gone.
func (d *Driver) Do(f func(*Machine) error) error {
	result := make(chan error, 1)
	select {
	case d.calls <- func(m *Machine) { result <- f(m) }:
		return <-result
	case <-d.stopped:
		return net.ErrClosed
	}
}

// Close shuts the machine down, waits up to patience for the peers to confirm,
// and stops the goroutine.
func (d *Driver) Close(patience time.Duration) {
	d.stopOnce.Do(func() {
		d.patience = patience
		close(d.stop)
	})
	<-d.stopped
}

func (d *Driver) run(m *Machine) {
	defer close(d.stopped)
	var next, giveUp alarm
	defer next.stop()
	defer giveUp.stop()
	stop := d.stop
	for stop != nil || !m.Idle() {
		if due, ok := m.Next(); ok {
			next.set(time.Until(due))
		}
		select {
		case in := <-d.inbox:
			m.Advance(time.Now())
			if in.fate != nil {
				m.Undelivered(in.path.Dst, in.msg, in.fate)
			} else {
				m.Receive(in.path, in.msg)
			}
		case call := <-d.calls:
			m.Advance(time.Now())
			call(m)
		case <-next.rung:
			m.Advance(time.Now())
		case <-stop:
			stop = nil
			giveUp.set(d.patience)
			m.Advance(time.Now())
			m.Shutdown()
		case <-giveUp.rung:
			m.discard()
		}
	}
}
