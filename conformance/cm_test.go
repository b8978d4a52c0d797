package conformance

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive // the vocabulary of timelines
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

const (
	peerID   mad.CommID = 0xC0FFEE
	peerGUID mad.GUID   = 0x0200_0000_0000_0001

	// resend is longer than any wait between two copies of a message.
	resend = 10 * time.Second
)

// A cmStage is a stage whose queue pair the connection manager is to connect.
type cmStage struct {
	*stage
	listener *transport.Listener
	header   mad.Header // of the peer's next message
	outcome  chan error // of Connect or Accept
	qpConn   *transport.QPConn
}

func playCM(t *testing.T, name string, scenario func(*cmStage)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := &cmStage{stage: newStage(t, setup{}), header: mad.Header{Transaction: 7, Local: peerID}, outcome: make(chan error, 1)}
			s.listener, s.Subject.PSN = must(s.dev.Listen(":7471")), 0x123456
			scenario(s)
		})
	})
}

// offer describes the peer's queue pair. Its PSN is the first that it expects.
func (s *cmStage) offer() mad.Offer {
	return mad.Offer{GUID: peerGUID, QPN: s.Self.QPN, PSN: s.Subject.PSN, ResponderDepth: 1, InitiatorDepth: 1, RNRRetries: 7}
}

// req returns a request as Linux would make it.
func (s *cmStage) req(data []byte) *mad.REQ {
	req := &mad.REQ{
		Header: mad.Header{Transaction: 7, Local: peerID}, Offer: s.offer(),
		Service: mad.SpaceTCP + 7471, PKey: packet.DefaultPKey, MTU: mtu,
		Retries: 7, AckTimeout: 17, LocalTimeout: 20, RemoteTimeout: 20, MaxRetries: 15, HopLimit: 64,
		LocalLID: 0xFFFF, RemoteLID: 0xFFFF, LocalGID: ipv4.peer, RemoteGID: ipv4.engine,
	}
	copy(req.Private[:], append(mad.IPHeader{Src: netip.AddrPortFrom(ipv4.peer, 40000), Dst: ipv4.engine}.Append(nil), data...))
	return req
}

// request returns what the listener has, or nil.
func (s *cmStage) request() *transport.Request {
	ctx, cancel := context.WithTimeout(s.t.Context(), moment)
	defer cancel()
	r, _ := s.listener.Request(ctx)
	return r
}

// background runs a call that blocks until the peer has played its part.
func (s *cmStage) background(call func(context.Context) (*transport.QPConn, error)) {
	go func() {
		qpConn, err := call(s.t.Context())
		s.qpConn = qpConn
		s.outcome <- err
	}()
}

// accept has the application accept r, and expects the REP.
func (s *cmStage) accept(r *transport.Request, data []byte) *mad.REP {
	s.t.Helper()
	s.background(func(ctx context.Context) (*transport.QPConn, error) {
		return r.AcceptQP(ctx, s.qp, transport.QPConnConfig{PrivateData: data})
	})
	rep := ExpectCM[*mad.REP](s.Peer)
	s.answers(rep)
	s.header.Remote, s.Self.PSN = rep.Local, rep.PSN
	return rep
}

// dial has the application connect, and expects the REQ.
func (s *cmStage) dial(data []byte) *mad.REQ {
	s.t.Helper()
	s.background(func(ctx context.Context) (*transport.QPConn, error) {
		return s.dev.Connect(ctx, "10.0.0.2:7471", s.qp, transport.QPConnConfig{PrivateData: data})
	})
	req := ExpectCM[*mad.REQ](s.Peer)
	s.header.Transaction, s.header.Remote, s.Self.PSN = req.Transaction, req.Local, req.PSN
	return req
}

// establish plays a whole handshake that the peer begins.
func (s *cmStage) establish() {
	s.t.Helper()
	s.InjectCM(s.req(nil))
	s.accept(s.request(), nil)
	s.InjectCM(&mad.RTU{Header: s.header})
	s.check(<-s.outcome)
}

