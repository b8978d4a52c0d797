package mr_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/mr"
)

func sharedRegion(buf []byte) *mr.Region {
	return must(newDomain(engine.Limits{}).Register(buf, mr.Config{Access: readWrite, Shared: true}))
}

func TestRecordLayoutIsTheSameOnEveryHost(t *testing.T) {
	buf := make([]byte, 24)
	region := sharedRegion(buf)
	record := must(region.Record(8, 3))
	for range 0x81 {
		must(record.Write([]byte{0xa, 0xb, 0xc}))
	}
	if got := hex.EncodeToString(buf[8:]); got != "0201000000000000"+"0a0b0c0000000000" {
		t.Errorf("after 0x81 writes the record is %s", got)
	}
	if got, want := record.Remote(), region.Remote().Slice(8, 11); got != want {
		t.Errorf("descriptor %v, want %v", got, want)
	}
}

func TestRecordRefuses(t *testing.T) {
	region := sharedRegion(make([]byte, 32))
	for _, at := range [][2]int{{4, 8}, {-8, 8}, {0, -1}, {0, 25}, {32, 0}} {
		if _, err := region.Record(at[0], at[1]); err == nil {
			t.Errorf("made a record of %d bytes at %d", at[1], at[0])
		}
	}
	if _, err := must(newDomain(engine.Limits{}).Register(make([]byte, 32), mr.Config{})).Record(0, 8); err == nil {
		t.Error("made a record in a plain region")
	}
	record := must(region.Record(0, 8))
	_, writeErr := record.Write(make([]byte, 9))
	if _, readErr := record.Read(t.Context(), make([]byte, 7)); writeErr == nil || readErr == nil {
		t.Errorf("wrong sizes gave %v and %v", writeErr, readErr)
	}
}

func TestLocalReaderNeverTears(t *testing.T) {
	const size, writes = 1000, 2000
	record := must(sharedRegion(make([]byte, 1024)).Record(0, size))
	go func() {
		for v := range writes {
			must(record.Write(bytes.Repeat([]byte{byte(v + 1)}, size)))
		}
	}()
	for p, version := make([]byte, size), uint64(0); version < writes; {
		if version = must(record.Read(t.Context(), p)); bytes.Count(p, []byte{byte(version)}) != size {
			t.Fatalf("version %d is torn: %x", version, p)
		}
	}
}

func TestReadGivesUpOnAStuckWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		region := sharedRegion(make([]byte, 16))
		must(region.WriteAt([]byte{1}, 0))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := must(region.Record(0, 8)).Read(ctx, make([]byte, 8)); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	})
}
