//go:build linux

package main

import (
	"fmt"
	"io"
	"net"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

// ourStream runs under the very loops that time TCP and QUIC.
var ourStream = carrier{
	name: "stream",
	accept: func() io.ReadWriter {
		l := listenStream()
		fmt.Println(l.Addr())
		return must(l.Accept())
	},
	dial: func(addr string) io.ReadWriter { return dialStream(addr) },
}

// ourConn does too, with a message for each write.
var ourConn = carrier{
	name: "conn",
	accept: func() io.ReadWriter {
		l := must(openDevice(0).Listen(":0"))
		fmt.Println(l.Addr())
		return messages{must(l.Accept(background))}
	},
	dial: func(addr string) io.ReadWriter { return messages{must(openDevice(0).Dial(background, addr))} },
}

func listenStream() net.Listener      { return must(stream.Listen(openDevice(0), ":0")) }
func dialStream(addr string) net.Conn { return must(stream.Dial(background, openDevice(0), addr)) }

// messages is a Conn whose reads always have room for a message.
type messages struct{ *transport.Conn }

func (m messages) Write(p []byte) (int, error) { return len(p), m.Send(background, p) }

func (m messages) Read(p []byte) (int, error) {
	msg, err := m.Recv(background, p)
	return len(msg.Data), err
}

func connTrials() []trial {
	return plain(ourStream.bulk("stream-bulk", 64*kib), ourStream.pingPong("stream-rtt", small), ourConn.pingPong("conn-rtt", small))
}
