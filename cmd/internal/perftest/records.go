package perftest

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/qp"
)

// ourVersion is the first record that we send. It claims a version so old that later stock tools do not
// negotiate options with it, except for 6.28, which always does. A stock tool stops reading at the NUL, and
// this package recognises itself by the text after it.
const ourVersion = "6.06\x00roce 1\x00\x00\x00\x00\x00"

// These are the version numbers that stock tools send, and on which their protocol depends.
const (
	oldestVersion      = 5.70
	negotiatingVersion = 6.28 // release 26.01
	longerKeysVersion  = 6.29 // release 26.04
)

// The stock tools assume these page and cache line sizes, unless the peer names larger ones. We refuse pages
// larger than maxPageSize.
const (
	pageSize      = 4096
	cacheLineSize = 64
	maxPageSize   = 1 << 20
)

// mtus lists the path MTUs, which are the possible limits on a packet's payload. Records number them from 1.
var mtus = []int{256, 512, 1024, 2048, 4096}

// keys is the record that describes a queue pair and its buffer. LID and GID are the address, QPN is the
// queue pair's number, and PSN is its first packet sequence number. RKey and Addr give access to the buffer.
// Exchanging keys also serves as the barrier. The fields have the order and sizes of the record's binary
// form, which -R and -z use.
type keys struct {
	LID, Outstanding, QPN, PSN, RKey uint32
	_                                uint32
	Addr                             uint64
	GID                              gid.GID
	_                                [2]uint32 // an XRC receive queue, and a GID index
}

const keysTextSize = 108

// From longerKeysVersion on, the binary form has a second address between Addr and GID.
const secondAddrAt, secondAddrLen = 32, 8

func (k keys) binary(version float64) []byte {
	if version < longerKeysVersion {
		return encode(k)
	}
	return slices.Insert(encode(k), secondAddrAt, make([]byte, secondAddrLen)...)
}

func parseKeysBinary(b []byte, version float64) keys {
	if version >= longerKeysVersion {
		b = slices.Delete(b, secondAddrAt, secondAddrAt+secondAddrLen)
	}
	return decode[keys](b)
}

func (k keys) text() []byte {
	b := fmt.Appendf(nil, "%04x:%04x:%06x:%06x:%08x:%016x:", k.LID, k.Outstanding, k.QPN, k.PSN, k.RKey, k.Addr)
	for _, octet := range k.GID {
		b = fmt.Appendf(b, "%02x:", octet)
	}
	return append(b, "00000000:\x00"...)
}

func parseKeysText(b []byte) (k keys, err error) {
	var octets string
	_, err = fmt.Sscanf(string(b), "%4x:%4x:%6x:%6x:%8x:%16x:%47s", &k.LID, &k.Outstanding, &k.QPN, &k.PSN, &k.RKey, &k.Addr, &octets)
	raw, hexErr := hex.DecodeString(strings.ReplaceAll(octets, ":", ""))
	if err != nil || hexErr != nil || len(raw) != len(k.GID) {
		return k, fmt.Errorf("the peer sent %.24q where its keys belong; %s", b, sameOptions)
	}
	k.GID = gid.GID(raw)
	return k, nil
}

const sameOptions = "do both ends run the same test with the same options?"

// options is the record that the ends exchange when both are this package, to find a mismatch at once.
type options struct {
	Test                                        uint8
	Type                                        qp.Type
	AllSizes, Bidirectional, Verify, Unanswered bool
	QueuePairs, Largest, Iters                  uint32
	Duration                                    time.Duration
}

func (c Config) options() options {
	o := options{
		Test: uint8(slices.Index(Tests, c.Test)), Type: c.Type,
		AllSizes: c.AllSizes, Bidirectional: c.Bidirectional, Verify: c.Verify, Unanswered: c.Unanswered,
		QueuePairs: uint32(c.QueuePairs), Largest: uint32(c.largest()), Duration: c.Duration,
	}
	if c.Duration == 0 {
		o.Iters = uint32(c.Iters)
	}
	return o
}

// conflict names the first difference that would spoil a run of c. A server that
// only lends its memory need not know how much of it is used, or how often.
func (c Config) conflict(client, server options) error {
	lends := !c.symmetric() && !c.Test.sends() && !c.Verify
	for _, option := range []struct {
		name           string
		client, server string
		harmless       bool
	}{
		{"the test", testName(client.Test), testName(server.Test), false},
		{"-c", client.Type.String(), server.Type.String(), false},
		{"-b", onOff(client.Bidirectional), onOff(server.Bidirectional), false},
		{"answering", onOff(!client.Unanswered), onOff(!server.Unanswered), false},
		{"-q", fmt.Sprint(client.QueuePairs), fmt.Sprint(server.QueuePairs), false},
		{"-a", onOff(client.AllSizes), onOff(server.AllSizes), lends && client.Largest <= server.Largest},
		{"-s", fmt.Sprint(client.Largest), fmt.Sprint(server.Largest), lends && client.Largest <= server.Largest},
		{"-D", client.Duration.String(), server.Duration.String(), !c.symmetric()},
		{"-n", fmt.Sprint(client.Iters), fmt.Sprint(server.Iters), !c.symmetric()},
	} {
		if option.client != option.server && !option.harmless {
			return fmt.Errorf("%s is %s at the client and %s at the server", option.name, option.client, option.server)
		}
	}
	return nil
}

func testName(index uint8) string {
	if int(index) >= len(Tests) {
		return "unknown"
	}
	return string(Tests[index])
}

func onOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}

// encode returns the big-endian form of a value of fixed size.
func encode[T any](value T) []byte {
	b, _ := binary.Append(nil, binary.BigEndian, value) // fails only for a type of no fixed size
	return b
}

// decode is the inverse of encode. The slice b must be long enough for a T.
func decode[T any](b []byte) (value T) {
	_, _ = binary.Decode(b, binary.BigEndian, &value) // as in encode
	return value
}

// cString returns what precedes the first NUL of b.
func cString(b []byte) string {
	text, _, _ := bytes.Cut(b, []byte{0})
	return string(text)
}
