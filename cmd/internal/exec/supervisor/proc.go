//go:build linux && (amd64 || arm64)

package supervisor

import (
	"bufio"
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

// A mapping is a line of /proc/PID/maps.
type mapping struct {
	extent
	rights, name string
	offset       uint64
}

func (m mapping) isShared() bool  { return strings.HasSuffix(m.rights, "s") }
func (m mapping) isHeap() bool    { return m.name == "[heap]" }
func (m mapping) isSegment() bool { return strings.HasPrefix(m.name, "/SYSV") }

// mappings returns the caller's mappings that overlap e, in order.
func (c *call) mappings(e extent) (found []mapping, _ error) {
	maps, err := os.Open(c.proc("maps"))
	if err != nil {
		return nil, err
	}
	defer maps.Close()
	hex := func(text string) uint64 { n, _ := strconv.ParseUint(text, 16, 64); return n }
	lines := bufio.NewScanner(maps)
	for e.start < e.end && lines.Scan() {
		addresses, rest, _ := strings.Cut(lines.Text(), " ")
		low, high, _ := strings.Cut(addresses, "-")
		m := mapping{extent: extent{hex(low), hex(high)}}
		if m.overlaps(e) {
			fields := append(strings.Fields(rest), "") // rights, offset, device, inode, and perhaps a name
			m.rights, m.offset, m.name = fields[0], hex(fields[1]), fields[4]
			found = append(found, m)
		}
		e.start = max(e.start, m.end)
	}
	return found, lines.Err()
}
