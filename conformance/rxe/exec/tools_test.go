package exec

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Options{}) }

const roceCommand = "github.com/goroce/roce/cmd/roce"

// A tool is a stock program that runs at two ends. In its command lines, S and C are the
// addresses of the server and the client.
type tool struct {
	server, client string
	tcp, cm        int    // the port at which the server listens first
	success        string // which the client prints
	reliable       bool   // all its packets are sent again if they are lost

	hold string // the calls at which testdata/order.c makes its ends wait for each other

	// Settings without which the tool does not work on rxe itself. Our end never gets them.
	onRxe string
}

func rdmaCoreTools() []tool {
	tools := []tool{
		{server: "rping -s -V -a S -C 40 -S 5000", client: "rping -c -V -d -a S -C 40 -S 5000", cm: 7174, success: "rping_free_buffers", reliable: true, hold: "id"},
		{server: "ucmatose -c 3 -C 30 -S 3000", client: "ucmatose -c 3 -C 30 -S 3000 -s S", cm: 7471, success: "return status 0", reliable: true, hold: "id"},
		{server: "udaddy -b S -c 2", client: "udaddy -c 2 -s S", cm: 7174, success: "return status 0"},
		{server: "mckey -m 239.7.7.7 -b S -C 1", client: "mckey -m 239.7.7.7 -b C -s -C 50", success: "return status 0"},
		{server: "rstream -T v -T b -S 20000 -C 5 -I 4", client: "rstream -T v -T b -S 20000 -C 5 -I 4 -s S", cm: 7471, success: "custom", reliable: true, hold: "qp"},
	}
	for _, events := range []string{"", " -e"} {
		for _, kind := range []string{"rc", "uc", "ud -s 1000", "srq -q 2"} {
			typ, flags, _ := strings.Cut(kind, " ")
			line := fmt.Sprintf("ibv_%s_pingpong -g 1 -c -n 50 %s%s", typ, flags, events)
			tools = append(tools, tool{server: line, client: line + " S", tcp: 18515, success: "50 iters in", reliable: typ == "rc" || typ == "srq", hold: "qp"})
		}
	}
	return tools
}

func otherTools() (tools []tool) {
	for _, name := range []string{"ib_write_bw", "ib_read_bw", "ib_send_lat", "ib_atomic_lat"} {
		byHand, byCM := name+" -F -n 50 -x 1", name+" -F -n 50 -R"
		tools = append(tools,
			tool{server: byHand, client: byHand + " S", tcp: 18515, success: " 50 ", reliable: true},
			tool{server: byCM, client: byCM + " S", cm: 18515, success: " 50 ", reliable: true, hold: "connect,qp"})
	}
	// The default port of fi_pingpong, 47592, is an ephemeral one, which an earlier test's client may still hold.
	for _, flags := range []string{"verbs -e msg -S 65536", "verbs;ofi_rxm -e rdm -S 65536", "verbs -e dgram -S 1024"} {
		line := "FI_PROVIDER=" + strings.Replace(flags, " ", " fi_pingpong -c -I 20 ", 1)
		tools = append(tools, tool{
			server: line + " -B 17592", client: line + " -P 17592 S", tcp: 17592, success: "=20", reliable: !strings.Contains(flags, "dgram"), hold: "qp",
			onRxe: "FI_VERBS_GID_IDX=1 FI_UNIVERSE_SIZE=4",
		})
	}
	// Left to choose, UCX would use TCP or shared memory.
	const ucx = "UCX_TLS=rc_verbs,ud_verbs ucx_perftest"
	return append(tools, tool{
		server: ucx, client: ucx + " S -t tag_bw -s 65536 -n 50 -w 5", tcp: 13337, success: "Final:", reliable: true,
		onRxe: "UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n",
	})
}

// An end is where one half of a tool runs.
type end struct {
	addr  netip.Addr
	rxe   bool     // the guest's device, and not one of roce exec
	flags []string // of roce exec
	env   []string
}

func (e end) start(t *testing.T, tl tool, line string, server netip.Addr) *lab.Process {
	l := lab.Shared(t)
	words := strings.Fields("timeout 30 env " + line)
	for word, addr := range map[string]netip.Addr{"S": server, "C": e.addr} {
		if i := slices.Index(words, word); i >= 0 {
			words[i] = addr.String()
		}
	}
	if e.rxe {
		return l.Guest.Start(t, slices.Concat([]string{"env"}, strings.Fields(tl.onRxe), words)...)
	}
	exec := []string{l.Build(t, roceCommand), "exec", "--log", "--bind", e.addr.String()}
	return l.Nobody.Start(t, slices.Concat(exec, e.flags, []string{"--", "env"}, e.env, words)...)
}

