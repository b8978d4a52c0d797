package seal

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"net/netip"
	"time"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// This file is the server's end of a handshake.
//
// A client first asks for a retry. The server answers with one, which is shorter than the request and holds the
// server's ID for the session. That ID is a MAC of the client's address. The server therefore keeps no state,
// and sends nothing more, until the client repeats the ID and so proves that it receives at that address.
// Section 8.1 of RFC 9000 describes this use of a Retry and of an ID.

// These limit the handshakes that peers may have under way: in all, and from one host.
const maxAccepting, maxAcceptingPerHost = 256, 64

// hostOf returns the prefix that counts as one host: a whole IPv4 address, or an IPv6 /64.
func hostOf(addr netip.AddrPort) netip.Prefix {
	return netip.PrefixFrom(addr.Addr(), min(addr.Addr().BitLen(), 64)).Masked()
}

// epoch returns the number of the current period of handshakeTime. An ID that is given out in one epoch is
// accepted in that epoch and the next.
func (e *Endpoint) epoch() ID { return ID(time.Since(e.opened)/handshakeTime) + 1 }

func (e *Endpoint) idFor(arrived link.Envelope, client, epoch ID) ID {
	mac := hmac.New(sha256.New, e.secret[:])
	mac.Write(epoch.append(client.append(appendAddr(appendAddr(nil, arrived.Src), arrived.Dst))))
	return max(idAt(mac.Sum(nil)), 1)
}

// retryID returns the ID for a client. One that is in use outlasts its epoch, since a client that repeats its
// request would take another for the sign of a restart.
func (e *Endpoint) retryID(arrived link.Envelope, client ID) ID {
	epoch := e.epoch()
	id, former := e.idFor(arrived, client, epoch), e.idFor(arrived, client, epoch-1)
	e.mu.RLock()
	defer e.mu.RUnlock()
	if e.handshakes[former] != nil || e.sessions[former] != nil {
		return former
	}
	return id
}

func (e *Endpoint) sendRetry(arrived link.Envelope, header Header, datagram []byte) {
	fromClient, fromServer := initialKeys(header.Src)
	frame := openLong(fromClient, datagram)
	id := e.retryID(arrived, header.Src)
	switch {
	case len(frame) <= idLen || frame[0] != requestFrame || header.Src == 0:
		e.drop(packet.DropForged, arrived.Src, "")
	case !arrived.CanAnswer() || arrived.Dst.Port() != e.cfg.Port:
		e.drop(packet.DropWrongAddress, arrived.Src, "a retry request")
	case e.session(id) != nil:
		e.drop(packet.DropReplayed, arrived.Src, "a retry request")
	case e.stillHas(idAt(frame[1:])): // the old session is alive, as the client's pings will show
	default:
		// The client asks again if this fails.
		_ = e.sendLong(arrived.Dst, arrived.Src, sealLong(fromServer, Header{Initial, header.Src, id}, 0, []byte{retryFrame}))
	}
}

// handshakeFor returns the handshake that a packet belongs to, and starts a new one if the packet has a valid
// ID from a retry. Otherwise it returns the reason to drop the packet.
func (e *Endpoint) handshakeFor(arrived link.Envelope, header Header) (*handshake, packet.DropReason) {
	epoch, host := e.epoch(), hostOf(arrived.Src)
	proves := header.Kind == Initial && (header.Dst == e.idFor(arrived, header.Src, epoch) || header.Dst == e.idFor(arrived, header.Src, epoch-1))
	e.mu.Lock()
	defer e.mu.Unlock()
	switch h := e.handshakes[header.Dst]; {
	case h != nil && !h.Dialled() && (arrived.Src != h.remote || header.Src != h.peerID):
		return nil, packet.DropWrongAddress
	case h != nil:
		return h, ""
	case e.sessions[header.Dst] != nil:
		return nil, packet.DropReplayed
	case !proves || e.ctx.Err() != nil:
		return nil, packet.DropUnknownSession
	case e.accepting >= maxAccepting || e.accepts[host] >= maxAcceptingPerHost:
		return nil, packet.DropRefused
	}
	h := e.newHandshake(target{local: arrived.Dst, remote: arrived.Src}, header.Dst, header.Src)
	e.accepting++
	e.accepts[host]++
	e.running.Go(func() { h.endAccept(h.accept()) })
	return h, ""
}

func (h *handshake) accept() error {
	defer h.unregister()
	initial := &h.levels[Initial]
	initial.read, initial.write = initialKeys(h.peerID)
	initial.number = 1 // the retry took number 0
	err := h.startTLS()
	for err == nil && !h.finished {
		select {
		case datagram := <-h.inbox:
			if header, frame := h.receive(datagram); frame != nil {
				err = h.take(header.Kind, frame)
			}
		case <-h.ctx.Done():
			err = h.ctx.Err()
		}
	}
	return err
}

func (h *handshake) endAccept(err error) {
	switch e := h.endpoint; {
	case err == nil:
		h.signal(pong, 0, netip.AddrPort{}) // tells the client that it is accepted
	case errors.Is(err, context.DeadlineExceeded):
		e.drop(packet.DropHandshake, h.remote, "the client has not finished in time")
	case e.ctx.Err() == nil:
		e.drop(packet.DropHandshake, h.remote, err.Error())
	}
}
