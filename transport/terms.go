package transport

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

const (
	// peerAckTimeout is the ACK time-out that our connection request asks the peer to use: 0.54 s.
	// rxe waits that long to repair a lost last packet, and eight tries outlast a 4 s pause.
	peerAckTimeout mad.Timeout = 17

	// A request may lengthen our own time-out up to 17 s.
	longestAckTimeout mad.Timeout = 22

	// ackDelay is the longest delay of an ACK that our reply promises: 134 ms, as in rxe's replies.
	ackDelay mad.Timeout = 15

	mostRetries = 7
)

// terms are the settings that one end offers in a handshake.
type terms struct {
	qp       *qp.QP
	typ      qp.Type
	attr     qp.Attr // as the user gave it
	defaults qp.Attr // of the queue pair
	offer    mad.Offer
	retries  uint8
	amend    amendFunc // or nil
}

func (d *Device) newTerms(q *qp.QP, cfg QPConnConfig) (*terms, error) {
	attr := cfg.Attr
	info, err := d.inspect(q)
	switch {
	case err != nil:
		return nil, err
	case info.Config.Type == qp.UD:
		return nil, errors.New("a UD queue pair has no connection; see Device.Lookup")
	case info.State != qp.Reset && info.State != qp.Init:
		return nil, fmt.Errorf("the queue pair is in %v, not RESET or INIT", info.State)
	case attr.Peer != qp.Endpoint{} || attr.SendPSN != nil:
		return nil, errors.New("the handshake sets Attr.Peer and Attr.SendPSN")
	case attr.Timeout != nil && *attr.Timeout < 0 || attr.RNRDelay < 0:
		return nil, errors.New("neither Timeout nor RNRDelay can be negative")
	}
	if err := path.CheckMTU(attr.MTU); err != nil {
		return nil, err
	}
	t := &terms{qp: q, typ: info.Config.Type, attr: attr, defaults: info.Attr, amend: *engine.Reveal(&cfg.amendment)}
	t.offer = mad.Offer{QPN: q.QPN(), PSN: q.Endpoint().PSN, SRQ: info.Config.SRQ != nil}
	if t.typ == qp.UC {
		return t, nil
	}
	depth := d.eng.Limits.ReadDepth
	return t, cmp.Or(
		narrow(&t.offer.InitiatorDepth, "InitiatorDepth", *cmp.Or(attr.InitiatorDepth, info.Attr.InitiatorDepth), depth),
		narrow(&t.offer.ResponderDepth, "ResponderDepth", *cmp.Or(attr.ResponderDepth, info.Attr.ResponderDepth), depth),
		narrow(&t.offer.RNRRetries, "RNRRetries", *cmp.Or(attr.RNRRetries, info.Attr.RNRRetries), qp.RNRForever),
		narrow(&t.retries, "Retries", *cmp.Or(attr.Retries, info.Attr.Retries), mostRetries),
	)
}

// inspect returns q's attributes, if it is one of the device's queue pairs.
func (d *Device) inspect(q *qp.QP) (qp.Info, error) {
	if q == nil {
		return qp.Info{}, errors.New("it needs a queue pair")
	}
	own, its := d.Addr(), q.Endpoint().Addr
	if its.Port() != own.Port() || !own.Addr().IsUnspecified() && its.Addr().WithZone("") != own.Addr().WithZone("") {
		return qp.Info{}, errors.New("the queue pair belongs to another device")
	}
	return q.Query(), q.Err()
}

// narrow stores n in a message's field, if it is in range.
func narrow(field *uint8, name string, n, most int) error {
	if n < 0 || n > most {
		return fmt.Errorf("%s is %d, outside 0 to %d", name, n, most)
	}
	*field = uint8(n)
	return nil
}

// request returns the REQ that offers t.
func (t *terms) request() mad.REQ {
	req := mad.REQ{Offer: t.offer, Retries: t.retries, AckTimeout: peerAckTimeout}
	if t.typ == qp.UC {
		req.Transport = mad.UC
	}
	if t.attr.Timeout != nil {
		req.AckTimeout = timeoutCode(*t.attr.Timeout)
	}
	return req
}

// timeoutCode rounds an ACK time-out up to a code. Zero means no time-out, both as a duration and
// as a code.
func timeoutCode(d time.Duration) (code mad.Timeout) {
	for d > 0 && code < 31 && (code == 0 || code.Duration() < d) {
		code++
	}
	return code
}

// connect takes the queue pair to the state RTS (ready to send), with the MTU and depths in info.
func (t *terms) connect(x *cm.Exchange, peer *mad.Offer, info ConnInfo) error {
	attr := t.attr
	attr.Source, attr.MTU = x.Path.Src.Addr(), info.MTU
	if t.typ == qp.RC {
		attr.InitiatorDepth, attr.ResponderDepth = &info.InitiatorDepth, &info.ResponderDepth
	}
	// A handshake message names the first packet sequence number (PSN) that its sender expects to
	// receive, so we start sending at the peer's.
	attr.SendPSN = &peer.PSN
	agreed := engine.Terms{
		Route: x.Path, GUID: peer.GUID,
		UncappedReads: t.attr.InitiatorDepth == nil && info.InitiatorDepth >= *t.defaults.InitiatorDepth,
	}
	if t.amend != nil {
		if err := t.amend(info, &agreed); err != nil {
			return err
		}
	}
	engine.OwnerOf(t.qp).Agree(agreed)
	return t.qp.Connect(qp.Endpoint{Addr: x.Path.Dst, QPN: peer.QPN, PSN: t.offer.PSN}, attr)
}
