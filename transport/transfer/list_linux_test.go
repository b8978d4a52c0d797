package transfer_test

import (
	"bytes"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func TestAMemoryFaultFailsOnlyItsOwnShortBlocks(t *testing.T) {
	page := os.Getpagesize()
	holed := must(unix.Mmap(-1, 0, 16*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
	defer func() { _ = unix.Munmap(holed) }()
	must(0, unix.Mprotect(holed[9*page:10*page], unix.PROT_NONE))
	for _, op := range readAndWrite {
		for _, status := range []qp.Status{qp.RemoteOperationError, qp.LocalProtectionError} {
			inWorld(t, rocetest.Config{Link: farLink}, func(w *world) {
				ours, theirs := random(0, len(holed)), holed
				if copy(holed, random(1, 9*page)); status == qp.LocalProtectionError {
					ours, theirs = theirs, ours
				}
				s := w.newSite(0, transfer.ServerConfig{})
				must(0, s.Publish("holed", theirs, transfer.ReadWrite))
				ops := inBlocks(op, w.open(s, "holed"), ours, page/4)
				for i, err := range w.client.Submit(w.Context(), ops...).Results() {
					var want error
					if (len(ops)-1-i)/4 == 9 {
						want = status
					}
					wantError(w.T, "an operation", err, want)
				}
				if must(0, s.Close()); !bytes.Equal(ours[:9*page], theirs[:9*page]) || !bytes.Equal(ours[10*page:], theirs[10*page:]) {
					w.Error("the other blocks have the wrong bytes")
				}
			})
		}
	}
}
