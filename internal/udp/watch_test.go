package udp

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/internal/link"
)

func TestWatchByListing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mtu, calls atomic.Int32
		stop, err := watchByListing(func() ([]link.Address, error) {
			if mtu.Load() < 0 {
				return nil, errors.ErrUnsupported
			}
			return []link.Address{{MTU: int(mtu.Load())}}, nil
		}, func() { calls.Add(1) })
		must(t, err)
		step := func(what string, newMTU, wantCalls int32) {
			mtu.Store(newMTU)
			time.Sleep(3 * watchInterval)
			if calls.Load() != wantCalls {
				t.Errorf("%s: %d calls so far, want %d", what, calls.Load(), wantCalls)
			}
		}
		step("no change", 0, 0)
		step("failed listing", -1, 0)
		step("change", 9000, 1)
		stop()
		step("after stop", 1500, 1)
	})
}
