package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec"
	"github.com/goroce/roce/cmd/internal/exec/checker"
	"github.com/goroce/roce/cmd/internal/exec/control"
	"github.com/goroce/roce/cmd/internal/exec/repeats"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/transport/capture"
)

const execName = "exec"

// A programExit is an error that makes this process end in the same way as the program that "roce exec" ran.
type programExit struct { //nolint:errname // most often it stands for success
	exec.Exit
	err error // to be printed, if set
}

func (e programExit) Error() string { return fmt.Sprint("exit status ", e.Status) }

type execFlags struct {
	exec.Config
	device         deviceFlags
	faults         faultFlags
	ignore         []string
	summary        bool
	summaryFile    string
	requireTraffic bool
}

// jobFlags are for the whole job, and so for its outermost roce exec.
var jobFlags = []string{"check", "check-ignore", "key-file", "log", "no-extensions", "no-gso", "pcap", "seed", "socket-buffer"}

func newExecCommand() *cobra.Command {
	var f execFlags
	cmd := &cobra.Command{
		Use:   execName + " [--check] [--devices N] [--loss 1%] [--] PROGRAM [ARGUMENT...]",
		Short: "Run a libibverbs program with no module, no root and no NIC",
		Long: `Run an unmodified program that uses libibverbs or librdmacm. It and its descendants
find a device, rxe0, with its address at GID indexes 0 and 1. The environment has the two
in ROCE_DEVICE and ROCE_ADDR. A roce exec within another is a new host of the same job,
with only its own devices. Within a job, see "roce fault" and "roce status".

The exit status is the program's, or 123 if it succeeds but fails --check or
--require-traffic, 125 if roce itself fails, 126 if the program cannot be run, and 127 if
it is not found.`,
		Example: `  roce exec -- ibv_devinfo
  roce exec --check --require-traffic -- make check
  roce exec --devices 3 -- ./cluster-test.sh
  roce exec --bind 10.0.0.1 -- ib_write_bw -x 1 10.0.0.2
  roce exec --loss 1% --delay 2ms --seed 7 --pcap run.pcapng -- ./my-test`,
		RunE: func(cmd *cobra.Command, args []string) error {
			exit, err := f.run(cmd, args)
			if err != nil && exit.Status == 0 {
				exit.Status = exec.StatusOwnFailure
			}
			return programExit{exit, err}
		},
	}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return programExit{exec.Exit{Status: exec.StatusOwnFailure}, cmd.Parent().FlagErrorFunc()(cmd, err)}
	})
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after the program's name belong to the program
	f.device.register(cmd)
	f.faults.register(cmd)
	cmd.Flag("bind").Usage = "the devices' `IP` addresses, with commas between (default: 127.0.0.1, or the next loopback addresses that are free)"
	cmd.Flag("log").Usage = "explain refused verbs, failed completions and dropped packets on standard error"
	flags.IntVar(&f.Host.Devices, "devices", 1, fmt.Sprintf("give the program this `NUMBER` of devices, up to %d in a job", control.MaxDevices))
	flags.Uint64Var(&f.Seed, "seed", 0, "choose the packets that faults strike from this `NUMBER` (default: a random one, which is printed)")
	flags.BoolVar(&f.Check, "check", false, "complete requests late, report the program's own mistakes, and fail for them")
	flags.StringSliceVar(&f.ignore, "check-ignore", nil, fmt.Sprint("let these `KINDS` of mistake pass, with commas between: ", checker.Kinds))
	flags.BoolVar(&f.summary, "summary", false, "say at the end what each device has done, on standard error")
	flags.StringVar(&f.summaryFile, "summary-json", "", "write that to `FILE`, as JSON")
	flags.BoolVar(&f.requireTraffic, "require-traffic", false, "fail unless a queue pair has sent or received a packet")
	flags.BoolVar(&f.KillLeftovers, "kill-leftovers", false, "end the processes that the program leaves running, instead of waiting for them")
	return cmd
}

