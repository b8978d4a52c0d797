package transfer

import (
	"strconv"
	"testing"

	"github.com/goroce/roce/internal/dev/scaling"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer/internal/control"
)

func TestWithdrawingIsLinear(t *testing.T) {
	scaling.Check(t, 4000, func(n int) func(int) {
		host := rocetest.NewNetwork(t, rocetest.Config{}).NewHost()
		dev := host.Open(transport.Config{Addr: host.Addr().String()})
		server, err := Listen(dev, ":7471", ServerConfig{})
		if err != nil {
			t.Fatal(err)
		}
		client := NewClient(dev, ClientConfig{})
		t.Cleanup(func() { _, _ = client.Close(), server.Close() })
		for i := range n {
			if err = server.Publish(strconv.Itoa(i), nil, ReadOnly); err == nil {
				_, err = client.Open(t.Context(), server.Addr().String(), strconv.Itoa(i))
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		return func(i int) { server.Withdraw(strconv.Itoa(i)) }
	})
}

func TestCancellingWaitingNoticesIsLinear(t *testing.T) {
	scaling.Check(t, 50_000, func(n int) func(int) {
		var q requests
		notices := make([]*request, n)
		for i := range notices {
			notices[i] = &request{message: &control.Message{Kind: control.Notify}}
			q.enqueue(notices[i])
		}
		return func(i int) { q.abandon(notices[i]) }
	})
}
