//go:build linux

package main

import (
	"fmt"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/internal/tool/perftest"
)

// A lossyLink is the loopback of a network namespace of its own, which splits
// every batch and then drops a share of the datagrams, whichever way they go.
type lossyLink struct{ percent int }

func lossTrials() (trials []trial) {
	for _, percent := range []int{0, 1, 10} {
		verify := func(p *perf) { p.Verify = percent == 10 }
		name, link := fmt.Sprint("loss", percent), &lossyLink{percent}
		trials = append(trials,
			trial{bench: newPerf(perftest.WriteBW, mib, verify).bench(name+"-write", gbits), link: link},
			trial{bench: newPerf(perftest.ReadBW, mib, verify).bench(name+"-read", gbits), link: link})
	}
	return trials
}

// within calls run on a thread in the namespace, which the processes that it starts inherit.
func (l *lossyLink) within(run func() (figures, error)) (f figures, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so the thread and the namespace end here
		if err = l.enter(); err != nil {
			return
		}
		if f, err = run(); err == nil {
			f[lostShare], err = lostPercent()
		}
	}()
	<-done
	return f, err
}

func (l *lossyLink) enter() error {
	for _, tool := range []string{"ip", "nft"} {
		if _, err := exec.LookPath(tool); err != nil {
			return skip("needs root, and " + tool)
		}
	}
	if unix.Unshare(unix.CLONE_NEWNET) != nil {
		return skip("needs root")
	}
	if _, err := output(exec.Command("ip", "link", "set", "lo", "up", "gso_max_segs", "1")); err != nil {
		return err
	}
	_, err := output(exec.Command("nft", fmt.Sprintf(`table inet bench { chain input {
		type filter hook input priority 0
		meta l4proto udp counter numgen random mod 100 >= %d counter accept
		meta l4proto udp drop
	}; }`, l.percent)))
	return err
}

// lostPercent reads the two counters: all datagrams, and those let through.
func lostPercent() (float64, error) {
	rules, err := output(exec.Command("nft", "list", "table", "inet", "bench"))
	if err != nil {
		return 0, err
	}
	counts := regexp.MustCompile(`packets ([1-9]\d*)`).FindAllStringSubmatch(rules, -1)
	if len(counts) != 2 {
		return 0, fmt.Errorf("nft counted no traffic: %q", rules)
	}
	return 100 * (1 - must(strconv.ParseFloat(counts[1][1], 64))/must(strconv.ParseFloat(counts[0][1], 64))), nil
}

// output runs a command, and puts what it printed into its error.
func output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %q", cmd.Args[0], err, out)
	}
	return string(out), nil
}
