package keepalive

import (
	"errors"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
)

// This file finds out that a peer's life is over.
//
// A question's token is drawn after its connections were made, and only those who see the traffic
// can know it. So if it comes back from another life, or in an ICMP error, theirs has ended.

var (
	errRestarted = errors.New("the peer has restarted")
	errRemapped  = errors.New("the peer has ended the connection unheard, or a NAT mapping has changed")
)

const (
	askingGap     = 10 * time.Millisecond // between the questions of one suspicion
	suspicionSpan = 10 * time.Second      // after which it is dropped
)

// A suspect is a life of a device. Behind NAT it is also one connection, which the question names,
// since the peer repeats that only if the question has come by the connection's own mapping.
type suspect struct {
	line Line
	name hello.Roll
}

// A suspicion has the connections to one life of a device whose requests go unanswered. The
// table's lock guards it.
type suspicion struct {
	suspect
	token   uint64
	conns   map[Conn]struct{}
	askedAt time.Time
	expiry  *time.Timer
}

// Suspect asks c's peer whether it has restarted, if it is one that can tell. It does not wait.
func (t *Table) Suspect(c Conn) {
	line, name, ok := c.Line()
	if !ok {
		return
	}
	who := suspect{line: line}
	if line.Envelope.Translated {
		who.name = hello.RollOf([]hello.Name{name})
	}
	t.mu.Lock()
	s := t.suspicions[who]
	if s == nil {
		s = &suspicion{suspect: who, token: t.random.Uint64(), conns: make(map[Conn]struct{})}
		s.expiry = time.AfterFunc(suspicionSpan, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.drop(s)
		})
		t.suspicions[who], t.suspicionByToken[s.token] = s, s
	}
	s.conns[c] = struct{}{}
	isDue := time.Since(s.askedAt) >= askingGap
	if isDue {
		s.askedAt = time.Now()
	}
	t.mu.Unlock()
	if isDue {
		t.send(line.Envelope, hello.Message{Token: s.token, Len: hello.MinLen, Roll: s.name})
	}
}

func (t *Table) drop(s *suspicion) {
	if s.expiry.Stop(); t.suspicionByToken[s.token] == s {
		delete(t.suspicions, s.suspect)
		delete(t.suspicionByToken, s.token)
	}
}

// TakeAnswer reports whether m answers a question of the table.
func (t *Table) TakeAnswer(m *hello.Message) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch r, s := t.byToken[m.Token], t.suspicionByToken[m.Token]; {
	case r != nil && m.Life == r.Life:
		r.takeAnswer(m)
	case s != nil && m.Life == s.line.Life && m.Roll != s.name:
		t.forsake(m.Token, errRemapped)
	case s != nil && m.Life == s.line.Life:
		clear(s.conns) // it stays for the answers to its other questions
	default:
		return t.forsake(m.Token, errRestarted)
	}
	return true
}

// TakeBounce takes the token of a question that has found the peer's port closed.
func (t *Table) TakeBounce(token uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forsake(token, link.ErrPeerGone)
}

// forsake ends the connections that a question was about, and reports whether there was one.
func (t *Table) forsake(token uint64, why error) bool {
	r, s := t.byToken[token], t.suspicionByToken[token]
	if r != nil {
		for _, w := range r.members {
			r.remove(w)
			go w.conn.Forsake(why) // which may wait for the application's code
		}
	}
	if s != nil {
		t.drop(s)
		for c := range s.conns {
			go forsakeIfOn(c, s.line, why)
		}
	}
	return r != nil || s != nil
}

// forsakeIfOn spares a queue pair that has been reset and connected anew.
func forsakeIfOn(c Conn, suspected Line, why error) {
	if line, _, ok := c.Line(); ok && line == suspected {
		c.Forsake(why)
	}
}
