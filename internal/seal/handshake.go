package seal

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file is what both ends of a handshake do: it moves bytes and keys between TLS and the network.

const (
	handshakeTime = 10 * time.Second // the longest that a handshake may take
	mostAnswers   = 16               // how often a server repeats its frames
)

// A handshake makes a session. It runs on its own goroutine, and others use only its channels.
type handshake struct {
	*Session
	ctx    context.Context
	cancel context.CancelFunc
	inbox  chan []byte
	signs  chan error // for a client: unauthenticated signs of failure, which are refusals and ICMP errors

	began       time.Time
	ends        uint64 // the endpoint's, before the peer was last verified
	conn        *tls.QUICConn
	levels      [2]level
	finished    bool     // TLS is done, and the endpoint lists the session
	answers     int      // how often a server has repeated its frames
	predecessor *Session // the session to replace, which the peer seems to have forgotten, or nil
}

// newHandshake creates and registers a handshake. The caller holds e.mu.
func (e *Endpoint) newHandshake(t target, id, peerID ID) *handshake {
	h := &handshake{Session: e.newSession(t, id, peerID), inbox: make(chan []byte, mostFragments), began: time.Now(), ends: e.ends}
	h.ctx, h.cancel = context.WithTimeout(e.ctx, handshakeTime)
	e.handshakes[id] = h
	return h
}

// unregister undoes newHandshake, and ends the goroutine that crypto/tls runs for the handshake.
func (h *handshake) unregister() {
	if h.cancel(); h.conn != nil {
		_ = h.conn.Close() // it repeats an error that has been dealt with
	}
	e := h.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if delete(e.handshakes, h.id); !h.Dialled() {
		e.accepting--
		host := hostOf(h.remote)
		if e.accepts[host]--; e.accepts[host] == 0 {
			delete(e.accepts, host)
		}
	}
}

// receiveLong handles a datagram with a long header. It runs on the goroutine that reads the socket.
func (e *Endpoint) receiveLong(arrived link.Envelope, header Header, datagram []byte) {
	if len(datagram) > maxLongLen {
		e.drop(packet.DropForged, arrived.Src, "")
		return
	}
	if header.Dst == 0 {
		e.sendRetry(arrived, header, datagram)
		return
	}
	h, reason := e.handshakeFor(arrived, header)
	if h != nil {
		select {
		case h.inbox <- slices.Clone(datagram):
			return
		default:
			reason = packet.DropInboxFull
		}
	}
	e.drop(reason, arrived.Src, "part of a handshake")
}

// startTLS starts TLS as the client if this end has dialled, and otherwise as the server.
func (h *handshake) startTLS() error {
	if h.Dialled() {
		h.conn = tls.QUICClient(&tls.QUICConfig{TLSConfig: h.endpoint.trust.forClient(h.Session)})
	} else {
		h.conn = tls.QUICServer(&tls.QUICConfig{TLSConfig: h.endpoint.trust.forServer(h.Session)})
	}
	h.conn.SetTransportParameters(h.parameters())
	if err := h.conn.Start(h.ctx); err != nil {
		return h.refuse(err)
	}
	return h.followTLS()
}

// receive opens a datagram, and returns its header and its frame. The frame is nil if the datagram is
// dropped.
func (h *handshake) receive(datagram []byte) (Header, []byte) {
	header, _ := ParseHeader(datagram)
	read := h.levels[header.Kind].read
	if read == nil {
		h.endpoint.drop(packet.DropOutOfSequence, h.remote, "part of a handshake")
		return header, nil
	}
	frame := openLong(read, datagram)
	if frame == nil {
		h.endpoint.drop(packet.DropForged, h.remote, "")
	}
	return header, frame
}

