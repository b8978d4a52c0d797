package mad

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

// Messages between two rdma_rxe devices on Linux 6.12, without trailing zeros.
var captured = []struct{ hex, want string }{
	{
		"01070203000000000000000260cb370500100000000000000537cb60000000000000000001061c06505400fffe770003" +
			"000000000000000000004f0100000001000000a0c42f27a7ffff57f0ffffffff00000000000000000000ffff0a4d0003" +
			"00000000000000000000ffff0a4d00029983100000400088" + strings.Repeat("00", 44) +
			"0040d2750000000000000000000000000a4d00030000000000000000000000000a4d0002",
		"REQ local=0x0537cb60 service=tcp/7174 RC qp=0x00004f psn=0xc42f27 responder_depth=1 initiator_depth=1 " +
			"rnr_retries=7 mtu=4096 retries=7 ack_timeout=536.870912ms src=10.77.0.3:53877 dst=10.77.0.2",
	},
	{
		"01070203000000000000000260cb370400100000000000000437cb60000000000000000001061c06505400fffe770003" +
			"00000000000000000000500100000001000000a0092ebaa7ffff57f0fffffffffd770000000000000000000000000003" +
			"fd7700000000000000000000000000020341e00000400088" + strings.Repeat("00", 44) +
			"006084e8fd770000000000000000000000000003fd770000000000000000000000000002",
		"REQ local=0x0437cb60 service=tcp/7174 RC qp=0x000050 psn=0x092eba responder_depth=1 initiator_depth=1 " +
			"rnr_retries=7 mtu=4096 retries=7 ack_timeout=536.870912ms src=[fd77::3]:34024 dst=fd77::2",
	},
	{
		"01070203000000000000000260cb37010013000000000000d60faab60137cb600000000000002d00000000007b52c700808078e0505400fffe770002",
		"REP local=0xd60faab6 remote=0x0137cb60 qp=0x00002d psn=0x7b52c7 responder_depth=128 initiator_depth=128 rnr_retries=7",
	},
	{"01070203000000000000000260cb370500140000000000000537cb60df0faab6", "RTU local=0x0537cb60 remote=0xdf0faab6"},
	{"01070203000000000000000260cb370500150000000000000537cb60df0faab600002a", "DREQ local=0x0537cb60 remote=0xdf0faab6 remote_qp=0x00002a"},
	{"01070203000000000000000260cb37050016000000000000df0faab60537cb60", "DREP local=0xdf0faab6 remote=0x0537cb60"},
	{
		"01070203000000000000000260cb37070012000000000000000000000737cb6000000008",
		"REJ local=0x00000000 remote=0x0737cb60 of=REQ reason=8 (invalid service ID)",
	},
	{
		"01070203000000000000000260cb370600170000000000000637cb60ffff00000000000001111c06" +
			"0040e3250000000000000000000000000a4d00030000000000000000000000000a4d0002",
		"SIDR_REQ request=0x0637cb60 service=udp/7174 src=10.77.0.3:58149 dst=10.77.0.2",
	},
	{
		"01070203000000000000000260cb370600180000000000000637cb600000000000002c000000000001111c0601234567",
		"SIDR_REP request=0x0637cb60 service=udp/7174 status=0 (ok) qp=0x00002c qkey=0x01234567",
	},
	{ // not captured: written from the standard's layout
		"01070203000000000000000260cb37050011000000000000df0faab60537cb6040c06869",
		"MRA local=0xdf0faab6 remote=0x0537cb60 of=REP timeout=1m8.719476736s private=6869",
	},
}

func padded(tb testing.TB, digits string) []byte {
	tb.Helper()
	b, err := hex.DecodeString(digits)
	if err != nil {
		tb.Fatal(err)
	}
	return append(b, make([]byte, Len-len(b))...)
}

func TestCapturedMessages(t *testing.T) {
	for _, c := range captured {
		wire := padded(t, c.hex)
		m, err := Parse(wire)
		if err != nil {
			t.Fatalf("%s: %v", c.want, err)
		}
		if m.String() != c.want {
			t.Errorf("got  %v\nwant %s", m, c.want)
		}
		if got := Append([]byte("x"), m)[1:]; !bytes.Equal(got, wire) {
			t.Errorf("%v encodes as\n%x, want\n%x", m, got, wire)
		}
		if req, ok := m.(*REQ); ok {
			h, _ := ParseIPHeader(req.Private[:])
			if got := h.Append(nil); !bytes.Equal(got, req.Private[:IPHeaderLen]) || h.Dst != req.RemoteGID {
				t.Errorf("IP header %v encodes as %x in %v", h, got, req)
			}
		}
	}
}

func TestPrivateDataEndsEachMessage(t *testing.T) {
	for _, c := range captured {
		wire := padded(t, c.hex)
		wire[Len-1] = 0xA5
		m, _ := Parse(wire)
		if private := reflect.ValueOf(m).Elem().FieldByName("Private").Bytes(); private[len(private)-1] != 0xA5 {
			t.Errorf("%T: the last byte is not the last of Private", m)
		}
	}
}

func TestParseRefuses(t *testing.T) {
	wire := padded(t, captured[0].hex)
	for n := range Len {
		if _, err := Parse(wire[:n]); !errors.Is(err, ErrLength) {
			t.Errorf("%d bytes: %v", n, err)
		}
	}
	for _, offset := range []int{0, 1, 2, 3, 16, 17} {
		bad := bytes.Clone(wire)
		bad[offset] ^= 0x80
		if _, err := Parse(bad); !errors.Is(err, ErrUnsupported) {
			t.Errorf("byte %d changed: %v", offset, err)
		}
	}
	good := IPHeader{netip.MustParseAddrPort("10.0.0.1:1"), netip.MustParseAddr("10.0.0.2")}.Append(nil)
	for _, bad := range [][]byte{good[:35], append([]byte{1}, good[1:]...), append([]byte{0, 0x50}, good[2:]...)} {
		if _, err := ParseIPHeader(bad); !errors.Is(err, ErrIPHeader) {
			t.Errorf("IP header %x: %v", bad, err)
		}
	}
}

func TestRejectedMTU(t *testing.T) {
	var m REJ
	m.SetMTU(1024)
	if body := Append(nil, &m)[headerLen:]; !bytes.Equal(body[9:13], []byte{1 << 1, 0, 26, 3 << 4}) || m.MTU() != 1024 {
		t.Errorf("%v encodes as %x", &m, body[9:13])
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range captured {
		f.Add(padded(f, c.hex))
	}
	f.Fuzz(func(t *testing.T, wire []byte) {
		m, err := Parse(wire)
		if err != nil {
			return
		}
		again, err := Parse(Append(nil, m))
		if err != nil || !reflect.DeepEqual(m, again) || strings.Contains(m.String(), "\n") {
			t.Errorf("%v came back as %v, %v", m, again, err)
		}
	})
}
