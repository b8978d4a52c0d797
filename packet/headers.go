package packet

import "encoding/binary"

const (
	bthLen          = 12
	dethLen         = 8
	fethLen         = 4
	rethLen         = 16
	atomicETHLen    = 28
	aethLen         = 4
	atomicAckETHLen = 8
	immDtLen        = 4
	iethLen         = 4
	cnpLen          = 16
	icrcLen         = 4
)

// MinLen is the length of a packet with nothing between its BTH and its ICRC.
const MinLen = bthLen + icrcLen

var be = binary.BigEndian

// BTH is the base transport header, which starts every packet. As a layer it
// also owns the packet's tail: the padding and the ICRC.
type BTH struct {
	layer
	Opcode    Opcode
	Solicited bool
	MigReq    bool
	PadCount  uint8 // bytes between the payload and the ICRC, 0 to 3
	Version   uint8
	PKey      uint16
	FECN      bool
	BECN      bool
	DestQP    QPN
	AckReq    bool
	PSN       PSN
	ICRC      uint32
}

const ackReqBit = 0x80 // in byte 8

func (h *BTH) get(b []byte) {
	_ = b[bthLen-1]
	h.Opcode = Opcode(b[0])
	h.Solicited, h.MigReq = b[1]&0x80 != 0, b[1]&0x40 != 0
	h.PadCount, h.Version = b[1]>>4&3, b[1]&0xF
	h.PKey = be.Uint16(b[2:])
	h.FECN, h.BECN = b[4]&0x80 != 0, b[4]&0x40 != 0
	h.DestQP = QPN(be.Uint32(b[4:]) & mask24)
	h.AckReq = b[8]&ackReqBit != 0
	h.PSN = PSN(be.Uint32(b[8:]) & mask24)
}

func (h *BTH) put(b []byte) {
	_ = b[bthLen-1]
	flags := bit(h.Solicited, 0x80) | bit(h.MigReq, 0x40) | uint32(h.PadCount&3<<4|h.Version&0xF)
	be.PutUint32(b, uint32(h.Opcode)<<24|flags<<16|uint32(h.PKey))
	be.PutUint32(b[4:], (bit(h.FECN, 0x80)|bit(h.BECN, 0x40))<<24|uint32(h.DestQP&mask24))
	be.PutUint32(b[8:], bit(h.AckReq, ackReqBit)<<24|uint32(h.PSN&mask24))
}

func bit(set bool, mask uint32) uint32 {
	if set {
		return mask
	}
	return 0
}

// DETH is the datagram extended transport header of UD packets. It names the sending queue pair,
// since the receiver has no connection that would tell it.
type DETH struct {
	layer
	QKey  QKey
	SrcQP QPN
}

func (h *DETH) size() int { return dethLen }

func (h *DETH) get(b []byte) {
	h.QKey, h.SrcQP = QKey(be.Uint32(b)), QPN(be.Uint32(b[4:])&mask24)
}

func (h *DETH) put(b []byte) {
	be.PutUint32(b, uint32(h.QKey))
	be.PutUint32(b[4:], uint32(h.SrcQP&mask24))
}

// A Placement says how far a FLUSH must push earlier writes.
type Placement uint8

// These are the placements, which may be combined.
const (
	PlacementGlobal     Placement = 1 // visible to every reader of the memory
	PlacementPersistent Placement = 2 // safe from a loss of power
)

// A Selectivity says what a FLUSH covers.
type Selectivity uint8

// A FLUSH covers one of these.
const (
	SelectRange  Selectivity = 0 // the range in the RETH
	SelectRegion Selectivity = 1 // all that the key covers
)

// FETH is the flush extended transport header.
type FETH struct {
	layer
	Selectivity Selectivity
	Placement   Placement
}

func (h *FETH) size() int { return fethLen }

func (h *FETH) get(b []byte) {
	h.Selectivity, h.Placement = Selectivity(b[3]>>4&3), Placement(b[3]&0xF)
}

