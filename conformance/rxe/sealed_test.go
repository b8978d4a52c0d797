package rxe

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
)

func TestRxeAndADeviceThatEncryptsTurnEachOtherDown(t *testing.T) {
	h := newCMHost(t, false, transport.Config{Key: bytes.Repeat([]byte{1}, 32)})
	if _, err := h.Dial(h.ctx, h.guestAt(connPort)); !errors.Is(err, transport.ErrEncryption) {
		t.Errorf("a dial gives %v", err)
	}
	h.listen(connPort, transport.ListenConfig{})
	printed, err := h.guest.Start(t, "rping", "-c", "-p", "7175", "-a", h.own.String()).Result()
	if err == nil || !strings.Contains(printed, "RDMA_CM_EVENT_REJECTED") || h.Stats().Drops[packet.DropCleartext] == 0 {
		t.Errorf("rping gives %v, with %q; the drops are %v", err, printed, h.Stats().Drops)
	}
}
