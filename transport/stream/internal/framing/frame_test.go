package framing

import (
	"testing"

	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

func TestFullFrameFillsItsBatches(t *testing.T) {
	for mtu := 256; mtu <= 4096; mtu *= 2 {
		frame, middle := FullFrame(mtu), packet.RCWriteMiddle.Len(mtu)
		packets, last := frame/mtu+1, packet.RCWriteLastImm.Len(frame%mtu)
		if frame > MaxFrame || frame < MaxFrame*7/8 || last > middle || (packets-2)%link.Segments(middle) != 0 {
			t.Errorf("MTU %d: a frame of %d bytes has %d packets, the last of %d bytes", mtu, frame, packets, last)
		}
	}
}
