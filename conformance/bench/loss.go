//go:build linux

package main

import (
	"fmt"
	"regexp"
	"strconv"

	"github.com/goroce/roce/cmd/internal/perftest"
)

func lossTrials() (trials []trial) {
	for _, percent := range []int{0, 1, 10} {
		verify := func(p *perf) { p.Verify = percent == 10 }
		name := fmt.Sprint("loss", percent)
		trials = append(trials,
			trial{bench: newPerf(perftest.WriteBW, mib, verify).bench(name+"-write", gbits), setting: losing(percent)},
			trial{bench: newPerf(perftest.ReadBW, mib, verify).bench(name+"-read", gbits), setting: losing(percent)})
	}
	return trials
}

// losing returns a setting that runs both processes on the loopback interface of a new network namespace. The
// interface splits every batch of datagrams, and a firewall rule then drops the given percentage of them in
// both directions.
func losing(percent int) setting {
	return func(t trial) (figures, error) {
		n, err := newNamespace("nft")
		if err != nil {
			return nil, err
		}
		defer n.close()
		if err := n.ip("link", "set", "lo", "up", "gso_max_segs", "1"); err != nil {
			return nil, err
		}
		if _, err := n.output("nft", fmt.Sprintf(`table inet bench { chain input {
			type filter hook input priority 0
			meta l4proto udp counter numgen random mod 100 >= %d counter accept
			meta l4proto udp drop
		}; }`, percent)); err != nil {
			return nil, err
		}
		f, err := t.runPair(n, n)
		if err == nil {
			f[lostShare], err = lostPercent(n)
		}
		return f, err
	}
}

// lostPercent returns the share of datagrams that were dropped. It reads two counters of the firewall: all
// datagrams, and those let through.
func lostPercent(n *namespace) (float64, error) {
	rules, err := n.output("nft", "list", "table", "inet", "bench")
	if err != nil {
		return 0, err
	}
	counts := regexp.MustCompile(`packets ([1-9]\d*)`).FindAllStringSubmatch(rules, -1)
	if len(counts) != 2 {
		return 0, fmt.Errorf("nft counted no traffic: %q", rules)
	}
	return 100 * (1 - must(strconv.ParseFloat(counts[1][1], 64))/must(strconv.ParseFloat(counts[0][1], 64))), nil
}