func (h *FETH) put(b []byte) {
	be.PutUint32(b, uint32(h.Selectivity&3)<<4|uint32(h.Placement&0xF))
}

// RETH is the RDMA extended transport header. It names the remote memory of a whole WRITE, READ or
// FLUSH, however many packets the operation takes.
type RETH struct {
	layer
	Addr   uint64
	RKey   RKey
	Length uint32
}

func (h *RETH) size() int { return rethLen }

func (h *RETH) get(b []byte) {
	h.Length, h.RKey, h.Addr = be.Uint32(b[12:]), RKey{be.Uint32(b[8:])}, be.Uint64(b)
}

func (h *RETH) put(b []byte) {
	be.PutUint32(b[12:], h.Length)
	be.PutUint32(b[8:], h.RKey.n)
	be.PutUint64(b, h.Addr)
}

// AtomicETH is the atomic extended transport header. It holds the address and the operands of a
// compare-and-swap or a fetch-and-add.
type AtomicETH struct {
	layer
	Addr    uint64
	RKey    RKey
	SwapAdd uint64 // the value to swap in, or the addend
	Compare uint64 // unused by fetch-and-add
}

func (h *AtomicETH) size() int { return atomicETHLen }

func (h *AtomicETH) get(b []byte) {
	h.Addr, h.RKey = be.Uint64(b), RKey{be.Uint32(b[8:])}
	h.SwapAdd, h.Compare = be.Uint64(b[12:]), be.Uint64(b[20:])
}

func (h *AtomicETH) put(b []byte) {
	be.PutUint64(b, h.Addr)
	be.PutUint32(b[8:], h.RKey.n)
	be.PutUint64(b[12:], h.SwapAdd)
	be.PutUint64(b[20:], h.Compare)
}

// AETH is the ACK extended transport header, in which a responder accepts or refuses a request.
type AETH struct {
	layer
	Syndrome Syndrome
	MSN      uint32 // messages that the responder has finished, modulo 2^24
}

func (h *AETH) size() int    { return aethLen }
func (h *AETH) get(b []byte) { h.Syndrome, h.MSN = Syndrome(b[0]), be.Uint32(b)&mask24 }
func (h *AETH) put(b []byte) { be.PutUint32(b, uint32(h.Syndrome)<<24|h.MSN&mask24) }

// AtomicAckETH carries the result of an atomic operation.
type AtomicAckETH struct {
	layer
	Original uint64 // the value in memory before the operation
}

func (h *AtomicAckETH) size() int    { return atomicAckETHLen }
func (h *AtomicAckETH) get(b []byte) { h.Original = be.Uint64(b) }
func (h *AtomicAckETH) put(b []byte) { be.PutUint64(b, h.Original) }

// ImmDt carries immediate data: a 32-bit value that comes with a SEND or WRITE, and that is handed
// to the receiving program instead of being placed in its memory.
type ImmDt struct {
	layer
	Value uint32 // big-endian on the wire: ntohl(imm_data) in libibverbs
}

func (h *ImmDt) size() int    { return immDtLen }
func (h *ImmDt) get(b []byte) { h.Value = be.Uint32(b) }
func (h *ImmDt) put(b []byte) { be.PutUint32(b, h.Value) }

// IETH is the invalidate extended transport header. It names a key that the receiver of a SEND is
// to revoke.
type IETH struct {
	layer
	RKey RKey
}

func (h *IETH) size() int    { return iethLen }
func (h *IETH) get(b []byte) { h.RKey = RKey{be.Uint32(b)} }
func (h *IETH) put(b []byte) { be.PutUint32(b, h.RKey.n) }

// CNP is the body of a congestion notification packet, by which a receiver tells a sender of ECN
// marks. The body is 16 reserved bytes.
type CNP struct{ layer }

func (h *CNP) size() int    { return cnpLen }
func (h *CNP) get([]byte)   {}
func (h *CNP) put(b []byte) { clear(b[:cnpLen]) }
