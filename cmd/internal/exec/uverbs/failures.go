//go:build linux && (amd64 || arm64)

package uverbs

import (
	"errors"
	"slices"
	"strings"

	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// This file has the failures of a device that can be brought about on cue.

// eventDeviceFatal is libibverbs' event for a device that is gone.
const eventDeviceFatal qp.EventType = 8

// Verbs returns the names of the calls that reach the device, and so can be made to fail.
func Verbs() (names []string) {
	for _, v := range verbs {
		names = append(names, strings.TrimSuffix(v.name, "_ex"))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// State returns the port's state.
func (d *Device) State() status.State {
	switch {
	case d.removed.Load():
		return status.Removed
	case d.down.Load() || d.Transport.Port().State == gid.PortDown:
		return status.Down
	}
	return status.Active
}

// SetDown takes the port down or up, and tells the programs. It is for the caller to stop the packets.
func (d *Device) SetDown(down bool) {
	switch was := d.down.Swap(down); {
	case down && !was:
		d.raiseAll(qp.EventPortError)
	case was && !down:
		d.raiseAll(qp.EventPortActive)
	}
}

func (d *Device) raiseAll(event qp.EventType) {
	if event == qp.EventPortError {
		d.downs.Add(1)
	}
	for _, c := range d.openContexts() {
		c.raise(Port, event)
	}
}

// Remove does what Linux does to the programs of a device that is unplugged. Their queue pairs stop without a
// completion, they get a last event, and each verb fails with EIO from then on.
func (d *Device) Remove() {
	if d.removed.Swap(true) {
		return
	}
	for _, c := range d.openContexts() {
		c.eachQP(func(q *queuePair) { _ = q.Modify(qp.Reset, qp.Attr{}) }) // any state leads there
		c.raise(0, eventDeviceFatal)
		c.hangUp()
	}
}

var errOnCue = errors.New("roce fault has put the queue pair into error")

// FailQueuePairs puts a queue pair into ERR, or with nil each that can be, as a fault of a NIC would. It returns how many
// it has.
func (d *Device) FailQueuePairs(qpn *packet.QPN) (n int) {
	for _, c := range d.openContexts() {
		c.eachQP(func(q *queuePair) {
			if state := q.State(); (qpn == nil || *qpn == q.QPN()) && state != qp.Reset && state != qp.Err {
				q.hurry(true)
				q.Fail(errOnCue)
				c.raise(q.tag, qp.EventQPFatal)
				n++
			}
		})
	}
	return n
}

func (c *context) eachQP(f func(*queuePair)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, o := range c.objects {
		if q, is := o.(*queuePair); is {
			f(q)
		}
	}
}
