package qp

import (
	"testing"
	"time"

	"github.com/goroce/roce/mr"
)

func TestBothEndsKnowEachOtherThreeRoundTripsAfterBulkTrafficBegins(t *testing.T) {
	for _, op := range []Opcode{Write, Read} {
		w, a, b := calmPair(Attr{})
		w.weather.delay = 50 * time.Millisecond
		target := result(b.host.pd.Register(make([]byte, 64<<10), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}))
		result(a.q.PostSend(SendWR{Op: op, Remote: target.Remote(), SGL: []mr.Span{mr.Bytes(make([]byte, 64<<10))}}))
		checked := false
		w.after(6*w.weather.delay+time.Millisecond, func() {
			checked = true
			for _, d := range []*simDriver{a, b} {
				if peer := d.q.member.Load().Info(); !peer.SelectiveRepeat || peer.Room == 0 {
					t.Errorf("%v: %v knows its peer as %+v", op, d.host.addr, peer)
				}
			}
		})
		w.run(time.Minute)
		if !checked || a.q.member.Load().Info().Instance == b.q.member.Load().Info().Instance {
			t.Errorf("%v: the two devices have one instance", op)
		}
	}
}

// A selective ACK can arrive before the answer to the hello, and tells nothing of the peer's room.
func TestAQueuePairThatAlreadyRepeatsSelectivelyStillLearnsItsPeer(t *testing.T) {
	w, a, b := calmPair(Attr{})
	a.q.m.UseSelectiveRepeat()
	target := result(b.host.pd.Register(make([]byte, 1<<20), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite}))
	result(a.q.PostSend(SendWR{Op: Write, Remote: target.Remote(), SGL: []mr.Span{mr.Bytes(make([]byte, 1<<20))}}))
	w.run(time.Minute)
	if peer := a.q.member.Load().Info(); !peer.SelectiveRepeat || peer.Room == 0 {
		t.Errorf("it knows its peer as %+v", peer)
	}
}
