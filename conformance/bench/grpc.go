//go:build linux

package main

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// service echoes a unary call, and discards the messages of a stream until it ends.
var service = grpc.ServiceDesc{
	ServiceName: "Bench",
	Methods: []grpc.MethodDesc{{MethodName: "Echo", Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		msg := new(wrapperspb.BytesValue)
		return msg, decode(msg)
	}}},
	Streams: []grpc.StreamDesc{{StreamName: "Drain", ClientStreams: true, Handler: func(_ any, s grpc.ServerStream) error {
		for msg := new(wrapperspb.BytesValue); ; {
			if err := s.RecvMsg(msg); errors.Is(err, io.EOF) {
				return s.SendMsg(new(wrapperspb.BytesValue))
			} else if err != nil {
				return err
			}
		}
	}}},
}

func grpcTrials() []trial {
	return plain(
		grpcBench("grpc-unary-tcp", usecs, tcpNetwork, callUnary),
		grpcBench("grpc-unary", usecs, streamNetwork, callUnary),
		grpcBench("grpc-streaming-tcp", gbits, tcpNetwork, callStreaming),
		grpcBench("grpc-streaming", gbits, streamNetwork, callStreaming),
	)
}

// grpcBench leaves all of gRPC's settings at their defaults.
func grpcBench(name, unit string, n network, call func(*grpc.ClientConn) float64) bench {
	server := func() {
		s := grpc.NewServer()
		s.RegisterService(&service, nil)
		check(s.Serve(n.announce()))
	}
	return bench{name, unit, server, func(addr string) float64 {
		return call(must(grpc.NewClient("passthrough:///bench", grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return n.dial(addr), nil }))))
	}}
}

func callUnary(c *grpc.ClientConn) float64 {
	request, reply := wrapperspb.Bytes(make([]byte, small)), new(wrapperspb.BytesValue)
	return medianRTT(func() { check(c.Invoke(background, "/Bench/Echo", request, reply)) })
}

// callStreaming measures until the server has answered, so that data which is only buffered does not count.
func callStreaming(c *grpc.ClientConn) float64 {
	s, msg := must(c.NewStream(background, &service.Streams[0], "/Bench/Drain")), wrapperspb.Bytes(make([]byte, 64*kib))
	bytes, start := 0.0, time.Now()
	for ; time.Since(start) < *span; bytes += float64(len(msg.Value)) {
		check(s.SendMsg(msg))
	}
	check(s.CloseSend())
	check(s.RecvMsg(new(wrapperspb.BytesValue)))
	return bytes * 8 / 1e9 / time.Since(start).Seconds()
}
