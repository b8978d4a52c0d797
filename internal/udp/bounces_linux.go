package udp

import (
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// This file reads the ICMP errors of a batched socket.
//
// With IP_RECVERR the kernel queues each of them, and also fails the socket's next call with its
// number, whichever peer that call is for. So a failure says nothing until the queue has been read.

// askForErrors also has the kernel tell of datagrams that a local queue has dropped.
func (s *socket) askForErrors(report func(link.ICMPError)) {
	level, name := unix.SOL_IPV6, unix.IPV6_RECVERR
	if s.is4() {
		level, name = unix.SOL_IP, unix.IP_RECVERR
	}
	s.bounces.report = report
	_ = s.set(level, name, 1) // without it, a dead peer is found by its silence
}

// readErrors empties the queue, and reports whether it had anything.
func (s *socket) readErrors() (found bool) {
	// A flood must not keep the caller from its work. What is left wakes the reader again.
	const most, longestQuote = 256, 1280
	s.bounces.mu.Lock()
	defer s.bounces.mu.Unlock()
	var (
		m       [1]mmsghdr
		name    sockaddr
		quote   [longestQuote]byte
		control [2 * controlSize]byte
	)
	for range most {
		data := iovec(quote[:])
		m[0].point(&name, &data, control[:])
		if n, _ := s.mmsg(unix.SYS_RECVMMSG, m[:], unix.MSG_ERRQUEUE); n == 0 {
			break
		}
		found = true
		isICMP, bounce := parseError(control[:m[0].Controllen])
		if isICMP {
			s.bounces.count.Add(1)
		}
		if bounce.Cause != nil && s.bounces.report != nil {
			bounce.Dst, bounce.Quote = name.get(&s.addresses), quote[:m[0].transferred]
			s.bounces.report(bounce)
		}
	}
	return found
}

// parseError reads a sock_extended_err. The cause is nil unless it is one that a bounce can have.
func parseError(control []byte) (isICMP bool, _ link.ICMPError) {
	for kind, data := range cmsgs(control) {
		if kind != (cmsgKind{unix.SOL_IP, unix.IP_RECVERR}) && kind != (cmsgKind{unix.SOL_IPV6, unix.IPV6_RECVERR}) || len(data) < 12 {
			continue
		}
		switch errno, origin := unix.Errno(cmsgInt(data[:4])), data[4]; {
		case origin != unix.SO_EE_ORIGIN_ICMP && origin != unix.SO_EE_ORIGIN_ICMP6:
		case errno == unix.ECONNREFUSED:
			return true, link.ICMPError{Cause: link.ErrPortClosed}
		case errno == unix.EHOSTUNREACH || errno == unix.ENETUNREACH || errno == unix.EACCES:
			return true, link.ICMPError{Cause: link.ErrHostUnreachable}
		case errno == unix.EMSGSIZE:
			return true, link.ICMPError{Cause: link.ErrTooLarge, MTU: uint32In(data[8:12])} // ee_info
		default:
			return true, link.ICMPError{}
		}
	}
	return false, link.ICMPError{}
}

// A suspicion decides whether the failures of one send are its own.
type suspicion struct {
	failures int
	seen     uint64 // the count of ICMP errors after the last of them
}

// isOwn follows a failure. That is the send's own if it comes again with no ICMP error in between.
func (u *suspicion) isOwn(s *socket) bool {
	s.readErrors()
	before := u.seen
	u.seen = s.bounces.count.Load()
	u.failures++
	return u.failures > 1 && u.seen == before
}