func (s *cmStage) answers(m mad.Message) {
	s.t.Helper()
	if h := m.Head(); h.Remote != peerID || h.Transaction != s.header.Transaction {
		s.t.Fatalf("%v does not answer ID %v in transaction %#x", m, peerID, s.header.Transaction)
	}
}

// carries requires private data of a size, with length bytes of the pattern and then zeros.
func (s *cmStage) carries(private []byte, length, size int) {
	s.t.Helper()
	if complaint := Differ("private data", private, append(Pattern(0, length), make([]byte, size-length)...)); complaint != "" {
		s.t.Fatal(complaint)
	}
}

// works requires a message to pass each way, with the PSNs of the handshake.
func (s *cmStage) works() {
	s.t.Helper()
	s.Inject(packet.RCWriteOnly, 0, AckReq)
	s.Expect(packet.RCAcknowledge, 0, ACK)
	s.sendEach(0, 1)
	s.ack(0)
	s.completes(qp.Success)
}

func TestPrivateData(t *testing.T) {
	playCM(t, "a listener gets 56 bytes and gives 196", func(s *cmStage) {
		s.InjectCM(s.req(Pattern(0, 56)))
		r := s.request()
		s.carries(r.Info().PrivateData, 56, 56)
		s.carries(s.accept(r, Pattern(0, 196)).Private[:], 196, 196)
		s.InjectCM(&mad.RTU{Header: s.header})
		s.check(<-s.outcome)
		s.works()
	})

	playCM(t, "a caller gives 56 bytes and gets a padded 196", func(s *cmStage) {
		s.carries(s.dial(Pattern(0, 56)).Private[mad.IPHeaderLen:], 56, 56)
		rep := &mad.REP{Header: s.header, Offer: s.offer()}
		copy(rep.Private[:], Pattern(0, 5))
		s.InjectCM(rep)
		s.answers(ExpectCM[*mad.RTU](s.Peer))
		s.check(<-s.outcome)
		s.carries(s.qpConn.Info().PrivateData, 5, 196)
		s.works()
	})

	playCM(t, "a byte too many is refused before anything is sent", func(s *cmStage) {
		s.InjectCM(s.req(nil))
		r := s.request()
		_, connect := s.dev.Connect(s.t.Context(), "10.0.0.2:7471", s.qp, transport.QPConnConfig{PrivateData: Pattern(0, 57)})
		_, accept := r.AcceptQP(s.t.Context(), s.qp, transport.QPConnConfig{PrivateData: Pattern(0, 197)})
		if reject := r.Reject(Pattern(0, 149)); connect == nil || accept == nil || reject == nil {
			s.t.Errorf("Connect: %v; Accept: %v; Reject: %v", connect, accept, reject)
		}
		s.Silence()
	})

	playCM(t, "a rejection gives its data each time it is asked for", func(s *cmStage) {
		s.InjectCM(s.req(nil))
		s.check(s.request().Reject(Pattern(0, 148)))
		for range 2 {
			rej := ExpectCM[*mad.REJ](s.Peer)
			s.answers(rej)
			s.carries(rej.Private[:], 148, 148)
			s.InjectCM(s.req(nil))
		}
	})

	playCM(t, "a caller gets a rejection's data", func(s *cmStage) {
		s.dial(nil)
		rej := &mad.REJ{Header: s.header, Reason: mad.ReasonConsumer}
		copy(rej.Private[:], Pattern(0, 9))
		s.InjectCM(rej)
		err := <-s.outcome
		rejection, ok := errors.AsType[*transport.RejectError](err)
		if !ok {
			s.t.Fatalf("Connect: %v", err)
		}
		s.carries(rejection.PrivateData, 9, 148)
		s.SilenceFor(time.Hour)
	})
}

