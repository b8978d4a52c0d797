package main

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goroce/roce/internal/dev/netnstest"
)

// Linux finds a local address before it heeds any rule, so this moves that look-up behind the rules.
func TestARouteOnlyFromTheBoundAddress(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	netnstest.IP(t, "addr add 10.1.0.2/32 dev lo", "addr add 10.2.0.2/32 dev lo", "rule add pref 30 lookup local", "rule del pref 0",
		"rule add pref 10 from 10.1.0.2 lookup local", "rule add pref 11 from 10.2.0.2 lookup local", "rule add pref 20 to 10.0.0.0/8 unreachable")
	roce(t, "pingpong", "10.2.0.2").fails(t, "cannot reach 10.2.0.2")
	for _, tool := range []string{"perf write_bw -n 5", "perf read_lat -n 5 -R", "perf send_bw -n 5 -z", "pingpong -n 5"} {
		for _, serverBind := range []string{"10.2.0.2:4791", "0.0.0.0:4791"} {
			s := serve(t, strings.Fields(tool+" --bind "+serverBind)...)
			roce(t, strings.Fields(tool+" --bind 10.1.0.2 10.2.0.2")...).succeeds(t, "UDP 10.2.0.2:4791", "UDP 10.1.0.2:")
			s.wait().succeeds(t)
		}
	}
	s, client := rpingServer(t, "-a 10.2.0.2")
	roce(t, strings.Fields(client+"-C 1 -I 10.1.0.2")...).succeeds(t, "1 pings")
	s.wait().succeeds(t)
}

func TestFlagsThatChooseAddresses(t *testing.T) {
	if !netnstest.EnterVeth(t) {
		return
	}
	forClient := regexp.MustCompile(`--\w*source_ip \S+| \S+$`)
	for flags, want := range map[string]string{
		"write_bw --ipv6 127.0.0.1":                                     "UDP [::1]:4791",
		"write_bw --ipv6-addr ::1":                                      "UDP [::1]:4791",
		"write_bw --bind_source_ip 10.1.0.2 10.1.0.1":                   "UDP 10.1.0.2:",
		"write_bw --source_ip 10.1.0.2 10.1.0.1":                        "UDP 10.1.0.2:",
		"send_bw -g 10.1.0.1":                                           "UDP 239.192.201.133:4791",
		"send_bw -g -b 10.1.0.1":                                        "UDP 239.192.201.133:4791",
		"send_bw -g --reversed 10.1.0.1":                                "Connection type : UD",
		"send_lat -g 10.1.0.1":                                          "UDP 239.192.201.133:4791",
		"send_bw --mcg --MGID 239.1.2.3 10.1.0.1":                       "UDP 239.1.2.3:4791",
		"send_bw -g -M 0:0:0:0:0:0:0:0:0:0:255:0xff:239:1:2:4 10.1.0.1": "UDP 239.1.2.4:4791",
	} {
		args := strings.Fields("perf " + flags + " -n 5 -s 100")
		s := serve(t, strings.Fields("perf "+forClient.ReplaceAllString(flags, "")+" -n 5 -s 100")...)
		roce(t, args...).succeeds(t, want)
		s.wait().succeeds(t, "\n 100     ", "    5     ")
	}
}

func TestFlagsThatMarkPackets(t *testing.T) {
	if !netnstest.Enter(t) {
		return
	}
	for _, flags := range []string{"write_bw --tclass 106", "read_bw -R -T 106", "send_bw --com_rdma_cm --tos 106 --cpu_util --no-gso"} {
		file := filepath.Join(t.TempDir(), "capture")
		s := serve(t, strings.Fields("perf "+flags+" -n 5 -s 100")...)
		roce(t, strings.Fields("perf "+flags+" -n 5 -s 100 -L 9 127.0.0.1 --pcap "+file)...).succeeds(t)
		s.wait().succeeds(t)
		captured, err := os.ReadFile(file)
		marked := 0
		for _, header := range bytes.Split(captured, []byte{0x45, 106})[1:] { // the start of an IPv4 header
			if len(header) > 6 && header[6] == 9 {
				marked++
			}
		}
		if err != nil || marked < 5 {
			t.Errorf("%s: %d packets have the class and the hop limit: %v", flags, marked, err)
		}
	}
}
