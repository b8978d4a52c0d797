//go:build linux && (amd64 || arm64)

package uverbs

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
)

var errnos = map[error]syscall.Errno{mr.ErrBusy: syscall.EBUSY, engine.ErrLimit: syscall.ENOMEM, link.ErrNoRoute: syscall.ENETUNREACH}

// A context is one opening of the device: a [child.File].
type context struct {
	*Device

	// GET_CONTEXT sets these, and they do not change from then on.
	events *eventPipe
	owner  child.Process
	number abi.Handle

	// mu guards the fields below, and the objects. Doorbells take only the read lock. A queue pair's steps
	// never take mu.
	mu       sync.RWMutex
	rings    *arena
	objects  map[abi.Handle]object
	released bool
}

// An object is whatever a handle names.
type object interface {
	// destroy frees it, unless others still use it.
	destroy() error
	kind() string
}

// lastHandle counts for all devices, so that a handle alone tells its context. See [child.Context].
var lastHandle atomic.Uint32

func (c *context) newHandle() abi.Handle {
	for {
		if h := abi.Handle(lastHandle.Add(1)); h != 0 && c.objects[h] == nil {
			return h
		}
	}
}

func (c *context) add(o object) abi.Handle {
	h := c.newHandle()
	c.objects[h] = o
	return h
}

func find[T object](c *context, h abi.Handle) (T, error) {
	o, ok := c.objects[h].(T)
	switch {
	case c.objects[h] == nil:
		return o, child.Refuse(syscall.ENOENT, "handle %d names no object in this context", h)
	case !ok:
		return o, child.Invalid("handle %d names another kind of object", h)
	}
	return o, nil
}

// remove destroys an object, and returns it.
func remove[T object](c *context, h abi.Handle) (T, error) {
	o, err := find[T](c, h)
	if err == nil {
		err = o.destroy()
	}
	if err == nil {
		delete(c.objects, h)
	}
	return o, err
}

// discard carries out the command that destroys an object of a kind that has no events.
func discard[T object](c *context, _ child.Caller, in *abi.Object) (abi.None, error) {
	_, err := remove[T](c, in.Handle)
	return abi.None{}, err
}

func (c *context) getContext(caller child.Caller, _ *abi.None) (out abi.Context, err error) {
	if c.events != nil {
		return out, child.Invalid("the file has a context already")
	}
	events, fd, err := openEventPipe(caller, abi.Len[abi.AsyncEvent]())
	if err != nil {
		return out, err
	}
	c.owner, c.number = caller.Process(), c.newHandle()
	c.Device.mu.Lock()
	defer c.Device.mu.Unlock()
	c.events, c.contexts[c] = events, struct{}{}
	return abi.Context{AsyncFD: uint32(fd), CompVectors: vectors}, nil
}

// raise tells the program of an asynchronous event. It may be called within a step.
func (c *context) raise(about abi.Tag, event qp.EventType) {
	c.events.put(abi.AsyncEvent{Tag: about, Type: uint32(event)})
}

// Release implements [child.File].
func (c *context) Release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.released = true
	c.Device.mu.Lock()
	delete(c.contexts, c)
	c.Device.mu.Unlock()
	// Destroy the objects in the order of rank, so that each goes before the objects that it uses.
	for _, o := range slices.SortedFunc(maps.Values(c.objects), func(a, b object) int { return cmp.Compare(rank(a), rank(b)) }) {
		c.checkReceives(o, "exit", nil)
		_ = o.destroy()
	}
	clear(c.objects)
	c.rings.close()
}

func rank(o object) int {
	switch o.(type) {
	case *queuePair, *window:
		return 0
	case *sharedQueue:
		return 1
	case *domain:
		return 3
	}
	return 2
}
