// Command grpc makes unary and streaming gRPC calls over RDMA. Any service works
// unchanged; this one borrows gRPC's test service, so it needs no generated code.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"

	"github.com/goroce/roce/examples/internal/pki"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

func main() {
	if err := run(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer) error {
	// A device is the software counterpart of an RDMA network card. It can dial itself, so this example needs
	// only one. Across hosts, each host opens its own. Without TLS it would not encrypt.
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0", FailFast: true, TLS: pki.Config("gopher", "127.0.0.1")})
	if err != nil {
		return err
	}
	defer dev.Close()

	ln, err := stream.Listen(dev, ":7471")
	if err != nil {
		return err
	}
	defer serve(ln).Stop()

	conn, err := dial(dev, ln.Addr().String())
	if err != nil {
		return err
	}
	defer conn.Close()
	client := pb.NewTestServiceClient(conn)

	reply, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: []byte("hello")}})
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "unary: %s, %s\n", reply.GetPayload().GetBody(), reply.GetUsername())

	bodies, err := chat(ctx, client, []byte("one"), []byte("two"), []byte("three"))
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "streaming: %s\n", bodies)
	return nil
}

func serve(ln net.Listener) *grpc.Server {
	server := grpc.NewServer(grpc.Creds(deviceCredentials{}))
	pb.RegisterTestServiceServer(server, echo{})
	go func() { _ = server.Serve(ln) }() // ends with Stop
	return server
}

func dial(dev *transport.Device, addr string) (*grpc.ClientConn, error) {
	// With passthrough, gRPC leaves the address for stream.Dial to resolve.
	return grpc.NewClient("passthrough:///"+addr,
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			return stream.Dial(ctx, dev, addr)
		}),
		grpc.WithTransportCredentials(deviceCredentials{}),
	)
}

// chat sends the bodies in one streaming call, and returns the answers.
func chat(ctx context.Context, client pb.TestServiceClient, bodies ...[]byte) (answers [][]byte, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := client.FullDuplexCall(ctx)
	if err != nil {
		return nil, err
	}
	go func() {
		for _, body := range bodies {
			if call.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: body}}) != nil {
				return // call.Recv below reports the error
			}
		}
		_ = call.CloseSend()
	}()
	for {
		reply, err := call.Recv()
		if err != nil {
			return answers, unlessEOF(err)
		}
		answers = append(answers, reply.GetPayload().GetBody())
	}
}

// echo answers each request with its own payload.
type echo struct {
	pb.UnimplementedTestServiceServer
}

func (echo) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	from, _ := peer.FromContext(ctx)
	client := from.AuthInfo.(credentials.TLSInfo).State.VerifiedChains[0][0]
	return &pb.SimpleResponse{Payload: req.GetPayload(), Username: client.Subject.CommonName}, nil
}

func (echo) FullDuplexCall(call pb.TestService_FullDuplexCallServer) error {
	for {
		req, err := call.Recv()
		if err != nil {
			return unlessEOF(err)
		}
		if err := call.Send(&pb.StreamingOutputCallResponse{Payload: req.GetPayload()}); err != nil {
			return err
		}
	}
}

func unlessEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
