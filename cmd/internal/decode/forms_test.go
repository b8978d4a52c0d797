package decode

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/google/gopacket/pcapgo"

	"github.com/goroce/roce/internal/pcap"
)

// This file saves a capture again in the forms that people's tools produce.

type frame struct {
	time   time.Time
	data   []byte
	length int // on the wire
}

// load reads an Ethernet capture with a reader that is not ours.
func load(t testing.TB, name string) (frames []frame) {
	t.Helper()
	file, err := os.Open(name)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	r, err := pcapgo.NewReader(file)
	for err == nil {
		data, info, readErr := r.ReadPacketData()
		if err = readErr; err == nil {
			frames = append(frames, frame{info.Timestamp, data, len(data)})
		}
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return frames
}

func edit(frames []frame, change func(ethernet []byte) []byte) (edited []frame) {
	for _, f := range frames {
		data := change(slices.Clone(f.data))
		edited = append(edited, frame{f.time, data, len(data)})
	}
	return edited
}

func snap(frames []frame, n int) (cut []frame) {
	for _, f := range frames {
		cut = append(cut, frame{f.time, f.data[:min(n, len(f.data))], f.length})
	}
	return cut
}

func tagged(tags ...byte) func([]byte) []byte {
	return func(b []byte) []byte { return slices.Insert(b, 12, tags...) }
}

func padded(b []byte) []byte { return append(b, make([]byte, max(96-len(b), 0))...) }

func withFCS(b []byte) []byte { return binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b)) }

func raw(b []byte) []byte { return b[14:] }

func sll(b []byte) []byte {
	return slices.Concat([]byte{0, 0, 0, 1, 0, 6}, b[6:12], []byte{0, 0}, b[12:])
}

func sll2(b []byte) []byte {
	return slices.Concat(b[12:14], []byte{0, 0, 0, 0, 0, 7, 0, 1, 0, 6}, b[6:12], []byte{0, 0}, b[14:])
}

func null(b []byte) []byte {
	family := map[byte]byte{4: 2, 6: 30}[b[14]>>4]
	return append([]byte{family, 0, 0, 0}, b[14:]...)
}

// amongOthers puts ARP, a runt and UDP to another port before each frame.
func amongOthers(frames []frame) (mixed []frame) {
	for _, f := range frames {
		arp := slices.Concat(f.data[:12], []byte{8, 6}, make([]byte, 28))
		udp := slices.Concat(f.data[:12], []byte{8, 0, 0x45, 0, 0, 48, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2},
			[]byte{0xC0, 0, 0, 9, 0, 28, 0, 0}, []byte("twenty bytes of text"))
		mixed = append(mixed, frame{f.time, arp, len(arp)}, frame{f.time, arp[:9], 9}, frame{f.time, udp, len(udp)}, f)
	}
	return mixed
}

type order = binary.AppendByteOrder

var little, big order = binary.LittleEndian, binary.BigEndian

func words(o order, b []byte, values ...int) []byte {
	for _, v := range values {
		b = o.AppendUint32(b, uint32(v))
	}
	return b
}

func classic(o order, tick time.Duration, link pcap.LinkType, frames []frame) []byte {
	magic := map[time.Duration]uint32{time.Microsecond: 0xA1B2C3D4, time.Nanosecond: 0xA1B23C4D}[tick]
	b := words(o, o.AppendUint16(o.AppendUint16(o.AppendUint32(nil, magic), 2), 4), 0, 0, 1<<18, int(link))
	for _, f := range frames {
		b = append(words(o, b, int(f.time.Unix()), f.time.Nanosecond()/int(tick), len(f.data), f.length), f.data...)
	}
	return b
}

func block(o order, kind int, body []byte) []byte {
	body = append(body, make([]byte, -len(body)&3)...)
	return words(o, append(words(o, nil, kind, len(body)+12), body...), len(body)+12)
}

// ng deals the frames out to one interface for each link type.
func ng(o order, frames []frame, links ...pcap.LinkType) []byte {
	b := block(o, pcap.BlockSection, words(o, o.AppendUint16(o.AppendUint16(words(o, nil, pcap.ByteOrderMagic), 1), 0), -1, -1))
	for _, link := range links {
		body := words(o, o.AppendUint16(o.AppendUint16(nil, uint16(link)), 0), 0)
		body = append(o.AppendUint16(o.AppendUint16(body, pcap.OptionResolution), 1), 9, 0, 0, 0, 0, 0, 0, 0)
		b = append(b, block(o, pcap.BlockInterface, body)...)
	}
	const nameResolution = 4
	b = append(b, block(o, nameResolution, words(o, nil, 0))...)
	for i, f := range frames {
		id := i % len(links)
		if change := map[pcap.LinkType]func([]byte) []byte{pcap.LinkRaw: raw, pcap.LinkSLL2: sll2}[links[id]]; change != nil {
			f = edit([]frame{f}, change)[0]
		}
		nanos := f.time.UnixNano()
		body := words(o, nil, id, int(nanos>>32), int(nanos), len(f.data), f.length)
		b = append(b, block(o, pcap.BlockPacket, append(body, f.data...))...)
	}
	return b
}

func gzipped(b []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = w.Write(b)
	w.Close()
	return out.Bytes()
}

func plain(link pcap.LinkType, frames []frame) []byte {
	return classic(little, time.Microsecond, link, frames)
}

const shortSnap = 128

func forms(frames []frame) map[string][]byte {
	const ethernet = pcap.LinkEthernet
	half := len(frames) / 2
	return map[string][]byte{
		"pcap":               plain(ethernet, frames),
		"big-endian":         classic(big, time.Microsecond, ethernet, frames),
		"nanoseconds":        classic(little, time.Nanosecond, ethernet, frames),
		"big-endian-nanos":   classic(big, time.Nanosecond, ethernet, frames),
		"pcapng":             ng(little, frames, ethernet),
		"pcapng-big-endian":  ng(big, frames, ethernet),
		"two-sections":       append(ng(big, frames[:half], pcap.LinkRaw), ng(little, frames[half:], ethernet)...),
		"several-interfaces": ng(little, frames, ethernet, pcap.LinkRaw, pcap.LinkSLL2),
		"gzip":               gzipped(plain(ethernet, frames)),
		"pcapng-gzip":        gzipped(ng(little, frames, ethernet)),
		"vlan":               plain(ethernet, edit(frames, tagged(0x81, 0, 0x60, 7))),
		"two-vlans":          plain(ethernet, edit(frames, tagged(0x88, 0xA8, 0, 9, 0x81, 0, 0, 7))),
		"padding":            plain(ethernet, edit(frames, padded)),
		"fcs":                plain(ethernet, edit(frames, withFCS)),
		"raw-ip":             plain(pcap.LinkRaw, edit(frames, raw)),
		"bsd-loopback":       plain(pcap.LinkNull, edit(frames, null)),
		"sll":                plain(pcap.LinkSLL, edit(frames, sll)),
		"sll-vlan":           plain(pcap.LinkSLL, edit(edit(frames, tagged(0x81, 0, 0, 7)), sll)),
		"sll2":               plain(pcap.LinkSLL2, edit(frames, sll2)),
		"other-traffic":      plain(ethernet, amongOthers(frames)),
		"short-snap":         plain(ethernet, snap(frames, shortSnap)),
	}
}
