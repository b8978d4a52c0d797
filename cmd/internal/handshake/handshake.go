// Package handshake is the TCP connection over which two RDMA test programs exchange what they need to
// connect.
//
// An RDMA connection joins two queue pairs, and each end must first learn the address and number of the
// other's. The stock tools, which are the ibv_*_pingpong and perftest programs of Linux, send these over TCP
// in records of fixed length. A record gives the address as a GID, which in RoCEv2 is an IP address, and a
// LID, which is the link address of InfiniBand.
package handshake

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/goroce/roce/cmd/internal/stall"
)

// DefaultPort is the TCP port of the pingpong tools and of perftest.
const DefaultPort = 18515

// Timeout is how long a peer may take over a step that should be immediate.
const Timeout = 10 * time.Second

// ErrHungUp means that the peer has closed its end.
var ErrHungUp = errors.New("the peer hung up")

// A Conn carries records of known length. One goroutine may read while another
// writes.
type Conn struct{ tcp net.Conn }

// NewConn takes ownership of an established connection.
func NewConn(tcp net.Conn) *Conn { return &Conn{tcp} }

// Dial connects to a server over TCP, from the device's address. If that fails other than by a refusal, Dial
// lets the system choose the source address, as the stock tools do, since host may be on another network than
// the one for RDMA. Dial retries a refused connection for a second, because scripts often start the server
// only just before the client.
func Dial(ctx context.Context, device netip.Addr, host string, port uint16) (*Conn, error) {
	const tries, pause, boundTimeout = 20, 50 * time.Millisecond, 3 * time.Second
	dialer := net.Dialer{Timeout: boundTimeout, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(device, 0))}
	for try := 1; ; try++ {
		tcp, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
		switch refused := isRefusal(err); {
		case err == nil:
			return NewConn(tcp), nil
		case !refused && dialer.LocalAddr != nil:
			dialer = net.Dialer{Timeout: Timeout}
			continue
		case !refused || try >= tries:
			return nil, fmt.Errorf("no server: %w", err)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func isRefusal(err error) bool {
	const onWindows = syscall.Errno(10061) // WSAECONNREFUSED, which differs from syscall.ECONNREFUSED
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, onWindows)
}

// A Listener waits for one client.
type Listener struct{ sockets []net.Listener }

// Listen listens on behalf of a device with the given address. Like the stock tools, it listens on every
// address of the host, since a client may name the server by another address, even one of the other IP
// version. For a device on loopback, it listens only on loopback.
func Listen(device netip.Addr, port uint16) (*Listener, error) {
	host := ""
	if device.IsLoopback() {
		host = device.String()
	}
	socket, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
	if err != nil {
		return nil, err
	}
	l := &Listener{[]net.Listener{socket}}
	if device == netip.IPv6Loopback() {
		if second, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", l.Port())); err == nil {
			l.sockets = append(l.sockets, second)
		}
	}
	return l, nil
}

// Port returns the TCP port, which Listen chose if it was given 0.
func (l *Listener) Port() uint16 { return l.sockets[0].Addr().(*net.TCPAddr).AddrPort().Port() }

// Accept returns the first client, and closes l.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	defer context.AfterFunc(ctx, l.Close)()
	type arrival struct {
		tcp net.Conn
		err error
	}
	arrivals := make(chan arrival)
	for _, socket := range l.sockets {
		go func() {
			tcp, err := socket.Accept()
			arrivals <- arrival{tcp, err}
		}()
	}
	first := <-arrivals
	l.Close()
	for range l.sockets[1:] {
		if late := <-arrivals; late.err == nil {
			late.tcp.Close()
		}
	}
	if first.err != nil {
		return nil, stall.Cause(ctx, first.err)
	}
	return NewConn(first.tcp), nil
}

// Close stops listening.
func (l *Listener) Close() {
	for _, socket := range l.sockets {
		socket.Close()
	}
}

// LocalIP returns the address of this end.
func (c *Conn) LocalIP() netip.Addr { return ipOf(c.tcp.LocalAddr()) }

// RemoteIP returns the address of the peer.
func (c *Conn) RemoteIP() netip.Addr { return ipOf(c.tcp.RemoteAddr()) }

func ipOf(addr net.Addr) netip.Addr {
	tcp, _ := addr.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}

// Write sends a record in one piece, as the stock tools demand.
func (c *Conn) Write(ctx context.Context, record []byte) error {
	return transfer(ctx, c.tcp.SetWriteDeadline, Timeout, func() error {
		_, err := c.tcp.Write(record)
		return err
	})
}

// Read fills record. It gives up after timeout, unless that is 0.
func (c *Conn) Read(ctx context.Context, record []byte, timeout time.Duration) error {
	return transfer(ctx, c.tcp.SetReadDeadline, timeout, func() error {
		_, err := io.ReadFull(c.tcp, record)
		return err
	})
}

// Close closes the connection.
func (c *Conn) Close() error { return c.tcp.Close() }

func transfer(ctx context.Context, setDeadline func(time.Time) error, timeout time.Duration, do func() error) error {
	var deadline time.Time
	if timeout > 0 {
		deadline = time.Now().Add(timeout)
	}
	_ = setDeadline(deadline) // fails only on a closed connection, which do then reports
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = setDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	defer func() {
		if !stop() {
			<-interrupted // or its deadline could interrupt the next transfer
		}
	}()
	switch err := do(); {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return stall.Cause(ctx, fmt.Errorf("the peer was silent on TCP for %v", timeout))
	default:
		return stall.Cause(ctx, fmt.Errorf("%w: %w", ErrHungUp, err))
	}
}
