package decode

import (
	"fmt"

	"github.com/goroce/roce/internal/seal"
)

// maxSessions keeps memory from growing with the capture.
const maxSessions = 1 << 14

// describeSealed describes what is visible of an encrypted datagram, and returns "" for any other datagram.
// The datagrams of an established session look like noise, so they can be recognised only by a session ID
// that an earlier handshake in the capture showed.
func (d *decoder) describeSealed(datagram []byte) string {
	if id, ok := seal.SessionID(datagram); ok && d.sessions[id] {
		return fmt.Sprint("packet to=", id)
	}
	switch h, ok := seal.ParseHeader(datagram); {
	case !ok:
		return ""
	case h.Kind == seal.Notice:
		return "notice: encryption is required"
	case h.Dst == 0:
		return fmt.Sprint("initial from=", h.Src)
	default:
		if len(d.sessions) < maxSessions {
			d.sessions[h.Src], d.sessions[h.Dst] = true, true
		}
		return fmt.Sprint("handshake from=", h.Src, " to=", h.Dst)
	}
}
