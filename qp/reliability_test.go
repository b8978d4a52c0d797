package qp_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

// Unlike the simulation, this runs the real goroutines, both ways at once, for the
// race detector.
func TestMixedOperationsSurviveFaults(t *testing.T) {
	for seed := range uint64(10) {
		t.Run(fmt.Sprint(seed+1), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				link := rocetest.Link{Loss: 0.1, Duplicate: 0.1, Reorder: 0.1, Delay: 20 * time.Microsecond}
				a, b := rocetest.NewNetwork(t, rocetest.Config{Seed: seed + 1, Link: link}).Pair(endConfig{
					Size: (operations + 1) * slot,
					Attr: qp.Attr{MTU: 256 << (seed % 5)},
				})
				forth, back := postMix(a, b, seed), postMix(b, a, ^seed)
				forth(t)
				back(t)
				if a.QP.Stats().Retransmitted == 0 || b.QP.Stats().Drops[packet.DropDuplicate] == 0 {
					t.Error("the network had no faults")
				}
			})
		})
	}
}

const (
	operations = 100
	slot       = 3 * mtu
)

// postMix posts random operations, each on its own slot of the peer's memory, and
// returns the check that each happened once, in order and intact.
func postMix(from, to *end, seed uint64) (check func(*testing.T)) {
	random := rand.New(rand.NewPCG(seed, 0))
	ops := []qp.Opcode{qp.Send, qp.Write, qp.WriteImm, qp.Read, qp.FetchAdd}
	var (
		receives []qp.Completion
		equals   [][2][]byte
		adds     uint64
	)
	for id := range uint64(operations) {
		data := pattern(int(id), random.IntN(slot+1)>>(random.IntN(3)*6))
		local, remote := bytes.Clone(data), to.Buf[id*slot:][:len(data)]
		wr := qp.SendWR{ID: id, Op: ops[random.IntN(len(ops))], Flags: qp.Signaled, Remote: to.Region.Remote().Slice(id*slot, slot)}
		received := qp.Completion{ID: id, QPN: to.QP.QPN(), SrcQP: from.QP.QPN(), Op: qp.CompletedRecv, Len: len(data)}
		switch wr.Op {
		case qp.WriteImm:
			wr.Imm = random.Uint32()
			received.Op, received.Flags, received.Imm = qp.CompletedRecvWriteImm, qp.WithImm, wr.Imm
			fallthrough
		case qp.Send:
			must(to.QP.PostRecv(qp.RecvWR{ID: id, SGL: plain(remote)}))
			receives = append(receives, received)
		case qp.Read:
			must(to.Region.WriteAt(data, int64(id*slot)))
			clear(local)
		case qp.FetchAdd:
			wr.Add, wr.Remote = 1, to.Region.Remote().Slice(operations*slot, 8)
			data, local = binary.NativeEndian.AppendUint64(nil, adds), make([]byte, 8)
			remote = data
			adds++
		}
		wr.SGL, equals = plain(local), append(equals, [2][]byte{local, data}, [2][]byte{remote, data})
		must(from.QP.PostSend(wr))
	}
	return func(t *testing.T) {
		for id := range uint64(operations) {
			equal(t, "next to complete", wantStatus(t, from.NextSend(), qp.Success).ID, id)
		}
		for _, want := range receives {
			equal(t, "next receive", to.NextRecv(), want)
		}
		wantOutcomes(t, to.RecvCQ)
		equal(t, "adds", must(to.Region.Word(operations*slot)).Load(), adds)
		to.Region.Do(func([]byte) {
			for i, pair := range equals {
				equal(t, fmt.Sprint("bytes of operation ", i/2), bytes.Equal(pair[0], pair[1]), true)
			}
		})
	}
}

func TestQueuePairsWaitingForADeadPeersBudgetFailInTime(t *testing.T) {
	const timeout, retries = 100 * time.Millisecond, 2
	onNetwork(t, func(t *testing.T, n *rocetest.Network) {
		a, b := n.Pair(endConfig{Size: 128 << 10})
		b.Host.Crash()
		cq, start := must(a.Device.NewCQ(500)), time.Now()
		for range cq.Size() {
			q := must(a.Device.NewQP(a.PD, qp.Config{SendCQ: cq, SendDepth: 1, RecvDepth: 1}))
			ok(t, q.Connect(b.QP.Endpoint(), qp.Attr{Timeout: new(timeout), Retries: new(retries)}))
			must(q.PostSend(request(qp.Write, a, b, len(a.Buf))))
		}
		for done, c := 0, make([]qp.Completion, 1); done < cq.Size(); done++ {
			must(cq.Wait(t.Context(), c))
			wantStatus(t, c[0], qp.RetryExceeded)
		}
		if took := time.Since(start); took > 2*(retries+1)*timeout {
			t.Errorf("the last one failed after %v", took)
		}
	})
}
