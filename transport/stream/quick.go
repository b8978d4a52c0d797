package stream

import (
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// This file is the sending half of the quick lane. Records of all streams are copied to one
// queue, so that they leave in one send. All here runs with the trunk's lock held.

const (
	// quickBytes is the most data that one stream may have on the quick lane.
	quickBytes = 32 << 10

	// maxAnswers is how many requests a peer may make without acknowledging our answers.
	maxAnswers = 1 << 17
)

// A quickSender has the quick lane's data, from its first unacknowledged byte.
type quickSender struct {
	queue  conn.Pages
	urgent uint64 // a call waits for the lane to be acknowledged up to here

	answers   int    // since the queue ended at answersAt
	answersAt uint64 // a position in the lane

	header [framing.RecordLen]byte
}

func (t *trunk) unframed() int { return t.queue.Len() - t.quick.unacked() }

// queueEnd returns the lane's position after all that is queued.
func (t *trunk) queueEnd() uint64 { return t.quick.acked + uint64(t.queue.Len()) }

// send queues a record that has no data.
func (t *trunk) send(r framing.Record) { _ = t.sendData(r, nil) }

// sendData queues a record and its data, unless that has a memory fault.
func (t *trunk) sendData(r framing.Record, data []byte) error {
	if t.err != nil {
		return nil
	}
	r.Put(&t.header)
	return t.queue.Append(t.header[:], data)
}

// expect has c told when all that is queued has been acknowledged.
func (t *trunk) expect(c *Conn, bytes int) {
	t.quick.receipts = append(t.quick.receipts, receipt{t.queueEnd(), c, bytes})
}

// noteRequest bounds the memory that a peer can fill with our answers.
func (t *trunk) noteRequest() error {
	if t.quick.acked >= t.answersAt {
		t.answers, t.answersAt = 0, t.queueEnd()+framing.RecordLen
	}
	if t.answers++; t.answers > maxAnswers {
		return framing.Violation("it made %d requests and took no answer", maxAnswers)
	}
	return nil
}

// frameQuick makes frames of what is queued.
func (t *trunk) frameQuick() {
	l := &t.quick
	for t.unframed() > 0 && l.outstanding() < maxFrames {
		from := len(l.sgl)
		sgl, n := t.queue.Gather(l.sgl, l.MaxSGE, l.unacked(), min(framing.MaxFrame, t.unframed()))
		l.sgl = sgl
		l.addFrame(from, n)
	}
	if len(l.ready) > 0 && t.urgent > l.acked {
		l.ready[len(l.ready)-1].Flags |= qp.Solicited // which has the ACK sent at once
	}
}
