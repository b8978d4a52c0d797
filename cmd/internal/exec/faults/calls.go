package faults

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// maxPlanned is the most failures that may wait for their calls.
const maxPlanned = 1024

// Calls plans failures for the calls of a job's programs. The zero value plans none. It is safe for concurrent use.
type Calls struct {
	anyPlanned atomic.Bool

	mu      sync.Mutex
	planned []plan
}

type plan struct {
	verb, device string
	left         int
	err          error
}

// Fail makes the nth call of a verb from now on fail with err. With a device's name, only the calls on that count.
func (c *Calls) Fail(verb, device string, nth int, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.planned) >= maxPlanned {
		return fmt.Errorf("%d failures are planned already", maxPlanned)
	}
	c.planned = append(c.planned, plan{verb, device, nth, err})
	c.anyPlanned.Store(true)
	return nil
}

// Clear forgets what is planned for a device, or with "" all.
func (c *Calls) Clear(device string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.planned = slices.DeleteFunc(c.planned, func(p plan) bool { return device == "" || p.device == device })
	c.anyPlanned.Store(len(c.planned) > 0)
}

// Count counts a call, and returns its error if it is to fail. A verb's extended form counts as the verb.
func (c *Calls) Count(verb, device string) (err error) {
	if !c.anyPlanned.Load() {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range c.planned {
		p := &c.planned[i]
		if p.verb != strings.TrimSuffix(verb, "_ex") || p.device != "" && p.device != device {
			continue
		}
		if p.left--; p.left == 0 && err == nil {
			err = p.err
		}
	}
	c.planned = slices.DeleteFunc(c.planned, func(p plan) bool { return p.left == 0 })
	c.anyPlanned.Store(len(c.planned) > 0)
	return err
}
