package rocetest_test

// docs/testing.md quotes these tests.

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func TestWrite(t *testing.T) {
	a, b := rocetest.Pair(t)

	err := a.QP.Do(t.Context(), qp.SendWR{
		Op:     qp.Write,
		SGL:    []mr.Span{mr.Bytes([]byte("hello"))},
		Remote: b.Region.Remote(),
	})
	if err != nil {
		t.Fatal(err)
	}
	b.Region.Do(func(buf []byte) {
		if string(buf[:5]) != "hello" {
			t.Errorf("got %q", buf[:5])
		}
	})
}

// write returns a request that copies the start of a's buffer to b's.
func write(a, b *rocetest.End, length int) qp.SendWR {
	return qp.SendWR{Op: qp.Write, SGL: []mr.Span{a.Region.Span(0, length)}, Remote: b.Region.Remote()}
}

// copyAll writes random bytes from a to b, and checks that they arrive.
func copyAll(t *testing.T, a, b *rocetest.End) {
	t.Helper()
	_, _ = rand.NewChaCha8([32]byte{a.Buf[0] + 1}).Read(a.Buf)
	if err := a.QP.Do(t.Context(), write(a, b, len(a.Buf))); err != nil {
		t.Error(err)
	}
	b.Region.Do(func(buf []byte) {
		if !bytes.Equal(buf, a.Buf) {
			t.Error("the bytes differ")
		}
	})
}

func TestBadLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := rocetest.NewNetwork(t, rocetest.Config{
			Link: rocetest.Link{Loss: 0.02, Duplicate: 0.02, Reorder: 0.02, Delay: 20 * time.Millisecond},
		})
		a, b := network.Pair(rocetest.EndConfig{Size: 1 << 20})
		copyAll(t, a, b)
	})
}

func TestPartition(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := rocetest.Pair(t)
		a.Network.Partition(a.Host, b.Host)

		err := a.QP.Do(t.Context(), write(a, b, 8)) // 8.6 s of retries, in no time
		if !errors.Is(err, qp.RetryExceeded) {
			t.Errorf("got %v", err)
		}
	})
}

func TestSecondACKIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := rocetest.Pair(t)
		rule := a.Network.Drop(rocetest.Match{From: b.Host, If: rocetest.ACK, Nth: 2})

		for range 3 {
			if err := a.QP.Do(t.Context(), write(a, b, 8)); err != nil {
				t.Fatal(err)
			}
		}
		if rule.Hits() != 1 || a.QP.Stats().Retransmitted != 1 {
			t.Errorf("%d dropped, %d sent again", rule.Hits(), a.QP.Stats().Retransmitted)
		}
	})
}

func TestWriteFailsAfterItLands(t *testing.T) {
	a, b := rocetest.Pair(t)
	a.Host.FailNext(rocetest.Fault{
		Status: qp.RetryExceeded,
		After:  true,
		If:     func(r rocetest.WorkRequest) bool { return r.Op == qp.Write },
	})

	err := a.QP.Do(t.Context(), write(a, b, 8))
	if failure, ok := errors.AsType[*qp.Error](err); !ok || failure.Status != qp.RetryExceeded || !failure.Sent {
		t.Errorf("got %v", err)
	}
}

func TestRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := rocetest.NewNetwork(t, rocetest.Config{})
		client, server := network.NewHost("fd00::1"), network.NewHost("fd00::2")
		a, b := client.NewEnd(rocetest.EndConfig{}), server.NewEnd(rocetest.EndConfig{})
		rocetest.Connect(a, b)

		server.Crash()
		server.Restart()
		if err := a.QP.Do(t.Context(), write(a, b, 8)); !errors.Is(err, qp.RetryExceeded) {
			t.Errorf("the old connection: %v", err)
		}

		a, b = client.NewEnd(rocetest.EndConfig{}), server.NewEnd(rocetest.EndConfig{})
		rocetest.Connect(a, b)
		copyAll(t, a, b)
	})
}

func TestLostReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := rocetest.NewNetwork(t, rocetest.Config{})
		a, b := network.NewHost().NewEnd(rocetest.EndConfig{}), network.NewHost().NewEnd(rocetest.EndConfig{})
		rule := network.Drop(rocetest.Match{If: rocetest.CM[*mad.REP]})

		listener, err := b.Device.Listen(":7471")
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			if request, err := listener.Request(t.Context()); err == nil {
				_, _ = request.AcceptQP(t.Context(), b.QP, transport.QPConnConfig{})
			}
		}()
		if _, err := a.Device.Connect(t.Context(), "10.0.0.2:7471", a.QP, transport.QPConnConfig{}); err != nil || rule.Hits() != 1 {
			t.Fatalf("after %d lost replies: %v", rule.Hits(), err)
		}
		copyAll(t, a, b)
	})
}
