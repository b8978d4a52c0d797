// Package netlink answers RDMA netlink, by which libibverbs finds devices and the rdma tool lists them and their
// resources. It changes nothing: as for a user without privilege, such requests are refused.
//
// Anything in a program's requests may be wrong or hostile.
package netlink

import (
	"encoding/binary"
	"io"
	"slices"
	"strings"

	"github.com/goroce/roce/cmd/internal/exec/status"
)

// A Host is what a program can ask about. Its methods are called from any goroutine.
type Host interface {
	// Devices returns the host's devices. Listing their resources takes time, and so is optional.
	Devices(withResources bool) []status.Device
}

// Serve answers the requests that come on a socket, until that is closed. Each read and write is a datagram.
// Port returns the address that the program's end has.
func Serve(socket io.ReadWriter, port func() uint32, h Host) {
	const longestRequest = 4096
	for datagram := make([]byte, longestRequest); ; {
		n, err := socket.Read(datagram)
		if err != nil {
			return
		}
		for request, body := range messages(datagram[:n]) {
			for _, reply := range respond(request, body, port(), h) {
				if _, err := socket.Write(reply); err != nil {
					return
				}
			}
		}
	}
}

// An errno is an error number of Linux.
type errno int32

const errNotPermitted, errNoEntry, errInvalid errno = 1, 2, 22

// respond returns the messages that answer a request.
func respond(request header, body []byte, port uint32, h Host) (replies [][]byte) {
	if request.Flags&flagRequest == 0 {
		return nil
	}
	q := query{parse(body), request.Flags&flagDump == flagDump, h}
	reply := header{Type: request.Type, Seq: request.Seq, Port: port}
	if q.dumps {
		reply.Flags = flagMulti
	}
	bodies, err := q.answer(request.Type)
	for _, body := range bodies {
		replies = append(replies, reply.with(body))
	}
	switch {
	case q.dumps && err == 0:
		reply.Type = typeDone
		return append(replies, reply.with(encode(err)))
	case err != 0 || request.Flags&flagAck != 0:
		reply.Type, reply.Flags = typeError, flagCapped
		return append(replies, reply.with(append(encode(-err), encode(request)...)))
	}
	return replies
}

// The types of request.
const (
	getDevice uint16 = 5<<10 + 1 + iota
	setDevice
	newLink
	deleteLink
	getPort
	getSystem
	setSystem
	_
	getResources
	getQueuePairs
	getIDs
	getCQs
	getRegions
	getPDs
	getDeviceFile
	setStatistics
	getStatistics
	deleteStatistics
	_
	_
	_
	getContexts
	getSRQs
)

// The attributes of devices and of the system.
const (
	deviceIndex, deviceName, portIndex, capabilities attribute = 1, 2, 3, 4
	nodeGUID, imageGUID                              attribute = 6, 7
	portState, physicalState, nodeType               attribute = 12, 13, 14
	interfaceIndex, interfaceName                    attribute = 50, 51
	namespaceMode, protocol                          attribute = 66, 67
	fileType, fileName, fileABI, fileNumber, driver  attribute = 69, 70, 71, 72, 73
	countersOf                                       attribute = 75
	counters, counter, counterName, counterValue     attribute = 80, 81, 82, 83
	moderation, copyOnFork                           attribute = 84, 93
)

const thePort = 1

type query struct {
	values map[attribute][]byte
	dumps  bool // it asks for all that there are
	host   Host
}

func (q query) number(a attribute) (n uint32, given bool) {
	_, err := binary.Decode(q.values[a], host, &n)
	return n, err == nil
}

func (q query) answer(request uint16) (bodies [][]byte, _ errno) {
	kind, _, _ := strings.Cut(string(q.values[fileType]), "\x00")
	switch request {
	case setDevice, newLink, deleteLink, setSystem, setStatistics, deleteStatistics:
		return nil, errNotPermitted
	case getSystem:
		// A child's copy of a page never takes the place of its parent's, so ibv_fork_init is needless.
		const shared = 1
		return [][]byte{slices.Concat(namespaceMode.u8(shared), copyOnFork.u8(1))}, 0
	case getDeviceFile:
		if kind == "rdma_cm" {
			return [][]byte{deviceFile(kind, status.CMMajor, status.CMMinor, status.CMABI)}, 0
		}
		if kind != "uverbs" {
			return nil, errNoEntry
		}
	}
	describe, isList := q.describer(request)
	index, named := q.number(deviceIndex)
	if port, given := q.number(portIndex); describe == nil || given && port != thePort || !named && !q.dumps {
		return nil, errInvalid
	}
	found := !named
	for _, d := range q.host.Devices(isList) {
		if d.State != status.Removed && (!named || uint32(d.Index) == index) {
			bodies, found = append(bodies, describe(&d)...), true
		}
	}
	if !found || !q.dumps && len(bodies) == 0 {
		return nil, errInvalid
	}
	return bodies, 0
}

// describer returns what answers a request for one device, or nil, and whether that needs its resources.
func (q query) describer(request uint16) (describe func(*status.Device) [][]byte, needsResources bool) {
	if list, known := lists[request]; known {
		return func(d *status.Device) [][]byte { return q.list(d, list) }, true
	}
	one := map[uint16]func(*status.Device) []byte{
		getDevice: describeDevice, getPort: describePort, getResources: summarise, getStatistics: statistics, getDeviceFile: verbsFile,
	}[request]
	if one == nil || q.values[countersOf] != nil { // no counter is bound to a queue pair
		return nil, false
	}
	return func(d *status.Device) [][]byte { return [][]byte{append(identify(d), one(d)...)} }, request == getResources
}

func identify(d *status.Device) []byte {
	return slices.Concat(deviceIndex.u32(uint32(d.Index)), deviceName.text(d.Name))
}

func describeDevice(d *status.Device) []byte {
	const channelAdapter, ports = 1, 1
	guid := binary.BigEndian.Uint64(d.GUID[:])
	return slices.Concat(portIndex.u32(ports), capabilities.u64(d.Capabilities), nodeGUID.u64(guid), imageGUID.u64(guid),
		nodeType.u8(channelAdapter), moderation.u8(0), protocol.text("roce"))
}

func describePort(d *status.Device) []byte {
	logical, physical := d.State.Numbers()
	return slices.Concat(portIndex.u32(thePort), portState.u8(logical), physicalState.u8(physical),
		interfaceIndex.u32(uint32(d.InterfaceIndex)), interfaceName.text(d.Interface))
}

func statistics(d *status.Device) []byte {
	var all [][]byte
	for _, name := range status.OfRxe {
		all = append(all, counter.of(counterName.text(string(name)), counterValue.u64(d.Counters[name])))
	}
	return slices.Concat(portIndex.u32(thePort), counters.of(all...))
}

func verbsFile(d *status.Device) []byte {
	const rxe = 14
	return append(driver.u32(rxe), deviceFile(d.VerbsName(), status.VerbsMajor, d.VerbsMinor(), status.VerbsABI)...)
}

// deviceFile takes a minor number below 256.
func deviceFile(name string, major, minor uint32, abi uint64) []byte {
	return slices.Concat(fileName.text(name), fileNumber.u64(uint64(major<<8|minor)), fileABI.u64(abi))
}
