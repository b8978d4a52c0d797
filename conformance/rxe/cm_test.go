package rxe

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/roce/conformance/rxe/lab"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// What the stock librdmacm examples use unless told otherwise.
const (
	ucmatosePort, udaddyPort, rdmaServerPort = 7471, 7174, 7471

	cmMessages, cmMessageSize = 10, 100
)

// A cmHost is our device, facing the guest.
type cmHost struct {
	*transport.Device
	t          *testing.T
	ctx        context.Context
	guest      *lab.Node
	own, other netip.Addr
}

// A cmEnd is a queue pair with receives posted.
type cmEnd struct {
	*qp.QP
	h    *cmHost
	cq   *qp.CQ
	bufs [][]byte
}

func newCMHost(t *testing.T, ipv6 bool, cfg transport.Config) *cmHost {
	l := lab.Shared(t)
	ctx, cancel := context.WithTimeout(t.Context(), lab.Timeout)
	t.Cleanup(cancel)
	h := &cmHost{t: t, ctx: ctx, guest: l.Guest, own: l.Host.IPv4, other: l.Guest.IPv4}
	if ipv6 {
		h.own, h.other = l.Host.IPv6, l.Guest.IPv6
	}
	cfg.Addr = h.own.String()
	var err error
	h.Device, err = transport.Open(cfg)
	h.check(err)
	t.Cleanup(func() { h.check(h.Close()) })
	return h
}

// inBothRoles runs a test as the client and as the server, over IPv4 and IPv6.
func inBothRoles(t *testing.T, client, server func(*cmHost)) {
	for _, version := range []int{4, 6} {
		t.Run(fmt.Sprint("client/IPv", version), func(t *testing.T) { client(newCMHost(t, version == 6, transport.Config{})) })
		t.Run(fmt.Sprint("server/IPv", version), func(t *testing.T) { server(newCMHost(t, version == 6, transport.Config{})) })
	}
}

func (h *cmHost) check(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h *cmHost) guestAt(port uint16) string { return netip.AddrPortFrom(h.other, port).String() }

func (h *cmHost) serve(port int, argv ...string) *lab.Process {
	p := h.guest.Start(h.t, argv...)
	p.WaitCM(port)
	return p
}

func (h *cmHost) listen(port int, opts transport.ListenConfig) *transport.Listener {
	ln, err := h.ListenWith(":"+strconv.Itoa(port), opts)
	h.check(err)
	return ln
}

func (h *cmHost) request(ln *transport.Listener) *transport.Request {
	r, err := ln.Request(h.ctx)
	h.check(err)
	return r
}

func (h *cmHost) newEnd(typ qp.Type) *cmEnd {
	cq, err := h.NewCQ(cmMessages)
	h.check(err)
	q, err := h.NewQP(h.NewPD(), qp.Config{Type: typ, SendCQ: cq})
	h.check(err)
	if typ == qp.UD {
		h.check(q.Connect(qp.Endpoint{}, qp.Attr{QKey: new(transport.DatagramQKey)}))
	} else {
		h.check(q.Modify(qp.Init, qp.Attr{}))
	}
	e := &cmEnd{QP: q, h: h, cq: cq}
	for i := range cmMessages {
		e.bufs = append(e.bufs, make([]byte, qp.GRHLen+cmMessageSize))
		_, err := q.PostRecv(qp.RecvWR{ID: uint64(i), SGL: []mr.Span{mr.Bytes(e.bufs[i])}})
		h.check(err)
	}
	return e
}

func (e *cmEnd) connect(port uint16) *transport.QPConn {
	l, err := e.h.Connect(e.h.ctx, e.h.guestAt(port), e.QP, transport.QPConnConfig{})
	e.h.check(err)
	return l
}

func (e *cmEnd) accept(r *transport.Request) *transport.QPConn {
	l, err := r.AcceptQP(e.h.ctx, e.QP, transport.QPConnConfig{})
	e.h.check(err)
	return l
}

func (e *cmEnd) send(count, size int, wr qp.SendWR) {
	wr.SGL = []mr.Span{mr.Bytes(make([]byte, size))}
	for range count {
		e.h.check(e.Do(e.h.ctx, wr))
	}
}

// receive returns the last of count messages.
func (e *cmEnd) receive(count, size int) qp.Completion {
	var c [1]qp.Completion
	for range count {
		_, err := e.cq.Wait(e.h.ctx, c[:])
		e.h.check(errors.Join(err, c[0].Err))
		if c[0].Len != size {
			e.h.t.Fatalf("received %d bytes, want %d", c[0].Len, size)
		}
	}
	return c[0]
}

func (h *cmHost) awaitDisconnect(l *transport.QPConn) {
	select {
	case <-l.Done():
	case <-h.ctx.Done():
	}
	if !errors.Is(l.Err(), transport.ErrClosedByPeer) {
		h.t.Fatalf("connection ended with %v", l.Err())
	}
}

