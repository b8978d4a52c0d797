//go:build linux

package nat

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goroce/roce/internal/dev/netnstest"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

// The test's own namespace is a router. Each machine is a process in a namespace of its own,
// which answers one line for each command on its standard input.

const machineVar, encryptVar = "ROCE_NAT_MACHINE", "ROCE_NAT_ENCRYPT"

func TestMain(m *testing.M) {
	if os.Getenv(machineVar) != "" {
		obey()
		return
	}
	m.Run()
}

func obey() {
	var (
		dev  *transport.Device
		conn net.Conn // the latest
	)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		switch verb, rest, _ := strings.Cut(lines.Text(), " "); verb {
		case "run":
			out, err := exec.Command("sh", "-c", rest).CombinedOutput()
			fmt.Printf("%v %q\n", err, out)
		case "open":
			cfg := transport.Config{Queues: 2}
			if os.Getenv(encryptVar) != "" {
				cfg.Key = key
			}
			dev = must(transport.Open(cfg))
			serve(dev, rest, stream.ListenConfig{})
			fmt.Println()
		case "dial":
			c, server, seenAs, err := greet(ctx, dev, rest)
			conn = c
			fmt.Println(err, server, seenAs)
		case "mtu":
			fmt.Println(must(dev.Route(netip.MustParseAddr(rest))).MTU)
		case "echo":
			fmt.Println(echo(conn, 1<<20))
		}
		cancel()
	}
}

type machine struct {
	t       *testing.T
	orders  io.Writer
	answers *bufio.Reader
}

// ask gives a command, whose answer must contain a text.
func (m *machine) ask(command, want string) []string {
	m.t.Helper()
	must(fmt.Fprintln(m.orders, command))
	answer := must(m.answers.ReadString('\n'))
	if !strings.Contains(answer, want) {
		m.t.Fatalf("%s: got %q, want %q", command, answer, want)
	}
	return strings.Fields(answer)
}

func startMachine(t *testing.T) (m *machine, pid int) {
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), machineVar+"=1", "PATH=/usr/sbin:/sbin:/usr/bin:/bin"), os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	m = &machine{t, must(cmd.StdinPipe()), bufio.NewReader(must(cmd.StdoutPipe()))}
	must(0, cmd.Start())
	t.Cleanup(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() })
	return m, cmd.Process.Pid
}

// newMachine joins one to the router, as 10.N.0.2.
func newMachine(t *testing.T, n int) *machine {
	m, pid := startMachine(t)
	netnstest.IP(t, fmt.Sprintf("link add to%d type veth peer name eth0 netns %d", n, pid),
		fmt.Sprintf("addr add 10.%d.0.1/24 dev to%[1]d", n), fmt.Sprintf("link set to%d up", n))
	m.ask(fmt.Sprintf("run ip addr add 10.%d.0.2/24 dev eth0 && ip link set eth0 up && ip route add default via 10.%[1]d.0.1", n), "<nil>")
	return m
}

// newHomeMachine returns one at 192.168.1.2, behind a router of its own that masquerades as 10.N.0.2.
func newHomeMachine(t *testing.T, n int) *machine {
	gateway := newMachine(t, n)
	m, pid := startMachine(t)
	gateway.ask(fmt.Sprintf("run ip link add lan type veth peer name eth0 netns %d && ip addr add 192.168.1.1/24 dev lan && ip link set lan up && "+
		"echo 1 >/proc/sys/net/ipv4/ip_forward && nft '%s'", pid, rules("", "oifname eth0 masquerade")), "<nil>")
	m.ask("run ip addr add 192.168.1.2/24 dev eth0 && ip link set eth0 up && ip route add default via 192.168.1.1", "<nil>")
	return m
}

func rules(before, after string) string {
	return fmt.Sprintf("table ip nat { chain in { type nat hook prerouting priority -100; %s; }; chain out { type nat hook postrouting priority 100; %s; }; }", before, after)
}

// behindRouter runs a test with and without encryption, each time with a new router that has two rules.
func behindRouter(t *testing.T, before, after string, test func(*testing.T)) {
	withAndWithoutKey(t, func(t *testing.T, device transport.Config) {
		if enterRouter(t, before, after) {
			t.Setenv(encryptVar, strings.Repeat("1", len(device.Key)))
			test(t)
		}
	})
}

