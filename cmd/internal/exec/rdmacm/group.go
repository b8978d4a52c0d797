//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"maps"
	"net/netip"
	"syscall"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

// A group is an ID's membership of a multicast group. Unlike InfiniBand, RoCE has no subnet manager to ask,
// so joining only tells the program the group's address. librdmacm then attaches the queue pair to the group.
type group struct {
	of   *id
	read uint32 // events that the program has taken
}

func (i *id) join(r *request, in *abi.JoinIP) error {
	addr := in.Group.AddrPort().Addr().Unmap()
	switch {
	case i.space != abi.SpaceUDP || i.port == nil:
		return child.Invalid("only an ID of RDMA_PS_UDP that is bound to the device, or resolved, can join")
	case !addr.IsMulticast() || addr.Is4() != i.port.Addr.Is4():
		return child.Invalid("%v is no multicast group of the device's IP version", addr)
	case len(i.groups) >= maxGroups:
		return child.Refuse(syscall.ENOMEM, "the device allows %d memberships", maxGroups)
	}
	g, handle := &group{of: i}, i.newHandle()
	if err := r.respond(in.Response, abi.Bytes(&abi.Object{Handle: handle})); err != nil {
		return err
	}
	i.groups[handle] = g
	i.memberships++
	to := abi.DatagramParam{QPN: packet.MulticastQPN, QKey: transport.DatagramQKey, Vector: i.vector(netip.AddrPortFrom(addr, packet.Port))}
	e := i.newEvent(abi.MulticastJoin, 0, abi.Bytes(&to))
	e.Tag, e.ID, e.tally = in.Tag, handle, &g.read
	i.channel.add(e)
	return nil
}

func (ch *channel) leave(r *request, in *abi.Question) error {
	g := ch.groups[in.ID]
	if g == nil || g.of.channel != ch {
		return child.Refuse(syscall.ENOENT, "the channel has no membership %d", in.ID)
	}
	delete(ch.groups, in.ID)
	g.of.memberships--
	ch.takeAll(func(e *event) bool { return e.tally == &g.read })
	return r.respond(in.Response, abi.Bytes(&abi.Destroyed{Events: g.read}))
}

func (i *id) leaveAll() {
	if i.memberships > 0 {
		maps.DeleteFunc(i.groups, func(_ abi.Handle, g *group) bool { return g.of == i })
	}
}
