package stream_test

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/goroce/roce/internal/congestion"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

func pass(t *testing.T, from, to net.Conn) {
	t.Helper()
	message := make([]byte, 300)
	_, err := from.Write(message)
	check(t, err)
	_, err = io.ReadFull(to, message)
	check(t, err)
}

// warmPair returns a stream whose lanes have measured the path, and owe each other nothing.
func warmPair(t *testing.T, w *world) (a, b net.Conn) {
	a, b = w.pipe(t, stream.Config{})
	for range 3 {
		pass(t, a, b)
		pass(t, b, a)
	}
	time.Sleep(10 * time.Millisecond)
	return a, b
}

func TestTheACKOfAShortMessageIsDelayed(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := warmPair(t, w)
		acks := w.Duplicate(rocetest.Match{From: w.serverHost, If: rocetest.ACK, Count: rocetest.All})
		pass(t, a, b)
		if time.Sleep(time.Millisecond); acks.Hits() != 0 {
			t.Error("the ACK did not wait for the reply")
		}
		if pass(t, b, a); acks.Hits() != 1 {
			t.Errorf("%d ACKs came with the reply", acks.Hits())
		}
		pass(t, a, b)
		if time.Sleep(3*time.Millisecond + congestion.TimerSlack); acks.Hits() != 2 {
			t.Error("without a reply, no ACK came")
		}
		time.Sleep(time.Second)
		if resent := w.client.Stats().Retransmitted + w.server.Stats().Retransmitted; resent > 0 {
			t.Errorf("%d packets were resent", resent)
		}

		start := time.Now()
		pass(t, a, b)
		if check(t, a.Close()); time.Since(start) > time.Millisecond {
			t.Errorf("Close waited for %v", time.Since(start))
		}
	})
}

func TestAShortMessageThatIsLostIsSoonResent(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		a, b := warmPair(t, w)
		lost, start := w.Drop(rocetest.Match{If: rocetest.Opcode(packet.RCWriteOnly)}), time.Now()
		if pass(t, a, b); lost.Hits() != 1 || time.Since(start) > 6*time.Millisecond {
			t.Errorf("after %d losses the message took %v", lost.Hits(), time.Since(start))
		}
	})
}
