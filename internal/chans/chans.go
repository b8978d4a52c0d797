// Package chans works on channels that carry no data. Such a channel is either closed once, or has room for one
// token, which serves as a wake-up call.
package chans

import "context"

// Signal leaves a token in c, unless there is one.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// IsReady reports whether c is closed or has a token, which it takes.
func IsReady(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// Take takes a token from ch, unless ctx ends or stop is closed first.
func Take(ctx context.Context, stop, ch <-chan struct{}) bool {
	done := ctx.Done()
	if done == nil && stop == nil {
		<-ch
		return true
	}
	select {
	case <-ch:
		return true
	case <-done:
		return false
	case <-stop:
		return false
	}
}
