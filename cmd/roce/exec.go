package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/exec"
	"github.com/goroce/roce/transport/capture"
)

const execName = "exec"

// A programExit is an error that makes this process end in the same way as the program that "roce exec" ran.
type programExit struct { //nolint:errname // most often it stands for success
	exec.Exit
	err error // to be printed, if set
}

func (e programExit) Error() string { return fmt.Sprint("exit status ", e.Status) }

func newExecCommand() *cobra.Command {
	var (
		device deviceFlags
		cfg    exec.Config
	)
	cmd := &cobra.Command{
		Use:   execName + " [--bind IP] [--loss 1%] [--] PROGRAM [ARGUMENT...]",
		Short: "Run a libibverbs program with no module, no root and no NIC",
		Long: `Run an unmodified program that uses libibverbs or librdmacm. It and its descendants
find one device, rxe0, with its address at GID indexes 0 and 1. The environment has the two
in ROCE_DEVICE and ROCE_ADDR. The exit status is the program's, or 125 if roce itself
fails, 126 if the program cannot be run, and 127 if it is not found.`,
		Example: `  roce exec -- ibv_devinfo
  roce exec --bind 10.0.0.1 -- ib_write_bw -x 1 10.0.0.2
  roce exec --loss 1% --delay 2ms --seed 7 --pcap run.pcapng -- ./my-test`,
		RunE: func(cmd *cobra.Command, args []string) error {
			exit, err := runProgram(cmd, args, &device, cfg)
			return programExit{exit, err}
		},
	}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return programExit{exec.Exit{Status: exec.StatusOwnFailure}, cmd.Parent().FlagErrorFunc()(cmd, err)}
	})
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after the program's name belong to the program
	device.register(cmd)
	cmd.Flag("bind").Usage = "the device's `IP` address (default: 127.0.0.1, or the next loopback address that is free)"
	cmd.Flag("log").Usage = "explain refused verbs, failed completions and dropped packets on standard error"
	flags.Var((*share)(&cfg.Faults.Loss), "loss", "lose this `SHARE` of the packets in each direction, such as 1% or 0.01")
	flags.Var((*share)(&cfg.Faults.Reorder), "reorder", "make this `SHARE` of them arrive 1 ms late")
	flags.Var((*share)(&cfg.Faults.Duplicate), "duplicate", "make this `SHARE` of them arrive twice")
	flags.DurationVar(&cfg.Faults.Delay, "delay", 0, "hold each of them for this `TIME`, such as 2ms")
	flags.Uint64Var(&cfg.Faults.Seed, "seed", 0, "choose those packets from this `NUMBER` (default: a random one, which is printed)")
	return cmd
}

func runProgram(cmd *cobra.Command, args []string, device *deviceFlags, cfg exec.Config) (exit exec.Exit, err error) {
	exit.Status = exec.StatusOwnFailure
	const longestDelay = time.Minute
	switch f := cfg.Faults; {
	case len(args) == 0:
		return exit, errors.New("name the program to run, as in: roce exec -- ibv_devinfo")
	case exec.IsLauncher():
		return exec.Launch(args)
	case f.Delay < 0 || f.Delay > longestDelay:
		return exit, fmt.Errorf("--delay %v is outside 0 to %v", f.Delay, longestDelay)
	}
	cfg.Device = device.config(cmd)
	cfg.Warn = func(text string) { fmt.Fprintf(cmd.ErrOrStderr(), "%s: %s\n", cmd.CommandPath(), text) }
	if f := &cfg.Faults; !cmd.Flags().Changed("seed") && f.Loss+f.Reorder+f.Duplicate > 0 {
		f.Seed = uint64(rand.Uint32())
		cfg.Warn(fmt.Sprint("the faults follow --seed ", f.Seed))
	}
	if device.pcap != "" {
		w, createErr := capture.Create(device.pcap)
		if createErr != nil {
			return exit, createErr
		}
		cfg.Device.Tap = w.Record
		defer func() {
			if err = errors.Join(err, closeCapture(cmd, w)); err != nil && exit.Status == 0 {
				exit.Status = exec.StatusOwnFailure
			}
		}()
	}
	return exec.Run(cfg)
}

// A share is a flag for a probability.
type share float64

func (s *share) String() string { return strconv.FormatFloat(float64(*s), 'g', -1, 64) }
func (*share) Type() string     { return "share" }

func (s *share) Set(text string) error {
	number, isPercent := strings.CutSuffix(strings.TrimSpace(text), "%")
	x, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	switch {
	case isPercent:
		x /= 100
	case x >= 1:
		return fmt.Errorf("write %s%% if that is meant; a share without the sign is below 1", number)
	}
	if err != nil || !(x >= 0 && x <= 1) {
		return errors.New("want a share from 0% to 100%, such as 1% or 0.01")
	}
	*s = share(x)
	return nil
}
