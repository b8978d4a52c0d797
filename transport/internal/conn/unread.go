package conn

import (
	"github.com/goroce/roce/internal/memfault"
	"github.com/goroce/roce/internal/verbs"
)

// Unread holds received bytes until the program takes them. A reader that waits lends its buffer,
// and bytes then go straight into that, which saves a copy. The zero Unread is empty. It is not safe
// for concurrent use.
type Unread struct {
	// The bytes are in this order: the first from of the pages, then lent[from:to], and then
	// the rest of the pages, which did not fit.
	pages    Pages
	lent     []byte // nil without a loan
	from, to int
}

// ChargeTo has the pages counted in an account.
func (u *Unread) ChargeTo(a *Account) { u.pages.Account = a }

// Len returns how many bytes there are.
func (u *Unread) Len() int { return u.pages.Len() + u.to - u.from }

// Put adds a copy of p, which is the engine's memory and so cannot fault.
func (u *Unread) Put(p verbs.Payloads) {
	if u.lent != nil && u.pages.Len() == u.from {
		if fitting, rest := p.Cut(len(u.lent) - u.to); u.fillLent(fitting) == nil { // Take will meet a fault again, and report it
			p = rest
		}
	}
	u.pages.Put(p)
}

func (u *Unread) fillLent(p verbs.Payloads) (err error) {
	defer memfault.Catch(&err, memfault.Arm())
	p.CopyTo(u.lent[u.to:])
	u.to += p.Len()
	return nil
}

// Lend has further bytes go into buf, behind room for those that are here already. The loan lasts
// until Take, Recall or Return.
func (u *Unread) Lend(buf []byte) {
	if held := u.pages.Len(); held < len(buf) {
		u.lent, u.from, u.to = buf, held, held
	}
}

// Lent reports whether there is a loan, and whether its buffer can take no more.
func (u *Unread) Lent() (lent, full bool) {
	return u.lent != nil, u.to == len(u.lent) || u.pages.Len() > u.from
}

// Return ends a loan, and returns the part of the buffer that was filled. Those bytes are gone from u.
func (u *Unread) Return() (filled []byte) {
	filled, u.lent, u.from, u.to = u.lent[u.from:u.to], nil, 0, 0
	return filled
}

// Recall ends a loan, and keeps the bytes. It loses some only if the buffer has a memory fault.
func (u *Unread) Recall() error {
	if u.to == u.from {
		u.Return()
		return nil
	}
	rest := make([]byte, u.pages.Len()-u.from)
	u.pages.copyTo(rest, u.from)
	u.pages.Truncate(u.from)
	return u.pages.Append(u.Return(), rest)
}

// Take moves the oldest bytes into p, and returns how many. If there is a loan, p is its buffer or
// a longer one. After a memory fault nothing has changed.
func (u *Unread) Take(p []byte) (_ int, err error) {
	defer memfault.Catch(&err, memfault.Arm())
	n := u.pages.copyTo(p[:u.from], 0)
	n += copy(p[n:], u.lent[u.from:u.to]) // which does nothing if they are in place
	rest := u.pages.copyTo(p[n:], u.from)
	u.pages.Discard(u.from + rest)
	u.Return()
	return n + rest, nil
}

// Discard frees the pages. The reader keeps what is in its buffer.
func (u *Unread) Discard() { u.pages.Truncate(0) }
