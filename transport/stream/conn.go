package stream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/ports"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// ErrProtocol means that the peer does not speak the stream protocol, or has violated it.
var ErrProtocol = framing.ErrProtocol

// A Conn is one end of a stream, and a [net.Conn]. It is safe for concurrent use,
// and concurrent writes are not interleaved.
//
// Its errors, apart from [io.EOF], are a [*net.OpError] that matches its cause in
// [errors.Is]: [os.ErrDeadlineExceeded], [net.ErrClosed], [ErrProtocol],
// [transport.ErrClosedByPeer] or [transport.ErrUnreachable]. Where TCP's would, they
// also match [syscall.ECONNREFUSED], [syscall.ECONNRESET] or [syscall.EPIPE].
type Conn struct {
	trunk    *trunk
	id       framing.StreamID
	addrs           // final once the stream is open
	cfg      Config // likewise
	in       reassembler
	out      gate
	shutdown conn.Hook
	uncount  func() // if set, takes the stream off its peer's count at its listener

	// The trunk's lock guards the rest, except where it says otherwise.
	sender
	receiver
	ending
	answered  func() // ends the client's wait for the server's answer, while that lasts
	open      bool
	withdrawn bool
	failure   error // why the trunk has forgotten it, if so
}

// newStream adds the next stream. It has no goroutine, and no buffer while it is idle.
func (t *trunk) newStream(a addrs) *Conn {
	t.lastID++
	c := &Conn{trunk: t, id: t.lastID, addrs: a}
	c.in.init()
	c.out.init()
	c.in.woken, c.in.early.Account = &t.woken, &c.in.account
	c.in.unread.ChargeTo(&c.in.account)
	t.streams[c.id] = c
	return c
}

// addrs are the two addresses of a stream.
type addrs struct {
	local, remote transport.Addr
	ports         ports.Pair // zero unless they are taken; guarded by the trunk's lock
}

// takeAddrs returns addresses that no other open stream of the device has. The client's port
// differs from the one that is given only if that is in use. At a server that is rare: another device
// at the client's IP address has it, or the client has closed or lost a stream that the server still has.
func (t *trunk) takeAddrs(local, remote transport.Addr) (addrs, error) {
	client, server := &remote, &local
	if t.isClient() {
		client, server = server, client
	}
	pair, err := t.dev.ports.Take(ports.Pair{Client: asTCP(*client), Server: asTCP(*server), Dialled: t.isClient()})
	if err != nil {
		return addrs{}, fmt.Errorf("%w: %w", transport.ErrLimit, err)
	}
	client.Port = pair.Client.Port
	return addrs{local, remote, pair}, nil
}

// asTCP leaves out the UDP port, which no parser of addresses knows.
func asTCP(a transport.Addr) ports.Addr {
	return ports.Addr{Device: netip.AddrPortFrom(a.Device.Addr(), 0), Port: a.Port}
}

func tcpAddr(a transport.Addr) net.Addr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(a.Device.Addr(), a.Port))
}

// TLS returns the peer's verified identity, as [transport.ConnInfo] has it. It returns nil if the
// device does not encrypt.
func (c *Conn) TLS() *tls.ConnectionState { return c.trunk.info.TLS }

// LocalAddr returns this end's IP address and service port as a [*net.TCPAddr], which is what programs
// that are written for TCP expect. No two open streams of a device have the same two addresses.
func (c *Conn) LocalAddr() net.Addr { return tcpAddr(c.local) }

// RemoteAddr is [Conn.LocalAddr] for the peer.
func (c *Conn) RemoteAddr() net.Addr { return tcpAddr(c.remote) }

// DeviceAddrs returns the same two addresses with their devices' UDP ports.
func (c *Conn) DeviceAddrs() (local, remote transport.Addr) { return c.local, c.remote }

// SetDeadline sets both deadlines, as [net.Conn] describes.
func (c *Conn) SetDeadline(t time.Time) error {
	return cmp.Or(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

// SetReadDeadline sets when Read gives up. The stream stays usable.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.wrap("set", c.in.setDeadline(t)) }

// SetWriteDeadline sets when Write gives up. The stream stays usable, and the
// bytes that Write counted are sent.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.wrap("set", c.out.setDeadline(t)) }

// Stats returns the counters of the queue pairs that carry the stream, which other streams
// may share, and their view of the path.
func (c *Conn) Stats() qp.Stats {
	sum, bulk := c.trunk.quick.QP.Stats(), c.trunk.bulk.QP.Stats()
	(*engine.Counters)(&sum.Counters).Add(engine.Counters(bulk.Counters))
	sum.InFlight += bulk.InFlight
	return sum
}

func (c *Conn) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return opError(op, c.local, c.remote, err)
}

func opError(op string, source, addr net.Addr, err error) error {
	err = conn.Explain(err)
	switch isReset := errors.Is(err, transport.ErrClosedByPeer) || errors.Is(err, link.ErrPortClosed) || errors.Is(err, link.ErrPeerRestarted); {
	case errors.Is(err, context.DeadlineExceeded):
		err = timeoutError{err}
	case op == "dial" && (isReset || errors.Is(err, transport.ErrRefused) || errors.As(err, new(*transport.RejectError))):
		err = errnoError{err, syscall.ECONNREFUSED}
	case op == "write" && isReset: // TCP gives one to the first write, and the other from then on
		err = errnoError{errnoError{err, syscall.ECONNRESET}, syscall.EPIPE}
	case isReset:
		err = errnoError{err, syscall.ECONNRESET}
	}
	return &net.OpError{Op: op, Net: transport.Addr{}.Network(), Source: source, Addr: addr, Err: err}
}

// A timeoutError makes [net.OpError.Timeout] report true, since that method does not unwrap errors.
type timeoutError struct{ error }

func (timeoutError) Timeout() bool   { return true }
func (e timeoutError) Unwrap() error { return e.error }

// An errnoError also matches the error that TCP gives in its place.
type errnoError struct {
	error
	errno syscall.Errno
}

func (e errnoError) Unwrap() []error { return []error{e.error, e.errno} }
