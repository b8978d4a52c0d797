package rxe

import (
	"bytes"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/goroce/roce/conformance/rxe/lab"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A Conn adds no framing, so it can be either end of the stock rping: the client
// sends the descriptor of its data, which the server reads, and then that of a
// buffer, which the server writes the data to. The server answers each message.
const connPort, connRounds, connSize = 7175, 3, 60_000

// Keepalives are frequent, but a guest that stalls has seconds to answer one.
var connConfig = transport.ConnConfig{PeerTimeout: new(time.Second), Attr: qp.Attr{Timeout: new(time.Second)}}

func TestConnAgainstRping(t *testing.T) {
	args := []string{"rping", "-p", strconv.Itoa(connPort), "-S", strconv.Itoa(connSize)}
	inBothRoles(t, func(h *cmHost) {
		p := h.serve(connPort, append(args, "-s", "-a", h.other.String())...)
		c, err := h.DialWith(h.ctx, h.guestAt(connPort), connConfig)
		h.check(err)
		h.idle(c)
		for round := range connRounds {
			data, echo := bytes.Repeat([]byte{'a' + byte(round)}, connSize), make([]byte, connSize)
			data[connSize-1] = 0 // rping writes back a C string
			h.lend(c, data, mr.RemoteRead)
			if h.lend(c, echo, mr.RemoteWrite); !bytes.Equal(echo, data) {
				h.t.Fatal("rping returned other data")
			}
		}
		h.check(c.Shutdown(h.ctx))
		p.WaitOutput("DISCONNECT EVENT")
	}, func(h *cmHost) {
		ln := h.listen(connPort, transport.ListenConfig{Conn: connConfig})
		p := h.guest.Start(h.t, append(args, "-c", "-V", "-C", strconv.Itoa(connRounds), "-a", h.own.String())...)
		c, err := ln.Accept(h.ctx)
		h.check(err)
		data, answer := make([]byte, connSize), make([]byte, mr.RemoteLen)
		for range connRounds {
			source := h.borrow(c)
			h.idle(c)
			h.check(c.Do(h.ctx, transport.ReadOp(source, data), transport.SendOp(answer)))
			h.check(c.Do(h.ctx, transport.WriteOp(h.borrow(c), data), transport.SendOp(answer)))
		}
		if _, err := c.Recv(h.ctx, nil); !errors.Is(err, transport.ErrClosedByPeer) {
			h.t.Errorf("the connection ended with %v", err)
		}
		h.check(c.Close())
		p.Wait()
	})
}

// idle waits for rxe to acknowledge a keepalive. Meanwhile rping must be waiting
// for us, so that nothing else arrives.
func (h *cmHost) idle(c *transport.Conn) {
	before := c.Stats()
	lab.Eventually(h.t, "the answer to a keepalive", func() bool {
		h.check(c.Err())
		now := c.Stats()
		return now.PacketsSent > before.PacketsSent && now.PacketsReceived > before.PacketsReceived && now.InFlight == 0
	})
}

// lend exposes buf until the peer has answered its descriptor.
func (h *cmHost) lend(c *transport.Conn, buf []byte, access mr.Access) {
	exposed, err := c.Expose(buf, mr.Config{Access: access})
	h.check(err)
	descriptor, err := exposed.Remote().MarshalBinary()
	h.check(err)
	h.check(c.Send(h.ctx, descriptor))
	_, err = c.Recv(h.ctx, nil)
	h.check(errors.Join(err, exposed.Deregister()))
}

func (h *cmHost) borrow(c *transport.Conn) (remote mr.Remote) {
	m, err := c.Recv(h.ctx, nil)
	h.check(err)
	h.check(remote.UnmarshalBinary(m.Data))
	return remote
}
