package stream

import (
	"io"
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// A slowStore is memory whose writes wait until it is opened.
type slowStore struct {
	io.ReaderAt
	opened chan struct{}
}

func (s slowStore) WriteAt(p []byte, _ int64) (int, error) {
	<-s.opened
	return len(p), nil
}

// A peer may send before the trunk has started. The step that takes its data needs the trunk's
// lock, so the handshake must not hold that while it waits for the step.
func TestHandshakeLetsAStepFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{})
		dev, server := n.NewHost().Open(transport.Config{}), n.NewHost().NewEnd(rocetest.EndConfig{})
		first := must(deviceOf(dev).newTrunk(Config{}))
		trunk, sender := first.trunk, server.Host.NewEnd(rocetest.EndConfig{})
		listener := must(server.Device.Listen(netip.AddrPortFrom(server.Host.Addr(), 0).String()))
		go func() {
			theirs := sender.QP.Endpoint()
			hello := framing.Hello{Version: framing.Version, Terms: first.terms(), QPN: theirs.QPN, PSN: theirs.PSN}
			must(must(listener.Request(t.Context())).AcceptQP(t.Context(), server.QP, transport.QPConnConfig{PrivateData: hello.Encode()}))
		}()

		slow, connected, ended := slowStore{opened: make(chan struct{})}, make(chan struct{}), make(chan struct{})
		region := must(trunk.bulk.PD.RegisterStore(slow, 1, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite}))
		go func() {
			defer close(ended)
			must(0, trunk.handshake(first, func(q *qp.QP, cfg transport.QPConnConfig) (*transport.QPConn, error) {
				defer func() { <-connected }()
				return dev.Connect(t.Context(), listener.Addr().String(), q, cfg)
			}))
			trunk.serve()
		}()
		synctest.Wait()
		must(0, sender.QP.Connect(trunk.bulk.QP.Endpoint(), qp.Attr{}))
		must(sender.QP.PostSend(qp.SendWR{Op: qp.Write, SGL: []mr.Span{mr.Bytes([]byte{0})}, Remote: region.Remote()}))
		synctest.Wait()

		close(connected)
		synctest.Wait()
		if trunk.mu.TryLock() {
			trunk.mu.Unlock()
		} else {
			t.Error("the handshake holds the lock while it waits for the bulk lane's step")
		}
		close(slow.opened)
		server.QP.Fail(nil)
		<-ended
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
