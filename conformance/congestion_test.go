package conformance

import (
	"testing"
	"testing/synctest"

	. "github.com/goroce/roce/conformance/internal/script" //nolint:revive // the vocabulary of timelines
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

var congested = TrafficClass(link.ECNCongestion)

// flight takes the packets that come without any answer, and returns their
// number and the last PSN.
func (s *stage) flight() (count, last int) {
	for {
		f, psn := s.Next(moment)
		if f == nil {
			return count, last
		}
		count, last = count+1, psn
	}
}

func (s *stage) cnp() {
	s.Inject(packet.CongestionNotification, 0, BECN)
	synctest.Wait()
}

func TestCongestion(t *testing.T) {
	play(t, "ECN is off by default", setup{attr: qp.Attr{TrafficClass: new(uint8(26 << 2))}}, func(s *stage) {
		s.post(qp.Send, 8)
		s.Expect(packet.RCSendOnly, 0, TrafficClass(26<<2))
	})

	play(t, "ECN makes packets markable", setup{attr: qp.Attr{TrafficClass: new(uint8(26 << 2)), ECN: new(true)}}, func(s *stage) {
		s.post(qp.Send, 8)
		s.Expect(packet.RCSendOnly, 0, TrafficClass(26<<2|link.ECNCapable))
	})

	play(t, "marked packets are used and draw one CNP at a time", setup{}, func(s *stage) {
		s.Inject(packet.RCWriteOnly, 0, TrafficClass(link.ECNCapable))
		s.Silence()
		s.Inject(packet.RCWriteOnly, 1, s.memory().Range(0, 8), Data(0, 8), congested)
		f := s.Expect(packet.CongestionNotification, 0, BECN)
		if complaint := Differ("the CNP's body", f.Raw[12:len(f.Raw)-4], make([]byte, 16)); complaint != "" {
			s.t.Error(complaint)
		}
		s.holds(8)
		s.Inject(packet.RCWriteOnly, 2, congested)
		s.Silence()
		s.Inject(packet.RCWriteOnly, 3, congested)
		s.Expect(packet.CongestionNotification, 0, BECN)
	})

	for own, want := range map[uint8]uint8{0: 26 << 2, 48 << 2: 48 << 2} {
		play(t, "a CNP has the queue pair's class, or else the marked packet's", setup{attr: qp.Attr{TrafficClass: &own, ECN: new(true)}}, func(s *stage) {
			s.Inject(packet.RCWriteOnly, 0, TrafficClass(26<<2|link.ECNCongestion))
			s.Expect(packet.CongestionNotification, 0, BECN, TrafficClass(want))
			s.post(qp.Send, 8)
			s.Expect(packet.RCSendOnly, 0, TrafficClass(own|link.ECNCapable))
		})
	}

	play(t, "a marked CNP draws none", setup{}, func(s *stage) {
		s.Inject(packet.CongestionNotification, 0, BECN, congested)
		s.Silence()
	})

	play(t, "the window grows with ACKs and shrinks for a CNP", setup{}, func(s *stage) {
		s.post(qp.Write, 4<<20)
		first, last := s.flight()
		s.ack(last)
		second, last := s.flight()
		s.cnp()
		s.ack(last)
		third, _ := s.flight()
		if second <= first || third >= second || third == 0 || s.qp.Stats().Retransmitted != 0 {
			s.t.Errorf("flights of %d, %d and %d packets; %+v", first, second, third, s.qp.Stats())
		}
	})

	play(t, "the CNPs of one window count once", setup{}, func(s *stage) {
		s.post(qp.Write, 1<<20)
		s.flight()
		before := s.qp.Stats().Window
		s.cnp()
		once := s.qp.Stats().Window
		s.cnp()
		if twice := s.qp.Stats().Window; once >= before || twice != once {
			s.t.Errorf("the window went from %d to %d to %d", before, once, twice)
		}
	})

	play(t, "the window stays for one loss and shrinks for many", setup{}, func(s *stage) {
		s.measure(0)
		s.post(qp.Write, 1<<20)
		first, _ := s.flight()
		lose := func(psn int) (flight int) {
			s.ack(psn, SequenceError)
			flight, _ = s.flight()
			return flight
		}
		afterOne, afterMany := lose(2), 0
		for psn := 3; psn < 10; psn++ {
			afterMany = lose(psn)
		}
		if afterOne < first || afterMany >= first || afterMany == 0 {
			s.t.Errorf("flights of %d, %d and %d packets", first, afterOne, afterMany)
		}
	})

	play(t, "a large READ is asked for in pieces", setup{size: 8 << 20}, func(s *stage) {
		s.post(qp.Read, 8<<20)
		asked := 0
		for f, psn := s.Next(moment); f != nil; f, psn = s.Next(moment) {
			if psn != asked/mtu || f.RETH.Addr != far.Addr+uint64(asked) {
				s.t.Fatalf("piece #%d does not follow on %d bytes: %v", psn, asked, &f.Packet)
			}
			asked += int(f.RETH.Length)
		}
		if window := s.qp.Stats().Window; asked == 0 || asked > window {
			s.t.Errorf("%d bytes are asked for in a window of %d", asked, window)
		}
	})
}
