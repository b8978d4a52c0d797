package gid_test

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goroce/roce/gid"
)

func entry(addr string, ifindex int) gid.Entry {
	return gid.Entry{GID: parse(addr), Type: gid.RoCEv2, Interface: ifindex}
}

func add(t *testing.T, table *gid.Table, e gid.Entry, wantIndex int, wantErr error) {
	t.Helper()
	if index, err := table.Add(e); index != wantIndex || !errors.Is(err, wantErr) {
		t.Fatalf("Add(%v) = %d, %v; want %d, %v", e, index, err, wantIndex, wantErr)
	}
}

func remove(t *testing.T, table *gid.Table, index int) {
	t.Helper()
	if err := table.Delete(index); err != nil {
		t.Fatalf("Delete(%d): %v", index, err)
	}
}

func TestSlots(t *testing.T) {
	table := gid.NewTable(2)
	a := gid.Entry{GID: parse("2001:db8::1"), Type: gid.RoCEv1, Interface: math.MaxInt32, VLAN: 4095, MAC: [6]byte{0xF1, 2, 3, 4, 5, 0xF6}}
	b, c := entry("10.0.0.2", 1), entry("10.0.0.3", 1)
	add(t, table, a, 0, nil)
	add(t, table, b, 1, nil)
	add(t, table, c, -1, gid.ErrFull)
	if got, err := table.Query(0); got != a || err != nil {
		t.Errorf("Query(0) = %v, %v; want %v", got, err, a)
	}
	remove(t, table, 0)
	b.VLAN = 7
	add(t, table, b, 1, gid.ErrDuplicate)
	for index, want := range map[int]error{-1: gid.ErrIndex, 0: gid.ErrEmpty, 2: gid.ErrIndex} {
		if _, err := table.Query(index); !errors.Is(err, want) || !errors.Is(table.Delete(index), want) {
			t.Errorf("Query or Delete of %d does not give %v", index, want)
		}
	}
	add(t, table, c, 0, nil)
	for index := range table.All() {
		remove(t, table, index)
	}
	add(t, table, b, 0, nil)
	if size := gid.NewTable(0).Size(); size != 1024 {
		t.Errorf("default size is %d", size)
	}
}

func TestInvalidEntries(t *testing.T) {
	g := parse("10.0.0.1")
	for _, e := range []gid.Entry{
		{Type: gid.RoCEv2}, {GID: g}, {GID: g, Type: 3},
		{GID: g, Type: gid.RoCEv2, Interface: -1}, {GID: g, Type: gid.RoCEv2, VLAN: 4096},
	} {
		add(t, gid.NewTable(1), e, -1, gid.ErrInvalid)
	}
}

func TestFind(t *testing.T) {
	table := gid.NewTable(8)
	v1 := gid.Entry{GID: parse("fe80::1"), Type: gid.RoCEv1, Interface: 2}
	for i, e := range []gid.Entry{entry("10.0.0.1", 2), v1, entry("fe80::1", 2), entry("fe80::1", 3)} {
		add(t, table, e, i, nil)
	}
	remove(t, table, 0)
	for _, c := range []struct {
		addr          string
		typ           gid.Type
		ifindex, want int
	}{
		{"fe80::1", gid.RoCEv1, 0, 1}, {"fe80::1", gid.RoCEv2, 0, 2}, {"fe80::1", gid.RoCEv2, 3, 3},
		{"fe80::1", gid.RoCEv1, 3, -1}, {"fe80::2", gid.RoCEv2, 0, -1}, {"fd00::1", gid.RoCEv2, 0, -1},
		{"10.0.0.1", gid.RoCEv2, 0, -1}, {"::", 0, 0, -1},
	} {
		if index, ok := table.Find(parse(c.addr), c.typ, c.ifindex); index != c.want || ok != (c.want >= 0) {
			t.Errorf("%+v: got %d, %v", c, index, ok)
		}
	}
}

func TestSubnetPrefix(t *testing.T) {
	table, port := gid.NewTable(4), gid.Port{State: gid.PortDown}
	want := func(when string, prefix uint64) {
		t.Helper()
		if port.SubnetPrefix = prefix; table.Port() != port {
			t.Errorf("%s: got %+v, want %+v", when, table.Port(), port)
		}
	}
	want("at first", 0)
	add(t, table, entry("fe80::1", 1), 0, nil)
	add(t, table, entry("2001:db8:0:1::1", 1), 1, nil)
	add(t, table, entry("2001:db8:0:2::1", 1), 2, nil)
	want("with three prefixes", 0xFE80<<48)
	table.SetPort(4096, gid.PortActive)
	port.MTU, port.State = 4096, gid.PortActive
	want("after SetPort", 0xFE80<<48)
	remove(t, table, 0)
	want("with slot 0 empty", 0x2001_0DB8_0000_0001)
	remove(t, table, 1)
	want("after its entry is deleted", 0x2001_0DB8_0000_0002)
	add(t, table, entry("fd00::1", 1), 0, nil)
	want("with slot 0 filled again", 0xFD00<<48)
	remove(t, table, 0)
	remove(t, table, 2)
	want("when empty again", 0)
}

func TestReadersAllocateNothing(t *testing.T) {
	table, e := gid.NewTable(4), entry("10.0.0.1", 1)
	add(t, table, e, 0, nil)
	if n := testing.AllocsPerRun(100, func() {
		table.Find(e.GID, e.Type, 0)
		table.Port()
		_, _ = table.Query(1)
		for index := range table.All() {
			_, _ = table.Query(index)
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// uniform returns an entry with n in every word, so that a mix of two shows.
func uniform(n byte) gid.Entry {
	return gid.Entry{GID: gid.GID{7: n, 15: n}, Type: gid.RoCEv2, Interface: int(n), VLAN: uint16(n), MAC: [6]byte{n}}
}

func TestNoTornReads(t *testing.T) {
	const rounds = 30_000
	table, steady := gid.NewTable(3), uniform(9)
	add(t, table, uniform(1), 0, nil)
	add(t, table, steady, 1, nil)
	remove(t, table, 0)

	var writers, readers sync.WaitGroup
	var done atomic.Bool
	for n := range byte(2) {
		writers.Go(func() {
			for range rounds {
				index, err := table.Add(uniform(n + 1))
				table.SetPort(int(n)+1, gid.PortState(n+1))
				if err := errors.Join(err, table.Delete(index)); err != nil {
					t.Error(err)
					return
				}
			}
		})
		readers.Go(func() {
			for !done.Load() && !t.Failed() {
				checkWhole(t, table, steady)
			}
		})
	}
	writers.Wait()
	done.Store(true)
	readers.Wait()
}

func checkWhole(t *testing.T, table *gid.Table, steady gid.Entry) {
	for index, e := range table.All() {
		if e != uniform(byte(e.Interface)) {
			t.Errorf("slot %d reads %+v", index, e)
		}
	}
	if index, _ := table.Find(steady.GID, steady.Type, 0); index != 1 {
		t.Errorf("the entry that never moves is at %d", index)
	}
	if _, ok := table.Find(uniform(1).GID, gid.RoCEv2, 2); ok {
		t.Error("found one entry's GID on another's interface")
	}
	if port := table.Port(); port.MTU != 0 && port.MTU != int(port.State) {
		t.Errorf("port reads %+v", port)
	}
}
