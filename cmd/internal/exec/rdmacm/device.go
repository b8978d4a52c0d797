//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"errors"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/faults"
)

// The limits of all programs on a host together.
const maxIDs, maxGroups = 1 << 16, 1 << 10

// A Device is a host's rdma_cm device. It is safe for concurrent use.
type Device struct {
	ports   []*Port
	isInJob func(netip.Addr) bool
	calls   *faults.Calls
	log     *zap.Logger

	// mu guards what follows, and all channels and IDs. It is held during calls on the connection
	// manager, which never calls back.
	mu        sync.Mutex
	ids       map[abi.Handle]*id
	groups    map[abi.Handle]*group
	last      abi.Handle
	bound     map[service][]*id
	listeners map[service]*listener
}

// New returns the device for a host with some ports. It asks isInJob whether an address is that of any host's device.
func New(ports []*Port, isInJob func(netip.Addr) bool, calls *faults.Calls, log *zap.Logger) *Device {
	return &Device{
		ports: ports, isInJob: isInJob, calls: calls, log: log,
		ids: make(map[abi.Handle]*id), groups: make(map[abi.Handle]*group),
		bound: make(map[service][]*id), listeners: make(map[service]*listener),
	}
}

// Open returns a new event channel, and the pipe that its program is to see as the device's file.
func (d *Device) Open(caller child.Caller) (child.File, *os.File, error) {
	pipe, err := child.NewPipe()
	if err != nil {
		return nil, nil, err
	}
	return &channel{Device: d, owner: caller.Process(), owned: make(map[*id]struct{}), pipe: pipe, arrived: make(chan struct{})}, pipe.Sink, nil
}

func (d *Device) newHandle() abi.Handle {
	for d.last++; d.last == 0 || d.ids[d.last] != nil || d.groups[d.last] != nil; d.last++ {
	}
	return d.last
}

// A command describes how to carry out one kind of command. Its run is called with the device's lock held.
type command struct {
	name string // of the librdmacm call
	in   int    // the length of its body
	run  func(*channel, *request) error
}

// A request is a command that has been written.
type request struct {
	child.Caller
	body []byte
	room int // for the response
}

// respond writes as much of a response as the program has room for. Older versions of librdmacm expect
// shorter forms of some responses.
func (r *request) respond(to abi.Address, response []byte) error {
	return r.Write(response[:min(len(response), r.room)], to)
}

func define[In any](name string, f func(*channel, *request, *In) error) command {
	return command{name, abi.Len[In](), func(ch *channel, r *request) error {
		in, _ := abi.Read[In](r.body)
		return f(ch, r, &in)
	}}
}

// onID is like define, for a command that acts on an ID. handleOf extracts the ID's handle from the body.
func onID[In any](name string, handleOf func(*In) abi.Handle, f func(*id, *request, *In) error) command {
	return define(name, func(ch *channel, r *request, in *In) error {
		i, err := ch.find(handleOf(in))
		switch {
		case err != nil:
			return err
		case i.state == removed && name != destroyName:
			return child.Refuse(syscall.ENODEV, "the ID's device is removed")
		}
		return f(i, r, in)
	})
}

const destroyName = "rdma_destroy_id"

func asked(in *abi.Question) abi.Handle { return in.ID }
func ordered(in *abi.Order) abi.Handle  { return in.ID }

var commands = map[abi.CMCommand]command{
	abi.CMCreateID:     define("rdma_create_id", (*channel).createID),
	abi.CMGetEvent:     define("rdma_get_cm_event", (*channel).getEvent),
	abi.CMMigrateID:    define("rdma_migrate_id", (*channel).migrate),
	abi.CMLeave:        define("rdma_leave_multicast", (*channel).leave),
	abi.CMDestroyID:    onID(destroyName, asked, (*id).destroy),
	abi.CMBindIP:       onID("rdma_bind_addr", func(in *abi.BindIP) abi.Handle { return in.ID }, (*id).bindIP),
	abi.CMResolveIP:    onID("rdma_resolve_addr", func(in *abi.ResolveIP) abi.Handle { return in.ID }, (*id).resolveAddr),
	abi.CMResolveRoute: onID("rdma_resolve_route", ordered, (*id).resolveRoute),
	abi.CMQueryRoute:   onID("a query of the route", asked, (*id).queryRoute),
	abi.CMSetOption:    onID("rdma_set_option", func(in *abi.SetOption) abi.Handle { return in.ID }, (*id).setOption),
	abi.CMListen:       onID("rdma_listen", ordered, (*id).listen),
	abi.CMConnect:      onID("rdma_connect", func(in *abi.Connect) abi.Handle { return in.ID }, (*id).connect),
	abi.CMAccept:       onID("rdma_accept", func(in *abi.Accept) abi.Handle { return in.ID }, (*id).accept),
	abi.CMReject:       onID("rdma_reject", func(in *abi.Reject) abi.Handle { return in.ID }, (*id).reject),
	abi.CMNotify:       onID("rdma_notify", ordered, (*id).notify),
	abi.CMDisconnect:   onID("rdma_disconnect", func(in *abi.Object) abi.Handle { return in.Handle }, (*id).disconnect),
	abi.CMInitQPAttr:   onID("rdma_init_qp_attr", asked, (*id).initQPAttr),
	abi.CMWriteEvent:   onID("rdma_write_cm_event", func(in *abi.WriteEvent) abi.Handle { return in.ID }, (*id).writeEvent),
	abi.CMJoinIP:       onID("rdma_join_multicast", func(in *abi.JoinIP) abi.Handle { return in.ID }, (*id).join),
}

// Write implements [child.File].
func (ch *channel) Write(caller child.Caller, written []byte) (err error) {
	h, whole := abi.Read[abi.CMHeader](written)
	r := &request{Caller: caller, body: written[min(len(written), abi.Len[abi.CMHeader]()):], room: int(h.Out)}
	c, known := commands[h.Command]
	switch {
	case !known:
		c.name, err = "a command of rdma_cm", child.Refuse(syscall.ENOSYS, "the device does not have command %d", h.Command)
	case !whole || len(r.body) < max(int(h.In), c.in):
		err = child.Invalid("the command is too short")
	default:
		ch.mu.Lock()
		if ch.pipe == nil {
			err = errReleased
		} else if err = ch.calls.Count(c.name, ""); err == nil {
			err = c.run(ch, r)
		}
		ch.mu.Unlock()
	}
	if err != nil && h.Command != abi.CMGetEvent && !errors.Is(err, errInfiniBand) {
		ch.log.Warn(c.name+" is refused", zap.String("errno", child.ErrnoName(err)), zap.String("why", err.Error()))
	}
	return err
}
