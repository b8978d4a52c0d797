package packet_test

import (
	"testing"
	"time"

	"github.com/goroce/roce/packet"
)

func TestPSNArithmetic(t *testing.T) {
	const half = 1 << 23
	for _, c := range []struct {
		from packet.PSN
		n    int
		to   packet.PSN
	}{
		{5, 0, 5},
		{5, 3, 8},
		{5, -3, 2},
		{packet.MaxPSN, 1, 0},
		{0, -1, packet.MaxPSN},
		{0xFFFF80, 274, 0x92},
		{0, half - 1, 0x7FFFFF},
		{0, -half, 0x800000},
		{0xC00000, half - 1, 0x3FFFFF},
	} {
		if got := c.from.Add(c.n); got != c.to {
			t.Errorf("%v.Add(%d) = %v, want %v", c.from, c.n, got, c.to)
		}
		if got := c.to.Sub(c.from); got != c.n {
			t.Errorf("%v.Sub(%v) = %d, want %d", c.to, c.from, got, c.n)
		}
	}
}

func TestRKeyText(t *testing.T) {
	text, err := key.MarshalText()
	check(t, err)
	var got packet.RKey
	check(t, got.UnmarshalText(text))
	if string(text) != "0xa1a2a3a4" || got.Uint32() != 0xa1a2a3a4 {
		t.Errorf("text %q reads back as %v", text, got)
	}
	for _, bad := range []string{"", "key", "-1", "0x100000000"} {
		if err := got.UnmarshalText([]byte(bad)); err == nil || got != key {
			t.Errorf("UnmarshalText(%q) = %v, leaving %v", bad, err, got)
		}
	}
}

func TestRNRDelays(t *testing.T) {
	micros := [32]int{
		655360, 10, 20, 30, 40, 60, 80, 120,
		160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720,
		40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	}
	for code, n := range micros {
		nak, delay := packet.Syndrome(0x20+code), time.Duration(n)*time.Microsecond
		if got := nak.RNRDelay(); got != delay || !nak.IsRNR() || nak.IsACK() {
			t.Errorf("code %d is %v, want an RNR NAK of %v", code, nak, delay)
		}
		for _, asked := range []time.Duration{delay, delay - 1} {
			if got := packet.RNRNAK(asked); got != nak {
				t.Errorf("RNRNAK(%v) = %v, want %v", asked, got, nak)
			}
		}
	}
	if shortest, longest := packet.RNRNAK(0), packet.RNRNAK(time.Hour); shortest != 0x21 || longest != 0x20 {
		t.Errorf("delays out of range give %v and %v", shortest, longest)
	}
}

func TestSyndromeNames(t *testing.T) {
	for s, want := range map[packet.Syndrome]string{
		0x00: "ACK",
		0x1F: "ACK",
		0x38: "RNR NAK (40.96ms)",
		0x60: "NAK (PSN sequence error)",
		0x61: "NAK (invalid request)",
		0x62: "NAK (remote access error)",
		0x63: "NAK (remote operational error)",
		0x64: "NAK (0x64)",
	} {
		if s.String() != want {
			t.Errorf("%#x is %q, want %q", uint8(s), s, want)
		}
	}
}
