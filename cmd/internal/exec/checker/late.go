package checker

import (
	"time"

	"github.com/goroce/roce/cmd/internal/exec/child"
)

const (
	// Lateness is the least that a request waits before it starts, and that its completion waits afterwards.
	Lateness = time.Millisecond

	// A poster has had its chance to misbehave once it has run for this long, or has gone to sleep.
	chance = 100 * time.Microsecond

	// One that is stopped or starved holds its request up no longer than this.
	mostLate = time.Second
)

// Later calls start on another goroutine, once the thread that is posting a request has gone on for a while. A time
// alone would not do, since on a busy machine the thread may spend it waiting for a processor.
func Later(poster child.Thread, start func()) {
	before, began := poster.Progress(), time.Now()
	var look func()
	look = func() {
		now := poster.Progress()
		if now.Ended || now.Turns > before.Turns && (now.Asleep || now.Ran-before.Ran >= chance) || time.Since(began) > mostLate {
			start()
		} else {
			time.AfterFunc(Lateness, look)
		}
	}
	time.AfterFunc(Lateness, look)
}