func (h *cmHost) expectOutput(output, want string) {
	h.t.Helper()
	if !strings.Contains(output, want) {
		h.t.Errorf("the output lacks %q:\n%s", want, output)
	}
}

func TestUcmatose(t *testing.T) {
	const connections = 50
	args := []string{"ucmatose", "-c", strconv.Itoa(connections)}
	inBothRoles(t, func(h *cmHost) {
		p := h.serve(ucmatosePort, append(args, "-b", h.other.String())...)
		qpConns := map[*cmEnd]*transport.QPConn{}
		for range connections {
			e := h.newEnd(qp.RC)
			qpConns[e] = e.connect(ucmatosePort)
		}
		for e := range qpConns {
			e.receive(cmMessages, cmMessageSize)
			e.send(cmMessages, cmMessageSize, qp.SendWR{Op: qp.Send})
		}
		for _, l := range qpConns {
			h.awaitDisconnect(l)
		}
		h.expectOutput(p.Wait(), "return status 0")
	}, func(h *cmHost) {
		ln := h.listen(ucmatosePort, transport.ListenConfig{})
		p := h.guest.Start(h.t, append(args, "-s", h.own.String())...)
		qpConns := map[*cmEnd]*transport.QPConn{}
		for range connections {
			e := h.newEnd(qp.RC)
			qpConns[e] = e.accept(h.request(ln))
		}
		for e := range qpConns {
			e.send(cmMessages, cmMessageSize, qp.SendWR{Op: qp.Send})
		}
		for e := range qpConns {
			e.receive(cmMessages, cmMessageSize)
		}
		for _, l := range qpConns {
			h.check(l.Disconnect(h.ctx))
		}
		h.expectOutput(p.Wait(), "return status 0")
	})
}

func TestUdaddy(t *testing.T) {
	send := func(e *cmEnd, to qp.Destination) {
		handle, err := e.NewAddressHandle(to)
		e.h.check(err)
		e.send(cmMessages, cmMessageSize, qp.SendWR{Op: qp.SendImm, Imm: uint32(e.QPN()), To: handle})
	}
	inBothRoles(t, func(h *cmHost) {
		p, e := h.serve(udaddyPort, "udaddy", "-b", h.other.String()), h.newEnd(qp.UD)
		to, _, err := h.Lookup(h.ctx, h.guestAt(udaddyPort), nil)
		h.check(err)
		send(e, to)
		e.receive(cmMessages, qp.GRHLen+cmMessageSize)
		h.expectOutput(p.Wait(), "return status 0")
	}, func(h *cmHost) {
		ln, e := h.listen(udaddyPort, transport.ListenConfig{Datagram: true}), h.newEnd(qp.UD)
		p := h.guest.Start(h.t, "udaddy", "-s", h.own.String())
		h.check(h.request(ln).Answer(e.QP, nil))
		c := e.receive(cmMessages, qp.GRHLen+cmMessageSize)
		to, err := qp.Sender(c, e.bufs[c.ID])
		h.check(err)
		send(e, to)
		h.expectOutput(p.Wait(), "return status 0")
	})
}

func TestRDMAClientAndServer(t *testing.T) {
	const size = 16
	inBothRoles(t, func(h *cmHost) {
		p, e := h.serve(rdmaServerPort, "rdma_server", "-s", h.other.String()), h.newEnd(qp.RC)
		l := e.connect(rdmaServerPort)
		e.send(1, size, qp.SendWR{Op: qp.Send})
		e.receive(1, size)
		h.awaitDisconnect(l)
		h.expectOutput(p.Wait(), "end 0")
	}, func(h *cmHost) {
		ln, e := h.listen(rdmaServerPort, transport.ListenConfig{}), h.newEnd(qp.RC)
		p := h.guest.Start(h.t, "rdma_client", "-s", h.own.String())
		l := e.accept(h.request(ln))
		e.receive(1, size)
		// The client leaves as soon as it has the message, which may outrun its ACK.
		err := e.Do(h.ctx, qp.SendWR{Op: qp.Send, SGL: []mr.Span{mr.Bytes(make([]byte, size))}})
		if !errors.Is(err, transport.ErrClosedByPeer) {
			h.check(err)
		}
		h.awaitDisconnect(l)
		h.expectOutput(p.Wait(), "end 0")
	})
}

