package netlink

import (
	"net/netip"
	"slices"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/status"
)

// The attributes of resources.
const (
	summary, summaryEntry, summaryName, summaryCount attribute = 15, 16, 17, 18
	localQPN, remoteQPN, recvPSN, sendPSN, migration attribute = 21, 22, 23, 24, 25
	kind, state, pid                                 attribute = 26, 27, 28
	portSpace, source, destination                   attribute = 32, 33, 34
	entries, users                                   attribute = 37, 38
	length                                           attribute = 45
	pdNumber, cqNumber, regionNumber                 attribute = 60, 61, 62
	idNumber, contextNumber, srqNumber               attribute = 63, 64, 90
)

// A list is one kind of resource.
type list struct {
	name         string
	table        attribute // an entry's attribute is the next
	key          attribute // by which a request names one
	describeEach func(*status.Device) [][]byte
}

func each[T any](of func(*status.Device) []T, describe func(T) [][]byte) func(*status.Device) [][]byte {
	return func(d *status.Device) (all [][]byte) {
		for _, resource := range of(d) {
			all = append(all, slices.Concat(describe(resource)...))
		}
		return all
	}
}

func owner(o status.Object) []byte { return pid.u32(uint32(o.PID)) }

var lists = map[uint16]list{
	getPDs: {"pd", 46, pdNumber, each(func(d *status.Device) []status.Object { return d.PDs }, func(pd status.Object) [][]byte {
		return [][]byte{pdNumber.u32(pd.Number), users.u64(uint64(pd.Users)), contextNumber.u32(pd.Context), owner(pd)}
	})},
	getCQs: {"cq", 35, cqNumber, each(func(d *status.Device) []status.CQ { return d.CQs }, func(cq status.CQ) [][]byte {
		return [][]byte{
			cqNumber.u32(cq.Number), entries.u32(cq.Entries), users.u64(uint64(cq.Users)), moderation.u8(0), contextNumber.u32(cq.Context), owner(cq.Object),
		}
	})},
	getQueuePairs: {"qp", 19, localQPN, each(func(d *status.Device) []status.QP { return d.QueuePairs }, describeQP)},
	getIDs: {"cm_id", 30, idNumber, each(func(d *status.Device) []status.ID { return d.IDs }, func(id status.ID) [][]byte {
		return [][]byte{
			portIndex.u32(thePort), idNumber.u32(id.Number), state.u8(id.State), portSpace.u32(uint32(id.Space)),
			address(source, id.Src), address(destination, id.Dst), owner(id.Object),
		}
	})},
	// Linux shows keys only to an administrator.
	getRegions: {"mr", 40, regionNumber, each(func(d *status.Device) []status.Region { return d.Regions }, func(r status.Region) [][]byte {
		return [][]byte{regionNumber.u32(r.Number), length.u64(r.Length), pdNumber.u32(r.PD), owner(r.Object)}
	})},
	getContexts: {"ctx", 86, contextNumber, each(func(d *status.Device) []status.Object { return d.Contexts }, func(c status.Object) [][]byte {
		return [][]byte{contextNumber.u32(c.Number), owner(c)}
	})},
	getSRQs: {"srq", 88, srqNumber, each(func(d *status.Device) []status.Object { return d.SRQs }, func(s status.Object) [][]byte {
		const basic = 0
		return [][]byte{srqNumber.u32(s.Number), kind.u8(basic), pdNumber.u32(s.PD), owner(s)}
	})},
}

func describeQP(q status.QP) [][]byte {
	const datagram, migrated = 4, 0
	values := [][]byte{
		portIndex.u32(thePort), localQPN.u32(uint32(q.QPN)), kind.u8(q.TypeNumber), state.u8(q.StateNumber),
		sendPSN.u32(uint32(q.SendPSN)), pdNumber.u32(q.PD), owner(q.Object),
	}
	if q.TypeNumber != datagram {
		values = append(values, remoteQPN.u32(uint32(q.PeerQPN)), recvPSN.u32(uint32(q.RecvPSN)), migration.u8(migrated))
	}
	return values
}

func address(a attribute, addr netip.AddrPort) []byte {
	const storageLen = 128
	if !addr.IsValid() {
		return nil
	}
	s := abi.SockaddrOf(addr)
	return a.of(s[:], make([]byte, storageLen-len(s)))
}

func summarise(d *status.Device) []byte {
	var all [][]byte
	for _, request := range []uint16{getPDs, getCQs, getQueuePairs, getIDs, getRegions, getContexts, getSRQs} {
		l := lists[request]
		all = append(all, summaryEntry.of(summaryName.text(l.name), summaryCount.u64(uint64(len(l.describeEach(d))))))
	}
	return summary.of(all...)
}

// list returns a message for each of a device's resources of one kind, or for the one that q names.
func (q query) list(d *status.Device, l list) (bodies [][]byte) {
	for _, entry := range l.describeEach(d) {
		if q.dumps {
			bodies = append(bodies, slices.Concat(identify(d), l.table.of((l.table+1).of(entry))))
		} else if slices.Equal(parse(entry)[l.key], q.values[l.key]) {
			return [][]byte{append(identify(d), entry...)}
		}
	}
	return bodies
}
