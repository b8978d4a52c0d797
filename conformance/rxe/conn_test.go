package rxe

import (
	"bytes"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
)

// A Conn adds no framing, so it can be either end of the stock rping: the client
// sends the descriptor of its data, which the server reads, and then that of a
// buffer, which the server writes the data to. The server answers each message.
const (
	connPort, connRounds, connSize = 7175, 3, 60_000

	connPeerTimeout = 3 * time.Second
)

var connConfig = transport.ConnConfig{PeerTimeout: new(connPeerTimeout)}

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
		h.idle(c)
		data, answer := make([]byte, connSize), make([]byte, mr.RemoteLen)
		for range connRounds {
			h.check(c.Do(h.ctx, transport.ReadOp(h.borrow(c), data), transport.SendOp(answer)))
			h.check(c.Do(h.ctx, transport.WriteOp(h.borrow(c), data), transport.SendOp(answer)))
		}
		if _, err := c.Recv(h.ctx, nil); !errors.Is(err, transport.ErrClosedByPeer) {
			h.t.Errorf("the connection ended with %v", err)
		}
		h.check(c.Close())
		p.Wait()
	})
}

// idle checks that rxe acknowledges keepalives.
func (h *cmHost) idle(c *transport.Conn) {
	before := c.Stats()
	time.Sleep(connPeerTimeout / 2)
	h.check(c.Err())
	if after := c.Stats(); after.PacketsSent == before.PacketsSent || after.RTT == 0 {
		h.t.Fatalf("no keepalive was answered: %+v", after)
	}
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
