package lab

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"
)

// Timeout bounds each wait for a process. Emulated guests are slow.
const Timeout = 2 * time.Minute

// A Process is a command running on a node. Its methods fail the test that
// started it, so call them from that test's goroutine.
type Process struct {
	t      testing.TB
	node   *Node
	name   string
	output output
	kill   context.CancelFunc
	done   chan struct{}
	err    error // set before done closes
}

// Run runs a command that must succeed, and returns its stdout and stderr.
func (n *Node) Run(t testing.TB, argv ...string) string {
	t.Helper()
	p := n.start(t, argv)
	defer p.Kill()
	return p.Wait()
}

// Start starts a command, which is killed when t ends. If t has failed by then,
// the command's output is logged.
func (n *Node) Start(t testing.TB, argv ...string) *Process {
	t.Helper()
	p := n.start(t, argv)
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			t.Logf("output of %s:\n%s", p.name, p.Output())
		}
	})
	return p
}

func (n *Node) start(t testing.TB, argv []string) *Process {
	t.Helper()
	ctx, kill := context.WithCancel(context.Background())
	name := fmt.Sprintf("%q at %v", strings.Join(argv, " "), n.IPv4)
	p := &Process{t: t, node: n, name: name, kill: kill, done: make(chan struct{})}
	cmd := n.Command(ctx, argv...)
	cmd.Stdout, cmd.Stderr = &p.output, &p.output
	cmd.WaitDelay = time.Second
	if err := cmd.Start(); err != nil {
		kill()
		t.Fatalf("%s: %v", name, err)
	}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	return p
}

// Output returns what p has written to stdout and stderr so far.
func (p *Process) Output() string { return p.output.String() }

// Kill ends p and waits for it. In a guest, the program itself ends a moment later.
func (p *Process) Kill() {
	p.kill()
	<-p.done
}

// Result waits for p to end, and returns its output and how it ended.
func (p *Process) Result() (string, error) {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(Timeout):
		p.t.Fatalf("%s still runs after %v:\n%s", p.name, Timeout, p.Output())
	}
	return p.Output(), p.err
}

// Wait waits for p to succeed, and returns its output.
func (p *Process) Wait() string {
	p.t.Helper()
	out, err := p.Result()
	if err != nil {
		p.t.Fatalf("%s: %v\n%s", p.name, err, out)
	}
	return out
}

// WaitOutput waits until p has written text. C programs hold their output back
// unless they run under "stdbuf -oL".
func (p *Process) WaitOutput(text string) {
	p.t.Helper()
	p.await(fmt.Sprintf("printing %q", text), func() bool { return strings.Contains(p.Output(), text) })
}

// WaitTCP waits until p's node listens on a TCP port, without connecting to it.
func (p *Process) WaitTCP(port int) {
	p.t.Helper()
	p.awaitShell(fmt.Sprintf("listening on TCP port %d", port),
		fmt.Sprintf(`[[ $(</proc/net/tcp)$(</proc/net/tcp6) =~ :%04X\ 0+:0000\ 0A ]]`, port))
}

// WaitCM waits until the RDMA connection manager of p's guest listens on a port.
func (p *Process) WaitCM(port int) {
	p.t.Helper()
	p.awaitShell(fmt.Sprintf("listening on CM port %d", port),
		fmt.Sprintf(`rdma resource show cm_id | grep -q 'state LISTEN.*:%d '`, port))
}

// awaitShell waits until a shell condition holds. The loop runs on the node, because starting a command in a
// guest is slow.
func (p *Process) awaitShell(what, condition string) {
	p.t.Helper()
	loop := p.node.start(p.t, []string{"bash", "-c", "until " + condition + "; do sleep 0.05; done"})
	defer loop.Kill()
	p.await(what, loop.ended)
	loop.Wait()
}

func (p *Process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *Process) await(what string, reached func() bool) {
	p.t.Helper()
	for deadline := time.Now().Add(Timeout); ; time.Sleep(5 * time.Millisecond) {
		switch ended := p.ended(); {
		case reached():
			return
		case ended:
			p.t.Fatalf("%s ended (%v) before %s:\n%s", p.name, p.err, what, p.Output())
		case time.Now().After(deadline):
			p.t.Fatalf("%s is not %s after %v:\n%s", p.name, what, Timeout, p.Output())
		}
	}
}

// output collects what a command writes while others read it.
type output struct {
	mu   sync.Mutex
	text strings.Builder
}

func (o *output) Write(b []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(b)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}
