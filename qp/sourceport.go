package qp

import "time"

// This file is how a queue pair finds that its source port is blocked. That shows from its first
// packets on, so trouble in a connection that has worked for a while has another cause.

const (
	portPatience = 200 * time.Millisecond
	provenAfter  = 2 * time.Second
)

// A rut is a time in which the responder has had only requests that it had answered before.
type rut struct {
	expected     seq
	began, until time.Duration
}

func (r *rut) noteDuplicate(expected seq, now time.Duration) {
	if r.expected != expected {
		r.expected, r.began = expected, now
	}
	r.until = now
}

// seemsUnheard reports whether none of the queue pair's packets may ever have arrived.
func (m *machine) seemsUnheard() bool {
	patience := portPatience
	if m.set.timeout > 0 {
		patience = min(patience, 2*m.set.timeout) // or the retries could run out first
	}
	req, resp := &m.req, &m.resp
	return !req.answered &&
		(req.high > 0 && m.now-req.beganAt > patience || resp.rut.began-resp.firstAt < provenAfter && resp.rut.until-resp.rut.began > patience)
}
