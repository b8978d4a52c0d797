package transport_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/dev/emulator"
	"github.com/goroce/roce/internal/dev/race"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

const faultySize = 1 << 16

func mapMemory(t *testing.T, fd, protection, flags int) []byte {
	buf := must(unix.Mmap(fd, 0, faultySize, protection, flags))
	t.Cleanup(func() { _ = unix.Munmap(buf) })
	return buf
}

func readOnlyMemory(t *testing.T) []byte {
	return mapMemory(t, -1, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON)
}

// truncatedFile returns a mapping where any access raises SIGBUS.
func truncatedFile(t *testing.T) []byte {
	emulator.Skip(t, "does not tell the address of a SIGBUS")
	file := must(os.Create(filepath.Join(t.TempDir(), "empty")))
	defer file.Close()
	return mapMemory(t, int(file.Fd()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func wantFault(t *testing.T, what string, err error, targets ...error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), "memory fault at 0x") {
		t.Errorf("%s: got %v, want a memory fault", what, err)
	}
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("%s: got %v, want %v", what, err, target)
		}
	}
}

// A sliceStore is a Store over a slice.
type sliceStore []byte

func (s sliceStore) ReadAt(p []byte, offset int64) (int, error)  { return copy(p, s[offset:]), nil }
func (s sliceStore) WriteAt(p []byte, offset int64) (int, error) { return copy(s[offset:], p), nil }

func TestAPeerCannotCrashTheProcessThroughFaultyMemory(t *testing.T) {
	const rights = mr.LocalWrite | allRights
	slice := func(cfg mr.Config) func(*mr.PD, []byte) *mr.Region {
		return func(pd *mr.PD, buf []byte) *mr.Region { return must(pd.Register(buf, cfg)) }
	}
	plain, shared := slice(mr.Config{Access: rights}), slice(mr.Config{Access: rights, Shared: true})
	store := func(pd *mr.PD, buf []byte) *mr.Region {
		return must(pd.RegisterStore(sliceStore(buf), len(buf), mr.Config{Access: mr.LocalWrite | mr.RemoteWrite | mr.RemoteRead}))
	}
	persisted := func(pd *mr.PD, buf []byte) *mr.Region {
		return must(pd.Register(buf, mr.Config{Access: mr.FlushPersistent, Persist: func(int, int) error { buf[0] = 1; return nil }}))
	}
	for name, c := range map[string]struct {
		memory   func(*testing.T) []byte
		register func(*mr.PD, []byte) *mr.Region
		op       qp.Opcode
		atomic   bool
	}{
		"WRITE":             {readOnlyMemory, plain, qp.Write, false},
		"WRITE to a file":   {truncatedFile, plain, qp.Write, false},
		"WRITE to a store":  {readOnlyMemory, store, qp.Write, false},
		"shared WRITE":      {readOnlyMemory, shared, qp.Write, true},
		"READ":              {truncatedFile, plain, qp.Read, false},
		"READ from a store": {truncatedFile, store, qp.Read, false},
		"shared READ":       {truncatedFile, shared, qp.Read, true},
		"SEND":              {readOnlyMemory, plain, qp.Send, false},
		"fetch and add":     {readOnlyMemory, plain, qp.FetchAdd, true},
		"ATOMIC WRITE":      {readOnlyMemory, plain, qp.AtomicWrite, true},
		"FLUSH":             {readOnlyMemory, persisted, qp.Flush, false},
	} {
		t.Run(name, func(t *testing.T) {
			if c.atomic && race.Enabled {
				t.Skip("the race detector does atomic operations in C, where Go cannot recover")
			}
			buf := c.memory(t)
			synctest.Test(t, func(t *testing.T) {
				a, b := rocetest.Pair(t)
				region := c.register(b.PD, buf)
				must(b.QP.PostRecv(qp.RecvWR{SGL: []mr.Span{region.Span(0, 8)}}))
				err := a.QP.Do(t.Context(), qp.SendWR{Op: c.op, SGL: []mr.Span{a.Region.Span(0, 8)}, Remote: region.Remote(), Placement: packet.PlacementPersistent})
				if !errors.Is(err, qp.RemoteOperationError) {
					t.Errorf("the peer got %v, want %v", err, qp.RemoteOperationError)
				}
				wantFault(t, "the owner", b.QP.Err())
				if err := region.Deregister(); err != nil { // which needs the region's lock
					t.Error(err)
				}
			})
		})
	}
}

