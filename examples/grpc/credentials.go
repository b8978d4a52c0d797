package main

import (
	"context"
	"errors"
	"net"

	"google.golang.org/grpc/credentials"

	"github.com/goroce/roce/transport/stream"
)

// deviceCredentials tell gRPC that the device has done the handshake already. It then takes the connection as secure,
// sends per-call credentials on it, and shows the peer as it would with TLS.
type deviceCredentials struct{}

func (deviceCredentials) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	s, ok := conn.(*stream.Conn)
	if !ok || s.TLS() == nil {
		return nil, nil, errors.New("the connection is not a stream of a device that encrypts")
	}
	return conn, credentials.TLSInfo{State: *s.TLS(), CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}}, nil
}

func (c deviceCredentials) ClientHandshake(_ context.Context, _ string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return c.ServerHandshake(conn)
}

func (deviceCredentials) Info() credentials.ProtocolInfo {
	return credentials.ProtocolInfo{SecurityProtocol: "tls"}
}
func (c deviceCredentials) Clone() credentials.TransportCredentials { return c }
func (deviceCredentials) OverrideServerName(string) error           { return errors.ErrUnsupported }
