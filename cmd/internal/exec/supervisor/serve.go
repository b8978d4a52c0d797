//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

// This file decides which goroutine answers a call, and on which processor its caller goes on.
//
// One goroutine at a time is the server, since the kernel would wake all that wait for each call. If a call takes
// long, a new goroutine becomes the server, and the old one ends after its answer.

// mostStall is how long a call can hold up the others by surprise, as when a page has to be fetched.
const mostStall = 40 * time.Millisecond

func (s *supervisor) serve() {
	for c := (&call{supervisor: s}); ; {
		switch err := s.listener.receive(&c.notification); {
		case err == nil:
			s.serving.Store(c.id)
			// The kernel has brought us to the caller's processor, unless we were still busy with another thread's call.
			// Two programs that poll must not end up on one processor.
			s.listener.respond(c.answer(), s.lastCaller.Swap(c.thread) == c.thread)
			if !s.serving.CompareAndSwap(c.id, 0) {
				return
			}
		case !errors.Is(err, unix.ENOENT): // ENOENT means that the thread was interrupted meanwhile
			s.Warn("cannot receive the program's system calls: " + err.Error())
			return
		case s.listener.isUnused(): // from now on, receive fails at once
			return
		}
	}
}

// replace starts a new server, if the present one is answering a call.
func (s *supervisor) replace(id uint64) {
	if id != 0 && s.serving.CompareAndSwap(id, 0) {
		go s.serve()
	}
}

// stepAside is for a call that may take long.
func (c *call) stepAside() { c.replace(c.id) }

func (s *supervisor) watchServer() {
	var seen uint64
	for range time.Tick(mostStall / 2) {
		if id := s.serving.Load(); id != seen {
			seen = id
		} else {
			s.replace(id)
		}
	}
}
