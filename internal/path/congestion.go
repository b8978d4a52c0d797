package path

import "time"

// A Controller is a congestion-control algorithm. It sees the path as one flow,
// however many queue pairs use it. The path calls it with its lock held.
type Controller interface {
	// Window returns how many bytes may be in flight. It is above zero.
	Window() int

	// Update tells it what has happened since the last call.
	Update(Signals)
}

// Signals are what the network has told the queue pairs of a path.
type Signals struct {
	Delivered int // bytes that were acknowledged

	// Lost means that a packet was lost, and Marked that a router has marked one as
	// congested. Each is set once for all the packets that were in flight together.
	Lost, Marked bool

	RTT RTT
	MTU int // the largest path MTU that a queue pair has used
}

// congestion turns the reports of a path's flows into signals for its controller.
type congestion struct {
	controller Controller // nil until a reliable flow has joined
	rtt        RTT
	mtu        int
	reliable   int   // flows that have joined
	outlier    *Flow // whose sample was the last, if that was far above the estimate

	// These count down the bytes that were in flight at the latest loss or mark. Until
	// they have left the network, more of the same tells nothing new.
	sinceLoss, sinceMark int
}

// learn passes on what f reports. It comes before f gives back its part of the window.
func (p *Path) learn(f *Flow, r *Report, lost bool) {
	if *r == (Report{InFlight: f.share.inFlight, Want: r.Want}) {
		return
	}
	if r.Timed {
		p.addSample(f, r.RTT)
	}
	gone := max(0, f.share.inFlight-r.InFlight)
	others := max(0, p.charged+p.express-gone)
	s := Signals{Delivered: r.Delivered, RTT: p.rtt, MTU: p.mtu}
	s.Lost = lost && p.sinceLoss <= r.Delivered
	p.sinceLoss = max(0, p.sinceLoss-gone)
	if s.Lost {
		p.sinceLoss = others
	}
	s.Marked = r.Marked && p.sinceMark <= r.Delivered
	p.sinceMark = max(0, p.sinceMark-gone)
	if s.Marked {
		p.sinceMark = others + 1 // at least one later packet must have been answered
	}
	if s.Delivered > 0 || s.Lost || s.Marked {
		p.controller.Update(s)
	}
}

// addSample takes a round trip that f has measured. One that is far above the estimate may
// be the time that f's peer took over a disk, so it counts only if a second flow agrees.
func (p *Path) addSample(f *Flow, sample time.Duration) {
	previous := p.outlier
	p.outlier = nil
	if p.rtt.measured && p.reliable > 1 && sample > 2*p.rtt.patience() {
		p.outlier = f
		if previous == nil || previous == f {
			return
		}
	}
	p.rtt.add(sample)
	p.patience.Store(int64(p.rtt.patience()))
}
