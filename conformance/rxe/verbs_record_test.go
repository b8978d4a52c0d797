package rxe

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/roce/conformance/rxe/lab"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

var recordSizes = []int{16, 4104, 64 << 10}

// recordData returns what both writers store: the version in every word.
func recordData(version uint64, size int) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, version), size/8)
}

// checkRecordReads reads until it has seen 100 versions, and a read that had to
// try again.
func checkRecordReads(t *testing.T, size int, read func() (version uint64, data []byte, tries int)) {
	versions, retries := map[uint64]bool{}, 0
	for deadline := time.Now().Add(lab.Timeout); len(versions) < 100 || retries == 0; {
		if time.Now().After(deadline) {
			t.Fatalf("only %d versions and %d retries", len(versions), retries)
		}
		version, data, tries := read()
		if !bytes.Equal(data, recordData(version, size)) {
			t.Fatalf("version %d is torn: it starts %x and ends %x", version, data[:8], data[size-8:])
		}
		versions[version], retries = true, retries+tries-1
	}
	t.Logf("%d versions, %d retries", len(versions), retries)
}

// counterReads counts the READs of the counter, which starts a page. A retransmission
// does not count.
type counterReads struct {
	mu   sync.Mutex
	psns map[packet.PSN]bool
}

func (c *counterReads) tap(d packet.Datagram) {
	var p packet.Packet
	if d.Outbound && p.DecodeFromBytes(d.Payload, nil) == nil && p.Opcode == packet.RCReadRequest && p.RETH.Addr%4096 == 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.psns[p.PSN] = true
	}
}

func (c *counterReads) count() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.psns)
}

func TestRecordReadFromRxe(t *testing.T) {
	l := startVerbsPeer(t)
	l.Lose(t, 1)
	for _, size := range recordSizes {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			reads := counterReads{psns: map[packet.PSN]bool{}}
			p := newVerbsPair(t, l, verbsSetup{mtu: 4096, device: transport.Config{Tap: reads.tap}})
			p.theirs.call("scribble", uint64(size))
			ctx, cancel := context.WithTimeout(t.Context(), lab.Timeout)
			defer cancel()
			checkRecordReads(t, size, func() (uint64, []byte, int) {
				before, data := reads.count(), make([]byte, size)
				version, err := p.ours.qp.ReadRecord(ctx, p.theirs.remote(), data)
				orFatal(t, err)
				return version, data, (reads.count() - before) / 2
			})
		})
	}
}

func TestRecordReadByRxe(t *testing.T) {
	l := startVerbsPeer(t)
	l.Lose(t, 1)
	for _, size := range recordSizes {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			p := newVerbsPair(t, l, verbsSetup{mtu: 4096, shared: true})
			record, err := p.ours.region.Record(0, size)
			orFatal(t, err)
			var tries atomic.Uint32
			var writer sync.WaitGroup
			t.Cleanup(writer.Wait)
			writer.Go(func() {
				for version := uint64(1); t.Context().Err() == nil; version++ {
					if _, err := record.Write(recordData(version, size)); err != nil {
						t.Error(err)
					}
					// Easing off while a read fails keeps a slow machine from starving it.
					time.Sleep(100 * time.Microsecond << min(version%4+2*uint64(tries.Load()), 11))
				}
			})
			checkRecordReads(t, size, func() (uint64, []byte, int) { return p.readRecordByRxe(record.Remote(), size, &tries) })
		})
	}
}

// readRecordByRxe has rxe follow the documented recipe: counter, data, counter.
// It waits for each READ, because rxe hangs when it must resend a fenced one.
func (p *verbsPair) readRecordByRxe(record mr.Remote, size int, tries *atomic.Uint32) (uint64, []byte, int) {
	const header = mr.RecordHeaderLen
	read := func(from uint64, to, length int) {
		p.theirs.send(qp.SendWR{Op: qp.Read, Flags: qp.Signaled, Remote: record.Slice(from, uint64(length))}, to, length)
		p.completes(p.theirs, qp.Completion{Op: qp.CompletedRead, Len: length})
	}
	for deadline := time.Now().Add(lab.Timeout); time.Now().Before(deadline); {
		tries.Add(1)
		read(0, 0, header)
		read(header, 2*header, size)
		read(0, header, header)
		counters := p.theirs.get(0, 2*header)
		if before := binary.LittleEndian.Uint64(counters); before%2 == 0 && before == binary.LittleEndian.Uint64(counters[header:]) {
			return before / 2, p.theirs.get(2*header, size), int(tries.Swap(0))
		}
	}
	p.Fatalf("no whole record in %d tries", tries.Load())
	return 0, nil, 0
}
