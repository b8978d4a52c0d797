package platforms

import (
	"bytes"
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport"
)

// No number here reads the same backwards, and the sum carries from one half of
// the word into the other.
const (
	immediate = 0x01020304
	initial   = 0x01020304_f5060708
	addend    = 0x00000001_10000002
	swapped   = 0xf1f2f3f4_f5f6f7f8
	base      = 0x11223344_00000000 // more than a 32-bit process could point at

	dataSize   = 100_003 // many packets, and a padded last one
	recordSize = 5003    // two packets, and a last word in part
	versions   = 20      // of the record, to see while it changes

	allRights = mr.RemoteRead | mr.RemoteWrite | mr.RemoteAtomic
)

// A side is one of the two processes. Both take the same steps at once, each on
// the other's memory, and neither swaps a byte.
type side struct {
	t    *testing.T
	ctx  context.Context
	conn *transport.Conn
}

func exchange(ctx context.Context, t *testing.T, conn *transport.Conn, peerArch string) {
	s := side{t, ctx, conn}
	if got := string(s.trade([]byte(runtime.GOARCH))); got != peerArch {
		t.Fatalf("the peer runs on %s, not %s", got, peerArch)
	}
	s.writeAndRead()
	s.atomics()
	s.record()
	t.Logf("%s and %s agree", runtime.GOARCH, peerArch)
	// Either may disconnect before the other's last message is acknowledged, so only
	// the second process does.
	if *dial == "" {
		s.recv()
		select {
		case <-conn.Done():
		case <-ctx.Done():
			t.Fatal("the peer did not disconnect")
		}
		return
	}
	check(t, conn.Send(ctx, nil))
	check(t, conn.Shutdown(ctx))
}

func (s side) writeAndRead() {
	region := s.expose(dataSize, mr.Config{Access: allRights, Base: new(uint64(base))})
	remote := s.tradeDescriptors(region.Remote())
	if remote.Addr != base || remote.Length != dataSize {
		s.t.Fatalf("the peer's descriptor is %v, want %d bytes at %#x", remote, dataSize, uint64(base))
	}

	check(s.t, s.conn.WriteImm(s.ctx, remote, pattern(1, dataSize), immediate))
	if m := s.recv(); m.Imm != immediate || m.Written != dataSize {
		s.t.Fatalf("the peer wrote %d bytes with immediate %#x", m.Written, m.Imm)
	}
	got := make([]byte, dataSize)
	_, err := region.ReadAt(got, 0)
	check(s.t, err)
	s.expectPattern("the peer's WRITE", got, 1)

	_, err = region.WriteAt(pattern(2, dataSize), 0)
	check(s.t, err)
	s.meet()
	check(s.t, s.conn.Read(s.ctx, remote, got))
	s.expectPattern("our READ", got, 2)
}

func (s side) atomics() {
	region := s.expose(8, mr.Config{Access: allRights, Shared: true})
	word, err := region.Word(0)
	check(s.t, err)
	word.Store(initial)
	remote := s.tradeDescriptors(region.Remote())

	expect := func(what string, old uint64, err error, before, after uint64) {
		s.t.Helper()
		check(s.t, err)
		s.meet()
		if ours := word.Load(); old != before || ours != after {
			s.t.Fatalf("%s returned %#x and left %#x, want %#x and %#x", what, old, ours, before, after)
		}
		s.meet()
	}
	old, err := s.conn.FetchAdd(s.ctx, remote, addend)
	expect("fetch-and-add", old, err, initial, initial+addend)
	old, err = s.conn.CompareSwap(s.ctx, remote, initial, swapped)
	expect("a stale compare-and-swap", old, err, initial+addend, initial+addend)
	old, err = s.conn.CompareSwap(s.ctx, remote, initial+addend, swapped)
	expect("compare-and-swap", old, err, initial+addend, swapped)
}

// record reads the peer's record while the peer replaces it. The data of a version
// follow from its number, so a misread counter shows, as does a torn read.
func (s side) record() {
	region := s.expose(8<<10, mr.Config{Access: mr.RemoteRead, Shared: true})
	record, err := region.Record(0, recordSize)
	check(s.t, err)
	_, err = record.Write(pattern(1, recordSize))
	check(s.t, err)
	remote := s.tradeDescriptors(record.Remote())

	var writer sync.WaitGroup
	defer writer.Wait()
	got := make([]byte, recordSize)
	for next := uint64(2); next < 2+versions; next++ {
		writer.Go(func() {
			if _, err := record.Write(pattern(next, recordSize)); err != nil {
				s.t.Error(err)
			}
		})
		for version := uint64(0); version != next; {
			version, err = s.conn.ReadRecord(s.ctx, remote, got)
			check(s.t, err)
			if version != next && version != next-1 {
				s.t.Fatalf("read version %#x of the record, want %d or the one before", version, next)
			}
			s.expectPattern("the record", got, version)
		}
		s.meet()
	}
}

func (s side) expose(size int, cfg mr.Config) *transport.Exposure {
	region, err := s.conn.Expose(make([]byte, size), cfg)
	check(s.t, err)
	return region
}

// tradeDescriptors sends both forms of a descriptor, and returns the peer's.
func (s side) tradeDescriptors(ours mr.Remote) mr.Remote {
	var fromBinary, fromText mr.Remote
	b, err := ours.MarshalBinary()
	check(s.t, err)
	check(s.t, fromBinary.UnmarshalBinary(s.trade(b)))
	check(s.t, fromText.UnmarshalText(s.trade([]byte(ours.String()))))
	if fromBinary != fromText {
		s.t.Fatalf("the peer's descriptor is %v in binary and %v as text", fromBinary, fromText)
	}
	return fromBinary
}

func (s side) trade(ours []byte) (theirs []byte) {
	s.t.Helper()
	check(s.t, s.conn.Send(s.ctx, ours))
	return s.recv().Data
}

// meet returns once the peer has come as far.
func (s side) meet() {
	s.t.Helper()
	s.trade(nil)
}

func (s side) recv() transport.Message {
	s.t.Helper()
	m, err := s.conn.Recv(s.ctx, nil)
	check(s.t, err)
	return m
}

func (s side) expectPattern(what string, got []byte, seed uint64) {
	s.t.Helper()
	if !bytes.Equal(got, pattern(seed, len(got))) {
		s.t.Fatalf("%s holds the wrong bytes", what)
	}
}

// pattern is the same on every architecture.
func pattern(seed uint64, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(b) // it cannot fail
	return b
}
