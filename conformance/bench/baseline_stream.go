//go:build linux

package main

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"math/big"
	"net"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/xtaci/kcp-go/v5"
)

// A carrier is a transport that gives one connection between the two processes. Its accept listens, prints
// the address, and waits for the client.
type carrier struct {
	name   string
	accept func() io.ReadWriter
	dial   func(addr string) io.ReadWriter
}

func streamBenches() (all []bench) {
	for _, t := range []carrier{{"tcp", acceptTCP, dialTCP}, {"quic", acceptQUIC, dialQUIC}, {"kcp", acceptKCP, dialKCP}} {
		all = append(all,
			bench{t.name + "-bulk", "Gbit/s", func() { drain(t.accept()) }, func(a string) float64 { return writes(t.dial(a), 1<<16) * (8 << 16) / 1e9 }},
			bench{t.name + "-64", "Mmsg/s", func() { drain(t.accept()) }, func(a string) float64 { return writes(t.dial(a), 64) / 1e6 }},
			bench{t.name + "-rtt", "us", func() { mirror(t.accept()) }, func(a string) float64 {
				c, msg := t.dial(a), make([]byte, 64)
				return medianRTT(func() { must(c.Write(msg)); must(io.ReadFull(c, msg)) })
			}})
	}
	return all
}

// drain reads until the connection ends. It fills a 1 MiB buffer over and over, so that it touches as much
// memory as the UDP baselines do.
func drain(c io.Reader) {
	region := make([]byte, 1<<20)
	for {
		if _, err := io.ReadFull(c, region); err != nil {
			return
		}
	}
}

func mirror(c io.ReadWriter) {
	for msg := make([]byte, 64); ; _, _ = c.Write(msg) {
		if _, err := io.ReadFull(c, msg); err != nil {
			return
		}
	}
}

// writes returns how many writes of size bytes the connection takes per second.
func writes(c io.Writer, size int) float64 {
	region, n, start := make([]byte, 1<<20), 0, time.Now()
	for ; n%16 != 0 || time.Since(start) < *span; n++ {
		must(c.Write(region[n*size%len(region):][:size]))
	}
	return float64(n) / time.Since(start).Seconds()
}

func acceptTCP() io.ReadWriter {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(l.Addr())
	return must(l.Accept())
}

func dialTCP(addr string) io.ReadWriter { return must(net.Dial("tcp", addr)) }

func acceptQUIC() io.ReadWriter {
	pub, key, err := ed25519.GenerateKey(nil)
	check(err)
	tmpl := &x509.Certificate{SerialNumber: big.NewInt(1)}
	cert := tls.Certificate{Certificate: [][]byte{must(x509.CreateCertificate(nil, tmpl, tmpl, pub, key))}, PrivateKey: key}
	l := must(quic.ListenAddr("127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{cert}, NextProtos: []string{"y"}}, nil))
	fmt.Println(l.Addr())
	return must(must(l.Accept(context.Background())).AcceptStream(context.Background()))
}

func dialQUIC(addr string) io.ReadWriter {
	c := must(quic.Dial(context.Background(), socket(), must(net.ResolveUDPAddr("udp", addr)), &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"y"}}, nil))
	return must(c.OpenStream())
}

func tuned(s *kcp.UDPSession) io.ReadWriter {
	s.SetNoDelay(1, 10, 2, 1)
	s.SetWindowSize(1024, 1024)
	s.SetMtu(1400)
	_ = s.SetReadBuffer(4 << 20)
	return s
}

func acceptKCP() io.ReadWriter {
	l := must(kcp.ListenWithOptions("127.0.0.1:0", nil, 0, 0))
	_ = l.SetReadBuffer(4 << 20)
	fmt.Println(l.Addr())
	return tuned(must(l.AcceptKCP()))
}

func dialKCP(addr string) io.ReadWriter { return tuned(must(kcp.DialWithOptions(addr, nil, 0, 0))) }
