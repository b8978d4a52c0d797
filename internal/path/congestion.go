package path

import (
	"time"

	"github.com/goroce/roce/internal/congestion"
)

// MaxWindow is the most that a path ever has in flight.
const MaxWindow = congestion.MaxWindow

// control turns the reports of a path's flows into signals for its congestion control.
type control struct {
	cc       *congestion.Controller // nil until a reliable flow has joined
	pacer    pacer
	rtt      RTT
	disorder disorder
	reliable int   // flows that have joined
	outlier  *Flow // whose sample was the last, if that was far above the estimate
	outliers int   // how many such samples it has had in a row
}

// learn passes on the news of f, once the accounts are up to date with its report.
func (p *Path) learn(f *Flow, news *News, now time.Duration) {
	if *news == (News{}) {
		return
	}
	if news.Resent { // a sample that is too short would be believed for many rounds
		news.Sample = max(news.Sample, p.cc.LeastRTT())
	}
	if news.Timed {
		p.addSample(f, news.Sample)
	} else if news.Overdue > 0 && p.rtt.measured && p.reliable > 1 {
		// A lower limit may raise an estimate, but not begin one. A flow that is alone backs off by itself.
		p.addSample(f, news.Overdue)
	}
	if news.Carried > 0 {
		p.carried.add(news.Carried, now)
	}
	if news.Delivered > 0 {
		p.catchUp(news.Delivered, now)
	}
	p.disorder.add(news.Late, now, &p.rtt)
	if f.peerRoom > 0 {
		p.cc.Room = min(f.peerRoom, p.device.MaxInFlight) // a READ's responses come to us
	}
	p.cc.Update(&news.Signals, p.charged+p.priority, p.rtt.Smoothed, now)
}

// ProbeTimeout returns after how long an answer is overdue: about two round trips.
func (p *Path) ProbeTimeout() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rtt.probeTimeout()
}

func (p *Path) timing() Timing {
	least, timeout := p.cc.LeastRTT(), p.rtt.probeTimeout()
	if !p.rtt.measured {
		timeout = max(timeout, min(2*p.handshake, mostFirstProbeTimeout))
	}
	return Timing{ProbeTimeout: timeout, ReorderingWindow: p.disorder.window(least, p.cc.IsPaced()), LeastRTT: least - least/8}
}

// maxOutliers is how many samples of one flow in a row are set aside.
const maxOutliers = 3

// addSample takes a round trip that f has measured. One that is far above the estimate may
// be the time that f's peer took over a disk, so it counts only if a second flow agrees, or
// if f alone is busy enough to be meeting a queue.
func (p *Path) addSample(f *Flow, sample time.Duration) {
	isOutlier := p.rtt.measured && p.reliable > 1 && sample > 2*p.rtt.probeTimeout()
	// A caller that waits for each request may have posted its next by now, which does not make it busy.
	isBusy := f.report.Want > ShortBytes || f.report.Want > 0 && f.report.InFlight > 0
	switch {
	case isOutlier && p.outlier == nil:
		p.outlier, p.outliers = f, 1
	case isOutlier && p.outlier == f && (p.outliers < maxOutliers || !isBusy):
		p.outliers++
	default:
		p.outlier = nil
		p.rtt.add(sample)
	}
}
