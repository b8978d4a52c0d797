package link

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/goroce/roce/packet"
)

// The data path reads and patches a few fields of packets that stay encoded.
const (
	BTHLen    = 12 // how much of a datagram DestQP and PSN need
	icrcLen   = packet.MinLen - BTHLen
	ackReqBit = 0x80 // in byte 8
)

// DestQP returns the queue pair that an encoded packet is for. It returns 0,
// which is no queue pair, if there is no whole BTH.
func DestQP(datagram []byte) packet.QPN {
	if len(datagram) < BTHLen {
		return 0
	}
	return packet.QPN(binary.BigEndian.Uint32(datagram[4:]) & (1<<24 - 1))
}

// SetAckReq sets the AckReq bit of an encoded packet whose ICRC is not yet set.
func SetAckReq(datagram []byte) { datagram[8] |= ackReqBit }

// SetRxeICRC is [packet.Flow.Seal] as Linux's rdma_rxe does it, which differs only
// for a FLUSH: rxe takes the headers of one for its payload too, and so runs the
// CRC over them twice. It discards a FLUSH with the standard ICRC.
func SetRxeICRC(flow *packet.Flow, datagram []byte, ident packet.Ident) uint32 {
	icrc := flow.Seal(datagram, ident)
	if len(datagram) == packet.RCFlush.Len(0) && packet.Opcode(datagram[0]) == packet.RCFlush {
		end := len(datagram) - icrcLen
		icrc = crc32.Update(icrc, crc32.IEEETable, datagram[:end])
		binary.LittleEndian.PutUint32(datagram[end:], icrc)
	}
	return icrc
}

// PSN returns the sequence number of an encoded packet.
func PSN(datagram []byte) packet.PSN {
	return packet.PSN(binary.BigEndian.Uint32(datagram[8:])) & packet.MaxPSN
}

// Run returns how many of the datagrams in buf, which are cut at size, differ from the first only in having the
// next PSN. It counts the first, and stops at most.
func Run(buf []byte, size, most int) (n int) {
	be := binary.BigEndian
	start, numbered := be.Uint64(buf), be.Uint32(buf[8:])
	for n, buf = 1, buf[min(size, len(buf)):]; n < most && len(buf) >= size; n, buf = n+1, buf[size:] {
		if be.Uint64(buf) != start || be.Uint32(buf[8:]) != numbered+uint32(n) {
			break
		}
	}
	return n
}

// MakeRun gives the datagrams in buf, which are cut at size, the BTH of the first with the next PSNs, and
// 0 for an ICRC.
func MakeRun(buf []byte, size int) {
	be := binary.BigEndian
	start, flags, psn := be.Uint64(buf), uint32(buf[8])<<24, PSN(buf)
	for buf = buf[size:]; len(buf) > 0; buf = buf[size:] {
		psn = psn.Add(1)
		be.PutUint64(buf, start)
		be.PutUint32(buf[8:], flags|uint32(psn))
		be.PutUint32(buf[size-icrcLen:], 0)
	}
}
