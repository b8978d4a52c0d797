package udp

import (
	"context"
	"fmt"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/link"
)

// Share implements [link.Sharer].
//
// The first socket is bound without SO_REUSEPORT and gets it only here. A second device binds its
// first socket in the same way, and so still finds the port taken.
func (s *socket) Share(opts link.Options) (link.Socket, error) {
	if err := s.set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1); err != nil {
		return nil, fmt.Errorf("share %v: %w", s.addr, err)
	}
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return (&endpoint{raw: raw}).set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
	}}
	conn, err := config.ListenPacket(context.Background(), family(s.addr.Addr()), s.addr.String())
	if err != nil {
		return nil, fmt.Errorf("share %v: %w", s.addr, err)
	}
	other, err := newSocket(conn.(*net.UDPConn), s.addr.Addr(), opts)
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("share %v: %w", s.addr, err)
	}
	return other, nil
}
