package engine

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/goroce/roce/internal/path"
)

// ErrLimit is transport.ErrLimit.
var ErrLimit = errors.New("limit reached")

// Limits mirrors transport.Limits, which documents the fields.
//
//nolint:revive // QPs is the plural of QP
type Limits struct {
	QPs                int
	Regions            int
	QueueDepth         int
	CQSize             int
	SGEs               int
	Inline             int
	ReadDepth          int
	PendingConnections int
	ReceiveMemory      int
	UnreadMemory       int
}

// WithDefaults returns l with each zero replaced by its default.
func (l Limits) WithDefaults() (Limits, error) {
	for _, f := range []struct {
		name           string
		value          *int
		fallback, most int
	}{
		{"QPs", &l.QPs, 1 << 16, 1 << 23},
		{"Regions", &l.Regions, 1 << 18, 1 << 22},
		{"QueueDepth", &l.QueueDepth, 1 << 15, 1 << 22},
		{"CQSize", &l.CQSize, 1 << 20, 1 << 24},
		{"SGEs", &l.SGEs, 32, 1 << 10},
		{"Inline", &l.Inline, 1 << 10, 1 << 20},
		{"ReadDepth", &l.ReadDepth, 128, 255},
		{"PendingConnections", &l.PendingConnections, 1 << 10, 1 << 20},
		{"ReceiveMemory", &l.ReceiveMemory, 64 << 20, 1<<31 - 1},
		{"UnreadMemory", &l.UnreadMemory, 512 << 20, math.MaxInt},
	} {
		if *f.value < 0 || *f.value > f.most {
			return l, fmt.Errorf("limit %s is %d, outside 0 to %d", f.name, *f.value, f.most)
		}
		*f.value = cmp.Or(*f.value, f.fallback)
	}
	if l.ReceiveMemory < minReceiveMemory {
		return l, fmt.Errorf("limit ReceiveMemory is %d, below %d", l.ReceiveMemory, minReceiveMemory)
	}
	return l, nil
}

// maxInFlight returns how much may be in flight without overrunning a peer that is set
// up like this device. Linux doubles a socket's buffer to pay for its bookkeeping,
// which for lone datagrams is a little more than the data. An inbox may hold requests
// and READ responses at once, in buffers that are half full.
func maxInFlight(socketBuffer, inbox int) int {
	// The most covers a few hundred microseconds at loopback speed. More only pushes
	// the data out of the processor's cache.
	const least, most = 4 * path.MaxMTU, 2 << 20
	return max(least, min(most, socketBuffer/8*7, inbox/4))
}

// AddRegion counts one more region or window against the limit.
func (e *Engine) AddRegion() error {
	select {
	case <-e.done:
		return ErrClosed
	default:
	}
	if e.regions.Add(1) > int64(e.Limits.Regions) {
		e.RemoveRegion()
		return fmt.Errorf("%w: the device allows %d regions and windows", ErrLimit, e.Limits.Regions)
	}
	return nil
}

// RemoveRegion undoes AddRegion.
func (e *Engine) RemoveRegion() { e.regions.Add(-1) }

// A PostError says which request of a list is invalid.
type PostError struct {
	Queue string
	Index int
	Err   error
}

func (e *PostError) Error() string {
	return fmt.Sprintf("qp: post %s: request %d: %v", e.Queue, e.Index, e.Err)
}
func (e *PostError) Unwrap() error { return e.Err }
