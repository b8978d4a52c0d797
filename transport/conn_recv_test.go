package transport_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // never fails
	return b
}

func TestAWaitingRecvIsFilledDirectly(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		message, buf := noise(1, 100_000), make([]byte, 100_000)
		end := s.Drop(rocetest.Match{If: rocetest.Opcode(packet.RCSendLast), Count: rocetest.All})
		sent := s.start(func() error { return s.a.Send(s.ctx, message) })
		_, err := s.b.Recv(s.within(time.Second), buf)
		if s.is(err, context.DeadlineExceeded); !bytes.Equal(buf[:90_000], message[:90_000]) {
			t.Error("the message did not go straight into the buffer")
		}

		clear(buf)
		end.Release()
		s.is(sent(), nil)
		s.receives(s.b, message)
		if synctest.Wait(); bytes.Count(buf, []byte{0}) != len(buf) {
			t.Error("the buffer was written after Recv had returned")
		}
	})
}

// Calls come and go in the middle of messages, with buffers that are too short or long enough.
func TestReceiversThatTimeOutLoseNothing(t *testing.T) {
	const messages, receivers, longest = 200, 3, 60_000
	runConn(t, transport.ConnConfig{RecvDepth: 4}, func(s *connScene) {
		s.SetLink(s.hostA, s.hostB, rocetest.Link{Bandwidth: 1e8, Loss: 0.02})
		message := func(i byte) []byte { return append([]byte{i}, noise(i, int(i)*7919%longest)...) }
		received := make(chan byte, messages)
		var receiving sync.WaitGroup
		for seed := range uint64(receivers) {
			receiving.Go(func() {
				for random := rand.New(rand.NewPCG(seed, 0)); len(received) < messages; {
					buf := make([]byte, random.IntN(longest*3/2))
					m, err := s.b.Recv(s.within(time.Duration(random.IntN(3000))*time.Microsecond), buf)
					switch {
					case errors.Is(err, context.DeadlineExceeded):
					case err != nil || !bytes.Equal(m.Data, message(m.Data[0])):
						t.Errorf("received %d wrong bytes, and %v", len(m.Data), err)
						return
					case len(m.Data) <= len(buf) && &m.Data[0] != &buf[0]:
						t.Error("a message that fits is not in the buffer")
					default:
						received <- m.Data[0]
					}
					clear(buf)
				}
			})
		}
		for i := range byte(messages) {
			s.is(s.a.Send(s.ctx, message(i)), nil)
		}
		receiving.Wait()
		seen := make(map[byte]bool)
		for range len(received) {
			seen[<-received] = true
		}
		if len(seen) != messages {
			t.Errorf("received %d different messages of %d", len(seen), messages)
		}
	})
}
