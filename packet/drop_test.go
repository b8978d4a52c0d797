package packet_test

import (
	"net/netip"
	"testing"

	"github.com/goroce/roce/packet"
)

func TestDropNamesOnlyWhatItKnows(t *testing.T) {
	peer := netip.MustParseAddrPort("10.0.0.1:4791")
	for want, drop := range map[string]packet.Drop{
		"bad_icrc: peer 10.0.0.1:4791, QP 0x000000":                    {Reason: packet.DropBadICRC, Peer: peer},
		"bad_qkey: peer 10.0.0.1:4791, QP 0x000011, expected 1, got 2": {Reason: packet.DropBadQKey, Peer: peer, QPN: 17, Expected: "1", Actual: "2"},
	} {
		if got := drop.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
