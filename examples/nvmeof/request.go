package main

import (
	"context"
	"slices"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

// A request is a command that the target is carrying out. Its methods turn NVMe's data movement into RDMA: an
// RDMA READ fetches the data of a disk write, an RDMA WRITE delivers the data of a disk read, and a SEND
// carries the completion.
type request struct {
	command
	qp        *qp.QP
	inCapsule []byte // what followed the command
	scratch   []byte // kept from one command to the next

	reply  []byte // data for the host, if the command succeeds
	result uint64 // the completion's first two words
}

// fetch returns the n bytes that the host sends with the command.
func (r *request) fetch(ctx context.Context, n int) ([]byte, error) {
	if r.Data.Type == sglInCapsule {
		offset, size := r.Data.Addr, uint64(len(r.inCapsule))
		switch {
		case offset > size:
			return nil, invalidSGLOffset
		case r.Data.length() != uint64(n) || uint64(n) > size-offset:
			return nil, invalidSGLLength
		}
		return r.inCapsule[offset:][:n], nil
	}
	buf, err := r.buffer(n)
	if err != nil {
		return nil, err
	}
	return buf, r.qp.Do(ctx, qp.SendWR{Op: qp.Read, SGL: sgl(buf), Remote: r.remote()})
}

// deliver sets the data that complete will write to the host ahead of the completion.
func (r *request) deliver(data []byte) error {
	r.reply = data
	return r.checkKeyed(len(data))
}

// buffer returns room for n bytes that go to or come from the host's memory.
func (r *request) buffer(n int) ([]byte, error) {
	if err := r.checkKeyed(n); err != nil {
		return nil, err
	}
	r.scratch = slices.Grow(r.scratch[:0], n)
	return r.scratch[:n], nil
}

func (r *request) checkKeyed(n int) error {
	switch {
	case r.Data.Type != sglKeyed && r.Data.Type != sglKeyedInvalidate:
		return invalidSGLType
	case r.Data.length() != uint64(n):
		return invalidSGLLength
	}
	return nil
}

// complete posts the data and the completion together. The queue pair keeps them
// in order, so the data is in place when the host sees the completion.
func (r *request) complete(ctx context.Context, c completion) error {
	send := qp.SendWR{Op: qp.Send, Flags: qp.Solicited, SGL: sgl(encode(c))}
	if r.Data.Type == sglKeyedInvalidate {
		send.Op, send.Invalidate = qp.SendInvalidate, r.remote().Key
	}
	if c.Status != 0 || len(r.reply) == 0 {
		return r.qp.Do(ctx, send)
	}
	return r.qp.Do(ctx, qp.SendWR{Op: qp.Write, SGL: sgl(r.reply), Remote: r.remote()}, send)
}

func (r *request) remote() mr.Remote {
	return mr.Remote{Addr: r.Data.Addr, Key: packet.RKeyFromUint32(r.Data.Key), Length: r.Data.length()}
}

// sgl returns a scatter/gather list that consists of b. Unlike an RDMA card, this library can use local
// memory that has not been registered with the device.
func sgl(b []byte) []mr.Span { return []mr.Span{mr.Bytes(b)} }
