package keepalive

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/goroce/roce/internal/hello"
)

// These constants count a roll's calls, of which there is about one in each beat. A connection's
// age is the number of answered calls since the peer last named it.
const (
	// Calls name a connection from the age nameAt on, or always if one packet holds the whole roll.
	nameAt = 3

	// If the peer answers but has not named a connection by the age dismissAt, that connection
	// leaves the roll and pings for itself.
	dismissAt = 6

	// After scoutAfter calls without any answer, each further call makes one connection ping on
	// behalf of the whole roll. That connection is called a scout.
	scoutAfter = 2
)

type rollKey struct {
	Line
	timeout time.Duration
}

// A roll asks one device which of its connections it still holds. The table's lock guards it.
type roll struct {
	rollKey
	table   *Table
	token   uint64
	timer   *time.Timer
	members map[hello.Name]*Watch

	unanswered int       // calls since the latest answer
	aliveAt    time.Time // when that answer came, or a later member was enrolled

	// deaf says that a scout's ping has succeeded since aliveAt, so that only the calls are being
	// lost.
	deaf bool
}

// enrol puts w on the roll for a line. It returns false, and leaves w off, if the roll is deaf or
// already has a member of that name.
func (t *Table) enrol(w *Watch, line Line, name hello.Name) bool {
	key := rollKey{line, w.timeout}
	r := t.rolls[key]
	if r == nil {
		r = &roll{rollKey: key, table: t, token: t.random.Uint64(), members: make(map[hello.Name]*Watch)}
		r.timer = time.AfterFunc(r.pause(), r.call)
		t.rolls[key], t.byToken[r.token] = r, r
	}
	if r.deaf || r.members[name] != nil {
		return false
	}
	r.aliveAt = time.Now() // a scout that began before this sign of life must not fail w
	w.roll, w.name, w.age, w.timer = r, name, t.random.IntN(nameAt), nil
	if line.Envelope.Translated {
		w.age = 0
	}
	r.members[name] = w
	return true
}

// remove takes w off the roll, which ends with its last member.
func (r *roll) remove(w *Watch) {
	w.roll = nil
	if delete(r.members, w.name); len(r.members) == 0 {
		r.timer.Stop()
		delete(r.table.rolls, r.rollKey)
		r.retire()
	}
}

// retire forgets the token of a roll that has ended. It waits until no answer can be on its way,
// since an answer with an unknown token would be counted as a drop.
func (r *roll) retire() {
	t := r.table
	if r.unanswered == 0 {
		delete(t.byToken, r.token)
		return
	}
	time.AfterFunc(suspicionSpan, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.byToken, r.token)
	})
}

func (r *roll) pause() time.Duration {
	beat := r.beat(r.timeout)
	return r.table.between(beat*3/4, beat)
}

// call sends one roll call, in as many packets as it takes. It runs on the roll's timer.
func (r *roll) call() {
	t, perPacket := r.table, hello.MostNames(r.MTU)
	t.mu.Lock()
	names := r.takeStock(perPacket)
	if len(r.members) == 0 {
		t.mu.Unlock()
		return
	}
	r.unanswered++
	r.timer.Reset(r.pause())
	t.mu.Unlock()
	for {
		n := min(len(names), perPacket)
		t.send(r.Envelope, hello.Message{Token: r.token, Len: hello.LenFor(n), Roll: hello.RollOf(names[:n])})
		if names = names[n:]; len(names) == 0 {
			return
		}
	}
}

// takeStock acts on what the earlier calls have shown, and returns the names for the next call.
//
// While the whole device is silent, its connections do not age and are not named. A pause at either
// end is therefore not followed by a ping from every connection.
func (r *roll) takeStock(perPacket int) (names []hello.Name) {
	silent := r.unanswered > 0 && !r.deaf
	oldest := dismissAt
	if r.Envelope.Translated { // behind NAT, even one missed name suggests a new mapping
		if oldest = nameAt + 1; len(r.members) <= perPacket {
			oldest = 2
		}
	}
	var scout *Watch
	for name, w := range r.members {
		if !silent {
			w.age++
		}
		switch {
		case !silent && w.age < nameAt && len(r.members) > perPacket:
		case w.conn.Ended():
			r.remove(w)
		case silent:
			if !w.scouting && (scout == nil || compareNames(name, scout.name) < 0) {
				scout = w
			}
		case w.age >= oldest:
			r.remove(w)
			w.pingAfter(r.table.between(1, r.beat(r.timeout)/4))
		default:
			names = append(names, name)
		}
	}
	if scout != nil && r.unanswered >= scoutAfter {
		scout.scouting = true
		go r.scout(scout)
	}
	slices.SortFunc(names, compareNames) // a seeded run must not depend on the order of a map
	return names
}

func compareNames(a, b hello.Name) int { return cmp.Compare(a.Asker, b.Asker) }

// scout has w ping for the whole roll, whose device has fallen silent.
func (r *roll) scout(w *Watch) {
	ok, silence := w.conn.Ping()
	var lost []*Watch
	r.table.mu.Lock()
	switch w.scouting = false; {
	case ok:
		r.deaf = r.unanswered > scoutAfter
	case silence != nil && time.Since(r.aliveAt) > r.timeout/2 && !r.deaf:
		lost = slices.Collect(maps.Values(r.members))
		for _, other := range lost {
			r.remove(other)
		}
	}
	r.table.mu.Unlock()
	for _, other := range lost {
		go other.conn.Fail(silence) // Fail may wait for the application's code
	}
}

// takeAnswer handles an answer from the same life of the peer that the roll's connections go to.
func (r *roll) takeAnswer(m *hello.Message) {
	r.unanswered, r.aliveAt, r.deaf = 0, time.Now(), false
	for name := range m.Roll.All() {
		if w := r.members[name]; w != nil {
			w.age = 0
		}
	}
}
