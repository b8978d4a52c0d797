//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"slices"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
)

var errReleased = child.Refuse(syscall.EBADF, "the event channel is closed")

// A channel is one opening of the device: a [child.File].
type channel struct {
	*Device
	owner  child.Process
	events []*event
	owned  map[*id]struct{}

	// The program polls the pipe, which holds something for as long as an event waits. It is nil
	// once the channel is released.
	pipe    *child.Pipe
	arrived chan struct{} // is closed, and replaced, for each event
}

// An event waits for the program to ask for it.
type event struct {
	abi.CMEvent
	of      *id
	tally   *uint32 // incremented when the event is read; librdmacm awaits that many acknowledgements
	request *id     // the new ID that a CONNECT_REQUEST brings
}

func (ch *channel) add(e *event) {
	ch.events = append(ch.events, e)
	e.of.unread++
	// Write for every event, since each write wakes an edge-triggered poller. If the pipe is full, it is
	// readable anyway.
	ch.pipe.Put([]byte{0})
	close(ch.arrived)
	ch.arrived = make(chan struct{})
}

// takeAll removes the events that match, and returns them.
func (ch *channel) takeAll(match func(*event) bool) (taken []*event) {
	ch.events = slices.DeleteFunc(ch.events, func(e *event) bool {
		if match(e) {
			taken = append(taken, e)
			e.of.unread--
		}
		return match(e)
	})
	ch.settle()
	return taken
}

func (ch *channel) settle() {
	if len(ch.events) == 0 {
		ch.pipe.Drain()
	}
}

func (ch *channel) getEvent(r *request, to *abi.Address) error {
	for len(ch.events) == 0 {
		arrived := ch.arrived
		ch.mu.Unlock()
		err := r.Wait(arrived)
		ch.mu.Lock()
		if err != nil {
			return err
		}
	}
	e := ch.events[0]
	if err := r.respond(*to, abi.Bytes(&e.CMEvent)); err != nil {
		return err // the event stays queued for another thread
	}
	ch.events[0], ch.events = nil, ch.events[1:]
	e.of.unread--
	*e.tally++
	ch.settle()
	return nil
}

func (ch *channel) find(h abi.Handle) (*id, error) {
	i := ch.ids[h]
	switch {
	case i == nil:
		return nil, child.Refuse(syscall.ENOENT, "there is no ID %d", h)
	case i.channel != ch:
		return nil, child.Invalid("ID %d belongs to another event channel", h)
	}
	return i, nil
}

func (ch *channel) adopt(i *id) {
	delete(i.channel.owned, i)
	i.channel, ch.owned[i] = ch, struct{}{}
}

// writeEvent queues an event that the program has made up.
func (i *id) writeEvent(_ *request, in *abi.WriteEvent) error {
	const mostUnread = 1 << 10
	switch {
	case in.Type != abi.UserEvent && in.Type != abi.InternalEvent:
		return child.Invalid("a program cannot write an event of type %d", in.Type)
	case i.unread >= mostUnread:
		return child.Refuse(syscall.ENOMEM, "the ID has %d events unread", mostUnread)
	}
	i.raise(in.Type, in.Status, in.Argument[:])
	return nil
}

// migrate moves an ID and its unread events to ch, from the channel whose descriptor the command gives.
func (ch *channel) migrate(r *request, in *abi.Question) error {
	old, ok := r.File(int(int32(in.Argument))).(*channel)
	if !ok {
		return child.Invalid("descriptor %d is no event channel", int32(in.Argument))
	}
	i, err := old.find(in.ID)
	if err != nil {
		return err
	}
	ch.adopt(i)
	for _, e := range old.takeAll(func(e *event) bool { return e.of == i }) {
		if ch.add(e); e.request != nil {
			ch.adopt(e.request)
		}
	}
	return r.respond(in.Response, abi.Bytes(&abi.Destroyed{Events: i.read}))
}

// Release implements [child.File]. A thread that waits for an event goes on waiting, as on Linux.
func (ch *channel) Release() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.takeAll(func(*event) bool { return true })
	for i := range ch.owned {
		i.close()
	}
	ch.pipe.Close()
	ch.pipe = nil
}
