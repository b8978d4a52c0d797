package qp

import (
	"cmp"
	"fmt"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/packet"
)

const defaultDepth = 128

// A Type is a queue pair's transport.
type Type uint8

// These are the transports, with libibverbs' numbers.
const (
	RC Type = 2 // reliable connection
	UC Type = 3 // unreliable connection
	UD Type = 4 // unreliable datagram
)

var typeNames = map[Type]string{RC: "RC", UC: "UC", UD: "UD"}

// String returns "RC", "UC" or "UD".
func (t Type) String() string { return enum.Name(t, typeNames, "Type") }

func (t Type) transport() packet.Transport {
	return [...]packet.Transport{RC: packet.RC, UC: packet.UC, UD: packet.UD}[t]
}

// A Config holds what cannot change once a queue pair is made.
type Config struct {
	_ [0]func() // keyed literals only, and no ==

	Type Type // default RC

	// SendCQ and RecvCQ may be one queue. If only one is set, it serves for both.
	SendCQ, RecvCQ *CQ

	SRQ *SRQ // if set, receives come from there, and RecvDepth is unused

	SendDepth int // requests that the send queue holds; default 128
	RecvDepth int // default 128
	MaxSGE    int // spans in one request's SGL; default the device's limit
	MaxInline int // bytes in an Inline request; default the device's limit

	SignalAll bool // treat every send request as Signaled

	QPN packet.QPN // default random
}

func (c Config) withDefaults(limits engine.Limits) (Config, error) {
	depth := min(defaultDepth, limits.QueueDepth)
	c.Type = cmp.Or(c.Type, RC)
	c.SendCQ, c.RecvCQ = cmp.Or(c.SendCQ, c.RecvCQ), cmp.Or(c.RecvCQ, c.SendCQ)
	c.SendDepth, c.RecvDepth = cmp.Or(c.SendDepth, depth), cmp.Or(c.RecvDepth, depth)
	c.MaxSGE, c.MaxInline = cmp.Or(c.MaxSGE, limits.SGEs), cmp.Or(c.MaxInline, limits.Inline)
	if c.Type < RC || c.Type > UD {
		return c, fmt.Errorf("%v is not RC, UC or UD", c.Type)
	}
	return c, cmp.Or(
		checkRange("SendDepth", c.SendDepth, 1, limits.QueueDepth),
		checkRange("RecvDepth", c.RecvDepth, 1, limits.QueueDepth),
		checkRange("MaxSGE", c.MaxSGE, 1, limits.SGEs),
		checkRange("MaxInline", c.MaxInline, 1, limits.Inline),
	)
}

func checkRange(name string, n, least, most int) error {
	switch {
	case n < least:
		return fmt.Errorf("%s is %d, but must be at least %d", name, n, least)
	case n > most:
		return fmt.Errorf("%w: %s is %d, but may be at most %d", engine.ErrLimit, name, n, most)
	}
	return nil
}

// wrap names the operation in *err, if there is an error.
func wrap(err *error, operation string) {
	if *err != nil {
		*err = fmt.Errorf("qp: %s: %w", operation, *err)
	}
}
