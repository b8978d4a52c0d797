package qp

import "context"

// These work on channels with room for one token, which serve as wake-up calls.

// signal leaves a token in ch, which has room for one.
func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// await takes a token from ch, unless ctx ends or stop is closed first.
func await(ctx context.Context, stop, ch <-chan struct{}) bool {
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

// isReady takes a token from ch, and reports whether there was one or ch is closed.
func isReady(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}
