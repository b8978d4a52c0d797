//go:build linux

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

// A bench is the two programs of a measurement. The server listens and prints its address, and the client
// returns the main figure.
type bench struct {
	name, unit string
	server     func()
	client     func(addr string) float64
}

// A trial is a bench and the conditions that it runs in.
type trial struct {
	bench
	procs       int                                // GOMAXPROCS, unless 0
	setting     setting                            // in place of a quiet loopback
	beside      func(addr string) (figures, error) // run by the parent during the trial's middle half
	moreClients int                                // that run beside the one whose figures count
	inLab       func(*guest) (figures, error)      // in place of the two processes
}

// A setting prepares the surroundings of a trial's two processes, and runs them.
type setting func(trial) (figures, error)

// figures are what one run of a trial measured. The server's have serverSide
// before their names.
type figures map[string]float64

const serverSide = "server."

// The names of figures.
const (
	value       = "value"       // in the trial's unit
	cores       = "cores"       // processor time per second, in the middle half
	allocations = "allocations" // per second, in the middle half
	operations  = "operations"  // per second
	p99         = "p99"         // µs
	sent        = "sent"        // packets
	resent      = "resent"      // packets
	inboxDrops  = "inbox drops" // packets
	slowest     = "slowest"     // the slowest queue pair's share of the mean
	echoRTT     = "echo"        // µs
	memoryEach  = "memory"      // KiB
	bulkRate    = "bulk"        // Gbit/s, beside a ping-pong
	idleCores   = "idle cores"
	lostShare   = "lost" // percent of the packets on the link
)

// both returns the sum of a figure over the two processes.
func (f figures) both(name string) float64 { return f[name] + f[serverSide+name] }

// allTrials lists the trials in the order of a round.
func allTrials() []trial {
	return slices.Concat(plain(udpBenches()...), verbsTrials(), plain(streamBenches()...),
		connTrials(), blockTrials(), sealedTrials(), serviceTrials(), grpcTrials(), idleTrials(), crowdTrials(), pacedTrials(), lossTrials(), shapedTrials(), sweepTrials(), wideTrials(), execTrials(), labTrials())
}

func findTrial(name string) trial {
	trials := allTrials()
	return trials[slices.IndexFunc(trials, func(t trial) bool { return t.name == name })]
}

func plain(benches ...bench) (trials []trial) {
	for _, b := range benches {
		trials = append(trials, trial{bench: b})
	}
	return trials
}

// A skip is the error of a trial that this machine cannot run.
type skip string

func (s skip) Error() string { return "skipped: " + string(s) }

func (t trial) runOnHost() (figures, error) {
	if t.setting != nil {
		return t.setting(t)
	}
	return t.runPair(nil, nil)
}

// runPair runs the server and the client, and merges their figures.
func (t trial) runPair(serverIn, clientIn *namespace) (figures, error) {
	const slack = 2 * time.Minute // for setting up, and for queues to drain
	ctx, cancel := context.WithTimeout(context.Background(), *span+slack)
	defer cancel()
	server, addr, err := t.start(ctx, serverIn, serverRole)
	if err != nil {
		return nil, err
	}
	defer server.stop()
	for range t.moreClients {
		other, _, err := t.start(ctx, clientIn, clientRole, addr)
		if err != nil {
			return nil, err
		}
		defer other.stop()
	}
	client, _, err := t.start(ctx, clientIn, clientRole, addr)
	if err != nil {
		return nil, err
	}
	defer client.stop()
	all, err := t.middleHalf(addr, server, client)
	if err != nil {
		return nil, err
	}
	ours, err := client.figures()
	if err != nil {
		return nil, err
	}
	maps.Copy(all, ours)
	server.stdin.Close()
	theirs, err := server.figures()
	for name, figure := range theirs {
		all[serverSide+name] = figure
	}
	return all, err
}

// middleHalf marks the middle half of the trial in both processes. That interval is free of start-up and
// shutdown, so they measure their processor time and allocations over it.
func (t trial) middleHalf(addr string, server, client *process) (f figures, err error) {
	time.Sleep(*span / 4)
	server.mark()
	client.mark()
	if f = make(figures); t.beside != nil {
		f, err = t.beside(addr)
	} else {
		time.Sleep(*span / 2)
	}
	server.mark()
	client.mark()
	return f, err
}

// A process is a server or a client, as its parent sees it. See playRole.
type process struct {
	role   string
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout *bufio.Reader
	stderr strings.Builder
}

// start starts a process, and returns it with its first line.
func (t trial) start(ctx context.Context, in *namespace, role string, args ...string) (*process, string, error) {
	p := &process{role: role}
	args = append([]string{"-t", span.String(), "-cpuprofile", *profiles, t.name}, args...)
	p.cmd = exec.CommandContext(ctx, must(os.Executable()), args...)
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), roleVariable+"="+role), &p.stderr
	if in != nil {
		p.cmd.Env = append(p.cmd.Env, addrVariable+"="+in.addr)
	}
	if t.procs > 0 {
		p.cmd.Env = append(p.cmd.Env, fmt.Sprint("GOMAXPROCS=", t.procs))
	}
	p.stdin, p.stdout = must(p.cmd.StdinPipe()), bufio.NewReader(must(p.cmd.StdoutPipe()))
	var err error
	if in.do(func() { err = p.cmd.Start() }); err != nil {
		return nil, "", err
	}
	line, err := p.line()
	return p, line, err
}

func (p *process) line() (string, error) {
	line, err := p.stdout.ReadString('\n')
	if err != nil {
		err = p.cmd.Wait()
		cause, _, _ := strings.Cut(strings.TrimPrefix(p.stderr.String(), "panic: "), "\n")
		return "", fmt.Errorf("the %s failed (%w): %s", p.role, err, cause)
	}
	return strings.TrimSpace(line), nil
}

func (p *process) figures() (f figures, err error) {
	line, err := p.line()
	if err != nil {
		return nil, err
	}
	return f, json.Unmarshal([]byte(line), &f)
}

// mark sends the process a mark. It ignores errors: if the process has died, reading its figures reports
// that.
func (p *process) mark() { _, _ = p.stdin.Write([]byte{0}) }

func (p *process) stop() {
	_ = p.cmd.Process.Kill() // it may have ended by itself
	_ = p.cmd.Wait()
}
