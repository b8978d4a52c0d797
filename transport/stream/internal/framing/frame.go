package framing

import (
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/packet"
)

// FullFrame returns the longest frame that leaves no batch half empty. The first
// packet is longer than the others, so only one more can share its batch. The last
// is cut short, or an immediate would make it the longest in its batch too.
func FullFrame(mtu int) int {
	const opening, cut = 2, 16 // cut keeps the data aligned
	batch := link.Segments(packet.RCWriteMiddle.Len(mtu))
	return (opening+(MaxFrame/mtu-opening)/batch*batch)*mtu - cut
}
