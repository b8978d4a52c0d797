//go:build linux && (amd64 || arm64)

package uverbs

import (
	"errors"
	"syscall"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/mr"
)

// This file takes commands apart, and writes their responses.

// A verb is how one command is carried out.
type verb struct {
	name    string // of the libibverbs call
	in, out int    // the lengths of its body and its response
	run     func(c *context, caller child.Caller, body []byte) (response []byte, _ error)

	provider int // how much of an extended response is the provider's part

	// A doorbell changes nothing that context.mu guards, so a read lock is enough, and it may be repeated. Its
	// body has a handle at an offset.
	isDoorbell bool
	handleAt   int
}

func define[In, Out any](name string, f func(*context, child.Caller, *In) (Out, error)) verb {
	return verb{name: name, in: abi.Len[In](), out: abi.Len[Out](), run: func(c *context, caller child.Caller, body []byte) ([]byte, error) {
		in, _ := abi.Read[In](body)
		out, err := f(c, caller, &in)
		return abi.Bytes(&out), err
	}}
}

func (v verb) doorbell(handleAt int) verb { v.isDoorbell, v.handleAt = true, handleAt; return v }

func (v verb) endingIn(provider int) verb { v.provider = provider; return v }

var verbs = map[abi.Command]verb{
	abi.CmdGetContext:        define("ibv_open_device", (*context).getContext),
	abi.CmdQueryDevice:       define("ibv_query_device", (*context).queryDevice),
	abi.CmdQueryPort:         define("ibv_query_port", (*context).queryPort),
	abi.CmdAllocPD:           define("ibv_alloc_pd", (*context).allocPD),
	abi.CmdDeallocPD:         define("ibv_dealloc_pd", discard[*domain]),
	abi.CmdCreateAH:          define("ibv_create_ah", (*context).createAH),
	abi.CmdDestroyAH:         define("ibv_destroy_ah", discard[*addressHandle]),
	abi.CmdRegMR:             define("ibv_reg_mr", (*context).regMR),
	abi.CmdDeregMR:           define("ibv_dereg_mr", (*context).deregMR),
	abi.CmdAllocMW:           define("ibv_alloc_mw", (*context).allocMW),
	abi.CmdDeallocMW:         define("ibv_dealloc_mw", discard[*window]),
	abi.CmdCreateCompChannel: define("ibv_create_comp_channel", (*context).createCompChannel),
	abi.CmdCreateCQ:          define("ibv_create_cq", (*context).createCQ),
	abi.CmdResizeCQ:          define("ibv_resize_cq", (*context).resizeCQ),
	abi.CmdDestroyCQ:         define("ibv_destroy_cq", (*context).destroyCQ),
	abi.CmdReqNotifyCQ:       define("ibv_req_notify_cq", (*context).notifyCQ).doorbell(0),
	abi.CmdCreateQP:          define("ibv_create_qp", (*context).createQP),
	abi.CmdQueryQP:           define("ibv_query_qp", (*context).queryQP),
	abi.CmdModifyQP:          define("ibv_modify_qp", (*context).modifyQP),
	abi.CmdDestroyQP:         define("ibv_destroy_qp", (*context).destroyQP),
	abi.CmdPostSend:          define("ibv_post_send", (*context).postSend).doorbell(abi.Len[abi.Address]()),
	abi.CmdAttachMcast:       define("ibv_attach_mcast", (*context).attach),
	abi.CmdDetachMcast:       define("ibv_detach_mcast", (*context).detach),
	abi.CmdCreateSRQ:         define("ibv_create_srq", (*context).createSRQ),
	abi.CmdCreateXSRQ:        define("ibv_create_srq_ex", (*context).createSRQExtended),
	abi.CmdModifySRQ:         define("ibv_modify_srq", (*context).modifySRQ),
	abi.CmdQuerySRQ:          define("ibv_query_srq", (*context).querySRQ),
	abi.CmdDestroySRQ:        define("ibv_destroy_srq", (*context).destroySRQ),

	abi.Extended | abi.CmdQueryDevice: define("ibv_query_device_ex", (*context).queryDeviceExtended),
	abi.Extended | abi.CmdCreateCQ:    define("ibv_create_cq_ex", (*context).createCQExtended).endingIn(abi.Len[abi.Mapping]()),
	abi.Extended | abi.CmdCreateQP:    define("ibv_create_qp_ex", (*context).createQPExtended).endingIn(abi.Len[abi.QPRings]()),
	abi.Extended | abi.CmdModifyQP:    define("ibv_modify_qp", (*context).modifyQP),
}