func TestCMRejects(t *testing.T) {
	h := newCMHost(t, false, transport.Config{})
	if _, err := h.Connect(h.ctx, h.guestAt(1), h.newEnd(qp.RC).QP, transport.QPConnConfig{}); !errors.Is(err, transport.ErrRefused) {
		t.Errorf("connecting to an unused port: %v", err)
	}
	if _, _, err := h.Lookup(h.ctx, h.guestAt(1), nil); !errors.Is(err, transport.ErrRefused) {
		t.Errorf("looking up an unused port: %v", err)
	}

	// Linux refuses a UC queue pair for an RC listener as an application would.
	server := h.serve(ucmatosePort, "ucmatose")
	_, err := h.Connect(h.ctx, h.guestAt(ucmatosePort), h.newEnd(qp.UC).QP, transport.QPConnConfig{})
	if e, ok := errors.AsType[*transport.RejectError](err); !ok || e.Reason != mad.ReasonConsumer {
		t.Errorf("connecting with the wrong transport: %v", err)
	}
	server.Kill()

	rejectedFor := func(reason mad.Reason, decide func()) {
		p := h.guest.Start(t, "ucmatose", "-s", h.own.String())
		decide()
		output, _ := p.Result()
		h.expectOutput(output, fmt.Sprintf("RDMA_CM_EVENT_REJECTED, error: %d\n", reason))
	}
	rejectedFor(mad.ReasonServiceID, func() {})
	ln := h.listen(ucmatosePort, transport.ListenConfig{})
	rejectedFor(mad.ReasonConsumer, func() { h.check(h.request(ln).Reject([]byte("no"))) })
	rejectedFor(mad.ReasonServiceID, func() {
		h.request(ln)
		h.check(ln.Close())
	})
	h.listen(ucmatosePort, transport.ListenConfig{Expiry: 100 * time.Millisecond})
	rejectedFor(mad.ReasonNoResources, func() {})
}

func TestLinuxIgnoresTheUDPPortInALookup(t *testing.T) {
	h := newCMHost(t, false, transport.Config{})
	p := h.serve(udaddyPort, "stdbuf", "-oL", "udaddy")

	// rxe answers to port 4791 whatever the reserved bytes of a SIDR_REQ say.
	other, err := transport.Open(transport.Config{Addr: netip.AddrPortFrom(h.own, 0).String()})
	h.check(err)
	defer other.Close()
	go other.Lookup(h.ctx, h.guestAt(udaddyPort), nil) //nolint:errcheck // the answer goes elsewhere
	p.WaitOutput("receiving data transfers")
}

func TestCMPathMTUMismatch(t *testing.T) {
	t.Run("Linux asks for too much", func(t *testing.T) {
		drops := make(chan packet.Drop, 16)
		h := newCMHost(t, false, transport.Config{OnDrop: func(d packet.Drop) {
			if d.Reason == packet.DropRefused {
				drops <- d
			}
		}})
		h.listen(ucmatosePort, transport.ListenConfig{MTU: 1024})
		output, _ := h.guest.Start(t, "ucmatose", "-s", h.own.String()).Result()
		h.expectOutput(output, "RDMA_CM_EVENT_REJECTED, error: 26")
		h.expectOutput((<-drops).String(), "path MTU 4096 is asked for, and ours is 1024")
	})
	t.Run("Linux accepts too much", func(t *testing.T) {
		h := newCMHost(t, false, transport.Config{})
		// The guest's port on the bridge narrows, while our own interface stays wide.
		host := lab.Shared(t).Host
		defer host.Run(t, "ip", "link", "set", "tap2", "mtu", "9000")
		host.Run(t, "ip", "link", "set", "tap2", "mtu", "1500")
		host.Run(t, "ip", "link", "set", "br0", "mtu", "9000")
		h.serve(rdmaServerPort, "rdma_server")
		e := h.newEnd(qp.RC)
		_, err := h.Connect(h.ctx, h.guestAt(rdmaServerPort), e.QP, transport.QPConnConfig{Attr: qp.Attr{Timeout: new(200 * time.Millisecond)}})
		h.check(err)
		err = e.Do(h.ctx, qp.SendWR{Op: qp.Send, SGL: []mr.Span{mr.Bytes(make([]byte, 4096))}})
		h.expectOutput(fmt.Sprint(err), "path MTU 4096")
	})
}

func TestLinuxWaitsAfterAnMRA(t *testing.T) {
	var requests atomic.Int32
	repeated := make(chan struct{})
	h := newCMHost(t, false, transport.Config{Tap: func(d packet.Datagram) {
		if !d.Outbound && link.DestQP(d.Payload) == packet.ManagementQPN && requests.Add(1) == 2 {
			close(repeated)
		}
	}})
	ln := h.listen(ucmatosePort, transport.ListenConfig{})
	h.guest.Start(t, "ucmatose", "-s", h.own.String())
	r := h.request(ln)
	select {
	case <-repeated:
	case <-h.ctx.Done():
	}
	time.Sleep(7 * time.Second) // longer than any kernel takes to ask again
	if n := requests.Load(); n != 2 {
		t.Errorf("Linux asked %d times, want 2", n)
	}
	h.newEnd(qp.RC).accept(r)
}
