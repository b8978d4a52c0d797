package channel

import (
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/engine"
)

const (
	// stallLimit is how long a closed connection goes on while its peer takes nothing.
	stallLimit = 2 * time.Minute

	// A peer does not count as silent sooner than a busy host may take to run it.
	leastSilence = 100 * time.Millisecond
)

var (
	// ErrStalled is why a closed connection has given up on its data.
	ErrStalled = fmt.Errorf("the peer has taken nothing for %v", stallLimit)

	// ErrUnderWay is why a Close has returned before its data was acknowledged.
	ErrUnderWay = errors.New("the peer is silent, and the data is still under way")
)

// Progress returns that of the queue pair.
func (c *Channel) Progress() engine.Progress { return engine.OwnerOf(c.QP).Progress() }

// Linger waits until done is closed. It gives up, and returns false, after two minutes without
// progress.
func Linger(done <-chan struct{}, progress func() engine.Progress) bool {
	return awaitWhileMoving(done, progress, stallLimit)
}

// LingerBriefly is like [Linger], but gives up as soon as progress is overdue.
func LingerBriefly(done <-chan struct{}, progress func() engine.Progress) bool {
	return awaitWhileMoving(done, progress, leastSilence)
}

// awaitWhileMoving samples the progress, which costs the data path nothing. It adds up its steps
// instead of reading the clock, so a pause of this process does not pass for one of the peer.
func awaitWhileMoving(done <-chan struct{}, progress func() engine.Progress, least time.Duration) bool {
	step := leastSilence / 8
	timer := time.NewTimer(step)
	defer timer.Stop()
	for last, still := uint64(0), -step; ; timer.Reset(step) {
		select {
		case <-done:
			return true
		case <-timer.C:
		}
		still += step
		now := progress()
		if now.Count != last {
			last, still = now.Count, 0
		}
		most := min(max(least, now.Overdue), stallLimit)
		if still >= most {
			return false
		}
		step = min(most/8, time.Second)
	}
}