// A frame is a command without its headers.
type frame struct {
	body     []byte
	response abi.Address

	// room and providerRoom are the sizes of the program's buffers at that address. The provider's part of an
	// extended response starts after room bytes, even if our main part is shorter or longer than that.
	room, providerRoom int
}

func (v *verb) parse(h abi.Header, command []byte) (f frame, err error) {
	f.body = command[abi.Len[abi.Header]():]
	whole, length, needed := true, 4*int(h.InWords), v.out
	switch {
	case h.Command&abi.Extended != 0:
		var more abi.ExtendedHeader
		more, whole = abi.Read[abi.ExtendedHeader](f.body)
		f.body, f.response = f.body[min(len(f.body), abi.Len[abi.ExtendedHeader]()):], more.Response
		f.room, f.providerRoom, needed = 8*int(h.OutWords), 8*int(more.ProviderOutWords), 0
		length = len(command) - len(f.body) + 8*(int(h.InWords)+int(more.ProviderInWords))
	case v.out > 0:
		f.response, whole = abi.Read[abi.Address](f.body)
		f.body, f.room = f.body[min(len(f.body), abi.Len[abi.Address]()):], 4*int(h.OutWords)
	}
	switch {
	case !whole || length != len(command):
		return f, child.Invalid("the command has %d bytes, but its header says %d", len(command), length)
	case len(f.body) < v.in || f.room < needed || f.providerRoom < v.provider:
		return f, child.Refuse(syscall.ENOSPC, "the command, or the room for its response, is too short")
	}
	return f, nil
}

// Ring implements [child.Context].
func (c *context) Ring(caller child.Caller, command []byte) (rung bool, _ error) {
	h, whole := abi.Read[abi.Header](command)
	v := verbs[h.Command]
	if !whole || !v.isDoorbell {
		return false, nil
	}
	f, err := v.parse(h, command)
	if err != nil {
		return false, nil //nolint:nilerr // Write will refuse it
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	if handle, _ := abi.Read[abi.Handle](f.body[v.handleAt:]); c.objects[handle] == nil {
		return false, nil
	}
	return true, c.refuse(v.name, c.carryOut(&v, h, f, caller))
}

// Write implements [child.File].
func (c *context) Write(caller child.Caller, command []byte) error {
	h, whole := abi.Read[abi.Header](command)
	v, known := verbs[h.Command]
	if !known || !whole {
		return c.refuse("a verb", child.Refuse(syscall.EOPNOTSUPP, "the device does not have command %#x", uint32(h.Command)))
	}
	f, err := v.parse(h, command)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		err = c.carryOut(&v, h, f, caller)
	}
	return c.refuse(v.name, err)
}

// refuse logs an error, which may be nil, and returns it for the program.
func (c *context) refuse(verb string, err error) error {
	if err != nil {
		err = withErrno(err)
		c.log.Warn(verb+" is refused", zap.String("errno", child.ErrnoName(err)), zap.String("why", err.Error()))
	}
	return err
}

func (c *context) carryOut(v *verb, h abi.Header, f frame, caller child.Caller) error {
	switch {
	case c.removed.Load():
		return child.Refuse(syscall.EIO, "the device is removed")
	case c.released || c.events == nil && h.Command != abi.CmdGetContext:
		return child.Invalid("the file has no context")
	case h.Command != abi.CmdPostSend: // which has to take its requests back
		if err := c.Calls.Count(v.name, c.Name); err != nil {
			return err
		}
	}
	response, err := v.run(c, caller, f.body)
	if err != nil {
		if c.Checker != nil && (errors.Is(err, mr.ErrBusy) || errors.Is(err, syscall.EBUSY) || errors.Is(err, errHasWindows)) {
			c.Checker.Busy(c.place(v.name), err)
		}
		return err
	}
	own := len(response) - v.provider
	if err := caller.Write(response[:min(own, f.room)], f.response); err != nil {
		return err
	}
	return caller.Write(response[own:], f.response+abi.Address(f.room))
}
