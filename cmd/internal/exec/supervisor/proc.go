//go:build linux && (amd64 || arm64)

package supervisor

import (
	"os"
	"strconv"
	"strings"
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
const uninterruptible, stopped, zombie = "D", "T", "Z"

func (r report) state() string {
	letter, _, _ := strings.Cut(r.text("State"), " ")
	return letter
}
