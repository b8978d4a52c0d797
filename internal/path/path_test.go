package path

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/sched"
)

// A recorder is an Exit that notes the size of each datagram in each send.
type recorder struct {
	sends  [][]int
	shown  int // batches, to the tap
	refuse func(*link.Batch) error
}

func (r *recorder) Leaving(*link.Batch)             { r.shown++ }
func (r *recorder) Left(*link.Batch, error)         {}
func (r *recorder) SourcePorts(netip.Addr) []uint16 { return nil }

func (r *recorder) Send(b *link.Batch) error {
	if r.refuse != nil {
		if err := r.refuse(b); err != nil {
			return err
		}
	}
	var sizes []int
	for _, datagram := range b.All() {
		sizes = append(sizes, len(datagram))
	}
	if b.Counted {
		r.sends = append(r.sends, sizes)
	} else {
		r.sends = append(r.sends, slices.Collect(slices.Chunk(sizes, 1))...)
	}
	return nil
}

func (r *recorder) want(t *testing.T, what string, sends ...[]int) {
	t.Helper()
	if !slices.EqualFunc(r.sends, sends, slices.Equal) {
		t.Errorf("%s: sent %v, want %v", what, r.sends, sends)
	}
	r.sends = nil
}

const testCeiling = 1 << 20

// newDevice returns one that keeps its paths for ever.
func newDevice() (d *Device, exit *recorder) {
	exit, paths := new(recorder), make(map[Key]*Path)
	d = &Device{Clock: sched.NewClock(), Exit: exit, GSO: true, MaxInFlight: testCeiling, Open: func(key Key) *Path {
		paths[key] = cmp.Or(paths[key], d.NewPath(key, func() {}))
		return paths[key]
	}}
	return d, exit
}

// towards returns an envelope for the nth peer.
func towards(n int) link.Envelope {
	dst := netip.AddrFrom4([4]byte{10, 1, byte(n >> 8), byte(n)})
	return link.Envelope{Src: netip.MustParseAddrPort("10.0.0.1:4791"), Dst: netip.AddrPortFrom(dst, 4791)}
}

func aimed(device *Device, e link.Envelope) *Flow {
	f := device.NewFlow(nil)
	f.Aim(e)
	return f
}

// step has f send packets of these sizes.
func step(f *Flow, mayHold bool, sizes ...int) *Path {
	f.Begin(mayHold)
	f.SendFreely(Burst, func(t *Turn) {
		for _, n := range sizes {
			t.Add(n, n)
		}
	})
	held, _ := f.End()
	p, _ := held.(*Path)
	return p
}

func TestAFlowKeepsToTheRulesOfSegmentation(t *testing.T) {
	for name, want := range map[string][][]int{
		"a shorter packet ends a send":  {{100, 100, 20}, {20}},
		"a longer one starts a new one": {{20}, {100, 100}},
		"at most 64 segments":           {slices.Repeat([]int{20}, 64), {20}},
		"at most 65,507 bytes":          {slices.Repeat([]int{4112}, 15), {4112}},
	} {
		device, exit := newDevice()
		step(aimed(device, towards(1)), false, slices.Concat(want...)...)
		exit.want(t, name, want...)
	}
}

func TestFlowsShareSends(t *testing.T) {
	for name, c := range map[string]struct{ steps, want [][]int }{
		"of one size":            {[][]int{{100}, {100, 100}, {100}}, [][]int{{100, 100, 100, 100}}},
		"data and ACKs":          {[][]int{{100, 20}, {100, 20}, {20}}, [][]int{{100, 100}, {20, 20, 20}}},
		"a lone ACK rides along": {[][]int{{100}, {100, 20}}, [][]int{{100, 100, 20}}},
		"each keeps its order":   {[][]int{{20}, {100, 20}}, [][]int{{20}, {100, 20}}},
		"a longer one follows":   {[][]int{{20, 100}, {20, 100}}, [][]int{{20, 20}, {100, 100}}},
		"a full batch goes":      {slices.Repeat([][]int{{4112}}, 16), [][]int{slices.Repeat([]int{4112}, 15), {4112}}},
	} {
		device, exit := newDevice()
		var held *Path
		for _, sizes := range c.steps {
			held = step(aimed(device, towards(1)), true, sizes...)
		}
		held.Flush()
		exit.want(t, name, c.want...)
	}
}

