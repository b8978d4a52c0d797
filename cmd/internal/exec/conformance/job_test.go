//go:build linux && (amd64 || arm64)

package conformance

import (
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestDevices(t *testing.T) {
	compileVerbs(t, "devices", "devices.c")
	for name := range strings.FieldsSeq("paths chdir_with_signals netlink live_counters port_down removal qp_error failed_verbs shared_queue_pair") {
		t.Run(name, func(t *testing.T) { want(t, "roce exec -- devices "+name, 0) })
	}
	t.Run("checked", func(t *testing.T) {
		want(t, "for name in qp_error failed_verbs removal; do roce exec --check -- devices $name || exit; done", 0)
		want(t, "roce exec --check --delay 5ms -- devices drained", 0)
	})
	t.Run("namespaces", func(t *testing.T) {
		if shell(t, "unshare -rn ip link set lo up").Run() != nil {
			t.Skip("needs user namespaces")
		}
		want(t, "unshare -rn sh -c 'ip link set lo up && roce exec -- roce exec -- devices other_host'", 0)
		want(t, "roce exec -- unshare -rn roce exec -- true", 125, "network namespace of its outermost")
	})
	t.Run("three_devices", func(t *testing.T) { needAddresses(t); want(t, "roce exec --devices 3 -- devices three_devices", 0) })
	t.Run("bound_address", func(t *testing.T) {
		addrs, err := net.InterfaceAddrs()
		check(t, err)
		for _, addr := range addrs { // to which nothing is sent
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil && prefix.Addr().Is4() && !prefix.Addr().IsLoopback() {
				want(t, "ALIAS="+prefix.Addr().String()+" roce exec -- devices bound_address", 0)
				return
			}
		}
		t.Skip("needs an address other than loopback's")
	})
	t.Run("addrinfo", func(t *testing.T) {
		compileVerbs(t, "newer-devices", "devices.c", append(anotherRdmaCore(t), "-DWITH_ADDRINFO")...)
		want(t, "for name in addrinfo netlink; do roce exec -- newer-devices $name || exit; done", 0)
	})
}

func TestRealDevicesAreHidden(t *testing.T) {
	const withNIC = `mount -t tmpfs none /sys && mkdir -p /sys/devices/pci0/infiniband/mlx5_0 /sys/class/infiniband /sys/class/net/eth0 &&
		ln -s ../../devices/pci0/infiniband/mlx5_0 /sys/class/infiniband && ln -s ../../../devices/pci0 /sys/class/net/eth0/device && cd /sys/class/infiniband`
	if shell(t, "unshare -rm sh -c '"+withNIC+"'").Run() != nil {
		t.Skip("needs user namespaces")
	}
	const look = `echo *; cd ..; echo infiniband/*; for path in infiniband/mlx5_0 net/eth0/device/infiniband /sys/devices/pci0/infiniband/mlx5_0; do
		test -e $path || readlink $path || realpath -e $path || ls $path || cd $path || echo hidden; done 2>&-`
	want(t, `unshare -rm sh -c '`+withNIC+` && roce exec -- sh -c "$0"' '`+look+`'`, 0, "rxe0\ninfiniband/rxe0\nhidden\nhidden\nhidden\n")
}

func needAddresses(t *testing.T) {
	if out, _ := shell(t, "roce exec --devices 2 -- true").CombinedOutput(); strings.Contains(string(out), "taken at every loopback address") {
		t.Skip("this host has one loopback address")
	}
}

func need(t *testing.T, program string) {
	if _, err := exec.LookPath(program); err != nil {
		t.Skip("needs " + program)
	}
}

func TestHosts(t *testing.T) {
	needAddresses(t)
	compileVerbs(t, "scenarios", "scenarios.c")
	const listing = `echo $(ls /sys/class/infiniband) / $(ls /dev/infiniband)`
	for _, c := range []struct {
		line   string
		status int
		prints string
	}{
		{`roce exec --devices 64 -- sh -c 'echo $ROCE_DEVICES | wc -w; cat /sys/class/infiniband_verbs/uverbs63/ibdev'`, 0, "64\nrxe63\n"},
		{`roce exec -- roce exec --devices 2 -- sh -c '` + listing + `; exit 5'`, 5, "rxe1 rxe2 / rdma_cm uverbs1 uverbs2\n"},
		{`roce exec -- roce exec -- roce exec -- env -i /bin/sh -c '(sleep 0.1; ` + listing + `) &'`, 0, "rxe2 / rdma_cm uverbs2\n"},
		{`roce exec -- sh -c 'roce exec true; ` + listing + `; roce exec printenv ROCE_DEVICE'`, 0, "rxe0 / rdma_cm uverbs0\nrxe1\n"},
		{`roce exec -- sh -c 'roce exec -- sh -c "kill -KILL \$PPID; exec sleep 9"; until ! roce status | grep -q rxe1; do :; done; echo gone'`, 0, "gone\n"},
		{`roce exec -- sh -c 'roce exec -- sh -c "kill -TERM \$\$"; echo $?'`, 0, "143\n"},
		{`roce exec -- sh -c 'roce exec -- roce fault verb ibv_open_device EIO rxe1 && roce exec -- scenarios just_copy'`, 0, ""},
		{`roce exec -- cat /dev/infiniband/../../etc/passwd`, 1, "Permission denied"},
		{`roce exec -- roce exec -- no-such-program`, 127, "not found"},
		{`roce exec -- roce exec --devices 64 -- true`, 125, "a job can have 64 devices"},
		{`roce exec -- roce exec --log -- true`, 125, "--log is for the whole job"},
		{`roce exec -- sh -c 'roce exec --bind $ROCE_ADDR true'`, 125, "is taken"},
		{`roce exec --devices 0 -- true`, 125, "outside 1 to 64"},
		{`roce exec --devices 1 --bind 127.7.0.1,127.7.0.2 -- true`, 125, "2 addresses, for 1 devices"},
		{`roce exec --bind '127.7.0.1, 127.7.0.2' -- printenv ROCE_ADDRS`, 0, "127.7.0.1 127.7.0.2\n"},
	} {
		want(t, c.line, c.status, c.prints)
	}
}

func TestFaultsThatAreRefused(t *testing.T) {
	for arguments, why := range map[string]string{
		"down rxe1":                              `no device "rxe1", but rxe0 at 127.`,
		"down":                                   "it takes DEVICE",
		"partition 192.0.2.1 192.0.2.2":          `no device "192.0.2.1"`,
		"partition rxe0 $ROCE_ADDR":              "two different ones",
		"set rxe0":                               "give at least one of",
		"set --rate 100":                         "such as 500kbit",
		"set --rate 1kbit":                       "below the least",
		"set --delay 2m":                         "outside 0 to",
		"qp rxe0 0x11":                           "no such queue pair",
		"qp rxe0 0x1000000":                      "not a QP number",
		"verb ibv_poll_cq EIO":                   "never reaches the device",
		"verb ibv_reg_mr EWHAT":                  "not an errno",
		"verb ibv_reg_mr EIO --nth 0":            "the next call is number 1",
		"verb rdma_listen EIO rxe0":              "a call on a host",
		"set --loss 1% && roce fault clear rxe0": "still holds",
		"explode":                                "unknown command",
		"remove rxe0 && roce fault up rxe0":      "rxe0 is removed",
	} {
		want(t, "roce exec -- sh -c 'roce fault "+arguments+"'", 1, why)
	}
	want(t, "roce fault down rxe0", 1, "only within a job")
}

func TestOnlyTheJobsUserControlsIt(t *testing.T) {
	if need(t, "setpriv"); os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	cmd := shell(t, "roce exec -- sh -c 'roce status && setpriv --reuid 65534 roce status'")
	cmd.SysProcAttr.Credential = nil
	if out, _ := cmd.CombinedOutput(); !strings.Contains(string(out), "state ACTIVE\nroce status: only the user who has started the job") {
		t.Errorf("the two users get:\n%s", out)
	}
}

func TestAJobSaysWhatItDid(t *testing.T) {
	compileVerbs(t, "scenarios", "scenarios.c")
	want(t, "roce exec --require-traffic -- scenarios unknown_handle", 123, "no queue pair has sent or received")
	want(t, "roce exec --require-traffic -- sh -c 'exit 3'", 3, "no queue pair has sent or received")
	want(t, "roce exec --summary-json /no/such/file -- echo ran", 125, "no such file")
	want(t, "roce exec --log -- sh -c 'for i in $(seq 12); do test -e /sys/class/infiniband/rxe0/hca_type; done; :'", 0, `rxe0/hca_type", "times": 12}`)
	want(t, `roce exec --kill-leftovers -- sh -c 'sh -c "sleep 100; :" & (trap "" TERM; touch ready; exec sleep 100) & until rm ready; do :; done 2>&-; exit 4'`, 4)

	needAddresses(t)
	const twice = `sh -c 'roce fault set --loss 5% && roce exec -- scenarios just_copy && roce exec --require-traffic -- scenarios just_copy'`
	want(t, "roce exec --seed 1 --require-traffic --summary --summary-json summary.json -- "+twice, 0, "packets sent", "\nrxe1 ")
	text, err := os.ReadFile(filepath.Join(folder, "summary.json"))
	check(t, err)
	var summary struct {
		Devices []struct {
			Name     string
			Counters map[string]int
		}
	}
	check(t, json.Unmarshal(text, &summary))
	if d := summary.Devices; len(d) != 2 || d[0].Counters["sent_pkts"] != 0 || d[1].Name != "rxe1" || d[1].Counters["qps_created"] != 4 ||
		d[1].Counters["requests_posted"] != 4 || d[1].Counters["sent_bytes"] < 4<<18 || d[1].Counters["lost_to_faults"] == 0 {
		t.Errorf("the summary is %s", text)
	}
}

func TestTheClusterExample(t *testing.T) {
	needAddresses(t)
	need(t, "ibv_rc_pingpong")
	script, err := os.ReadFile("../../../../examples/cluster/partition.sh")
	check(t, err)
	check(t, os.WriteFile(filepath.Join(folder, "partition.sh"), script, 0o755))
	want(t, "roce exec --require-traffic --kill-leftovers -- ./partition.sh", 0, "transport retry counter exceeded", "has reconnected")
}
