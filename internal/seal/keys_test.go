package seal

import (
	"bytes"
	"crypto/tls"
	"encoding/hex"
	"testing"

	"pgregory.net/rapid"
)

func unhex(s string) []byte { return certainly(hex.DecodeString(s)) }

// The values are those of RFC 9001, appendices A.1, A.2 and A.5.
func TestProtectionIsThatOfQUIC(t *testing.T) {
	k := newKeys(tls.TLS_AES_128_GCM_SHA256, unhex("c00cf151ca5be075ed0ebfb5c80323c42d6b7db67881289af4008f1f6c357aea"))
	header, payload := unhex("c300000001088394c8f03e5157080000449e"), unhex("060040f1010000ed0303ebf8fa56f129")
	want := unhex("c000000001088394c8f03e5157080000449e7b9aec34" + "d1b1c98dd7689fb8ec11d242b123dc9b")
	if got := k.protect(new(scratch), nil, header, 2, payload); !bytes.HasPrefix(got, want) {
		t.Errorf("the packet starts with %x, want %x", got, want)
	}
	k = newKeys(tls.TLS_CHACHA20_POLY1305_SHA256, unhex("9ac312a7f877468ebe69422748ad00a15443f18203a07d6060f688f30f21632b"))
	next := k.next()
	if !bytes.Equal(next.secret, unhex("1223504755036d556342ee9361d253421a826c9ecdf3c7148684b36b714881f9")) || next.header != k.header {
		t.Errorf("an update gives the secret %x, or another header key", next.secret)
	}
}

func TestNumbersAreWidenedToTheNearest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		expected := rapid.Int64Range(0, 1<<40).Draw(t, "expected")
		number := uint64(max(0, expected+rapid.Int64Range(-1<<31+1, 1<<31-1).Draw(t, "distance")))
		if got := widen(uint32(number), uint64(expected)); got != number {
			t.Fatalf("got %d, want %d", got, number)
		}
	})
}

func TestTheWindowAdmitsEachRecentNumberOnce(t *testing.T) {
	steps := rapid.OneOf(rapid.Int64Range(-70, 70), rapid.Int64Range(-windowSize-70, -windowSize+70), rapid.Int64Range(-3*windowSize, 3*windowSize))
	rapid.Check(t, func(t *rapid.T) {
		var w window
		seen, next := make(map[int64]bool), int64(0)
		for _, step := range rapid.SliceOfN(steps, 200, 400).Draw(t, "steps") {
			number := max(0, next+step)
			if want := !seen[number] && number+windowSize >= next; w.admit(uint64(number)) != want {
				t.Fatalf("with %d next, admitting %d should give %v", next, number, want)
			}
			seen[number], next = true, max(next, number+1)
		}
	})
}
