//go:build linux

package main

import (
	"fmt"
	"io"

	"github.com/goroce/roce/transport"
)

// ourStream makes roce's stream a carrier, so that the same loops time it as time TCP and QUIC.
var ourStream = streamNetwork.carrier()

var ourConn = connCarrier(transport.ConnConfig{})

// connCarrier makes roce's Conn a carrier, with one message for each write.
func connCarrier(cfg transport.ConnConfig) carrier {
	return carrier{
		name: "conn",
		accept: func() io.ReadWriter {
			l := must(openDevice(0).ListenWith(":0", transport.ListenConfig{Conn: cfg}))
			fmt.Println(l.Addr())
			return messages{must(l.Accept(background))}
		},
		dial: func(addr string) io.ReadWriter { return messages{must(openDevice(0).DialWith(background, addr, cfg))} },
	}
}

// messages adapts a Conn to io.ReadWriter. The buffer of each Read must have room for a whole message.
type messages struct{ *transport.Conn }

func (m messages) Write(p []byte) (int, error) { return len(p), m.Send(background, p) }

func (m messages) Read(p []byte) (int, error) {
	msg, err := m.Recv(background, p)
	return len(msg.Data), err
}

func connTrials() []trial {
	return plain(ourStream.bulk("stream-bulk", 64*kib), ourStream.pingPong("stream-rtt", small), ourConn.pingPong("conn-rtt", small))
}
