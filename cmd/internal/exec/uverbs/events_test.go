//go:build linux && (amd64 || arm64)

package uverbs

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/child"
)

type pipeTaker struct{ child.Caller }

func (pipeTaker) Give(pipe *os.File, _ child.File) (int, error) {
	return syscall.Open(fmt.Sprint("/proc/self/fd/", pipe.Fd()), syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
}

func TestNoUnreadEventIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const each = 30000
		p, fd, err := openEventPipe(pipeTaker{}, abi.Len[abi.AsyncEvent]())
		if err != nil {
			t.Fatal(err)
		}
		defer syscall.Close(fd)
		defer p.Release()
		for i := range 3 * each {
			p.put(abi.AsyncEvent{Tag: abi.Tag(i % 3)})
		}
		if read := p.withdraw(1); read != 0 {
			t.Errorf("%d events count as read", read)
		}
		got := make(map[abi.Tag]int)
		for range 100 {
			time.Sleep(retryPause)
			synctest.Wait()
			for record := range slices.Chunk(p.pipe.Drain(), p.recordLen) {
				tag, _ := abi.Read[abi.Tag](record)
				got[tag]++
			}
		}
		if want := map[abi.Tag]int{0: each, 2: each}; !maps.Equal(got, want) {
			t.Errorf("the events by tag are %v, want %v", got, want)
		}
	})
}
