//go:build linux

package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// This file times the stock perftest under roce exec, beside the roce exec of an earlier release.

const earlierRelease = "1a53ca1"

// An execTest is a command line of perftest, and the columns of its table that count.
type execTest struct {
	name, work, line, unit string
	column, tailColumn     int
	alone                  target // with both ends under one roce exec
}

var execTests = []execTest{
	{"send-lat", "ib_send_lat of 64 bytes", "ib_send_lat -s 64 -n 5000", usecs, 4, 7, atMost(0.3)},
	{"send-lat-events", "The same with -e", "ib_send_lat -e -s 64 -n 5000", usecs, 4, 7, target{}},
	{"write-64b", "64-byte WRITEs", "ib_write_bw -s 64 -n 30000", "Mmsg/s", 4, 0, atLeast(3)},
	{"write-1m", "1 MiB WRITEs", "ib_write_bw -s 1048576 -n 1000 --report_gbits", gbits, 3, 0, atLeast(2)},
	{"read-1m", "1 MiB READs", "ib_read_bw -s 1048576 -n 1000 --report_gbits", gbits, 3, 0, atLeast(2)},
}

func (t execTest) trialName(jobs int, commit string) string {
	return strings.TrimSuffix(fmt.Sprintf("exec%d-%s-%s", jobs, t.name, commit), "-")
}

func execRows() (rows []row) {
	tail := func(trial string) metric { return figure(trial, p99, usecs) }
	for i, where := range []string{", in one job", ", between two"} {
		jobs := i + 1
		for _, t := range execTests {
			ours, earlier, goal := t.trialName(jobs, ""), t.trialName(jobs, earlierRelease), t.alone
			if jobs > 1 {
				goal = map[bool]target{true: atMost(1), false: atLeast(1)}[t.unit == usecs]
			}
			if rows = append(rows, ratio(ours, t.work+where, earlier, goal)); t.tailColumn > 0 {
				rows = append(rows, row{ours + "/p99", "Its 99th percentile", tail(ours), tail(earlier), goal})
			}
		}
	}
	return rows
}

func execTrials() (trials []trial) {
	for _, jobs := range []int{1, 2} {
		for _, t := range execTests {
			for _, commit := range []string{"", earlierRelease} {
				run := func(trial) (figures, error) { return t.run(jobs, commit) }
				trials = append(trials, trial{bench: bench{name: t.trialName(jobs, commit), unit: t.unit}, setting: run})
			}
		}
	}
	return trials
}

// commands is the folder of the roce commands that have been built, or "".
var commands string

// buildCommands builds today's as "roce", and the earlier release's with its commit after that name.
var buildCommands = sync.OnceValue(func() (err error) {
	if _, err := exec.LookPath("ib_send_lat"); err != nil {
		return skip("needs perftest and ibverbs-providers")
	}
	if commands, err = os.MkdirTemp("", "bench-exec"); err != nil {
		return err
	}
	const script = `set -e; export CGO_ENABLED=0; cd "$(go list -m -f '{{.Dir}}' github.com/goroce/roce)"; go build -o "$1/roce" ./cmd/roce
		git cat-file -e $2; git archive --prefix=tree/ $2 | tar -xC "$1"; go build -C "$1/tree" -buildvcs=false -o "$1/roce$2" ./cmd/roce`
	if _, err := output(exec.Command("sh", "-c", script, "-", commands, earlierRelease)); err != nil {
		return skip("needs to run in a git checkout with commit " + earlierRelease)
	}
	return nil
})

var execPort = 18600

func (t execTest) run(jobs int, commit string) (figures, error) {
	if err := buildCommands(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(background, time.Minute)
	defer cancel()
	execPort++
	roce, line := filepath.Join(commands, "roce"+commit)+" exec -- ", fmt.Sprint(t.line, " -F -x 1 -p ", execPort)
	if jobs > 1 {
		roce, line = "", roce+line
	}
	script := fmt.Sprintf(`%s >/dev/null & until grep -qi ':%04x [0:]* 0a' /proc/net/tcp*; do sleep 0.1; done; %[1]s 127.0.0.1 && wait $!`, line, execPort)
	words := append(strings.Fields(roce), "sh", "-c", script)
	table, err := output(exec.CommandContext(ctx, words[0], words[1:]...))
	if err != nil {
		return nil, err
	}
	for row := range strings.Lines(table) {
		var numbers []float64
		for word := range strings.FieldsSeq(row) {
			x, err := strconv.ParseFloat(word, 64)
			if err != nil {
				x = math.NaN()
			}
			numbers = append(numbers, x)
		}
		if len(numbers) > max(t.column, t.tailColumn) && !slices.ContainsFunc(numbers, math.IsNaN) {
			return figures{value: numbers[t.column], p99: numbers[t.tailColumn]}, nil
		}
	}
	return nil, fmt.Errorf("no figures in %q", table)
}