func (f *execFlags) run(cmd *cobra.Command, args []string) (exit exec.Exit, err error) {
	exit.Status = exec.StatusOwnFailure
	switch {
	case len(args) == 0:
		return exit, errors.New("name the program to run, as in: roce exec -- ibv_devinfo")
	case exec.IsLauncher():
		return exec.Launch(args)
	}
	if err := f.configure(cmd); err != nil {
		return exit, err
	}
	summary, err := createSummary(f.summaryFile)
	if err != nil {
		return exit, err
	}
	defer func() { err = errors.Join(err, summary.finish(exit.Devices)) }()
	if f.device.pcap != "" {
		w, createErr := capture.Create(f.device.pcap)
		if createErr != nil {
			return exit, createErr
		}
		f.Device.Tap = w.Record
		defer func() { err = errors.Join(err, closeCapture(cmd, w)) }()
	}
	if exit, err = exec.Run(f.Config); f.Device.Logger != nil {
		_ = f.Device.Logger.Sync() // which prints the counts of repeated lines
	}
	if err != nil || exit.Devices == nil {
		return exit, err
	}
	if f.summary {
		printTotals(cmd.ErrOrStderr(), exit.Devices)
	}
	if err = f.judge(&exit); err != nil && exit.Status == 0 {
		exit.Status = exec.StatusFailedCheck
	}
	return exit, err
}

func (f *execFlags) configure(cmd *cobra.Command) error {
	inJob := exec.IsInJob()
	if n := slices.IndexFunc(jobFlags, cmd.Flags().Changed); inJob && n >= 0 {
		return fmt.Errorf("--%s is for the whole job, so give it to the outermost roce exec", jobFlags[n])
	}
	if f.device.bind != "" {
		f.Host.Addrs = strings.FieldsFunc(f.device.bind, func(r rune) bool { return r == ',' || r == ' ' })
	}
	if n := f.Host.Devices; n < 1 || n > control.MaxDevices {
		return fmt.Errorf("--devices %d is outside 1 to %d", n, control.MaxDevices)
	}
	if cmd.Flags().Changed("devices") && len(f.Host.Addrs) > f.Host.Devices {
		return fmt.Errorf("--bind has %d addresses, for %d devices", len(f.Host.Addrs), f.Host.Devices)
	}
	for _, name := range f.ignore {
		kind := checker.Kind(strings.TrimSpace(name))
		if f.Ignore = append(f.Ignore, kind); !f.Check || !slices.Contains(checker.Kinds, kind) {
			return fmt.Errorf("--check-ignore needs --check, and kinds among %v", checker.Kinds)
		}
	}
	f.Host.Settings = f.faults.settings(cmd)
	if err := f.Host.Check(); err != nil {
		return err
	}
	if f.Device = f.device.config(cmd); f.Device.Logger != nil {
		f.Device.Logger = f.Device.Logger.WithOptions(zap.WrapCore(repeats.Gather))
	}
	var printing sync.Mutex
	f.Warn = func(text string) {
		printing.Lock()
		defer printing.Unlock()
		fmt.Fprintf(cmd.ErrOrStderr(), "%s: %s\n", cmd.CommandPath(), text)
	}
	if !cmd.Flags().Changed("seed") {
		f.Seed = uint64(rand.Uint32())
		f.OnChance = sync.OnceFunc(func() { f.Warn(fmt.Sprint("the faults follow --seed ", f.Seed)) })
	}
	return nil
}

// judge returns how a job has fallen short of what the flags require.
func (f *execFlags) judge(exit *exec.Exit) (err error) {
	if exit.Mistakes > 0 {
		err = fmt.Errorf("--check has found errors: %d", exit.Mistakes)
	}
	if f.requireTraffic && !slices.ContainsFunc(exit.Devices, func(d status.Device) bool { return d.Counters[status.QPPackets] > 0 }) {
		err = errors.Join(err, errors.New("no queue pair has sent or received a packet, so RDMA was not tested; --log shows what was looked for in vain"))
	}
	return err
}
