package conn

import (
	"sync"
	"sync/atomic"
)

// A Budget is a device's Limits.UnreadMemory. Conns and streams keep to it differently, because a
// Conn can have its queue pair turn a message away, and a stream shares its own with others. So a
// Conn asks [Account.Admits] as each message begins, and a trunk gives its peer a [Budget.Promise]
// in advance. It is safe for concurrent use.
type Budget struct {
	Limit int
	IsSet bool // the limit is not just the default

	held     atomic.Int64 // in all accounts
	promised atomic.Int64 // what streams may add to that without asking
}

// Exempts reports whether the limit leaves out a connection. One whose own settings say how much it
// may hold is configured, which outranks the default limit but not one that was set too.
func (b *Budget) Exempts(configured bool) bool { return configured && !b.IsSet }

// Promise sets aside a share of the memory that is neither held nor promised, and returns how much:
// up to most, or nothing if that would be under least.
func (b *Budget) Promise(least, most int) int {
	const shares = 4 // so that whoever asks next finds some too
	for {
		promised := b.promised.Load()
		n := min(int64(most), (int64(b.Limit)-b.held.Load()-promised)/shares)
		if n < int64(least) {
			return 0
		}
		if b.promised.CompareAndSwap(promised, promised+n) {
			return int(n)
		}
	}
}

// Redeem ends the promise of n bytes, because they have come or never will.
func (b *Budget) Redeem(n int) { b.promised.Add(-int64(n)) }

// An Account is one connection's part of a Budget. It is safe for concurrent use.
type Account struct {
	mu     sync.Mutex
	budget *Budget // nil if the limit does not apply
	held   int64
}

// Open subjects an account that holds nothing yet to b, unless that exempts it.
func (a *Account) Open(b *Budget, configured bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !b.Exempts(configured) {
		a.budget = b
	}
}

// Close gives back all that is held. What the program keeps of a closed connection is its own affair.
func (a *Account) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.budget != nil {
		a.budget.held.Add(-a.held)
		a.budget = nil
	}
}

// charge notes that n bytes more are held, or fewer if n is negative. A nil account counts nothing.
func (a *Account) charge(n int) {
	if a == nil || n == 0 {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.budget != nil {
		a.held += int64(n)
		a.budget.held.Add(int64(n))
	}
}

// Admits reports whether another message may begin. A connection that holds nothing is
// always admitted one, so that none that is being read can be stalled by the others.
func (a *Account) Admits() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.budget == nil || a.held == 0 || a.budget.held.Load() < int64(a.budget.Limit)
}
