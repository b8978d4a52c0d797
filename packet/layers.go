package packet

import (
	"encoding/binary"

	"github.com/google/gopacket"
)

// These are the gopacket layer types. Decoding as LayerTypeRoCE or LayerTypeBTH yields a layer for
// each header, then the payload. [Packet] decodes LayerTypeRoCE as a single layer.
var (
	LayerTypeRoCE         = register(0, "RoCE")
	LayerTypeBTH          = register(1, "BTH")
	LayerTypeDETH         = register(2, "DETH")
	LayerTypeFETH         = register(3, "FETH")
	LayerTypeRETH         = register(4, "RETH")
	LayerTypeAtomicETH    = register(5, "AtomicETH")
	LayerTypeAETH         = register(6, "AETH")
	LayerTypeAtomicAckETH = register(7, "AtomicAckETH")
	LayerTypeImmDt        = register(8, "ImmDt")
	LayerTypeIETH         = register(9, "IETH")
	LayerTypeCNP          = register(10, "CNP")
)

// register registers a layer type, with a number from the range that gopacket leaves to
// applications.
func register(n int, name string) gopacket.LayerType {
	const firstLayerType = 1791
	meta := gopacket.LayerTypeMetadata{Name: name}
	if n < 2 { // an extension header cannot tell what follows it
		meta.Decoder = gopacket.DecodeFunc(decodeLayers)
	}
	return gopacket.RegisterLayerType(firstLayerType+n, meta)
}

func decodeLayers(data []byte, b gopacket.PacketBuilder) error {
	p := new(Packet)
	if err := p.DecodeFromBytes(data, b); err != nil {
		return err
	}
	rest := p.view(data[:len(p.contents)+len(p.Payload)], bthLen)
	b.AddLayer(&p.BTH)
	for _, h := range p.extensions(p.Opcode) {
		rest = h.view(rest, h.size())
		b.AddLayer(h.(gopacket.Layer))
	}
	if len(rest) == 0 {
		return nil
	}
	return b.NextDecoder(gopacket.LayerTypePayload)
}

// An extension is a header that follows the BTH.
type extension interface {
	size() int
	get(b []byte)
	put(b []byte)
	view(data []byte, size int) (rest []byte)
}

// layer holds what gopacket asks of a header beyond its fields. The state is behind a pointer,
// which is nil on the data path, so that headers stay small and comparable there.
type layer struct{ state *layerState }

type layerState struct {
	contents, payload []byte
	flow              *Flow
	ident             Ident
}

func (l *layer) edit() *layerState {
	if l.state == nil {
		l.state = new(layerState)
	}
	return l.state
}

func (l *layer) view(data []byte, size int) (rest []byte) {
	s := l.edit()
	s.contents, s.payload = data[:size], data[size:]
	return s.payload
}

// LayerContents returns the bytes that the header was decoded from.
func (l *layer) LayerContents() []byte {
	if l.state == nil {
		return nil
	}
	return l.state.contents
}

// LayerPayload returns the bytes between the header and the padding.
func (l *layer) LayerPayload() []byte {
	if l.state == nil {
		return nil
	}
	return l.state.payload
}

func decodeExtension(h extension, data []byte, df gopacket.DecodeFeedback) error {
	if len(data) < h.size() {
		return truncated(df)
	}
	h.get(data)
	h.view(data, h.size())
	return nil
}

func serializeExtension(h extension, b gopacket.SerializeBuffer) error {
	out, err := b.PrependBytes(h.size())
	if err != nil {
		return err
	}
	h.put(out)
	return nil
}

// LayerType returns [LayerTypeRoCE].
func (p *Packet) LayerType() gopacket.LayerType { return LayerTypeRoCE }

// CanDecode returns [LayerTypeRoCE].
func (p *Packet) CanDecode() gopacket.LayerClass { return LayerTypeRoCE }

// NextLayerType returns gopacket's payload type.
func (p *Packet) NextLayerType() gopacket.LayerType { return gopacket.LayerTypePayload }

// LayerContents returns the bytes that the headers were decoded from.
func (p *Packet) LayerContents() []byte { return p.contents }

