package perftest

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/qp"
)

func unhex(s string) []byte {
	b, _ := hex.DecodeString(strings.ReplaceAll(s, " ", "")) // a typing error fails the comparison
	return b
}

func TestBinaryKeys(t *testing.T) {
	k := keys{LID: 1, Outstanding: 2, QPN: 3, PSN: 4, RKey: 5, Addr: 6, GID: gid.GID{0: 7, 15: 8}}
	const start, end = "00000001 00000002 00000003 00000004 00000005 00000000 0000000000000006", "07000000000000000000000000000008 00000000 00000000"
	for version, layout := range map[float64]string{6.06: start + end, 6.28: start + end, 6.29: start + "0000000000000000" + end} {
		if got, want := k.binary(version), unhex(layout); !bytes.Equal(got, want) || parseKeysBinary(want, version) != k {
			t.Errorf("version %v: got %x, want %x", version, got, want)
		}
	}
}

// The bytes are the first 80 that ib_TEST 6.28 has sent with the same options.
func TestNegotiationRecord(t *testing.T) {
	for _, c := range []struct {
		test   Test
		change func(*Config)
		layout string
	}{
		{
			ReadBW, func(c *Config) { c.Size, c.Iters, c.QueuePairs, c.Gbits = 999, 77, 3, true },
			"00000000 00000000 00000004 00000001 00000000 00000000 00000000 00000000 00000000000003e7 000000000000004d 00000000 00000003 00000005",
		},
		{
			AtomicLat, func(c *Config) { c.Duration = 9 * time.Second },
			"00000000 00000000 00000005 00000000 00000001 00000001 00000001 00000000 0000000000000008 0000000000000000 00000000 00000001 00000009",
		},
		{
			WriteBW, func(c *Config) { c.Type, c.WithImm, c.Infinite = qp.UC, true, true },
			"00000002 00000001 00000003 00000001 00000000 00000001 00000001 00000000 0000000000010000 0000000000001388 00000000 00000001 00000005",
		},
		{
			SendBW, func(c *Config) { c.Type, c.AllSizes = qp.UD, true },
			"00000001 00000002 00000000 00000001 00000000 00000000 00000001 00000000 0000000000001000 00000000000003e8 00000000 00000001 00000005",
		},
	} {
		cfg, want := Defaults(c.test), make([]byte, 320)
		c.change(&cfg)
		copy(want, unhex(c.layout))
		binary.NativeEndian.PutUint32(want[224:], 128)
		sizes := cfg.sizes(4096)
		n := cfg.negotiation(sizes[len(sizes)-1], 128)
		if got := encode(n); !bytes.Equal(got, want) || n.conflict(decode[negotiation](want)) != nil {
			t.Errorf("%s: got %x, want %x", c.test, got, want)
		}
		if want[39]++; !strings.HasPrefix(n.conflict(decode[negotiation](want)).Error(), "-s differs") {
			t.Errorf("%s: another size goes unnoticed", c.test)
		}
	}
}

// From release 24.04 on, the client of write_lat -R waits until the server disconnects.
func TestAServerDoesNotWaitForAStockClientToDisconnect(t *testing.T) {
	cfg := short(WriteLat, overCM)
	client, server := meet(t, cfg, cfg)
	for _, e := range []*end{client, server} {
		e.side.ownPeer, e.side.timeout = false, time.Hour
	}
	if runBoth(t, client, server); client.err != nil || server.err != nil {
		t.Errorf("client: %v; server: %v", client.err, server.err)
	}
}

func TestAStockPeerIsToldOfFewReads(t *testing.T) {
	for version, want := range map[string]int{ourVersion: 128, "6.21": 16} {
		s, err := newSide(newEnd(t).dev, Defaults(ReadBW), true)
		s.channel = &versionChannel{version: version}
		if err != nil || s.greet(t.Context()) != nil || s.Config.Outstanding != want {
			t.Errorf("%q is told of %d: %v", version, s.Config.Outstanding, err)
		}
	}
}

// A versionChannel is a peer that only tells its version.
type versionChannel struct {
	channel
	version string
}

func (*versionChannel) write(context.Context, []byte) error { return nil }

func (c *versionChannel) read(_ context.Context, record []byte) error {
	copy(record, c.version)
	return nil
}
