//go:build linux && (amd64 || arm64)

package supervisor

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/goroce/roce/cmd/internal/exec/child"
)

// This file reads what /proc says about a thread.

func proc(thread int, name string) string { return "/proc/" + strconv.Itoa(thread) + "/" + name }

func (c *call) proc(name string) string { return proc(int(c.thread), name) }

// A report is a file of /proc whose lines are a name, a colon and a value.
type report string

func readReport(path string) report {
	text, _ := os.ReadFile(path) // if the read fails, every value is empty or 0
	return "\n" + report(text)
}

func (c *call) report(name string) report { return readReport(c.proc(name)) }

func (r report) text(name string) string {
	_, rest, _ := strings.Cut(string(r), "\n"+name+":")
	line, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(line)
}

func (r report) number(name string, base int) uint64 {
	n, _ := strconv.ParseUint(r.text(name), base, 64)
	return n
}

// These are states of a thread, as ps shows them. A thread that is stopped and traced has a small "t".
const asleep, uninterruptible, stopped, zombie = "S", "D", "T", "Z"

func (r report) state() string {
	letter, _, _ := strings.Cut(r.text("State"), " ")
	return letter
}

// A threadID implements [child.Thread].
type threadID int

func (t threadID) Progress() (p child.Progress) {
	var waited uint64
	text, _ := os.ReadFile(proc(int(t), "schedstat")) // if the read fails, the values stay 0
	_, _ = fmt.Sscan(string(text), &p.Ran, &waited, &p.Turns)
	state := readReport(proc(int(t), "status")).state()
	p.Asleep, p.Ended = state == asleep, p.Turns == 0 || state == zombie
	return p
}