func TestOnlyLikeEnvelopesShare(t *testing.T) {
	for name, change := range map[string]func(*link.Envelope){
		"source":        func(e *link.Envelope) { e.Src = netip.MustParseAddrPort("10.0.0.9:4791") },
		"traffic class": func(e *link.Envelope) { e.TrafficClass = 4 },
		"hop limit":     func(e *link.Envelope) { e.HopLimit = 9 },
	} {
		device, exit := newDevice()
		other := towards(1)
		change(&other)
		step(aimed(device, towards(1)), true, 100)
		step(aimed(device, other), true, 20)
		step(aimed(device, towards(1)), true, 100).Flush()
		exit.want(t, name, []int{100, 100}, []int{20})
	}
}

func TestNothingOvertakesWhatIsHeld(t *testing.T) {
	device, exit := newDevice()
	f := aimed(device, towards(1))
	step(f, true, 20)
	step(f, false, 100)
	exit.want(t, "the flow's next step", []int{20}, []int{100})

	step(f, true, append([]int{20}, slices.Repeat([]int{4112}, 8)...)...)
	exit.want(t, "a long batch in the same step", []int{20}, slices.Repeat([]int{4112}, 8))

	step(f, true, 20)
	if err := f.Path().Send(&link.Batch{Envelope: towards(1), Buf: make([]byte, 280)}); err != nil {
		t.Fatal(err)
	}
	exit.want(t, "the connection manager", []int{20}, []int{280})
}

func TestAFailedSendIsBlamedOnItsFlows(t *testing.T) {
	device, exit := newDevice()
	exit.refuse = func(b *link.Batch) error {
		if b.Size() > 1500 {
			return link.ErrTooLarge
		}
		return nil
	}
	short, long := aimed(device, towards(1)), aimed(device, towards(1))
	step(long, true, 4112)
	step(short, true, 100).Flush()
	if short.Err() != nil || !errors.Is(long.Err(), link.ErrTooLarge) {
		t.Errorf("the short one has %v, and the long one %v", short.Err(), long.Err())
	}
	exit.want(t, "beside one that is too large", []int{100})

	step(aimed(device, towards(1)), true, 20, 4112)
	step(short, true, 20, 100).Flush()
	if short.Err() != nil {
		t.Errorf("a flow with packets on both sides of it has %v", short.Err())
	}
}

func TestGSOIsOffForOnePathAndForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		device, exit := newDevice()
		bad, good, refusals := aimed(device, towards(1)), aimed(device, towards(2)), 0
		exit.refuse = func(b *link.Batch) error {
			if b.Counted && b.Dst == towards(1).Dst {
				refusals++
				return link.ErrNoGSO
			}
			return nil
		}
		step(bad, false, 100, 100)
		step(bad, false, 100, 100)
		step(good, false, 100, 100)
		exit.want(t, "after a refusal", []int{100}, []int{100}, []int{100}, []int{100}, []int{100, 100})
		if refusals != 1 || exit.shown != 3 || bad.Err() != nil {
			t.Errorf("%d refusals, %d batches shown, and error %v", refusals, exit.shown, bad.Err())
		}

		time.Sleep(gsoPause)
		exit.refuse = func(b *link.Batch) error {
			if b.Counted {
				return link.ErrNoGSO
			}
			return link.ErrTooLarge
		}
		step(bad, false, 100, 100)
		exit.refuse = nil
		step(bad, false, 100, 100)
		exit.want(t, "after the pause, and a refusal that had another cause", []int{100, 100})
	})
}

func TestWhatMakesAPeer(t *testing.T) {
	device, _ := newDevice()
	pathOf := func(src, dst string) *Path {
		return aimed(device, link.Envelope{Src: netip.MustParseAddrPort(src), Dst: netip.MustParseAddrPort(dst)}).Path()
	}
	switch first := pathOf("10.0.0.1:1", "10.0.0.2:2"); {
	case first != pathOf("10.0.0.9:1", "10.0.0.2:2"):
		t.Error("our own address makes another peer")
	case first == pathOf("10.0.0.1:1", "10.0.0.2:3"):
		t.Error("two devices at one address are one peer")
	case pathOf("[fe80::1%a]:1", "[fe80::2]:2") == pathOf("[fe80::1%b]:1", "[fe80::2]:2"):
		t.Error("link-local peers on two interfaces are one")
	case pathOf("[fe80::1%a]:1", "[fe80::2]:2") != pathOf("[fe80::1%a]:1", "[fe80::2%theirs]:2"):
		t.Error("the zone in a peer's endpoint makes another peer")
	}
}
