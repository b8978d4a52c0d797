//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/internal/cm"
	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/enum"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/packet/mad"
)

// A state is how far an ID has come.
type state uint8

const (
	idle state = iota
	bound
	listening
	addrResolved
	routeResolved
	asking    // it has sent a request
	answered  // the reply has come, and the program is readying its queue pair
	requested // it is a peer's request, which awaits the program's decision
	accepted
	connected
	ended
	removed // its device is
	destroyed
)

func (s state) String() string {
	return enum.Name(s, map[state]string{
		idle: "idle", bound: "bound", listening: "listening", addrResolved: "resolved to an address", routeResolved: "resolved to a route",
		asking: "connecting", answered: "answered", requested: "an undecided request", accepted: "accepted",
		connected: "connected", ended: "ended", removed: "without its device",
	}, "state")
}

// An id is librdmacm's rdma_cm_id, the counterpart of a socket. Device.mu guards it.
type id struct {
	*Device
	channel *channel
	handle  abi.Handle
	tag     abi.Tag // 0 for a request that has not been accepted
	space   abi.PortSpace
	state   state

	read        uint32 // events that the program has taken
	unread      int
	memberships int

	// The options.
	trafficClass uint8
	reuseAddr    bool
	oneFamily    *bool // RDMA_OPTION_ID_AFONLY, if it was set
	ackTimeout   *mad.Timeout

	port     *Port          // that it is tied to, or nil
	src, dst netip.AddrPort // as the program sees them
	hasPort  bool           // src's port is reserved for this ID
	route    engine.Route   // from addrResolved on

	listener *listener
	exchange *cm.Exchange
	psn      packet.PSN // the first sequence number that this side expects
	req      *mad.REQ   // the connection request, whichever side sent it
	peer     *mad.Offer // the peer's parameters, once they are known
}

// errInfiniBand is routine, and is not logged. librdmacm tries InfiniBand's own port space when it starts,
// and after this error uses only its commands for IP addresses.
var errInfiniBand = child.Invalid("the device has only the port spaces RDMA_PS_TCP and RDMA_PS_UDP")

func (ch *channel) createID(r *request, in *abi.CreateID) error {
	if in.Space != abi.SpaceTCP && in.Space != abi.SpaceUDP {
		return errInfiniBand
	}
	i, err := ch.newID(in.Space)
	if err != nil {
		return err
	}
	i.tag = in.Tag
	if err = r.respond(in.Response, abi.Bytes(&abi.Object{Handle: i.handle})); err != nil {
		i.close()
	}
	return err
}

func (ch *channel) newID(space abi.PortSpace) (*id, error) {
	if len(ch.ids) >= maxIDs {
		return nil, child.Refuse(syscall.ENOMEM, "the device allows %d IDs", maxIDs)
	}
	i := &id{Device: ch.Device, channel: ch, handle: ch.newHandle(), space: space, psn: packet.PSN(rand.Uint32()) & packet.MaxPSN}
	ch.ids[i.handle], ch.owned[i] = i, struct{}{}
	return i, nil
}

// expect returns an error unless i is in a state.
func (i *id) expect(s state) error {
	if i.state != s {
		return child.Invalid("the ID is %v, but must be %v", i.state, s)
	}
	return nil
}

// raise queues an event, with a ConnParam or a DatagramParam if it has one. A request that the
// program has not accepted has no tag, and so no events.
func (i *id) raise(kind abi.CMEventType, status int32, param []byte) {
	if i.state != destroyed && i.tag != 0 {
		i.channel.add(i.newEvent(kind, status, param))
	}
}

func (i *id) newEvent(kind abi.CMEventType, status int32, param []byte) *event {
	e := &event{CMEvent: abi.CMEvent{Tag: i.tag, ID: i.handle, Type: kind, Status: status}, of: i, tally: &i.read}
	copy(e.Param[:], param)
	return e
}

func (i *id) destroy(r *request, in *abi.Question) error {
	i.close()
	return r.respond(in.Response, abi.Bytes(&abi.Destroyed{Events: i.read}))
}

// close frees the ID, and any incoming requests of it that the program has not seen yet. It tells the peer.
func (i *id) close() {
	if i.state == destroyed {
		return
	}
	if i.listener != nil {
		i.closeListener()
	}
	if x := i.exchange; x != nil {
		_ = x.Reject(mad.ReasonConsumer, nil) // fails unless x is an undecided request
		x.Abandon(net.ErrClosed)
		x.Disconnect(net.ErrClosed)
	}
	i.state = destroyed
	delete(i.ids, i.handle)
	delete(i.channel.owned, i)
	i.unbind()
	i.leaveAll()
	if i.unread == 0 {
		return
	}
	for _, e := range i.channel.takeAll(func(e *event) bool { return e.of == i }) {
		if e.request != nil {
			e.request.close()
		}
	}
}

func (i *id) setOption(r *request, in *abi.SetOption) error {
	lengths := map[uint32]uint32{abi.OptionTOS: 1, abi.OptionReuseAddr: 4, abi.OptionAFOnly: 4, abi.OptionAckTimeout: 1}
	length, known := lengths[in.Name]
	switch {
	case in.Level != 0 || !known:
		return child.Refuse(syscall.ENOSYS, "the device has no option %d at level %d", in.Name, in.Level)
	case in.Length != length:
		return child.Invalid("option %d has %d bytes, not %d", in.Name, length, in.Length)
	}
	var value uint32
	if err := r.Read(abi.Bytes(&value)[:length], in.Value); err != nil {
		return err
	}
	const longestTimeout = 31
	switch in.Name {
	case abi.OptionTOS:
		i.trafficClass = uint8(value)
	case abi.OptionReuseAddr:
		i.reuseAddr = value != 0
	case abi.OptionAckTimeout:
		if i.space != abi.SpaceTCP || value > longestTimeout {
			return child.Invalid("an ACK time-out is for connections, and at most %d", longestTimeout)
		}
		i.ackTimeout = new(mad.Timeout(value))
	case abi.OptionAFOnly:
		i.oneFamily = new(value != 0)
	}
	return nil
}