func TestAFaultyLocalBufferFailsItsRequest(t *testing.T) {
	faulty := truncatedFile(t)
	for _, op := range []qp.Opcode{qp.Write, qp.Send, qp.Read, qp.FetchAdd} {
		for _, length := range []int{8, faultySize} { // the poster sends a short one itself
			if op == qp.FetchAdd && length != 8 {
				continue
			}
			synctest.Test(t, func(t *testing.T) {
				a, b := rocetest.Pair(t)
				wr := qp.SendWR{Op: op, SGL: []mr.Span{mr.Bytes(faulty[:length])}, Remote: b.Region.Remote()}
				wantFault(t, op.String(), a.QP.Do(t.Context(), wr), qp.LocalProtectionError)
			})
		}
	}
	synctest.Test(t, func(t *testing.T) {
		a, b := rocetest.Pair(t)
		_, err := a.QP.PostSend(qp.SendWR{Flags: qp.Inline, SGL: []mr.Span{mr.Bytes(faulty[:8])}, Remote: b.Region.Remote()})
		wantFault(t, "inline", err)
		if err := a.QP.Do(t.Context(), qp.SendWR{}); err != nil {
			t.Errorf("the next request: %v", err)
		}
	})
}

func TestARegionsAccessorsReportFaults(t *testing.T) {
	a, _ := rocetest.Pair(t)
	faulty, p := truncatedFile(t), make([]byte, 8)
	for _, shared := range []bool{false, !race.Enabled} {
		region := must(a.PD.Register(faulty, mr.Config{Shared: shared}))
		_, err := region.ReadAt(p, 0)
		wantFault(t, "ReadAt", err)
		_, err = region.WriteAt(p, 0)
		wantFault(t, "WriteAt", err)
		if shared {
			record := must(region.Record(0, len(p)))
			_, err = record.Write(p)
			wantFault(t, "Record.Write", err)
			_, err = record.Read(t.Context(), p)
			wantFault(t, "Record.Read", err)
		}
	}
}

func TestARecordOutlivesAWriteFromFaultyMemory(t *testing.T) {
	faulty := truncatedFile(t)
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		record := must(must(s.a.Expose(make([]byte, 64), mr.Config{Shared: true})).Record(0, 8))
		_, err := record.Write(faulty[:8])
		wantFault(s.t, "Write", err)
		_, err = record.Read(s.within(time.Second), make([]byte, 8))
		s.is(err, nil)
	})
}

func TestRecvIntoFaultyMemoryLosesNoMessage(t *testing.T) {
	faulty := readOnlyMemory(t)
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		s.is(s.a.Send(s.ctx, []byte("hello")), nil)
		m, err := s.b.Recv(s.ctx, faulty)
		wantFault(s.t, "Recv", err, qp.LocalProtectionError)
		if string(m.Data) != "hello" || s.b.Err() != nil {
			s.t.Errorf("got %q, and the connection has %v", m.Data, s.b.Err())
		}
	})
}

func TestAStreamOutlivesFaultyBuffers(t *testing.T) {
	faulty := truncatedFile(t)
	runConn(t, transport.ConnConfig{}, func(s *connScene) {
		l := must(stream.Listen(s.devB, ":80"))
		defer l.Close()
		client, server := must(stream.Dial(s.ctx, s.devA, "10.0.0.2:80")), must(l.Accept())
		defer server.Close()
		_, err := client.Write(faulty)
		wantFault(s.t, "Write", err)
		must(client.Write([]byte("hello")))
		s.is(client.Close(), nil)
		_, err = server.Read(faulty)
		wantFault(s.t, "Read", err)
		if got := must(io.ReadAll(server)); !bytes.Equal(got, []byte("hello")) {
			s.t.Errorf("read %q", got)
		}
	})
}
