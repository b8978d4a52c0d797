//go:build linux && (amd64 || arm64)

package uverbs

import (
	"cmp"
	"maps"
	"slices"
	"sync"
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

	// mu guards the fields below, and the objects. Doorbells take only the read lock. A queue pair's steps
	// never take mu.
	mu       sync.RWMutex
	rings    *arena
	events   *eventPipe // nil until GET_CONTEXT, and unchanged from then on
	objects  map[abi.Handle]object
	last     abi.Handle
	released bool
}

// An object is whatever a handle names.
type object interface {
	// destroy frees it, unless others still use it.
	destroy() error
}

func (c *context) add(o object) abi.Handle {
	for c.last++; c.last == 0 || c.objects[c.last] != nil; c.last++ {
	}
	c.objects[c.last] = o
	return c.last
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
	c.Device.mu.Lock()
	delete(c.contexts, c)
	c.Device.mu.Unlock()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.released = true
	// Destroy the objects in the order of rank, so that each goes before the objects that it uses.
	for _, o := range slices.SortedFunc(maps.Values(c.objects), func(a, b object) int { return cmp.Compare(rank(a), rank(b)) }) {
		_ = o.destroy()
	}
	clear(c.objects)
	c.rings.close()
}

func rank(o object) int {
	switch o.(type) {
	case *queuePair, *window:
		return 0
	case *domain:
		return 2
	}
	return 1
}
