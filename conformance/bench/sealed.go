//go:build linux

package main

import (
	"bytes"
	"crypto/tls"
	"net"

	"github.com/goroce/roce/cmd/internal/perftest"
	"github.com/goroce/roce/internal/seal"
)

// These trials compare encrypted ("sealed") devices with TLS 1.3 over TCP. Both use AES-128-GCM.

var benchKey = bytes.Repeat([]byte{1}, seal.KeyLen)

// deviceKey is the encryption key of the devices that this process opens, or nil for no encryption.
var deviceKey []byte

var tlsNetwork = network{"tls",
	func() net.Listener { return must(tls.Listen("tcp", ownAddr(), must(seal.ConfigFor(benchKey)))) },
	func(addr string) net.Conn { return must(tls.Dial("tcp", addr, must(seal.ConfigFor(benchKey)))) },
}

func sealed(name string, b bench) bench {
	server, client := b.server, b.client
	b.name = name
	b.server = func() { deviceKey = benchKey; server() }
	b.client = func(addr string) float64 { deviceKey = benchKey; return client(addr) }
	return b
}

func sealedTrials() []trial {
	calls64 := func(n network) bench {
		b := calls(64, fixedReply)(n)
		b.name = n.name + "-calls-64"
		return b
	}
	return plain(
		sealed("sealed-write-1m", newPerf(perftest.WriteBW, mib).bench("", gbits)), tlsNetwork.carrier().bulk("tls-bulk", mib),
		sealed("sealed-stream-calls-64", calls64(streamNetwork)), calls64(tlsNetwork),
	)
}

func sealedRows() []row {
	return []row{
		ratio("sealed-write-1m", "1 MiB WRITE", "tls-bulk", atLeast(1.1)),
		ratio("sealed-write-1m", "1 MiB WRITE", "quic-bulk", atLeast(4)),
		ratio("sealed-stream-calls-64", "Calls on 64 streams", "tls-calls-64", atLeast(1.5)),
	}
}
