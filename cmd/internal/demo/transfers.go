package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/goroce/roce/qp"
)

var errBytes = errors.New("the bytes that arrived differ from those sent")

func (d *Demo) send(ctx context.Context, r *Result) error {
	message, recvBuf := make([]byte, r.Size), make([]byte, r.Size)
	for i := range uint64(d.singles()) {
		d.scramble(message)
		if _, err := d.b.PostRecv(qp.RecvWR{ID: i, SGL: spanOf(recvBuf)}); err != nil {
			return err
		}
		if err := d.do(ctx, r, qp.SendWR{Op: qp.Send, SGL: spanOf(message)}); err != nil {
			return err
		}
		if err := d.expect(ctx, qp.Completion{ID: i, Op: qp.CompletedRecv, Len: r.Size}); err != nil {
			return err
		}
		if !bytes.Equal(recvBuf, message) {
			return errBytes
		}
	}
	r.Checked = "each message and its completion"
	return nil
}

// expect waits for B's next completion, and fails unless it equals want.
func (d *Demo) expect(ctx context.Context, want qp.Completion) error {
	var got [1]qp.Completion
	if _, err := d.cq.Wait(ctx, got[:]); err != nil {
		return err
	}
	if want.QPN, want.SrcQP = d.B.QPN, d.A.QPN; got[0] != want {
		return fmt.Errorf("the completion is %+v, not %+v", got[0], want)
	}
	return nil
}

// transfer moves fresh random bytes between A's memory and B's, in one batch, and
// compares the two.
func (d *Demo) transfer(ctx context.Context, r *Result, op qp.Opcode) error {
	local := d.local[:depth*r.Size]
	if op == qp.Read {
		d.region.Do(func(remote []byte) { d.scramble(remote[:len(local)]) })
	} else {
		d.scramble(local)
	}
	wrs := make([]qp.SendWR, depth)
	for i := range wrs {
		wrs[i] = qp.SendWR{
			Op: op, SGL: spanOf(local[i*r.Size:][:r.Size]), Imm: uint32(r.Count + i),
			Remote: d.region.Remote().Slice(uint64(i*r.Size), uint64(r.Size)),
		}
	}
	err := d.do(ctx, r, wrs...)
	d.region.Do(func(remote []byte) {
		if err == nil && !bytes.Equal(local, remote[:len(local)]) {
			err = errBytes
		}
	})
	return err
}

func (d *Demo) write(ctx context.Context, r *Result) (err error) {
	for i := 0; i < d.rounds && err == nil; i++ {
		err = d.transfer(ctx, r, qp.Write)
	}
	r.Checked = "every byte in B's memory"
	return err
}

func (d *Demo) read(ctx context.Context, r *Result) (err error) {
	for i := 0; i < d.rounds && err == nil; i++ {
		err = d.transfer(ctx, r, qp.Read)
	}
	r.Checked = "every byte in A's memory"
	return err
}

func (d *Demo) writeImm(ctx context.Context, r *Result) error {
	for range 4 * d.rounds {
		if _, err := d.b.PostRecv(make([]qp.RecvWR, depth)...); err != nil {
			return err
		}
		if err := d.transfer(ctx, r, qp.WriteImm); err != nil {
			return err
		}
		for i := r.Count - depth; i < r.Count; i++ {
			want := qp.Completion{Op: qp.CompletedRecvWriteImm, Flags: qp.WithImm, Len: r.Size, Imm: uint32(i)}
			if err := d.expect(ctx, want); err != nil {
				return err
			}
		}
	}
	r.Checked = "every byte and immediate"
	return nil
}
