package stream

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

const (
	sendDepth = 128

	// maxFrames may be outstanding on a lane, which leaves a place for the keepalive.
	maxFrames = sendDepth - 1
)

// checkLimits returns an error unless a device with these limits has room for a trunk.
func checkLimits(limits transport.Limits) error {
	const lanes, buffers = 2, 2 // a frame has a record and its data
	for _, l := range []struct {
		name      string
		has, need int
	}{
		{"QPs", limits.QPs, lanes}, {"Regions", limits.Regions, lanes}, {"SGEs", limits.SGEs, buffers}, {"QueueDepth", limits.QueueDepth, sendDepth},
	} {
		if l.has < l.need {
			return fmt.Errorf("%w: Limits.%s is %d, but streams need %d", transport.ErrLimit, l.name, l.has, l.need)
		}
	}
	return nil
}

// A lane is one queue pair of a trunk. Each direction of it is a run of records, which is cut
// into frames anywhere. A frame is one WRITE.
type lane struct {
	*conn.Endpoint
	trunk  *trunk
	remote mr.Remote // what we write to

	// The queue pair's steps count what the peer has acknowledged, without the trunk's lock.
	sentFrames, sentBytes atomic.Uint64

	frames        uint64 // so far
	acked, framed uint64 // positions in the lane
	receipts      []receipt

	// The frames that are ready belong to the goroutine that is posting.
	ready []qp.SendWR
	sgl   []mr.Span
}

// A receipt says what a stream is to learn once its lane is acknowledged up to some position.
type receipt struct {
	end    uint64
	stream *Conn
	bytes  int // of its data, or 0 for its end
}

// init makes the lane's queue pair, and the region that the peer writes to.
func (l *lane) init(t *trunk, cfg conn.Config) (err error) {
	l.trunk, cfg.Rings, cfg.SendDepth, cfg.RecvDepth = t, l, sendDepth, 1
	cfg.Store, cfg.Size, cfg.Access = &parser{trunk: t}, framing.MaxFrame, mr.LocalWrite|mr.RemoteWrite
	l.Endpoint, err = t.dev.NewEndpoint(cfg)
	return err
}

// A lane is its queue pair's [qp.Rings], which have no receives.
func (*lane) TakeRecv() (qp.RecvWR, bool) { return qp.RecvWR{}, false }
func (*lane) Retire(int)                  {}

func (l *lane) Complete(done []qp.Completion, _, _ bool) {
	frames, bytes := 0, 0
	for ; frames < len(done) && done[frames].Err == nil; frames++ { // the end of the trunk follows a failure
		bytes += done[frames].Len
	}
	l.sentFrames.Add(uint64(frames))
	l.sentBytes.Add(uint64(bytes))
	l.trunk.onSent()
}

// outstanding returns how many frames are ready or on their way, and unacked how many bytes.
func (l *lane) outstanding() int { return int(l.frames - l.sentFrames.Load()) }
func (l *lane) unacked() int     { return int(l.framed - l.acked) }

// addFrame makes a frame of the n bytes that l.sgl has from some index on.
func (l *lane) addFrame(from, n int) {
	l.ready = append(l.ready, qp.SendWR{Op: qp.Write, Flags: qp.Signaled, Remote: l.remote, SGL: l.sgl[from:]})
	l.frames++
	l.framed += uint64(n)
}

// post hands the frames that are ready to the queue pair.
func (l *lane) post() {
	if len(l.ready) == 0 {
		return
	}
	// There is always room, and a queue pair that is gone has ended the trunk.
	_, _ = qp.RingQP{QP: l.QP}.Send(l.ready...)
	clear(l.ready)
	clear(l.sgl)
	l.ready, l.sgl = l.ready[:0], l.sgl[:0]
}

// reap calls settle for each receipt that has come due, and returns how many more bytes are acknowledged.
func (l *lane) reap(settle func(c *Conn, bytes int)) int {
	before, due := l.acked, 0
	for l.acked = l.sentBytes.Load(); due < len(l.receipts) && l.receipts[due].end <= l.acked; due++ {
		settle(l.receipts[due].stream, l.receipts[due].bytes)
	}
	l.receipts = slices.Delete(l.receipts, 0, due)
	return int(l.acked - before)
}
