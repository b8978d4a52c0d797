package perftest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/cmd/internal/stall"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A cmChannel is the channel of a run with -R or -z: a connection of its own, on
// which each record is one SEND.
type cmChannel struct {
	qp     *qp.QP
	cq     *qp.CQ
	qpConn *transport.QPConn
	buffer [1024]byte // longer than any record
	peeked []byte     // the part of it that a record has filled
}

func newCMChannel(dev *transport.Device) (c *cmChannel, err error) {
	c = new(cmChannel)
	if c.cq, err = dev.NewCQ(1); err != nil {
		return nil, err
	}
	if c.qp, err = dev.NewQP(dev.NewPD(), qp.Config{RecvCQ: c.cq, SendDepth: 1, RecvDepth: 1}); err != nil {
		return nil, err
	}
	if err := c.qp.Modify(qp.Init, qp.Attr{}); err != nil {
		return nil, err
	}
	return c, c.postReceive()
}

func (c *cmChannel) postReceive() error {
	c.peeked = nil
	_, err := c.qp.PostRecv(qp.RecvWR{SGL: []mr.Span{mr.Bytes(c.buffer[:])}})
	return err
}

func (c *cmChannel) write(ctx context.Context, record []byte) error {
	err := c.qp.Do(ctx, qp.SendWR{Op: qp.Send, SGL: []mr.Span{mr.Bytes(record)}})
	if errors.Is(err, transport.ErrClosedByPeer) {
		// The peer may leave without acknowledging the last record. After any other record comes a read,
		// which reports the disconnection.
		return nil
	}
	return stall.Cause(ctx, err)
}

func (c *cmChannel) read(ctx context.Context, record []byte) error {
	if err := c.peek(ctx); err != nil {
		return err
	}
	if len(c.peeked) != len(record) {
		return fmt.Errorf("the peer sent a record of %d bytes where one of %d belongs; %s", len(c.peeked), len(record), sameOptions)
	}
	copy(record, c.peeked)
	return c.postReceive()
}

func (c *cmChannel) peek(ctx context.Context) error {
	if c.peeked != nil {
		return nil
	}
	var received [1]qp.Completion
	if _, err := c.cq.Wait(ctx, received[:]); err != nil {
		return stall.Cause(ctx, err)
	}
	if err := received[0].Err; err != nil {
		_ = c.postReceive() // this receive will fail too, so the next call does not block
		return fmt.Errorf("%w: %w", handshake.ErrHungUp, c.qp.Err())
	}
	c.peeked = c.buffer[:received[0].Len]
	return nil
}

func (c *cmChannel) awaitHangUp(ctx context.Context) error {
	if err := c.peek(ctx); err != nil {
		return err
	}
	<-ctx.Done() // a disconnection after that record fails the measured queue pairs too
	return context.Cause(ctx)
}

func (c *cmChannel) ends() (local, remote netip.Addr) {
	info := c.qpConn.Info()
	return info.Local.Device.Addr(), info.Remote.Device.Addr()
}

func (c *cmChannel) close() { c.qpConn.Close() }

// A joiner connects a queue pair through the connection manager, in either role.
type joiner func(context.Context, *qp.QP, qp.Attr) (*transport.QPConn, error)

func (s *Side) dialCM(ctx context.Context, host string, port uint16) (*Side, error) {
	addr := net.JoinHostPort(host, strconv.Itoa(int(port)))
	return s.openCM(ctx, func(ctx context.Context, q *qp.QP, attr qp.Attr) (qpConn *transport.QPConn, err error) {
		ctx, cancel := context.WithTimeout(ctx, s.timeout)
		defer cancel()
		attr.MTU = s.Config.MTU
		timeout := time.Second // a server may have been started a moment ago
		if s.channel != nil {
			timeout = s.timeout // a stock server stops listening while it sets up
		}
		err = whileRefused(timeout, func() error {
			qpConn, err = s.dev.Connect(ctx, addr, q, transport.QPConnConfig{Attr: attr})
			return err
		})
		return qpConn, err
	}, func(ctx context.Context) error { return s.lookUpAll(ctx, addr) })
}

// whileRefused repeats try for as long as the server turns it down, but no longer than timeout.
func whileRefused(timeout time.Duration, try func() error) error {
	const pause = 50 * time.Millisecond
	for giveUp := time.Now().Add(timeout); ; time.Sleep(pause) {
		err := try()
		_, rejected := errors.AsType[*transport.RejectError](err)
		if !rejected && !errors.Is(err, transport.ErrRefused) || time.Now().After(giveUp) {
			return err
		}
	}
}

func (s *Side) acceptCM(ctx context.Context, port uint16, listening func(port uint16)) (*Side, error) {
	l, err := s.dev.Listen(":" + strconv.Itoa(int(port)))
	if err != nil {
		return nil, err
	}
	defer l.Close()
	var service *transport.Listener
	if s.Config.CM && s.Config.Type == qp.UD {
		if service, err = s.dev.ListenWith(":"+strconv.Itoa(int(l.Addr().Port)), transport.ListenConfig{Datagram: true}); err != nil {
			return nil, err
		}
		defer service.Close()
	}
	listening(l.Addr().Port)
	return s.openCM(ctx, func(ctx context.Context, q *qp.QP, attr qp.Attr) (*transport.QPConn, error) {
		if s.channel != nil { // only the wait for the first connection has no time limit
			var cancel context.CancelFunc
			ctx, cancel = s.watch(ctx)
			defer cancel()
		}
		request, err := l.Request(ctx)
		if err != nil {
			return nil, stall.Cause(ctx, err)
		}
		return request.AcceptQP(ctx, q, transport.QPConnConfig{Attr: attr})
	}, func(ctx context.Context) error { return s.answerAll(ctx, service) })
}

// openCM connects the channel with join. With -R, join also connects the measured queue pairs, unless they
// are for datagrams, which find their peers with meet.
func (s *Side) openCM(ctx context.Context, join joiner, meet func(context.Context) error) (*Side, error) {
	ch, err := newCMChannel(s.dev)
	if err != nil {
		return nil, err
	}
	if ch.qpConn, err = join(ctx, ch.qp, qp.Attr{InitiatorDepth: new(0), ResponderDepth: new(0)}); err != nil {
		return nil, err
	}
	if !s.Config.CM {
		return s.open(ctx, ch, s.connectByHand)
	}
	joinAll := func(ctx context.Context) error {
		for i, l := range s.lanes {
			attr := s.Config.Attr
			attr.InitiatorDepth, attr.ResponderDepth = &s.Config.Outstanding, &s.Config.Outstanding
			qpConn, err := join(ctx, l.qp, attr)
			if err != nil {
				return err
			}
			s.Config.MTU, s.Local[i] = qpConn.Info().MTU, l.qp.Endpoint()
			s.Remote = append(s.Remote, l.qp.Query().Attr.Peer)
		}
		return nil
	}
	if s.Config.Type == qp.UD {
		joinAll = meet
	}
	introduce := func(ctx context.Context) error { return s.introduce(ctx, func(int, keys) error { return nil }) }
	return s.open(ctx, ch, func(ctx context.Context) error { return inOrder(ctx, s.barrier, joinAll, s.barrier, introduce) })
}
