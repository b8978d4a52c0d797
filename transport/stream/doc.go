// Package stream carries a byte stream over RDMA, as a [net.Conn] and a
// [net.Listener], so that net/http, TLS and gRPC run on it unchanged.
//
//	ln, err := stream.Listen(dev, ":7471")
//	conn, err := stream.Dial(ctx, dev, "10.0.0.2:7471")
//
// The streams between two devices share a pair of RC queue pairs, and each has its own
// flow control. Both ends must speak the framing that docs/stream.md defines. A stream is
// encrypted only if its device is.
package stream
