package perftest

import (
	"context"
	"errors"

	"github.com/goroce/roce/cmd/internal/stall"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// This file is -R with -c UD. Datagrams need no connection, so the client only asks the connection manager
// for the number of each of the server's queue pairs. If the server is to send too, the client then names
// its own queue pair in the immediate of a first datagram.

// namingSize is the length of that datagram, whose content has no meaning.
const namingSize = 4

// awaitsNames reports whether the first receive of each queue pair is for such a datagram.
func (s *Side) awaitsNames() bool {
	return s.Config.CM && s.Config.Type == qp.UD && s.Config.symmetric() && !s.dialled
}

// lookUpAll aims each of the client's queue pairs at one of the server's.
func (s *Side) lookUpAll(ctx context.Context, addr string) error {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	for _, l := range s.lanes {
		var to qp.Destination
		err := whileRefused(s.timeout, func() (err error) {
			to, _, err = s.dev.Lookup(ctx, addr, nil)
			return err
		})
		if err == nil {
			err = s.openDatagrams(l, to.Source)
		}
		if err == nil {
			s.Remote = append(s.Remote, qp.Endpoint{Addr: to.Addr, QPN: to.QPN})
			err = s.aimDatagrams(l, to)
		}
		if err == nil && s.Config.symmetric() {
			err = l.qp.Do(ctx, qp.SendWR{Op: qp.SendImm, Imm: uint32(l.qp.QPN()), To: l.to, SGL: []mr.Span{mr.Bytes(l.pattern[:namingSize])}})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// answerAll gives out the server's queue pairs, one for each lookup.
func (s *Side) answerAll(ctx context.Context, service *transport.Listener) error {
	ctx, cancel := s.watch(ctx)
	defer cancel()
	for _, l := range s.lanes {
		if err := s.answerOne(ctx, service, l); err != nil {
			return stall.Cause(ctx, err)
		}
	}
	if s.awaitsNames() {
		return s.postFirstReceives()
	}
	return nil
}

func (s *Side) answerOne(ctx context.Context, service *transport.Listener, l *lane) error {
	request, err := service.Request(ctx)
	if err != nil {
		return err
	}
	to := qp.Destination{Addr: request.Info().Remote.Device, Source: request.Info().Local.Device.Addr()}
	if err = s.openDatagrams(l, to.Source); err == nil && s.awaitsNames() {
		err = l.postReceives(qp.RecvWR{SGL: []mr.Span{mr.Bytes(make([]byte, qp.GRHLen+namingSize))}})
	}
	if err == nil {
		err = request.Answer(l.qp, nil)
	}
	if err == nil && s.awaitsNames() {
		if to.QPN, err = s.awaitName(ctx); err == nil {
			err = s.aimDatagrams(l, to)
		}
	}
	s.Remote = append(s.Remote, qp.Endpoint{Addr: to.Addr, QPN: to.QPN})
	return err
}

func (s *Side) awaitName(ctx context.Context) (packet.QPN, error) {
	cq := s.recvCQ
	if cq == nil {
		cq = s.sendCQ
	}
	var c [1]qp.Completion
	if _, err := cq.Wait(ctx, c[:]); err != nil || c[0].Err != nil {
		return 0, errors.Join(err, c[0].Err)
	}
	if c[0].Flags&qp.WithImm == 0 {
		return 0, errors.New("the client's first datagram names no queue pair; " + sameOptions)
	}
	return packet.QPN(c[0].Imm), nil
}