func enterRouter(t *testing.T, before, after string) bool {
	if !netnstest.Enter(t) {
		return false
	}
	t.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin")
	if out, err := exec.Command("nft", rules(before, after)).CombinedOutput(); err != nil {
		t.Skipf("needs nft with NAT: %v %s", err, out)
	}
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0); err != nil {
		t.Skipf("needs to forward packets: %v", err)
	}
	return true
}

func TestTwoClientsWithOnePrivateAddress(t *testing.T) {
	behindRouter(t, "", "oifname to1 masquerade random", testTwoClientsWithOnePrivateAddress)
}

func testTwoClientsWithOnePrivateAddress(t *testing.T) {
	server, clients := newMachine(t, 1), []*machine{newHomeMachine(t, 2), newHomeMachine(t, 3)}
	server.ask("open a", "")
	for _, c := range clients {
		c.ask("open client", "")
		c.ask("dial 10.1.0.2:7471", "<nil> a 10.1.0.1:")
	}
	for _, c := range clients {
		c.ask("echo", "<nil>")
	}
}

func TestAPublishedPort(t *testing.T) {
	behindRouter(t, "ip daddr 10.2.0.1 udp dport 5000 dnat to 10.1.0.2:4791", "oifname to1 masquerade random", testAPublishedPort)
}

func testAPublishedPort(t *testing.T) {
	server, client := newMachine(t, 1), newMachine(t, 2)
	server.ask("open a", "")
	client.ask("open client", "")
	for range 3 {
		client.ask("dial 10.2.0.1+5000:7471", "<nil> a 10.1.0.1:")
		client.ask("echo", "<nil>")
	}
}

func TestAServiceAddress(t *testing.T) {
	behindRouter(t, "ip daddr 10.96.0.1 dnat to numgen inc mod 3 map { 0 : 10.1.0.2, 1 : 10.2.0.2, 2 : 10.3.0.2 }", "", testAServiceAddress)
}

func testAServiceAddress(t *testing.T) {
	for n := 1; n <= 3; n++ {
		newMachine(t, n).ask(fmt.Sprint("open ", n), "")
	}
	client, reached := newMachine(t, 4), make(map[string]int)
	client.ask("open client", "")
	for range 6 {
		reached[client.ask("dial 10.96.0.1:7471", " 10.4.0.2:")[1]]++
		client.ask("echo", "<nil>")
	}
	if len(reached) != 3 {
		t.Errorf("six dials have reached %v", reached)
	}
}

// Linux forgets its masquerading when the outer interface goes down.
func TestAMappingThatIsLost(t *testing.T) {
	behindRouter(t, "", "oifname to1 masquerade random", testAMappingThatIsLost)
}

func testAMappingThatIsLost(t *testing.T) {
	server, client := newMachine(t, 1), newMachine(t, 2)
	server.ask("open a", "")
	client.ask("open client", "")
	client.ask("dial 10.1.0.2:7471", "<nil>")
	netnstest.IP(t, "link set to1 down", "link set to1 up")
	if os.Getenv(encryptVar) != "" {
		client.ask("echo", "<nil>")
	} else {
		client.ask("echo", "a NAT mapping has changed")
	}
	client.ask("dial 10.1.0.2:7471", "<nil>")
	client.ask("echo", "<nil>")
}

func TestARouterWhoseMTUFalls(t *testing.T) {
	behindRouter(t, "counter", "counter", func(t *testing.T) {
		server, client := newMachine(t, 1), newMachine(t, 2)
		server.ask("open server", "")
		client.ask("open client", "")
		client.ask("dial 10.1.0.2:7471", "<nil>")
		client.ask("echo", "<nil>")
		netnstest.IP(t, "link set to1 mtu 1000")
		client.ask("echo", "no longer fit the route")
		client.ask("mtu 10.1.0.2", "512")
		client.ask("dial 10.1.0.2:7471", "<nil>")
		client.ask("echo", "<nil>")
	})
}
