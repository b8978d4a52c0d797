package main

import (
	"errors"
	"sync"
	"time"
)

// Properties take the place of a PCIe controller's registers. These are their offsets and bits: CAP holds the
// capabilities, VS the version, CC the host's configuration and CSTS the controller's status.
const (
	propertyCAP  = 0x00
	propertyVS   = 0x08
	propertyCC   = 0x14
	propertyCSTS = 0x1c

	// capabilities offers the NVM command set, allows 7.5 s to get ready, requires contiguous queues, and
	// gives the largest queue size.
	capabilities = 1<<37 | 15<<24 | 1<<16 | (maxQueueSize - 1)

	ccEnable   = 1 << 0
	ccShutdown = 3 << 14

	cstsReady    = 1 << 0
	cstsFatal    = 1 << 1
	cstsShutDown = 2 << 2
)

const (
	featureQueues    = 0x07
	featureEvents    = 0x0b
	featureKeepAlive = 0x0f
)

var (
	errSilent   = errors.New("the host has fallen silent")
	errReset    = errors.New("the controller was reset")
	errDetached = errors.New("the admin queue ended")
)

// errNoAnswer makes the queue send no completion, so that the command stays outstanding.
var errNoAnswer = errors.New("no answer yet")

// A controller is one host's association with the target: an admin queue and the
// I/O queues that join it. It ends with the admin queue.
type controller struct {
	target *target
	id     uint16
	host   string
	admin  *queue

	mu          sync.Mutex
	io          map[uint16]*queue
	cc, csts    uint32
	keepAlive   time.Duration // 0 for none
	eventConfig uint32
	eventAsked  bool
}

// heard restarts the keep-alive timer, because the host has shown that it is alive.
func (c *controller) heard() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.keepAlive == 0 {
		c.admin.watchdog.Stop()
	} else {
		c.admin.watchdog.Reset(c.keepAlive)
	}
}

func (c *controller) ready() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.csts == cstsReady
}

// join adds an I/O queue.
func (c *controller) join(q *queue) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.csts != cstsReady || c.io[q.id] != nil {
		return sequenceError
	}
	c.io[q.id] = q
	return nil
}

// leave removes a queue that has ended. If that is the admin queue, the controller ends too.
func (c *controller) leave(q *queue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch q {
	case c.admin:
		c.reset(errDetached)
		c.target.forget(c)
	case c.io[q.id]:
		delete(c.io, q.id)
	}
}

// reset ends the I/O queues. The caller holds c.mu.
func (c *controller) reset(cause error) {
	for _, q := range c.io {
		q.end(cause)
	}
	clear(c.io)
	c.csts, c.eventAsked = 0, false
}

func (c *controller) getProperty(r *request) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch offset, wide := r.CDW11, r.CDW10&7 != 0; {
	case wide != (offset == propertyCAP):
		return invalidField
	case offset == propertyCAP:
		r.result = capabilities
	case offset == propertyVS:
		r.result = version
	case offset == propertyCC:
		r.result = uint64(c.cc)
	case offset == propertyCSTS:
		r.result = uint64(c.csts)
	default:
		return invalidField
	}
	return nil
}

func (c *controller) setProperty(r *request) error {
	if offset, wide := r.CDW11, r.CDW10&7 != 0; offset != propertyCC || wide {
		return invalidField
	}
	cc := r.CDW12
	failed := cc&ccShutdown != 0 && c.target.namespace.flush() != nil

	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case cc&ccEnable == 0:
		c.reset(errReset)
	case c.cc&ccEnable == 0:
		c.csts = cstsReady
	}
	switch {
	case failed:
		c.csts |= cstsFatal
	case cc&ccShutdown != 0:
		c.csts |= cstsShutDown
	}
	c.cc = cc
	return nil
}

// execute carries out an admin command.
func (c *controller) execute(r *request) error {
	switch r.Opcode {
	case opIdentify:
		return c.identify(r)
	case opGetLogPage:
		return getLogPage(r)
	case opGetFeatures, opSetFeatures:
		return c.feature(r)
	case opAsyncEvent:
		return c.awaitEvent()
	case opAbort:
		r.result = 1 // not aborted, which is always allowed
		return nil
	case opKeepAlive:
		return nil // every command restarts the keep-alive timer
	default:
		return invalidOpcode
	}
}

// getLogPage serves the three mandatory logs, which have nothing to report.
func getLogPage(r *request) error {
	const errorLog, firmwareLog = 1, 3 // with the health log between them
	words := (uint64(uint16(r.CDW11))<<16 | uint64(r.CDW10>>16)) + 1
	switch id := uint8(r.CDW10); {
	case id < errorLog || id > firmwareLog:
		return invalidLogPage
	case 4*words > maxTransfer:
		return invalidField
	}
	return r.deliver(make([]byte, 4*words))
}

func (c *controller) feature(r *request) error {
	set, save := r.Opcode == opSetFeatures, r.CDW10>>31 != 0
	if set && save {
		return notSaveable
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch uint8(r.CDW10) {
	case featureQueues: // the host gets maxIOQueues, however many it asks for
		r.result = (maxIOQueues-1)<<16 | (maxIOQueues - 1)
	case featureEvents:
		if set {
			c.eventConfig = r.CDW11
		}
		r.result = uint64(c.eventConfig)
	case featureKeepAlive:
		if set {
			c.keepAlive = keepAlivePeriod(r.CDW11)
		}
		r.result = uint64(c.keepAlive.Milliseconds())
	default:
		return invalidField
	}
	return nil
}

// keepAlivePeriod rounds a host's milliseconds up to whole seconds.
func keepAlivePeriod(ms uint32) time.Duration {
	return (time.Duration(ms) + 999) / 1000 * time.Second
}

// awaitEvent leaves an Asynchronous Event Request outstanding. A host may have only one at a time, and this
// target never has an event to report.
func (c *controller) awaitEvent() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.eventAsked {
		return tooManyEvents
	}
	c.eventAsked = true
	return errNoAnswer
}
