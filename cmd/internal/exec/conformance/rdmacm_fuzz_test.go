//go:build linux && (amd64 || arm64)

package conformance

import (
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/rdmacm"
	"github.com/goroce/roce/cmd/internal/exec/uverbs"
)

func cmCommand[In any](number abi.CMCommand, in In) []byte {
	h := abi.CMHeader{Command: number, In: uint16(abi.Len[In]()), Out: responseRoom}
	return slices.Concat(abi.Bytes(&h), abi.Bytes(&in))
}

// The handles that the device gives out, in order, in a conversation.
const listenerID, dialerID, requestID abi.Handle = 1, 2, 3

// conversation returns the commands by which a program connects to itself, and then all others.
func conversation(space abi.PortSpace) (connecting, others [][]byte) {
	service := abi.SockaddrOf(netip.AddrPortFrom(deviceAddr, 7000))
	create, event := cmCommand(abi.CMCreateID, abi.CreateID{Tag: 1, Space: space}), cmCommand(abi.CMGetEvent, abi.Address(0))
	offer, answer := abi.ConnParam{QPN: 17, PrivateLen: 5, Valid: 1}, abi.ConnParam{QPN: 18, Valid: 1}
	connecting = [][]byte{
		create, create,
		cmCommand(abi.CMBindIP, abi.BindIP{Addr: service, ID: listenerID}), cmCommand(abi.CMListen, abi.Order{ID: listenerID}),
		cmCommand(abi.CMResolveIP, abi.ResolveIP{Dst: service, ID: dialerID}), event,
		cmCommand(abi.CMResolveRoute, abi.Order{ID: dialerID}), event,
		cmCommand(abi.CMConnect, abi.Connect{ConnParam: offer, ID: dialerID}), event,
		cmCommand(abi.CMAccept, abi.Accept{Tag: 1, ConnParam: answer, ID: requestID}), event,
	}
	if space == abi.SpaceTCP {
		connecting = append(connecting, cmCommand(abi.CMAccept, abi.Accept{ID: dialerID}), event)
	}
	group := abi.SockaddrOf(netip.MustParseAddrPort("239.1.1.1:0"))
	for id := listenerID; id <= requestID+1; id++ {
		others = append(others, event,
			cmCommand(abi.CMAccept, abi.Accept{ID: id}), cmCommand(abi.CMReject, abi.Reject{ID: id}),
			cmCommand(abi.CMNotify, abi.Order{ID: id, Argument: 4}), cmCommand(abi.CMDisconnect, id),
			cmCommand(abi.CMSetOption, abi.SetOption{ID: id, Length: 1}), cmCommand(abi.CMSetOption, abi.SetOption{ID: id, Name: abi.OptionReuseAddr, Length: 4}),
			cmCommand(abi.CMWriteEvent, abi.WriteEvent{ID: id, Type: abi.UserEvent}), cmCommand(abi.CMJoinIP, abi.JoinIP{Group: group, ID: id}))
		for _, number := range []abi.CMCommand{abi.CMDestroyID, abi.CMQueryRoute, abi.CMInitQPAttr, abi.CMLeave, abi.CMMigrateID} {
			others = append(others, cmCommand(number, abi.Question{ID: id}))
		}
		for state := range uint32(3) {
			others = append(others, cmCommand(abi.CMInitQPAttr, abi.Question{ID: id, Argument: 1 + state}))
		}
	}
	return connecting, others
}

// FuzzRdmaCM breaks off a correct conversation at some point, and goes on with wrong
// commands on two channels. The device must neither fail nor hang, and must end its goroutines.
func FuzzRdmaCM(f *testing.F) {
	addRandomTapes(f)
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			cfg := openDevice(t)
			verbs := uverbs.New(cfg)
			port := &rdmacm.Port{Engine: cfg.Engine, Addr: deviceAddr, GUID: verbs.GUID(), State: verbs.State}
			device, p, choices := rdmacm.New([]*rdmacm.Port{port}, faults.NewFabric(0).Has, cfg.Calls, zap.NewNop()), newProgram(t), tape(input)
			for range 2 {
				channel, _, err := device.Open(p)
				check(t, err)
				p.files = append(p.files, channel)
			}
			defer p.exit()
			connecting, others := conversation(pick(&choices, abi.SpaceTCP, abi.SpaceUDP))
			for _, command := range connecting[:min(int(choices.next()%20), len(connecting))] {
				check(t, p.files[0].Write(p, command))
				time.Sleep(time.Millisecond)
			}
			all := slices.Concat(connecting, others)
			for n := 0; len(choices) > 0 && n < 100; n++ {
				_ = p.files[choices.next()/224].Write(p, choices.spoil(pick(&choices, all...)))
				if device.IDs(port); choices.next() == 255 {
					verbs.Remove()
					device.Remove(port)
				}
				time.Sleep(pick(&choices, 0, 0, time.Millisecond, time.Millisecond, 2*time.Second))
			}
		})
	})
}
