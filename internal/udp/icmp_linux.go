package udp

import (
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// icmpCauses are the ICMP errors that are passed on, by the numbers that the kernel gives them.
var icmpCauses = map[unix.Errno]error{
	unix.ECONNREFUSED: link.ErrPortClosed, unix.EMSGSIZE: link.ErrTooLarge,
	unix.EHOSTUNREACH: link.ErrHostUnreachable, unix.ENETUNREACH: link.ErrHostUnreachable, unix.EACCES: link.ErrHostUnreachable,
}

// readErrors empties the socket's error queue. It returns whether that had anything, and the count
// of ICMP errors so far.
//
// With IP_RECVERR the kernel queues each ICMP error, and also fails the socket's next call with its
// number, whichever peer that call is for. So a failure says nothing until the queue has been read.
func (s *batchSocket) readErrors() (found bool, count uint64) {
	// A flood must not keep the caller from its work. What is left wakes the reader again.
	const most, longestQuote = 256, 1280
	s.icmpMu.Lock()
	defer s.icmpMu.Unlock()
	var (
		m       [1]mmsghdr
		name    sockaddr
		data    unix.Iovec
		quote   [longestQuote]byte
		control [2 * controlSize]byte
	)
	for range most {
		m[0].point(&name, &data, quote[:], control[:])
		if n, _ := s.mmsg(unix.SYS_RECVMMSG, m[:], unix.MSG_ERRQUEUE); n == 0 {
			break
		}
		found = true
		for kind, e := range cmsgs(control[:m[0].Controllen]) { // a sock_extended_err has errno, origin and info at 0, 4 and 8
			if kind != (cmsgKind{s.ip().level, s.ip().receiveErrors}) || len(e) < 12 || e[4] != unix.SO_EE_ORIGIN_ICMP && e[4] != unix.SO_EE_ORIGIN_ICMP6 {
				continue
			}
			s.icmpErrors++
			if cause := icmpCauses[unix.Errno(nativeInt(e[:4]))]; cause != nil && s.onICMP != nil {
				s.onICMP(link.ICMPError{Dst: name.get(&s.addresses), Quote: quote[:m[0].transferred], Cause: cause, MTU: nativeInt(e[8:12])})
			}
		}
	}
	return found, s.icmpErrors
}
