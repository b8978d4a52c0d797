package links

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

// Each of these has held a controller down for good, through something that it never forgot.
func TestChanges(t *testing.T) {
	tb := newTable(t, "Goodput over the link's rate, from 15 s after a change: WRITE, READ, stream")
	lossy, jittery := rocetest.Link{Loss: 0.01}, rocetest.Link{Loss: 0.03, Jitter: 5 * ms}
	for _, c := range []struct {
		name          string
		before, after route
		faults        rocetest.Link
		period        time.Duration
		quick         bool
	}{
		{"1% loss", route{100 * mbit, 20 * ms}, route{100 * mbit, 24 * ms}, lossy, 5 * time.Second, true},
		{"3% loss and 5 ms of jitter", route{50 * mbit, 40 * ms}, route{50 * mbit, 40 * ms}, jittery, time.Minute, false},
		{"Clean", route{500 * mbit, 2 * ms}, route{500 * mbit, 100 * ms}, rocetest.Link{}, 5 * time.Second, false},
		{"Clean", route{100 * mbit, 100 * ms}, route{mbit, 100 * ms}, rocetest.Link{}, time.Minute, true},
		{"2 MiB queue", route{100 * mbit, 100 * ms}, route{mbit, 100 * ms}, rocetest.Link{Queue: 2 * mib}, time.Minute, true},
		{"1% loss", route{50 * mbit, 3 * ms}, route{50 * mbit, 120 * ms}, lossy, 3 * time.Second, true},
	} {
		for _, l := range []load{writes, reads, streams} {
			row := fmt.Sprintf("%s: from %v to %v", c.name, c.before, c.after)
			tb.add(trial{row: row, column: "Share", name: l.String(), quick: c.quick && l.stream, least: 0.7, run: func(t *testing.T, seed uint64) float64 {
				n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: c.before.with(c.faults)})
				l.posted = 8 * max(c.before.pipe(), c.after.pipe(), mib)
				x := newTransfer(t, newNode(n, transport.Config{}), newNode(n, transport.Config{}), l)
				defer start(t, x)()
				time.Sleep(2 * time.Second)
				n.SetLink(nil, nil, c.after.with(c.faults))
				time.Sleep(15 * time.Second)
				return observe(c.period, []*transfer{x})[0].goodput / float64(c.after.rate)
			}})
		}
	}
}

// What was in flight on the fast link takes longer to cross the slow one than all the retries do, and
// the copies wait behind it.
func TestAQueueMayOutlastTheRetries(t *testing.T) {
	s := scenario{senders: 3, load: writes}
	s.before = path{route{13 * gbit, ms}, rocetest.Link{MTU: 9000, Queue: 512 * kib, Loss: 0.007}}
	s.after = path{route{mbit, 140 * ms}, rocetest.Link{MTU: 9000, Queue: 32 * kib}}
	s.load.size = 128 * kib
	if race.Enabled {
		t.Skip(tooMuchForRace)
	}
	synctest.Test(t, func(t *testing.T) {
		s.run(t, 1, s.before, func(change func(path), goodput func(time.Duration) float64) {
			change(s.after)
			time.Sleep(30 * time.Second)
			if share := goodput(30*time.Second) / float64(s.after.rate); share < 0.7 {
				t.Errorf("%.2f of the rate", share)
			}
		})
	})
}

// A slowStore takes some time for each call, however much that moves.
type slowStore struct {
	meter
	delay time.Duration
}

func (s *slowStore) WriteAt(p []byte, _ int64) (int, error) {
	time.Sleep(s.delay)
	return s.Write(p)
}

// The path's first round trips are short, and those of the store far longer. Only a larger window makes
// its calls larger.
func TestTheWindowOpensForASlowStore(t *testing.T) {
	tb := newTable(t, "KiB in each call of a store that takes its time, of at most 60")
	for _, delay := range []time.Duration{ms, 5 * ms, 20 * ms} {
		tb.add(trial{row: delay.String(), column: "WRITE", quick: true, least: 20, run: func(t *testing.T, seed uint64) float64 {
			n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: rocetest.Link{Delay: 50 * us}})
			a, b := n.Pair(rocetest.EndConfig{Size: 16 * mib})
			store := &slowStore{delay: delay}
			slow := must(b.PD.RegisterStore(store, len(a.Buf), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite, Batch: true}))
			write := func(to *mr.Region, size int) time.Duration {
				began := time.Now()
				if err := a.QP.Do(t.Context(), qp.SendWR{Op: qp.Write, SGL: []mr.Span{a.Region.Span(0, size)}, Remote: to.Remote()}); err != nil {
					t.Fatal(err)
				}
				return time.Since(began)
			}
			write(b.Region, 4*kib)
			write(slow, len(a.Buf))
			return float64(len(a.Buf)/kib) / float64(write(slow, len(a.Buf))/delay)
		}})
	}
}

// A standard peer's pieces are shortened for a queue that drops their ends, and now and then for chance.
func TestShortenedPiecesGrowAgain(t *testing.T) {
	tb := newTable(t, "Goodput of a standard peer's READs with a depth of 4, from 15 s after a fault has passed")
	r := route{200 * mbit, 40 * ms}
	for name, faults := range map[string]rocetest.Link{"64 KiB queue": {Queue: 64 * kib}, "1% loss": {Loss: 0.01}} {
		tb.add(trial{row: name, column: "Share", quick: true, least: 0.7, run: func(t *testing.T, seed uint64) float64 {
			n := rocetest.NewNetwork(t, rocetest.Config{Seed: seed, Link: r.with(faults)})
			l, cfg := reads, transport.Config{NoExtensions: true}
			l.posted, l.attr.InitiatorDepth = 4*mib, new(4)
			x := newTransfer(t, newNode(n, cfg), newNode(n, cfg), l)
			defer start(t, x)()
			time.Sleep(10 * time.Second)
			n.SetLink(nil, nil, r.with(rocetest.Link{}))
			time.Sleep(15 * time.Second)
			return observe(3*time.Second, []*transfer{x})[0].goodput / float64(r.rate)
		}})
	}
}
