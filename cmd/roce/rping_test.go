package main

import (
	"net"
	"strings"
	"testing"
)

// rpingServer starts a server, and returns the start of a command line for its client.
func rpingServer(t *testing.T, options string) (server, string) {
	s := serve(t, strings.Fields("rping -s -p 0 "+options)...)
	host, port, err := net.SplitHostPort(s.lastWord())
	if err != nil {
		t.Fatalf("the server printed %q: %+v", s.firstLine, s.wait())
	}
	return s, "rping -c -a " + host + " -p " + port + " "
}

func TestRping(t *testing.T) {
	for _, address := range []string{"-a 127.0.0.1+0", "-a 127.0.0.1 --bind 127.0.0.1:0"} {
		s, client := rpingServer(t, address+" -V -v")
		const second = "ping data: rdma-ping-1: BCDEFGHIJKLMNOPQ\n"
		roce(t, strings.Fields(client+"-C 3 -S 30 -V -v")...).succeeds(t, second, "3 pings")
		s.wait().succeeds(t, "server "+second, "3 pings")
	}
}

func TestRpingWithoutACountEndsOnInterrupt(t *testing.T) {
	s, client := rpingServer(t, "-a 127.0.0.1+0")
	c := serve(t, strings.Fields(client+"-v -S 9001")...)
	c.interrupt()
	c.wait().succeeds(t, " pings with ")
	s.wait().succeeds(t, " pings with ")
}

func TestRpingServerLeaves(t *testing.T) {
	s, client := rpingServer(t, "-a 127.0.0.1+0")
	roce(t, strings.Fields(client+"-p 9")...).fails(t, "refused")
	c := serve(t, strings.Fields(client+"-v")...)
	s.interrupt()
	c.wait().fails(t, "closed by")
	s.wait().fails(t, "interrupted")
}

func TestRpingBadInput(t *testing.T) {
	for options, cause := range map[string]string{
		"":                     "either -s",
		"-s -c":                "either -s",
		"-c":                   "with -a",
		"-c -a +5":             "no host",
		"-c -a 127.0.0.1+x":    "UDP port",
		"-s -a 127.0.0.1+x":    "UDP port",
		"-c -a 127.0.0.1 -S 0": "-S 0",
		"-s -C -1":             "-C -1",
	} {
		roce(t, strings.Fields("rping "+options)...).fails(t, cause)
	}
}
