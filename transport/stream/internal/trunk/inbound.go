package trunk

import (
	"cmp"
	"errors"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

// This file takes apart what arrives on a lane. It runs within the steps of the lane's queue
// pair, so a frame that has been acknowledged has also been handed to its streams.

// A parser is the memory that the peer writes to, as an mr.Store. It keeps none.
type parser struct {
	trunk *Trunk

	// The account holds nothing, so the lane is never made to wait. It tells the trunk its engine.
	account engine.Account

	header [framing.RecordLen]byte
	have   int  // bytes of the header
	padded bool // padding has been seen

	// The data of the latest record.
	left   int
	offset uint64
	into   *Stream // nil if it is to be skipped
}

// UnreadAccount implements [engine.AccountHolder].
func (p *parser) UnreadAccount() *engine.Account { return &p.account }

func (*parser) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

// WriteAt takes one packet. An error ends the trunk.
func (p *parser) WriteAt(packet []byte, _ int64) (int, error) {
	t, mayOwe := p.trunk, false
	for b := packet; len(b) > 0; {
		if p.left > 0 {
			n := min(p.left, len(b))
			p.place(b[:n])
			b = b[n:]
			continue
		}
		if p.have == 0 && framing.Kind(b[0]) == framing.Padding {
			b, mayOwe = b[1:], t.notePadding(p) || mayOwe
			continue
		}
		n := copy(p.header[p.have:], b)
		if b, p.have = b[n:], (p.have+n)%framing.RecordLen; p.have > 0 {
			break
		}
		r := framing.ParseRecord(&p.header)
		if err := t.receive(p, r); err != nil {
			return 0, err
		}
		mayOwe = mayOwe || r.Kind != framing.Data
	}
	if mayOwe {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.advance()
	}
	return len(packet), nil
}

// place hands on a part of the latest record's data.
func (p *parser) place(data []byte) {
	s, offset := p.into, p.offset
	if p.left, p.offset = p.left-len(data), offset+uint64(len(data)); p.left == 0 {
		p.into = nil
	}
	if s == nil {
		return
	}
	if complete, err := s.in.Put(offset, data, p.left > 0); complete || err != nil {
		s.trunk.mu.Lock()
		defer s.trunk.mu.Unlock()
		s.noteEnd(complete, err)
	}
}

// receive takes a record. It fails if the fault is not that of one stream.
func (t *Trunk) receive(p *parser, r framing.Record) error {
	t.mu.Lock()
	opened, err := t.dispatch(p, r)
	t.err = cmp.Or(t.err, err)
	t.retired = t.retired || err != nil
	t.mu.Unlock()
	switch {
	case opened == nil || err != nil:
	case t.way.MayBegin(0):
		t.door(opened)
	default:
		opened.Refer()
	}
	return err
}

func (t *Trunk) dispatch(p *parser, r framing.Record) (opened *Stream, err error) {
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
	if s := t.streams[r.Stream]; s != nil {
		s.failIf(s.receive(r))
	}
	return nil, nil
}

func (t *Trunk) beginData(p *parser, r framing.Record) (err error) {
	if r.B > framing.MaxFrame {
		return framing.Violation("it sent a record of %d bytes", r.B)
	}
	p.left, p.into = int(r.B), nil
	if s := t.streams[r.Stream]; s != nil {
		if p.offset, err = s.admit(r); err == nil && p.left > 0 {
			p.into = s
		}
		s.failIf(err)
	}
	if r.Flags&framing.Allowed != 0 {
		return t.redeem(r.B)
	}
	return nil
}

// notePadding reports whether this is the first, with which a client shows that it is ready.
func (t *Trunk) notePadding(p *parser) (first bool) {
	if p.padded {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	p.padded, t.peerIsReady = true, true
	return true
}