// inOrder returns the tool with testdata/order.c at both ends.
func (tl tool) inOrder(t *testing.T) tool {
	l := lab.Shared(t)
	newFile := func() string {
		f, err := os.CreateTemp(l.Dir, "order")
		check(t, errors.Join(err, f.Chmod(0o666), f.Close()))
		return f.Name()
	}
	const form = "LD_PRELOAD=%s HOLD=%s OURS=%s THEIRS=%s %s"
	library, servers, clients := l.BuildC(t, "testdata/order.c", "-shared", "-fPIC"), newFile(), newFile()
	tl.server = fmt.Sprintf(form, library, tl.hold, servers, clients, tl.server)
	tl.client = fmt.Sprintf(form, library, tl.hold, clients, servers, tl.client)
	return tl
}

func (tl tool) run(t *testing.T, server, client end) error {
	if tl.hold != "" {
		tl = tl.inOrder(t)
	}
	serving := server.start(t, tl, tl.server, server.addr)
	defer serving.Kill()
	switch {
	case tl.tcp != 0:
		serving.WaitTCP(tl.tcp)
	case tl.cm == 0: // a sender to a group waits 3 s by itself
	case server.rxe:
		serving.WaitCM(tl.cm)
	default:
		serving.WaitOutput("an ID listens")
	}
	printed, err := client.start(t, tl, tl.client, server.addr).Result()
	if err != nil || !strings.Contains(printed, tl.success) {
		return errors.Join(fmt.Errorf("the client failed, or printed no %q", tl.success), err)
	}
	served, err := serving.Result()
	for _, complaint := range []string{"invalid data", "mismatch", "verification failed"} {
		if strings.Contains(printed+served, complaint) {
			t.Errorf("the tool complains of %s", complaint)
		}
	}
	return err
}

// At a higher loss, about one run in fifty against rxe hangs through a fault of Linux 6.12. If an ACK overtakes a
// message that rxe is sending again, and the next ACK is lost, it neither completes the message nor repeats it.
var (
	lossShare = flag.String("loss", "1%", "the share of packets that our end loses")
	lossSeeds = flag.Int("loss.seeds", 1, "with how many seeds each tool runs under loss")
)

func (tl tool) runLossy(t *testing.T, server, client end, seed int) error {
	ours := &client
	if client.rxe {
		ours = &server
	}
	ours.flags = []string{"--loss", *lossShare, "--seed", strconv.Itoa(seed)}
	return tl.run(t, server, client)
}

func runAll(t *testing.T, tools []tool, server, client end) {
	for _, tl := range tools {
		t.Run(tl.server, func(t *testing.T) { check(t, tl.run(t, server, client)) })
		for seed := 1; tl.reliable && seed <= *lossSeeds; seed++ {
			t.Run(fmt.Sprint(tl.server, " with loss ", seed), func(t *testing.T) { check(t, tl.runLossy(t, server, client, seed)) })
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func loopback(last byte) end { return end{addr: netip.AddrFrom4([4]byte{127, 0, 0, last})} }

func TestAgainstAnotherExec(t *testing.T) {
	runAll(t, append(rdmaCoreTools(), otherTools()...), loopback(1), loopback(2))
}

func TestAgainstRxe(t *testing.T) {
	l := lab.Shared(t)
	ours, theirs, tools := end{addr: l.Host.IPv4}, end{addr: l.Guest.IPv4, rxe: true}, append(rdmaCoreTools(), otherTools()...)
	t.Run("as server", func(t *testing.T) { runAll(t, tools, ours, theirs) })
	t.Run("as client", func(t *testing.T) { runAll(t, tools, theirs, ours) })
}

func TestIPv6AgainstRxe(t *testing.T) {
	l := lab.Shared(t)
	ours, theirs, rping := end{addr: l.Host.IPv6}, end{addr: l.Guest.IPv6, rxe: true}, rdmaCoreTools()[0]
	check(t, rping.run(t, ours, theirs))
	check(t, rping.run(t, theirs, ours))
}

func TestAnotherRdmaCore(t *testing.T) {
	lab.Shared(t)
	prefix := os.Getenv("ROCE_RDMA_CORE")
	if prefix == "" {
		t.Skip("set ROCE_RDMA_CORE to the prefix of another rdma-core")
	}
	_, err := os.Stat(filepath.Join(prefix, "bin", "rping"))
	check(t, err)
	server, client := loopback(1), loopback(2)
	server.env = []string{"PATH=" + filepath.Join(prefix, "bin") + ":/usr/bin", "LD_LIBRARY_PATH=" + filepath.Join(prefix, "lib")}
	client.env = server.env
	runAll(t, rdmaCoreTools(), server, client)
}