func TestDisconnect(t *testing.T) {
	playCM(t, "a DREQ flushes and each copy gets a DREP", func(s *cmStage) {
		s.establish()
		s.PostRecv(0, 8)
		s.sendEach(0, 1)
		for range 2 {
			s.InjectCM(&mad.DREQ{Header: s.header, RemoteQPN: s.Subject.QPN})
			s.answers(ExpectCM[*mad.DREP](s.Peer))
		}
		s.fails(qp.Flushed, qp.Flushed)
		if err := s.qpConn.Err(); !errors.Is(err, transport.ErrClosedByPeer) {
			s.t.Errorf("the connection ended with %v", err)
		}
	})

	playCM(t, "closing flushes and sends DREQs until a DREP", func(s *cmStage) {
		s.establish()
		s.PostRecv(0, 8)
		s.check(s.qpConn.Close())
		s.completes(qp.Flushed)
		ExpectCM[*mad.DREQ](s.Peer)
		dreq := AwaitCM[*mad.DREQ](s.Peer, resend)
		if dreq.RemoteQPN != s.Self.QPN || dreq.Remote != peerID {
			s.t.Errorf("%v is for another connection", dreq)
		}
		s.header.Transaction = dreq.Transaction
		s.InjectCM(&mad.DREP{Header: s.header})
		s.fails()
	})

	playCM(t, "a DREQ for another QP or from a stranger is ignored", func(s *cmStage) {
		s.establish()
		s.InjectCM(&mad.DREQ{Header: s.header, RemoteQPN: s.Subject.QPN + 1})
		s.InjectCM(&mad.DREQ{Header: s.header, RemoteQPN: s.Subject.QPN}, from(ipv4.stranger, packet.Port))
		s.Silence()
		s.works()
	})
}

func TestLostAndRepeatedMessages(t *testing.T) {
	playCM(t, "a REQ is sent again unchanged", func(s *cmStage) {
		first := s.dial(nil)
		if again := AwaitCM[*mad.REQ](s.Peer, resend); *again != *first {
			s.t.Errorf("%v became %v", first, again)
		}
		s.InjectCM(&mad.REP{Header: s.header, Offer: s.offer()})
		ExpectCM[*mad.RTU](s.Peer)
		s.check(<-s.outcome)
		s.SilenceFor(time.Hour)
	})

	playCM(t, "a repeated REP gets another RTU", func(s *cmStage) {
		s.dial(nil)
		for range 2 {
			s.InjectCM(&mad.REP{Header: s.header, Offer: s.offer()})
			s.answers(ExpectCM[*mad.RTU](s.Peer))
		}
		s.check(<-s.outcome)
		s.works()
	})

	playCM(t, "a repeated REQ never makes a second connection", func(s *cmStage) {
		s.InjectCM(s.req(nil))
		r := s.request()
		s.InjectCM(s.req(nil))
		s.answers(ExpectCM[*mad.MRA](s.Peer))

		rep := s.accept(r, nil)
		s.InjectCM(s.req(nil))
		if again := ExpectCM[*mad.REP](s.Peer); *again != *rep {
			s.t.Errorf("%v became %v", rep, again)
		}

		s.InjectCM(&mad.RTU{Header: s.header})
		s.check(<-s.outcome)
		s.InjectCM(s.req(nil))
		s.Silence()
		s.works()

		s.InjectCM(&mad.DREQ{Header: s.header, RemoteQPN: s.Subject.QPN})
		ExpectCM[*mad.DREP](s.Peer)
		s.InjectCM(s.req(nil))
		if r := s.request(); r != nil {
			s.t.Errorf("the listener has a second request: %+v", r.Info())
		}
	})

	playCM(t, "a REP is sent again until the RTU comes", func(s *cmStage) {
		s.InjectCM(s.req(nil))
		s.accept(s.request(), nil)
		AwaitCM[*mad.REP](s.Peer, resend)
		s.InjectCM(&mad.RTU{Header: s.header})
		s.check(<-s.outcome)
		s.SilenceFor(time.Hour)
	})

	playCM(t, "data stands in for a lost RTU", func(s *cmStage) {
		s.InjectCM(s.req(nil))
		s.accept(s.request(), nil)
		s.works()
		s.check(<-s.outcome)
	})
}
