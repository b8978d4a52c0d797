package trunk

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

// A gate is memory whose writes wait until it is opened.
type gate struct {
	io.ReaderAt
	opened chan struct{}
}

func (g gate) WriteAt(p []byte, _ int64) (int, error) {
	<-g.opened
	return len(p), nil
}

// A client may send before the server's trunk has started. The step that takes its data needs the
// trunk's lock, so Start must not hold that while it waits for the step.
func TestStartLetsAStepFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{})
		host, client := n.NewHost(), n.NewHost().NewEnd(rocetest.EndConfig{})
		dev := host.Open(transport.Config{})
		trunk, first, err := Offer(dev, qp.Attr{}, nil, Options{})
		ch := must(trunk, err).quick.ch

		listener := must(client.Device.Listen(netip.AddrPortFrom(client.Host.Addr(), 0).String()))
		go func() {
			must(must(listener.Request(t.Context())).AcceptQP(t.Context(), client.QP, transport.QPConnConfig{}))
		}()
		conn := must(dev.Connect(t.Context(), listener.Addr().String(), ch.QP, transport.QPConnConfig{}))

		sender, bulk := client.Host.NewEnd(rocetest.EndConfig{}), trunk.bulk.ch.QP
		ours, theirs := bulk.Endpoint(), sender.QP.Endpoint()
		ours.Addr = conn.Info().Local.Device
		hello := framing.Hello{QPN: theirs.QPN, PSN: theirs.PSN}
		must(0, trunk.Meet(conn.Info(), hello, first, func(*Stream) {}))
		must(0, sender.QP.Connect(ours, qp.Attr{}))
		slow := gate{opened: make(chan struct{})}
		region := must(ch.PD.RegisterStore(slow, 1, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite}))
		must(sender.QP.PostSend(qp.SendWR{Op: qp.Write, SGL: []mr.Span{mr.Bytes([]byte{0})}, Remote: region.Remote()}))
		synctest.Wait()

		ended := make(chan struct{})
		go trunk.Start(conn, func() { close(ended) })
		synctest.Wait()
		if trunk.mu.TryLock() {
			trunk.mu.Unlock()
		} else {
			t.Error("Start holds the lock while it waits for the bulk lane's step")
		}
		close(slow.opened)
		must(0, conn.Close())
		<-ended
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
