package keepalive

import (
	"errors"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
)

// This file finds out that a peer has restarted or gone.
//
// A question's token is chosen after the connections that it is about were made, and only those who
// see the traffic can know it. If the token comes back from another life of the peer, or in an ICMP
// error, the life that had those connections has therefore ended.

var (
	errRestarted = errors.New("the peer has restarted")
	errRemapped  = errors.New("the peer has ended the connection unheard, or a NAT mapping has changed")
)

const (
	askingGap     = 10 * time.Millisecond // between the questions of one suspicion
	suspicionSpan = 10 * time.Second      // a suspicion is dropped after this time
)

// A suspect is a life of a device that may have ended. Behind NAT it also has the name of one
// connection, which the question includes. The peer repeats that name only if the question has come
// through the connection's own NAT mapping.
type suspect struct {
	line Line
	name hello.Roll
}

// A suspicion holds the connections to one suspect whose requests go unanswered. The table's lock
// guards it.
type suspicion struct {
	suspect
	token   uint64
	conns   map[Conn]struct{}
	askedAt time.Time
	expiry  *time.Timer
}

// Suspect asks c's peer whether it has restarted, if the peer takes roll calls. It does not wait.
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

// TakeAnswer handles m if it answers a question of the table, and reports whether it does.
func (t *Table) TakeAnswer(m *hello.Message) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch r, s := t.byToken[m.Token], t.suspicionByToken[m.Token]; {
	case r != nil && m.Instance == r.Instance:
		r.takeAnswer(m)
	case s != nil && m.Instance == s.line.Instance && m.Roll != s.name:
		t.forsake(m.Token, errRemapped)
	case s != nil && m.Instance == s.line.Instance:
		clear(s.conns) // s stays, to match the answers to its other questions
	default:
		return t.forsake(m.Token, errRestarted)
	}
	return true
}

// TakeBounce ends the connections that a question was about, after an ICMP error has reported that
// the question with this token found the peer's port closed.
func (t *Table) TakeBounce(token uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forsake(token, link.ErrPeerGone)
}

// forsake ends the connections that the question with this token was about, and reports whether
// there was such a question.
func (t *Table) forsake(token uint64, why error) bool {
	r, s := t.byToken[token], t.suspicionByToken[token]
	if r != nil {
		for _, w := range r.members {
			r.remove(w)
			go w.conn.Forsake(why) // Forsake may wait for the application's code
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

// forsakeIfOn ends c only if it is still on the suspected line, since its queue pair may have been
// reset and connected anew.
func forsakeIfOn(c Conn, suspected Line, why error) {
	if line, _, ok := c.Line(); ok && line == suspected {
		c.Forsake(why)
	}
}