// take acts on a frame of data or an alert.
func (h *handshake) take(kind Kind, frame []byte) error {
	// By repeating the first frame of a level, a client asks the server to send its frames again.
	asksAgain := !h.Dialled() && h.levels[kind].received > 0 && bytes.HasPrefix(frame, []byte{dataFrame, 0, 0})
	switch {
	case asksAgain && !h.finished && h.answers < mostAnswers:
		h.answers++
		h.sendFrames(true)
		return nil
	case kind == Initial && h.levels[Handshake].read != nil:
		return nil // anybody can forge such a packet, so by now it must not be able to end the handshake
	case frame[0] == alertFrame && len(frame) == 2:
		return peerAlert(frame[1])
	case frame[0] != dataFrame || len(frame) <= dataHeaderLen || h.conn == nil:
		h.endpoint.drop(packet.DropForged, h.remote, "a frame that does not belong in a handshake")
		return nil
	case h.finished:
		return nil
	}
	data := h.levels[kind].take(frame)
	if len(data) == 0 {
		return nil
	}
	if !h.Dialled() && h.levels[Handshake].read == nil && h.endpoint.trust.given.GetConfigForClient != nil {
		h.clientHello = append(h.clientHello, data...)
	}
	if err := h.conn.HandleData(tlsLevels[kind], data); err != nil {
		return h.refuse(err)
	}
	return h.followTLS()
}

var tlsLevels = []tls.QUICEncryptionLevel{Initial: tls.QUICEncryptionLevelInitial, Handshake: tls.QUICEncryptionLevelHandshake}

// followTLS handles the events that TLS has queued. It lists the session before it sends the last frames,
// since the peer answers those frames with a packet of the session.
func (h *handshake) followTLS() error {
	done := false
	for event := h.conn.NextEvent(); event.Kind != tls.QUICNoEvent; event = h.conn.NextEvent() {
		if err := h.follow(event); err != nil {
			return h.refuse(err)
		}
		done = done || event.Kind == tls.QUICHandshakeDone
	}
	if done {
		if err := h.finish(); err != nil {
			return h.refuse(err)
		}
		h.finished = true
	}
	h.sendFrames(false)
	return nil
}

// finish lists the session. A peer could otherwise escape [Endpoint.End] by holding back the end of a
// handshake in which it has been verified already.
func (h *handshake) finish() error {
	e := h.endpoint
	e.trust.identify(h.Session, h.conn.ConnectionState())
	h.refresh(h.began)
	for {
		if err := e.list(h); !errors.Is(err, errOvertaken) {
			return err
		}
		if err := cmp.Or(h.ctx.Err(), e.trust.verifyAgain(h.Session)); err != nil {
			return err
		}
	}
}

func (h *handshake) follow(event tls.QUICEvent) error {
	switch i := slices.Index(tlsLevels, event.Level); event.Kind {
	case tls.QUICSetReadSecret:
		if k := newKeys(event.Suite, slices.Clone(event.Data)); i < 0 {
			h.in.start(k)
		} else {
			h.levels[i].read = k
		}
	case tls.QUICSetWriteSecret:
		if k := newKeys(event.Suite, slices.Clone(event.Data)); i < 0 {
			h.out.keys = k
		} else {
			h.levels[i].write = k
		}
	case tls.QUICWriteData:
		return h.levels[i].add(event.Data) // i is valid: without tickets, TLS writes nothing later
	case tls.QUICTransportParameters:
		return h.checkParameters(event.Data)
	case tls.QUICErrorEvent:
		return event.Err
	default:
	}
	return nil
}

// sendFrames sends the frames that have not been sent yet. If again is set, it also resends all frames that
// the peer may lack.
func (h *handshake) sendFrames(again bool) {
	for kind := range h.levels {
		l := &h.levels[kind]
		if again && (Kind(kind) != Initial || !h.finished) {
			l.sent = 0
		}
		for ; l.sent < len(l.frames); l.sent++ {
			if err := h.sendFrame(Kind(kind), h.peerID, l.frames[l.sent]); errors.Is(err, link.ErrTooLarge) {
				h.tell(err) // any other failure is like a loss
			}
		}
	}
}

