package engine

import (
	"testing"
	"time"

	"github.com/goroce/roce/internal/link"
)

func (s *recordingSocket) AfterPoll(_ time.Duration, w link.Waker) bool {
	if s.polling {
		s.alarms = append(s.alarms, w)
	}
	return s.polling
}

func TestWakeAfterPoll(t *testing.T) {
	h, wire := newHost(t, Limits{})
	p := openPort(t, h, 0)
	hold := func() bool { return p.WakeAfterPoll(testPath.Src.Addr(), time.Microsecond) }
	ring := func(when string, want bool) {
		t.Helper()
		if len(wire.alarms) != 1 {
			t.Fatalf("%s: the socket has %d alarms, want 1", when, len(wire.alarms))
		}
		wire.alarms[0].Wake()
		if wire.alarms = nil; p.Woken() != want {
			t.Errorf("%s: woken should be %v", when, want)
		}
	}
	if hold() {
		t.Error("promised a wake-up from a socket that is not polling")
	}
	wire.polling = true
	hold()
	ring("held", true)

	hold()
	p.CancelWake()
	ring("cancelled", false)

	hold()
	p.CancelWake()
	hold()
	ring("held again", true)
}

type steppedOwner struct {
	Owner
	free bool
}

func (o *steppedOwner) Step() (link.Outcome, bool) { return link.Outcome{More: o.free}, o.free }

func TestStepThatIsNotTakenIsLeftToTheGoroutine(t *testing.T) {
	h, _ := newHost(t, Limits{})
	for free, want := range map[bool]link.Outcome{true: {More: true}, false: {Woke: true}} {
		p, err := h.OpenPort(0, &steppedOwner{free: free})
		if err != nil {
			t.Fatal(err)
		}
		if got, woken := p.Run(), p.Woken(); got != want || woken == free {
			t.Errorf("owner free %v: outcome %+v, woken %v", free, got, woken)
		}
	}
}
