package netlink

import (
	"bytes"
	"io"
	"net/netip"
	"slices"
	"testing"

	"github.com/goroce/roce/cmd/internal/exec/status"
)

type twoDevices struct{}

func (twoDevices) Devices(bool) []status.Device {
	resources := status.Resources{
		QueuePairs: []status.QP{{QPN: 17}, {QPN: 18}}, Regions: make([]status.Region, 1), PDs: make([]status.Object, 1), CQs: make([]status.CQ, 1),
		Contexts: make([]status.Object, 1), SRQs: make([]status.Object, 1), IDs: []status.ID{{Src: netip.MustParseAddrPort("10.0.0.1:7")}},
	}
	return []status.Device{{Name: "rxe3", Index: 3, Resources: resources}, {Name: "rxe4", Index: 4, State: status.Removed}, {Name: "rxe5", Index: 5}}
}

func exchange(datagram []byte) (headers []header, bodies [][]byte, whole bool) {
	var replies bytes.Buffer
	Serve(struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(datagram), &replies}, func() uint32 { return 77 }, twoDevices{})
	length := 0
	for h, body := range messages(replies.Bytes()) {
		headers, bodies, length = append(headers, h), append(bodies, body), length+int(h.Length)
	}
	return headers, bodies, length == replies.Len()
}

func request(kind, flags uint16, values ...[]byte) []byte {
	return header{Type: kind, Flags: flagRequest | flags, Seq: 9}.with(slices.Concat(values...))
}

func TestReplies(t *testing.T) {
	for name, c := range map[string]struct {
		request []byte
		types   []uint16
		err     errno
	}{
		"all devices":      {request(getDevice, flagDump|flagAck), []uint16{getDevice, getDevice, typeDone}, 0},
		"one port":         {request(getPort, flagAck, deviceIndex.u32(5), portIndex.u32(1)), []uint16{getPort, typeError}, 0},
		"no such port":     {request(getPort, 0, deviceIndex.u32(5), portIndex.u32(2)), []uint16{typeError}, errInvalid},
		"a removed device": {request(getDevice, 0, deviceIndex.u32(4)), []uint16{typeError}, errInvalid},
		"all queue pairs":  {request(getQueuePairs, flagDump, deviceIndex.u32(3)), []uint16{getQueuePairs, getQueuePairs, typeDone}, 0},
		"one queue pair":   {request(getQueuePairs, flagAck, deviceIndex.u32(3), localQPN.u32(18)), []uint16{getQueuePairs, typeError}, 0},
		"no such one":      {request(getQueuePairs, 0, deviceIndex.u32(3), localQPN.u32(19)), []uint16{typeError}, errInvalid},
		"a change":         {request(deleteLink, 0, deviceIndex.u32(3)), []uint16{typeError}, errNotPermitted},
		"umad":             {request(getDeviceFile, 0, deviceIndex.u32(3), fileType.text("umad")), []uint16{typeError}, errNoEntry},
	} {
		headers, bodies, _ := exchange(c.request)
		if !slices.EqualFunc(headers, c.types, func(h header, kind uint16) bool { return h.Type == kind && h.Seq == 9 && h.Port == 77 }) {
			t.Errorf("%s: the replies are %+v", name, headers)
		} else if last := bodies[len(bodies)-1]; !bytes.HasPrefix(last, encode(-c.err)) {
			t.Errorf("%s: the last reply is %x, want error %d", name, last, c.err)
		}
	}
}

// FuzzNetlink wants whole messages in reply to anything.
func FuzzNetlink(f *testing.F) {
	for kind := getDevice; kind <= getSRQs+1; kind++ {
		f.Add(request(kind, flagDump))
		f.Add(slices.Concat(request(kind, flagAck, deviceIndex.u32(3), fileType.text("uverbs"), pdNumber.u32(0)), request(kind, 0, deviceIndex.u8(3))))
	}
	f.Fuzz(func(t *testing.T, datagram []byte) {
		if _, _, whole := exchange(datagram); !whole {
			t.Error("a reply is malformed")
		}
	})
}