func (h *handshake) sendFrame(kind Kind, to ID, frame []byte) error {
	l := &h.levels[kind]
	l.number++
	return h.endpoint.sendLong(h.local, h.remote, sealLong(l.write, Header{kind, to, h.id}, l.number-1, frame))
}

func (e *Endpoint) sendLong(from, to netip.AddrPort, datagram []byte) error {
	return e.cfg.Send(&link.Batch{Envelope: link.Envelope{Src: from, Dst: to}, Buf: datagram})
}

// refuse tells the peer that this end gives up, twice in case of loss, and returns the error.
func (h *handshake) refuse(err error) error {
	if h.ctx.Err() != nil || errors.Is(err, errStillKnown) {
		return err
	}
	alert, ok := errors.AsType[tls.AlertError](err)
	if errors.Is(err, errLongFlight) {
		alert = recordOverflow
	} else if !ok {
		alert = internalError
	}
	kind := Initial
	if l := &h.levels[Handshake]; l.write != nil && (h.Dialled() || l.sent > 0) { // the peer has these keys too
		kind = Handshake
	}
	for range 2 {
		_ = h.sendFrame(kind, h.peerID, []byte{alertFrame, byte(alert)}) // if both fail, the peer times out
	}
	return h.endpoint.trust.explain(err)
}

// These are alerts of TLS. It never sends the first over QUIC, which has no records.
const recordOverflow, internalError = 22, 80

func peerAlert(code byte) error {
	if code == recordOverflow {
		return fmt.Errorf("%w: at the peer, %w", link.ErrEncryption, errLongFlight)
	}
	return fmt.Errorf("%w: the peer has refused the handshake: %w", link.ErrEncryption, tls.AlertError(code))
}

// The transport parameters repeat what the packet headers say, so that TLS authenticates it. They are the
// sender's ID, the receiver's ID, the receiver's ID for the session to replace (or 0), and a digest of the
// two addresses. If the two ends compute different digests, there is NAT between them. A byte of flags may
// follow.
const (
	parametersLen = 4 * idLen
	renewsFlag    = 1 // the sender obeys the signal to renew
)

var (
	errParameters = errors.New("the handshake was made for other packets than it has come in")
	errStillKnown = errors.New("the session that the handshake is to replace is in order")
)

func (h *handshake) parameters() []byte {
	ids := h.predecessorID().append(h.peerID.append(h.id.append(nil)))
	return slices.Concat(ids, digestOf(h.local, h.remote), []byte{renewsFlag})
}

func (h *handshake) predecessorID() ID {
	if h.predecessor == nil {
		return 0
	}
	return h.predecessor.peerID
}

// checkParameters checks the peer's transport parameters. It ignores extra bytes, which a later version may
// add.
func (h *handshake) checkParameters(p []byte) error {
	switch {
	case len(p) < parametersLen || idAt(p) != h.peerID || idAt(p[idLen:]) != h.id:
		return errParameters
	case h.endpoint.stillHas(idAt(p[2*idLen:])):
		return errStillKnown
	}
	h.translated = !slices.Equal(p[3*idLen:parametersLen], digestOf(h.remote, h.local))
	h.peerRenews = len(p) > parametersLen && p[parametersLen]&renewsFlag != 0
	return nil
}

func (e *Endpoint) stillHas(id ID) bool {
	s := e.session(id)
	return s != nil && s.Err() == nil
}

func digestOf(src, dst netip.AddrPort) []byte {
	sum := sha256.Sum256(appendAddr(appendAddr(nil, src), dst))
	return sum[:idLen]
}

func appendAddr(b []byte, addr netip.AddrPort) []byte {
	ip := addr.Addr().As16()
	return append(append(b, ip[:]...), byte(addr.Port()>>8), byte(addr.Port()))
}
