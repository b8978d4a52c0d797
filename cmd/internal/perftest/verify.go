package perftest

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/goroce/roce/qp"
)

// With Verify, message n starts at offset n modulo shifts in the pattern. The value is a prime above the
// number of slots, so that the stale data in a slot never passes for a new message.
const shifts = 1021

func (y *layout) shift(n uint64) int {
	if !y.verify {
		return 0
	}
	return int(n % shifts)
}

// message returns the data of message n.
func (y *layout) message(n uint64, size int) []byte { return y.pattern[y.shift(n):][:size] }

func (l *lane) compare(n uint64, got []byte) error {
	want := l.message(n, len(got))
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return fmt.Errorf("--verify: byte %d of message %d on QP %v is %#02x, want %#02x", at, n, l.qp.QPN(), got[at], want[at])
}

// checkFetched checks what request n brought back, if anything.
func (l *lane) checkFetched(n uint64) error {
	switch l.op {
	case qp.Read:
		return l.compare(n, l.slot(n)[:l.size])
	case qp.FetchAdd, qp.CompareSwap:
		if got := binary.NativeEndian.Uint64(l.slot(n)); got != n {
			return fmt.Errorf("--verify: atomic operation %d on QP %v found %d, want %d", n, l.qp.QPN(), got, n)
		}
	}
	return nil
}

// checkReceived checks the message that took the next receive.
func (l *lane) checkReceived(c *qp.Completion) (err error) {
	n := l.received
	switch {
	case !l.reliable:
		n = uint64(c.Imm) // some may have been lost
	case c.Imm != uint32(n):
		return fmt.Errorf("--verify: message %d arrived on QP %v in the place of %d", c.Imm, l.qp.QPN(), uint32(n))
	}
	if l.recvBuf != nil {
		return l.compare(n, l.slot(l.received)[l.header:c.Len])
	}
	if c.Len > l.slotSize {
		return fmt.Errorf("--verify: message %d on QP %v has %d bytes, want at most %d", n, l.qp.QPN(), c.Len, l.slotSize)
	}
	l.exposed.Do(func(buf []byte) { err = l.compare(n, buf[l.slotOffset(n):][:c.Len]) })
	return err
}
