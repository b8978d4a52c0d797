package stream

import (
	"cmp"

	"github.com/goroce/roce/internal/verbs"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// This file takes apart what arrives on a lane. It runs within the steps of the lane's queue
// pair, so a frame that has been acknowledged has also been handed to its streams.

// A parser is the memory that the peer writes to. It keeps none.
type parser struct {
	trunk *trunk

	header [framing.RecordLen]byte
	have   int  // bytes of the header
	padded bool // padding has been seen

	// The data of the latest record.
	left   int
	offset uint64
	into   *Conn // nil if it is to be skipped
}

// WriteRun implements [verbs.RunWriter]. An error ends the trunk.
func (p *parser) WriteRun(rest verbs.Payloads, _ int) error {
	t, mayOwe := p.trunk, false
	for rest.Len() > 0 {
		if p.left > 0 {
			var data verbs.Payloads
			data, rest = rest.Cut(p.left)
			p.place(data)
			continue
		}
		if p.have == 0 && framing.Kind(rest.First()[0]) == framing.Padding {
			_, rest = rest.Cut(1)
			mayOwe, p.padded = mayOwe || !p.padded, true
			continue
		}
		n := copy(p.header[p.have:], rest.First())
		_, rest = rest.Cut(n)
		if p.have = (p.have + n) % framing.RecordLen; p.have > 0 {
			continue
		}
		r := framing.ParseRecord(&p.header)
		if err := t.receive(p, r); err != nil {
			return err
		}
		mayOwe = mayOwe || r.Kind != framing.Data
	}
	if mayOwe {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.peerIsReady = t.peerIsReady || p.padded // the first padding shows that a client is
		t.advance()
	}
	return nil
}

// place hands on a part of the latest record's data.
func (p *parser) place(data verbs.Payloads) {
	c, offset := p.into, p.offset
	if p.left, p.offset = p.left-data.Len(), offset+uint64(data.Len()); p.left == 0 {
		p.into = nil
	}
	if c == nil {
		return
	}
	if complete, err := c.in.put(offset, data, p.left > 0); complete || err != nil {
		c.trunk.mu.Lock()
		defer c.trunk.mu.Unlock()
		c.noteEnd(complete, err)
	}
}

// receive takes a record. It fails if the fault is not that of one stream.
func (t *trunk) receive(p *parser, r framing.Record) error {
	t.mu.Lock()
	opened, err := t.dispatch(p, r)
	t.err = cmp.Or(t.err, err)
	t.mu.Unlock()
	switch {
	case opened == nil || err != nil:
	case t.route.MayBegin():
		t.accept(opened)
	default:
		opened.refer()
	}
	return err
}

func (t *trunk) dispatch(p *parser, r framing.Record) (opened *Conn, err error) {
	switch {
	case t.err != nil:
		return nil, t.err
	case r.Kind > framing.Return:
		return nil, framing.Violation("it sent a record of kind %d", r.Kind)
	case r.Kind == framing.Open:
		return t.receiveOpen(r)
	case r.Kind == framing.Ask:
		return nil, t.receiveAsk(r.A)
	case r.Kind == framing.Grant:
		return nil, t.receiveGrant(r.A)
	case r.Kind == framing.Return:
		return nil, t.redeem(r.A)
	case r.Stream == 0 || r.Stream > t.lastID:
		return nil, framing.Violation("it named stream %d, which was never opened", r.Stream)
	case r.Kind == framing.Data:
		return nil, t.beginData(p, r)
	}
	if c := t.streams[r.Stream]; c != nil {
		c.failIf(c.receive(r))
	}
	return nil, nil
}

func (t *trunk) beginData(p *parser, r framing.Record) (err error) {
	if r.B > framing.MaxFrame {
		return framing.Violation("it sent a record of %d bytes", r.B)
	}
	p.left, p.into = int(r.B), nil
	if c := t.streams[r.Stream]; c != nil {
		if p.offset, err = c.admit(r); err == nil && p.left > 0 {
			p.into = c
		}
		c.failIf(err)
	}
	if r.Flags&framing.Allowed != 0 {
		return t.redeem(r.B)
	}
	return nil
}

// receive takes any record for c but data.
func (c *Conn) receive(r framing.Record) error {
	switch {
	case r.Kind == framing.Abort:
		c.withdrawn = r.Flags&framing.Withdrawn != 0
		c.noteReceived(r.B)
		c.stop(transport.ErrClosedByPeer)
	case r.Kind == framing.Accept || r.Kind == framing.Refer:
		return c.receiveAnswer(r)
	case !c.open:
		return framing.Violation("it used a stream that is not open")
	case r.Kind == framing.Credit:
		return c.receiveCredit(r)
	default:
		if r.Kind == framing.Close {
			c.peerClosed = true
			c.noteReceived(r.B)
		}
		c.noteEnd(c.in.end(framing.Widen(r.A, c.reported)))
	}
	return nil
}
