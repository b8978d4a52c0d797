//go:build !race

package transport_test

import (
	"io"
	"testing"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// The race detector empties sync.Pools at random, so this does not run under it.
func TestVerbsAllocateNothing(t *testing.T) {
	for _, portable := range []bool{false, true} {
		a, b := udpPair(t, transport.Config{Portable: portable}, 1<<16)
		ctx, completions := t.Context(), make([]qp.Completion, 1)
		for op, size := range map[qp.Opcode]int{qp.Send: 64, qp.WriteImm: 1 << 16, qp.Read: 1 << 16, qp.FetchAdd: 8} {
			allocs := testing.AllocsPerRun(300, func() {
				wr := qp.SendWR{Op: op, Flags: qp.Signaled, SGL: []mr.Span{a.region.Span(0, size)}, Remote: b.region.Remote()}
				must(a.qp.PostSend(qp.SendWR{Op: qp.Write, Flags: qp.Inline, SGL: []mr.Span{mr.Bytes(a.buf[:8])}, Remote: wr.Remote}))
				if op == qp.Send || op == qp.WriteImm {
					must(b.qp.PostRecv(qp.RecvWR{SGL: []mr.Span{b.region.Span(0, size)}}))
					must(a.qp.PostSend(wr))
					must(a.cq.Wait(ctx, completions))
					must(b.cq.Wait(ctx, completions))
				} else if err := a.qp.Do(ctx, wr); err != nil {
					t.Fatal(err)
				}
			})
			if allocs > 0 {
				t.Errorf("%v, portable %v: %v allocations for each operation", op, portable, allocs)
			}
		}
	}
}

func TestConnsAndStreamsAllocateNothing(t *testing.T) {
	from, to := must(transport.Open(transport.Config{Addr: "127.0.0.1:0"})), must(transport.Open(transport.Config{Addr: "127.0.0.1:0"}))
	t.Cleanup(func() { _, _ = from.Close(), to.Close() })
	a, b := rocetest.ConnectDevices(t, from, to, transport.ConnConfig{})
	l := must(stream.Listen(to, ":0"))
	defer l.Close()
	dialed, accepted := must(stream.Dial(t.Context(), from, l.Addr().String())), must(l.Accept())
	defer accepted.Close()
	defer dialed.Close()
	for _, size := range []int{64, 1 << 16} {
		ctx, buf := t.Context(), make([]byte, size)
		allocs := testing.AllocsPerRun(300, func() {
			must(0, a.Send(ctx, buf))
			must(b.Recv(ctx, buf))
			must(dialed.Write(buf))
			must(io.ReadFull(accepted, buf))
		})
		if allocs > 0 {
			t.Errorf("%v allocations for %d bytes", allocs, size)
		}
	}
}

// A nullStore keeps nothing.
type nullStore struct{}

func (nullStore) ReadAt(p []byte, _ int64) (int, error)  { return len(p), nil }
func (nullStore) WriteAt(p []byte, _ int64) (int, error) { return len(p), nil }

func TestBatchesOfAStoreAllocateNothing(t *testing.T) {
	const size = 1 << 16
	a, b := udpPair(t, transport.Config{}, size)
	cfg := mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead, Batch: true}
	local, remote := must(a.pd.RegisterStore(nullStore{}, size, cfg)), must(b.pd.RegisterStore(nullStore{}, size, cfg))
	completions := make([]qp.Completion, 1)
	for _, op := range []qp.Opcode{qp.Send, qp.Write, qp.Read} {
		allocs := testing.AllocsPerRun(100, func() {
			if op == qp.Send {
				must(b.qp.PostRecv(qp.RecvWR{SGL: []mr.Span{remote.Span(0, size)}}))
			}
			must(a.qp.PostSend(qp.SendWR{Op: op, Flags: qp.Signaled, SGL: []mr.Span{local.Span(0, size)}, Remote: remote.Remote()}))
			if must(a.cq.Wait(t.Context(), completions)); completions[0].Err != nil {
				t.Fatal(completions[0].Err)
			}
			if op == qp.Send {
				must(b.cq.Wait(t.Context(), completions))
			}
		})
		if allocs > 0 {
			t.Errorf("%v: %v allocations for each operation", op, allocs)
		}
	}
}
