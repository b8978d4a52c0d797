package engine

import "sync"

// An Account counts the memory in which one connection keeps data that its application
// has not read yet, against the device's Limits.UnreadMemory. Beyond that limit the
// connection's responder answers the start of a message with an RNR NAK, so the sender
// waits. It is safe for concurrent use.
type Account struct {
	// Configured means that the connection's own settings say how much it may hold. They
	// outrank the device's default limit, but not one that was set too.
	Configured bool

	mu     sync.Mutex // guards what follows
	engine *Engine    // nil if the limit does not apply
	held   int64
}

// An AccountHolder is an mr.Store with an Account. Registering it opens the account, and
// deregistering closes it. The type in its method keeps users' stores from being one.
type AccountHolder interface{ UnreadAccount() *Account }

// Open subjects an account that holds nothing yet to the limit of a device.
func (a *Account) Open(e *Engine) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.Configured || e.UnreadLimitIsSet {
		a.engine = e
	}
}

// Close gives back all that is held. What the application keeps of a closed connection
// is its own affair.
func (a *Account) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.engine != nil {
		a.engine.unread.Add(-a.held)
		a.engine = nil
	}
}

// Add notes that n bytes more are held, or fewer if n is negative.
func (a *Account) Add(n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.engine != nil {
		a.held += int64(n)
		a.engine.unread.Add(int64(n))
	}
}

// Admits reports whether another message may begin. A connection that holds nothing is
// always admitted one, so that none that is being read can be stalled by the others.
func (a *Account) Admits() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.engine
	return e == nil || a.held == 0 || e.unread.Load() < int64(e.Limits.UnreadMemory)
}

// Promise sets aside a share of the memory for unread data that is neither held nor
// promised, and returns how much: up to most, or nothing if that would be under least.
func (e *Engine) Promise(least, most int) int {
	const shares = 4 // so that whoever asks next finds some too
	for {
		promised := e.promised.Load()
		n := min(int64(most), (int64(e.Limits.UnreadMemory)-e.unread.Load()-promised)/shares)
		if n < int64(least) {
			return 0
		}
		if e.promised.CompareAndSwap(promised, promised+n) {
			return int(n)
		}
	}
}

// Redeem ends the promise of n bytes, because they have come or never will.
func (e *Engine) Redeem(n int) { e.promised.Add(-int64(n)) }