// LayerPayload returns p.Payload.
func (p *Packet) LayerPayload() []byte { return p.Payload }

// SerializeTo wraps the bytes already in b, which are the payload, as
// [BTH.SerializeTo] does, with the extension headers in between.
func (p *Packet) SerializeTo(b gopacket.SerializeBuffer, opts gopacket.SerializeOptions) error {
	out, err := b.PrependBytes(p.Opcode.HeaderLen() - bthLen)
	if err != nil {
		return err
	}
	p.Extensions.put(p.Opcode, out)
	return p.BTH.SerializeTo(b, opts)
}

// LayerType returns [LayerTypeBTH].
func (h *BTH) LayerType() gopacket.LayerType { return LayerTypeBTH }

// DecodeFromBytes decodes the BTH and the ICRC of a whole packet, whatever its
// opcode. It keeps pointing into data.
func (h *BTH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	if len(data) < MinLen {
		return truncated(df)
	}
	h.get(data)
	end := len(data) - icrcLen - int(h.PadCount)
	if end < bthLen {
		return truncated(df)
	}
	h.ICRC = binary.LittleEndian.Uint32(data[len(data)-icrcLen:])
	h.view(data[:end], bthLen)
	return nil
}

// SetFlowForChecksum gives SerializeTo the parts of the IP and UDP headers that
// the ICRC covers, since those layers are written later.
func (h *BTH) SetFlowForChecksum(flow *Flow, ident Ident) {
	s := h.edit()
	s.flow, s.ident = flow, ident
}

// SerializeTo puts the BTH before the bytes in b, and the padding and the ICRC
// after them. FixLengths sets h.PadCount. ComputeChecksums sets h.ICRC, and
// needs [BTH.SetFlowForChecksum].
func (h *BTH) SerializeTo(b gopacket.SerializeBuffer, opts gopacket.SerializeOptions) error {
	if opts.ComputeChecksums && (h.state == nil || h.state.flow == nil) {
		return errNoFlow
	}
	if opts.FixLengths {
		h.PadCount = uint8(padFor(len(b.Bytes())))
	}
	head, err := b.PrependBytes(bthLen)
	if err != nil {
		return err
	}
	h.put(head)
	tail, err := b.AppendBytes(int(h.PadCount&3) + icrcLen)
	if err != nil {
		return err
	}
	h.putTail(tail)
	if opts.ComputeChecksums {
		h.ICRC = h.state.flow.Seal(b.Bytes(), h.state.ident)
	}
	return nil
}

// LayerType returns [LayerTypeDETH].
func (h *DETH) LayerType() gopacket.LayerType { return LayerTypeDETH }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *DETH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *DETH) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeFETH].
func (h *FETH) LayerType() gopacket.LayerType { return LayerTypeFETH }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *FETH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *FETH) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeRETH].
func (h *RETH) LayerType() gopacket.LayerType { return LayerTypeRETH }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *RETH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *RETH) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeAtomicETH].
func (h *AtomicETH) LayerType() gopacket.LayerType { return LayerTypeAtomicETH }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *AtomicETH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *AtomicETH) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeAETH].
func (h *AETH) LayerType() gopacket.LayerType { return LayerTypeAETH }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *AETH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *AETH) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeAtomicAckETH].
func (h *AtomicAckETH) LayerType() gopacket.LayerType { return LayerTypeAtomicAckETH }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *AtomicAckETH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *AtomicAckETH) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeImmDt].
func (h *ImmDt) LayerType() gopacket.LayerType { return LayerTypeImmDt }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *ImmDt) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *ImmDt) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeIETH].
func (h *IETH) LayerType() gopacket.LayerType { return LayerTypeIETH }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *IETH) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *IETH) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}

// LayerType returns [LayerTypeCNP].
func (h *CNP) LayerType() gopacket.LayerType { return LayerTypeCNP }

// DecodeFromBytes decodes the header that starts data, and keeps pointing into it.
func (h *CNP) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	return decodeExtension(h, data, df)
}

// SerializeTo puts the header before the bytes in b.
func (h *CNP) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	return serializeExtension(h, b)
}
