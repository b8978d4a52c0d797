// Package demo runs each RDMA operation between two devices, checks what it did, and times it.
//
// The devices are connected by a queue pair at each end. A SEND delivers a message into a receive, which is a
// buffer that the peer has posted (queued) in advance. A WRITE, a READ or an atomic operation accesses a
// region, which is memory that the peer has registered, without involving the peer's program. A WRITE with
// immediate also uses up a receive, to hand that program a 32-bit value. The peer learns of each used receive
// from a completion, which is an entry in its completion queue (CQ).
package demo

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A Result is one kind of operation, done and verified.
type Result struct {
	Name    string
	Size    int // of each operation, in bytes
	Count   int
	Elapsed time.Duration // in the operations alone, without preparing and checking
	Bulk    bool          // several were in flight at once, so it measures bandwidth and not latency
	Checked string        // what was found to be true
}

const (
	depth     = 8 // bulk operations in flight
	maxSize   = 1 << 20
	maxRounds = 32
)

// A Demo is a connection between two devices, A and B. A makes the requests, and B owns the memory. A Demo
// lasts until the devices close, and is not safe for concurrent use.
type Demo struct {
	A, B qp.Endpoint

	a, b   *qp.QP
	cq     *qp.CQ // reports B's receives
	pd     *mr.PD // B's protection domain, which holds the regions that A may access
	region *mr.Region
	local  []byte
	random *rand.ChaCha8
	rounds int
}

// New connects a to b. If brief is set, the demo moves few enough packets to suit a capture.
func New(a, b *transport.Device, brief bool) (_ *Demo, err error) {
	d := &Demo{pd: b.NewPD(), local: make([]byte, depth*maxSize), random: rand.NewChaCha8([32]byte{}), rounds: maxRounds}
	if brief {
		d.rounds = 1
	}
	if d.a, _, err = newQP(a, a.NewPD()); err != nil {
		return nil, err
	}
	if d.b, d.cq, err = newQP(b, d.pd); err != nil {
		return nil, err
	}
	d.A, d.B = d.a.Endpoint(), d.b.Endpoint()
	if err := errors.Join(d.a.Connect(d.B, qp.Attr{}), d.b.Connect(d.A, qp.Attr{})); err != nil {
		return nil, err
	}
	d.region, err = d.pd.Register(make([]byte, len(d.local)), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead})
	return d, err
}

func newQP(dev *transport.Device, pd *mr.PD) (*qp.QP, *qp.CQ, error) {
	cq, err := dev.NewCQ(depth)
	if err != nil {
		return nil, nil, err
	}
	q, err := dev.NewQP(pd, qp.Config{SendCQ: cq})
	return q, cq, err
}

// Run runs each kind of operation, and calls report as soon as it has a result. It stops at the first
// failure.
func (d *Demo) Run(ctx context.Context, report func(Result)) error {
	for _, step := range []struct {
		Result
		run func(context.Context, *Result) error
	}{
		{Result{Name: "SEND", Size: 64}, d.send},
		{Result{Name: "WRITE", Size: maxSize, Bulk: true}, d.write},
		{Result{Name: "WRITE with immediate", Size: 64 << 10, Bulk: true}, d.writeImm},
		{Result{Name: "READ", Size: maxSize, Bulk: true}, d.read},
		{Result{Name: "atomic fetch-and-add", Size: 8}, d.fetchAdd},
		{Result{Name: "atomic compare-and-swap", Size: 8}, d.compareSwap},
		{Result{Name: "seqlock read", Size: 1 << 10}, d.seqlock},
	} {
		if err := step.run(ctx, &step.Result); err != nil {
			return fmt.Errorf("%s: %w", step.Name, err)
		}
		report(step.Result)
	}
	return nil
}

// do runs work requests on A's queue pair, and adds their number and duration to r.
func (d *Demo) do(ctx context.Context, r *Result, wrs ...qp.SendWR) error {
	start := time.Now()
	err := d.a.Do(ctx, wrs...)
	r.Elapsed += time.Since(start)
	r.Count += len(wrs)
	return err
}

// singles returns how many times to repeat an operation that runs one at a time.
func (d *Demo) singles() int { return 32 * d.rounds }

func (d *Demo) scramble(b []byte) { _, _ = d.random.Read(b) }

func spanOf(b []byte) []mr.Span { return []mr.Span{mr.Bytes(b)} }
