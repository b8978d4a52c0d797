// Package stream carries a byte stream over RDMA, as a [net.Conn] and a
// [net.Listener], so that net/http, TLS and gRPC run on it unchanged.
//
//	ln, err := stream.Listen(dev, ":7471")
//	conn, err := stream.Dial(ctx, dev, "10.0.0.2:7471")
//
// Each end has a ring buffer that its peer fills by WRITE with immediate, as far
// as its credit allows. Both ends must speak this framing, which docs/stream.md
// defines. Like TCP, it neither encrypts nor authenticates.
package stream
