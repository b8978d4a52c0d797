// Package packet encodes and decodes RoCEv2 packets. RoCEv2 carries remote direct memory access
// (RDMA) over UDP. A packet here is the payload of a UDP datagram: a base transport header (BTH),
// any extension headers, the data, and an invariant CRC (ICRC).
//
// [Packet] holds every header that an opcode can call for. It decodes and encodes without
// allocating, and is a [gopacket.DecodingLayer]. Each header is also a [gopacket.Layer] of its own.
// To have gopacket find the headers behind UDP, register the port before decoding starts:
//
//	layers.RegisterUDPPortLayerType(packet.Port, packet.LayerTypeRoCE)
//
// The ICRC also covers the IP and UDP headers, except for the fields that routers may change.
// [ICRC] computes it from a captured IP packet, and [Flow] from what an ordinary socket knows.
//
// A Packet, a header or a Flow is for one goroutine at a time.
//
// # Terms
//
//   - A queue pair (QP) is an RDMA endpoint, much like a socket. Its transport is a reliable
//     connection (RC), an unreliable connection (UC) or unreliable datagrams (UD).
//   - The requester is the queue pair that begins an operation, and the responder is the one that
//     carries it out. An operation is one message, which may take several packets.
//   - A SEND delivers data into a receive, which is a buffer that the responder's program has
//     posted (queued) beforehand.
//   - A WRITE, a READ or an atomic operation accesses the responder's memory without its program
//     taking part. The request names a region, which is memory registered for the purpose, or a
//     window, which is a part of a region. A FLUSH makes earlier WRITEs visible or durable.
//   - libibverbs is the standard C library for RDMA, and rxe (rdma_rxe) is Linux's software
//     implementation of RoCEv2.
package packet
