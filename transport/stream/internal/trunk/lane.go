package trunk

import (
	"slices"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/channel"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// SendDepth is the depth that a lane's send queue needs.
const SendDepth = 128

// maxFrames may be outstanding on a lane, which leaves a place for the keepalive.
const maxFrames = SendDepth - 1

// A lane is one queue pair of a trunk. Each direction of it is a run of records, which is cut
// into frames anywhere. A frame is one WRITE.
type lane struct {
	ch     *channel.Channel
	region *mr.Region // what the peer writes to
	remote mr.Remote  // what we write to
	maxSGE int
	parser

	frames        int    // that are ready or outstanding
	acked, framed uint64 // positions in the lane
	receipts      []receipt

	// The frames that are ready belong to the goroutine that is posting.
	ready []qp.SendWR
	sgl   []mr.Span
}

// A receipt says what a stream is to learn once its lane is acknowledged up to some position.
type receipt struct {
	end    uint64
	stream *Stream
	bytes  int // of its data, or 0 for its end
}

func (l *lane) init(t *Trunk, ch *channel.Channel) (err error) {
	l.ch, l.trunk, l.maxSGE = ch, t, ch.QP.Query().Config.MaxSGE
	l.region, err = ch.PD.RegisterStore(&l.parser, framing.MaxFrame, mr.Config{Access: mr.LocalWrite | mr.RemoteWrite})
	return err
}

func (l *lane) deregister() {
	if l.region != nil {
		_ = l.region.Deregister() // no window is bound to it
	}
}

func (l *lane) unacked() int { return int(l.framed - l.acked) }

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
	_, _ = l.ch.QP.PostSend(l.ready...)
	clear(l.ready)
	clear(l.sgl)
	l.ready, l.sgl = l.ready[:0], l.sgl[:0]
}

// reap takes the lane's completions, calls settle for each receipt that is then due, and
// returns how many bytes were acknowledged.
func (l *lane) reap(done []qp.Completion, settle func(s *Stream, bytes int)) (acked int) {
	for n := len(done); l.frames > 0 && n == len(done); l.frames -= n {
		n, _ = l.ch.SendCQ.Poll(done) // a queue ends only after its trunk
		for i := range done[:n] {
			if done[i].Err == nil { // the end of the trunk follows a failure
				acked += done[i].Len
			}
		}
	}
	l.acked += uint64(acked)
	due := 0
	for ; due < len(l.receipts) && l.receipts[due].end <= l.acked; due++ {
		settle(l.receipts[due].stream, l.receipts[due].bytes)
	}
	l.receipts = slices.Delete(l.receipts, 0, due)
	return acked
}
