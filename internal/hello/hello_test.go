package hello

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/goroce/roce/packet"
)

var sample = Message{
	Answer: true, Token: 0x0102030405060708, Len: MinLen, Instance: 0x1112131415161718, Room: 2 << 20,
	Src: netip.MustParseAddrPort("10.0.0.1:4791"), Dst: netip.MustParseAddrPort("[fd00::2]:5000"),
	SelectiveRepeat: Versions{Lowest: 1, Highest: 2},
}

// Other releases read these bytes, so they can never change.
func TestWireFormat(t *testing.T) {
	want := strings.Join([]string{
		"6400ffff0000000000000000", "0000000000000000", // BTH and DETH
		"726f6365", "01", "02", "0000", "0102030405060708", "1112131415161718", "00200000",
		"00000000000000000000ffff0a000001", "12b7", "fd000000000000000000000000000002", "1388",
		"01020102", strings.Repeat("00", 60), "00000000", // the list, padding and the ICRC's place
	}, "")
	datagram := AppendPacket(nil, &sample)
	if got := hex.EncodeToString(datagram); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	var p packet.Packet
	if err := p.DecodeFromBytes(datagram, nil); err != nil || !Is(&p) {
		t.Fatalf("%v is no hello: %v", &p, err)
	}
	if got, err := Parse(p.Payload); !reflect.DeepEqual(got, sample) || err != nil {
		t.Errorf("parsed %v, %v", &got, err)
	}
}

func TestParse(t *testing.T) {
	with := func(at int, b ...byte) []byte { return slices.Replace(sample.payload(), at, at+len(b), b...) }
	for name, c := range map[string]struct {
		payload []byte
		want    error
	}{
		"short":                    {sample.payload()[:MinLen-1], ErrShort},
		"a later version":          {with(4, 2), ErrVersion},
		"an unknown kind":          {with(5, 3), ErrMalformed},
		"an entry beyond the end":  {with(68, 9, 59), ErrMalformed},
		"an entry without length":  {append(with(68, 9, 57)[:MinLen-1], 9), ErrMalformed},
		"a short entry":            {with(64, 1, 1, 1, 0), ErrMalformed},
		"version 0":                {with(64, 1, 2, 0, 1), ErrMalformed},
		"versions out of order":    {with(64, 1, 2, 2, 1), ErrMalformed},
		"a part of a name":         {with(68, 3, 5), ErrMalformed},
		"no versions of packing":   {with(6, 2, 1), nil},
		"an unknown entry":         {with(64, 9, 3, 1, 1, 1, 1, 2, 1, 2), nil},
		"an entry that has grown":  {with(64, 1, 3, 1, 2, 7), nil},
		"an entry that ends it":    {with(68, 9, 58), nil},
		"padding that is not zero": {with(69, 1, 200), nil},
	} {
		if got, err := Parse(c.payload); !errors.Is(err, c.want) || err == nil && !reflect.DeepEqual(got, sample) {
			t.Errorf("%s: got %v, %v; want error %v", name, &got, err, c.want)
		}
	}
}

func TestAProbeIsAsLongAsAnyPacketAtItsMTU(t *testing.T) {
	for mtu := 256; mtu <= 4096; mtu *= 2 {
		m := Message{Len: ProbeLen(mtu)}
		if got, want := len(AppendPacket(nil, &m)), packet.RCWriteOnlyImm.Len(mtu); got != want || m.MTU() != mtu {
			t.Errorf("the probe for %d has %d bytes, want %d, and shows %d", mtu, got, want, m.MTU())
		}
		m.Len--
		if m.MTU() >= mtu {
			t.Errorf("%d bytes show path MTU %d", m.Len, m.MTU())
		}
	}
}

func TestWireFormatOfARollCall(t *testing.T) {
	m := sample
	m.RollCall, m.Roll = Versions{Lowest: 1, Highest: 1}, []Name{{0x010203, 0x040506}, {0xffffff, 1}}
	want := "01020102" + "02020101" + "030c" + "010203040506" + "ffffff000001" + "00"
	if got := hex.EncodeToString(m.payload()[fixedLen:]); !strings.HasPrefix(got, want) {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestARollOfAnyLengthFitsItsHello(t *testing.T) {
	var names []Name
	for n := range MostNames(4096) + 1 {
		m := sample
		m.RollCall, m.Roll, m.Len = Versions{Lowest: 1, Highest: 1}, names, LenFor(n)
		got, err := Parse(m.payload())
		if err != nil || !reflect.DeepEqual(got, m) || MostNames(m.Len) < n || m.Len > 4096 {
			t.Fatalf("%d names in %d bytes came back as %v, %v", n, m.Len, &got, err)
		}
		names = append(names, Name{packet.QPN(n) << 13, packet.QPN(n)})
	}
}

func FuzzParse(f *testing.F) {
	f.Add((&Message{Roll: make([]Name, 50)}).payload())
	f.Add(sample.payload())
	f.Add((&Message{Len: ProbeLen(256)}).payload())
	f.Fuzz(func(t *testing.T, b []byte) {
		before := bytes.Clone(b)
		m, err := Parse(b)
		if !bytes.Equal(b, before) {
			t.Fatal("Parse changed its input")
		}
		if err != nil {
			return
		}
		if again, err := Parse(m.payload()); !reflect.DeepEqual(again, m) || err != nil {
			t.Fatalf("%v came back as %v, %v", &m, &again, err)
		}
	})
}
