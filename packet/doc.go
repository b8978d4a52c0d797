// Package packet encodes and decodes RoCEv2 packets: the payload of a UDP
// datagram, from the base transport header to the invariant CRC (ICRC).
//
// [Packet] holds every header that an opcode can call for. It decodes and
// encodes without allocating, and is a [gopacket.DecodingLayer]. Each header is
// also a [gopacket.Layer] of its own. To have gopacket find them behind UDP,
// register the port before decoding starts:
//
//	layers.RegisterUDPPortLayerType(packet.Port, packet.LayerTypeRoCE)
//
// The ICRC covers the IP and UDP headers. [ICRC] computes it from a captured IP
// packet, and [Flow] from what an ordinary socket knows.
//
// A Packet, a header or a Flow is for one goroutine at a time.
package packet
