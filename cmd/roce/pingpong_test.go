package main

import (
	"io"
	"net"
	"strings"
	"testing"
)

func pingpongServer(t *testing.T, options string) server {
	return serve(t, strings.Fields("pingpong --bind 127.0.0.1:0 -p 0 "+options)...)
}

func pingpongClient(t *testing.T, port, options string) outcome {
	return roce(t, strings.Fields("pingpong 127.0.0.1 -p "+port+" "+options)...)
}

func TestPingpong(t *testing.T) {
	for options, want := range map[string]string{
		"-n 50":                     "409600 bytes in",
		"-n 5 -c -s 100001 -m 4096": "1000010 bytes in",
		"-n 5 -c -s 0":              "5 iters in",
		"-n 50 -c -t uc -s 2501":    "250100 bytes in",
		"-n 50 -c -t ud":            "102400 bytes in",
		"-n 101 -c -t srq":          "101 iters in",
		"-n 3 -c -t srq":            "3 iters in",
	} {
		t.Run(options, func(t *testing.T) {
			s := pingpongServer(t, options)
			pingpongClient(t, s.lastWord(), options).succeeds(t, want)
			s.wait().succeeds(t, want)
		})
	}
}

func TestPingpongBadInput(t *testing.T) {
	for options, cause := range map[string]string{
		"-t xrc":                 "-t xrc is not rc, uc, ud or srq",
		"-s -1":                  "-s -1",
		"-m 1500":                "-m 1500 is not 256",
		"-n 0":                   "-n 0",
		"-p 65536":               "--port",
		"a b":                    "at most 1",
		"--bind eth0":            "not a unicast IP address",
		"--bind 127.0.0.1:http":  "not a UDP port",
		"--socket-buffer -1":     "--socket-buffer -1",
		"--pcap main.go/capture": "main.go",
	} {
		roce(t, strings.Fields("pingpong "+options)...).fails(t, cause)
	}
}

func TestPingpongNamesATakenPort(t *testing.T) {
	taken, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	roce(t, "pingpong", "--bind", taken.LocalAddr().String()).fails(t, "is taken")
}

func TestPingpongServerMeetsJunk(t *testing.T) {
	const record = "0000:000011:000001:00000000000000000000ffff7f000001\x00"
	for sent, cause := range map[string]string{
		"":                                      "the peer hung up",
		record[:30]:                             "the peer hung up",
		record:                                  "the peer hung up",
		strings.Repeat("GET / HTTP/1.1\r\n", 4): `the peer is no pingpong: it sent "GET /`,
		record + record:                         "the same -t",
		record[:19] + strings.Repeat("0", 32) + "\x00": "GID index",
	} {
		s := pingpongServer(t, "")
		conn, err := net.Dial("tcp", "127.0.0.1:"+s.lastWord())
		if err != nil {
			t.Fatal(err)
		}
		_, _ = io.WriteString(conn, sent)
		_ = conn.(*net.TCPConn).CloseWrite()
		s.wait().fails(t, cause)
		conn.Close()
	}
}

func TestPingpongMismatches(t *testing.T) {
	for _, role := range []string{"--bind=127.0.0.1:0", "127.0.0.1"} { // neither has a peer
		roce(t, "pingpong", "-t", "ud", "-s", "5000", role).fails(t, "-s 5000 does not fit in a datagram: the path MTU is 4096")
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	go func() {
		if conn, err := l.Accept(); err == nil {
			conn.Close()
		}
	}()
	_, port, _ := net.SplitHostPort(l.Addr().String())
	pingpongClient(t, port, "").fails(t, "A stock server needs -g")

	s := pingpongServer(t, "-s 100")
	pingpongClient(t, s.lastWord(), "-s 200").fails(t, "after 0 of 1000 iterations")
	s.wait().fails(t, "200")
}

func TestPingpongInterrupted(t *testing.T) {
	s := pingpongServer(t, "")
	s.interrupt()
	if o := s.wait(); o.status != exitInterrupted || o.stderr != "roce pingpong: interrupted\n" {
		t.Errorf("got %+v", o)
	}
}
