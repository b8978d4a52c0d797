// Package stream carries a byte stream over RDMA, as a [net.Conn] and a [net.Listener], so that
// net/http, TLS and gRPC run on it unchanged. Package [transport] opens the device, and explains
// the terms of RDMA.
//
//	ln, err := stream.Listen(dev, ":7471")
//	conn, err := stream.Dial(ctx, dev, "10.0.0.2:7471")
//
// The streams between two devices share a trunk, which is a pair of reliable RDMA connections (RC
// queue pairs), and each stream has its own flow control. The first stream sets up the trunk
// through the connection manager, which is RDMA's standard handshake. Later streams are opened over
// the trunk itself.
//
// Both ends must speak the framing that docs/internals/framing.md defines. A stream is encrypted only if its
// device is.
package stream
