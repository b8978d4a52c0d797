// Package ring is version 1 of the framing, for peers that speak no other. A stream has a
// queue pair of its own, and each end a ring that the other fills by WRITE with immediate.
package ring

import (
	"context"
	"crypto/tls"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/channel"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
)

const (
	// endFlag, in an immediate, says that no data follows. The rest is credit.
	endFlag uint32 = 1 << 31

	// solicitEvery is the longest run of frames that ends in a solicited one.
	solicitEvery = 32

	// RecvDepth leaves room for three more runs of frames while one is being reaped.
	RecvDepth = 4 * solicitEvery
)

// A Stream is one end of a stream. Package stream documents the methods that it calls
// through its interface. It is safe for concurrent use.
type Stream struct {
	ch      *channel.Channel
	region  *mr.Region
	qpConn  *transport.QPConn
	addrs   pipe.Addrs
	in      receiver
	out     sender
	stopped chan struct{} // closed when serve has returned
}

// Offer makes a ring for ch, which is not connected yet and has [RecvDepth] receives. If the
// window was configured, the device's default limit on unread data does not apply. Either
// Start or Withdraw must follow.
func Offer(ch *channel.Channel, window int, configured bool) (_ *Stream, err error) {
	s := &Stream{ch: ch, stopped: make(chan struct{})}
	s.in.Init()
	s.in.window, s.in.Account.Configured = window, configured
	if s.region, err = ch.PD.RegisterStore(&s.in, window, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite}); err != nil {
		return nil, err
	}
	s.postReceives(RecvDepth)
	return s, nil
}

// Ring returns the descriptor for the hello.
func (s *Stream) Ring() mr.Remote { return s.region.Remote() }

// Withdraw frees the ring, and leaves the channel to the caller.
func (s *Stream) Withdraw() {
	_ = s.region.Deregister() // no window is bound to it
	s.in.Discard()
}

// Start takes over the channel, which is now connected to a peer with some ring, unless it fails.
func (s *Stream) Start(qpConn *transport.QPConn, ring mr.Remote, dialled bool) (err error) {
	if s.addrs, err = pipe.TakeAddrs(s.in.Account.Engine(), qpConn.Info().Local, qpConn.Info().Remote, dialled); err != nil {
		_ = qpConn.Close()
		return err
	}
	info := s.ch.QP.Query()
	s.qpConn, s.out = qpConn, sender{
		ch: s.ch, ring: ring, window: s.in.window, flushed: make(chan struct{}),
		frame: framing.FullFrame(info.Attr.MTU), maxSGE: info.Config.MaxSGE, needsCredit: &s.in.Account.Urgent,
	}
	s.out.Init()
	s.out.reaper = time.AfterFunc(time.Hour, s.out.onIdle)
	s.out.reaper.Stop()
	s.ch.KeepAlive(s.in.Account.Engine())
	go s.serve()
	return nil
}

// serve handles credit, ends, and the completions that nobody else will. Data
// does not pass through it.
func (s *Stream) serve() {
	defer close(s.stopped)
	s.takeFrames()
	for {
		select {
		case <-s.ch.RecvCQ.Notify():
			s.takeFrames()
		case <-s.ch.SendCQ.Notify():
			s.out.poll()
		case <-s.qpConn.Done():
			s.takeFrames()
			s.out.stop(s.in.Fail(s.qpConn.Err()))
			return
		}
	}
}

// takeFrames handles the frames that have arrived, and posts their receives again.
func (s *Stream) takeFrames() {
	s.ch.RecvCQ.ArmSolicited()
	var frames [solicitEvery]qp.Completion
	for n := len(frames); n == len(frames); {
		n, _ = s.ch.RecvCQ.Poll(frames[:]) // a queue ends only after its connection
		for i := range frames[:n] {
			if frames[i].Err != nil {
				return
			}
			if err := s.takeFrame(&frames[i]); err != nil {
				s.ch.QP.Fail(s.in.Fail(err))
				return
			}
		}
		s.postReceives(n)
	}
}

func (s *Stream) takeFrame(frame *qp.Completion) error {
	if credit := frame.Imm &^ endFlag; credit > 0 {
		if err := s.out.credit(credit); err != nil {
			return err
		}
	}
	return s.in.complete(frame)
}

func (s *Stream) postReceives(n int) {
	var empty [RecvDepth]qp.RecvWR
	// There is always room, and a queue pair that is gone needs no receives.
	_, _ = s.ch.QP.PostRecv(empty[:n]...)
}

func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.in.Read(p)
	if n > 0 {
		s.out.consumed(n)
	}
	return n, err
}

func (s *Stream) Write(p []byte) (int, error) { return s.out.write(p) }

// Gates returns those of Read and Write.
func (s *Stream) Gates() (read, write *pipe.Gate) { return &s.in.Gate, &s.out.Gate }

// CloseWrite sends the end after what has been written.
func (s *Stream) CloseWrite() error { return s.out.end() }

// Flush sends the end, and returns a channel that is closed once that is acknowledged, or
// never will be.
func (s *Stream) Flush() <-chan struct{} {
	s.in.Discard()
	_ = s.out.end() // what matters is whether data is left
	return s.out.flushed
}

// Undelivered returns how many written bytes the peer is not known to have, and why the
// stream has ended, if it has.
func (s *Stream) Undelivered() (uint64, error) { return s.out.undelivered(), s.qpConn.Err() }

// Progress returns the queue pair's.
func (s *Stream) Progress() engine.Progress { return s.ch.Progress(s.in.Account.Engine()) }

// Release disconnects, and frees everything.
func (s *Stream) Release() {
	_ = s.qpConn.Close()
	<-s.stopped
	s.ch.Destroy()
	s.Withdraw()
	s.addrs.Release()
}

// Confirm waits until the peer has heard of Release.
func (s *Stream) Confirm(ctx context.Context) {
	_ = s.qpConn.Disconnect(ctx) // a missing confirmation loses nothing
}

// Addrs returns this end's address and the peer's.
func (s *Stream) Addrs() (local, remote transport.Addr) { return s.addrs.Local, s.addrs.Remote }

// TLS returns the handshake of the connection, or nil.
func (s *Stream) TLS() *tls.ConnectionState { return s.qpConn.Info().TLS }

// Stats returns the queue pair's.
func (s *Stream) Stats() qp.Stats { return s.ch.QP.Stats() }
