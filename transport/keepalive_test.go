package transport_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

const defaultPeerTimeout = 15 * time.Second

// crowd adds n connections between the scene's devices, and returns their ends at a and at b.
func (s *connScene) crowd(n int) (atA, atB []*transport.Conn) {
	for range n {
		a, b := rocetest.ConnectDevices(s.t, s.devA, s.devB, transport.ConnConfig{})
		atA, atB = append(atA, a), append(atB, b)
	}
	return atA, atB
}

// sentDuring returns how many packets all hosts send while f runs.
func (s *connScene) sentDuring(f func()) int {
	before := s.Stats().Sent
	f()
	return int(s.Stats().Sent - before)
}

func (s *connScene) allAlive(lists ...[]*transport.Conn) {
	s.t.Helper()
	for _, conns := range lists {
		for _, c := range conns {
			s.is(c.Err(), nil)
		}
	}
}

func (s *connScene) allDieInTime(conns []*transport.Conn) {
	s.t.Helper()
	defer s.took(time.Now(), defaultPeerTimeout)
	for _, c := range conns {
		<-c.Done()
		s.is(c.Err(), transport.ErrUnreachable, qp.RetryExceeded)
	}
}

func TestIdleConnsShareTheirKeepalive(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		atA, atB := s.crowd(1000)
		// Each end asks a little more than once a second, in one or two packets, and is answered.
		if sent := s.sentDuring(func() { time.Sleep(time.Minute) }); sent < 4*60 || sent > 7*60 {
			t.Errorf("%d packets were sent in a minute", sent)
		}
		sent := s.sentDuring(func() {
			s.Partition(s.hostA, s.hostB)
			time.Sleep(defaultPeerTimeout/2 - time.Millisecond)
			s.Heal(s.hostA, s.hostB)
			time.Sleep(defaultPeerTimeout)
		})
		if s.allAlive(atA, atB); sent > len(atA) {
			t.Errorf("a pause cost %d packets", sent)
		}
		s.hostB.Crash()
		pings := s.Drop(rocetest.Match{If: rocetest.Opcode(packet.RCWriteOnly), Count: rocetest.All})
		if s.allDieInTime(atA); pings.Hits() > len(atA) {
			t.Errorf("%d pings were sent to a dead peer", pings.Hits())
		}
	})
}

func TestAConnThatALivePeerHasDroppedIsNoticed(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, conns := range []int{1, 10, 800} {
		runConn(t, transport.ConnConfig{}, func(s *connScene) {
			atA, atB := s.crowd(conns)
			s.Drop(rocetest.Match{If: rocetest.CM[*mad.DREQ], Count: rocetest.All})
			for i := range min(conns, 10) {
				time.Sleep(time.Duration(random.Int64N(int64(defaultPeerTimeout))))
				s.is(atB[i].Close(), nil)
				s.allDieInTime(atA[i : i+1])
				s.allAlive(atA[i+1:], atB[i+1:])
			}
			s.stillWorks()
		})
	}
}

func TestIdleConnsNoticeARestartedPeer(t *testing.T) {
	for _, standard := range []bool{false, true} {
		runConn(t, transport.ConnConfig{}, func(s *connScene) {
			atA, _ := s.crowd(100)
			s.hostB.Crash()
			s.hostB.Restart()
			s.hostB.Open(transport.Config{NoExtensions: standard})
			s.allDieInTime(atA)
		})
	}
}

func TestIdleConnsOutliveTheirRollCall(t *testing.T) {
	for name, spoil := range map[string]func(*connScene){
		"hellos are filtered": func(s *connScene) { s.Drop(rocetest.Match{If: hello.Is, Count: rocetest.All}) },
		"a third is lost":     func(s *connScene) { s.SetLink(s.hostA, s.hostB, rocetest.Link{Loss: 0.3}) },
		"the path is long":    func(s *connScene) { s.SetLink(s.hostA, s.hostB, rocetest.Link{Delay: 3 * time.Second}) },
	} {
		t.Run(name, func(t *testing.T) {
			runConn(t, transport.ConnConfig{}, func(s *connScene) {
				atA, atB := s.crowd(20)
				spoil(s)
				time.Sleep(5 * time.Minute)
				s.allAlive(atA, atB)
				s.hostB.Crash()
				if name == "the path is long" {
					time.Sleep(3 * time.Second) // its last packets are still on their way
				}
				s.allDieInTime(atA)
			})
		})
	}
}

func TestKeepalivesToAStandardPeerAreSpreadOut(t *testing.T) {
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		s.devB = s.NewHost().Open(transport.Config{NoExtensions: true})
		const conns = 200
		s.crowd(conns)
		pings, total := s.Duplicate(rocetest.Match{From: s.hostA, Count: rocetest.All, If: rocetest.Opcode(packet.RCWriteOnly)}), 0
		for range 600 {
			time.Sleep(100 * time.Millisecond)
			n := pings.Hits() - total
			if total += n; n > conns/8 {
				t.Errorf("%d of %d connections pinged within a tenth of a second", n, conns)
			}
		}
		if total < 11*conns {
			t.Errorf("%d connections sent only %d pings in a minute", conns, total)
		}
	})
}
