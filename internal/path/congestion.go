package path

import "time"

// signals are what the network has told the queue pairs of a path.
type signals struct {
	News
	Now      time.Duration
	InFlight int // on the whole path, after the news
	RTT      RTT
}

// congestion turns the reports of a path's flows into signals for its congestion control.
type congestion struct {
	bbr      *bbr // nil until a reliable flow has joined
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
	if news.Timed {
		p.addSample(f, news.Sample)
	}
	p.disorder.add(news.Late, now, &p.rtt)
	b := p.bbr
	b.slack = p.device.timers.slack()
	b.goesBack = !f.selective
	if f.peerRoom > 0 {
		b.room = min(f.peerRoom, p.device.MaxInFlight) // a READ's responses come to us
	}
	b.update(&signals{News: *news, Now: now, InFlight: p.charged + p.priority, RTT: p.rtt})
}

// ProbeTimeout returns after how long an answer is overdue: about two round trips.
func (p *Path) ProbeTimeout() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rtt.probeTimeout()
}

func (p *Path) timing() Timing {
	return Timing{ProbeTimeout: p.rtt.probeTimeout(), ReorderingWindow: p.disorder.window(&p.rtt, p.bbr.isPaced()), LeastRTT: p.rtt.Least}
}

// maxOutliers is how many samples of one flow in a row are set aside.
const maxOutliers = 3

// addSample takes a round trip that f has measured. One that is far above the estimate may
// be the time that f's peer took over a disk, so it counts only if a second flow agrees, or
// if f alone is busy enough to be meeting a queue.
func (p *Path) addSample(f *Flow, sample time.Duration) {
	isOutlier := p.rtt.measured && p.reliable > 1 && sample > 2*p.rtt.probeTimeout()
	switch {
	case isOutlier && p.outlier == nil:
		p.outlier, p.outliers = f, 1
	case isOutlier && p.outlier == f && (p.outliers < maxOutliers || f.report.Want == 0):
		p.outliers++
	default:
		p.outlier = nil
		p.rtt.add(sample)
	}
}
