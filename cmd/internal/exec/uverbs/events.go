//go:build linux && (amd64 || arm64)

package uverbs

import (
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
)

// retryPause is how long events that find the pipe full wait before they are offered again.
const retryPause = 10 * time.Millisecond

// An eventPipe carries events to the program. It is either a completion channel, which announces new
// completions in CQs, or a context's descriptor for asynchronous events such as errors. It implements
// [child.File], and is safe for concurrent use.
type eventPipe struct {
	recordLen int

	mu     sync.Mutex
	pipe   *child.Pipe        // nil once it is released
	raised map[abi.Tag]uint32 // the number of events for each object

	// The backlog has each event that waits for room only once, and owed says how often to deliver it. So its
	// length depends on the number of objects, and not on how long the program leaves the pipe unread.
	backlog  []abi.AsyncEvent
	owed     map[abi.AsyncEvent]uint32
	retrying bool
}

func openEventPipe(caller child.Caller, recordLen int) (_ *eventPipe, fd int, err error) {
	pipe, err := child.NewPipe()
	if err != nil {
		return nil, 0, err
	}
	p := &eventPipe{recordLen: recordLen, pipe: pipe, raised: make(map[abi.Tag]uint32), owed: make(map[abi.AsyncEvent]uint32)}
	if fd, err = caller.Give(pipe.Sink, p); err != nil {
		pipe.Close()
		return nil, 0, err
	}
	return p, fd, nil
}

func (*eventPipe) Write(child.Caller, []byte) error { return syscall.EBADF }

// Release may come twice, if the device is removed.
func (p *eventPipe) Release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pipe != nil {
		p.pipe.Close()
	}
	p.pipe, p.backlog = nil, nil
}

func (p *eventPipe) put(e abi.AsyncEvent) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pipe == nil {
		return
	}
	p.raised[e.Tag]++
	if p.owed[e]++; p.owed[e] == 1 {
		p.backlog = append(p.backlog, e)
	}
	p.flush()
}

func (p *eventPipe) flush() {
	for len(p.backlog) > 0 && p.pipe.Put(abi.Bytes(&p.backlog[0])[:p.recordLen]) {
		e := p.backlog[0]
		p.backlog = p.backlog[1:]
		if p.owed[e]--; p.owed[e] > 0 {
			p.backlog = append(p.backlog, e) // taking turns keeps a port's ups and downs alternating
		} else {
			delete(p.owed, e)
		}
	}
	if len(p.backlog) > 0 && !p.retrying {
		p.retrying = true
		time.AfterFunc(retryPause, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.retrying = false
			p.flush()
		})
	}
}

// withdraw takes back the unread events of a destroyed object, and returns how many of its events the program
// has read. The library waits until the program has acknowledged that many. If p is nil, withdraw returns 0.
func (p *eventPipe) withdraw(about abi.Tag) (read uint32) {
	if p == nil {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	read = p.raised[about]
	if delete(p.raised, about); read == 0 || p.pipe == nil {
		return read
	}
	p.backlog = slices.DeleteFunc(p.backlog, func(e abi.AsyncEvent) bool {
		if e.Tag == about {
			read -= p.owed[e]
			delete(p.owed, e)
		}
		return e.Tag == about
	})
	unread := p.pipe.Drain()
	kept := unread[:0]
	for record := range slices.Chunk(unread[len(unread)%p.recordLen:], p.recordLen) { // the program may have read half of one
		if tag, _ := abi.Read[abi.Tag](record); tag != about {
			kept = append(kept, record...)
		} else if read > 0 {
			read--
		}
	}
	p.pipe.Put(kept) // they have just come out, so they fit
	p.flush()
	return read
}

// hangUp ends the context's events, so that whoever waits for one wakes up.
func (c *context) hangUp() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events.Release()
	for _, o := range c.objects {
		if cq, is := o.(*completionQueue); is && cq.channel != nil {
			cq.channel.Release()
		}
	}
}

func (*context) createCompChannel(caller child.Caller, _ *abi.None) (abi.CompChannel, error) {
	_, fd, err := openEventPipe(caller, abi.Len[abi.Tag]())
	return abi.CompChannel{FD: uint32(fd)}, err
}
