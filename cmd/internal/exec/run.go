//go:build linux && (amd64 || arm64)

package exec

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	osexec "os/exec"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/control"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/cmd/internal/exec/supervisor"
)

// Check returns why Run cannot work here, and what to do about it.
func Check() error {
	if IsInJob() {
		return nil
	}
	return supervisor.Check()
}

// IsInJob reports whether this process runs under another roce exec.
func IsInJob() bool {
	client, err := control.Dial()
	if err == nil {
		_ = client.Close()
	}
	return !errors.Is(err, control.ErrNoJob)
}

// IsLauncher reports whether [Run] has started this process, which must then call [Launch].
func IsLauncher() bool { return supervisor.IsLauncher() }

// Launch replaces this process with a program, whose name and arguments are args. It returns only if that
// fails.
func Launch(args []string) (Exit, error) {
	path, err := osexec.LookPath(args[0])
	if err != nil && !errors.Is(err, osexec.ErrDot) { // like a shell, accept a program that PATH finds in "."
		return Exit{Status: statusFor(err)}, err
	}
	err = supervisor.Launch(path, args)
	if _, notStarted := errors.AsType[supervisor.StartError](err); notStarted {
		return Exit{Status: statusFor(err)}, fmt.Errorf("%s: %w", path, err)
	}
	return Exit{Status: StatusOwnFailure}, err
}

// Run opens a host's devices, and runs this command line again to have it call [Launch]. It returns when the program
// and all its descendants have ended. It takes over the process's signals and children, and so can be called only
// once.
func Run(cfg Config) (Exit, error) {
	client, err := control.Dial()
	switch {
	case errors.Is(err, control.ErrNoJob):
		return runJob(cfg)
	case err != nil:
		return Exit{Status: StatusOwnFailure}, err
	}
	defer client.Close()
	devices, err := client.Ask(control.Request{Start: &cfg.Host})
	if err != nil {
		return Exit{Status: StatusOwnFailure}, err
	}
	exit, err := runProgram(supervisor.Config{KillLeftovers: cfg.KillLeftovers, Log: zap.NewNop(), Warn: cfg.Warn}, devices)
	devices, endErr := client.Ask(control.Request{End: true})
	exit.Devices = devices
	return exit, cmp.Or(err, endErr)
}

func runJob(cfg Config) (Exit, error) {
	j, err := newJob(cfg)
	if err != nil {
		// Under another supervisor, whose job may hold the only address, freeing the port would not help.
		return Exit{Status: StatusOwnFailure}, cmp.Or(supervisor.Check(), err)
	}
	exit, err := runProgram(supervisor.Config{
		HostOf: j.hostOf, Trees: j.folder, WatchesClose: cfg.Check, KillLeftovers: cfg.KillLeftovers, Log: j.log, Warn: cfg.Warn,
	}, j.outermost.Devices(false))
	if exit.Devices = j.close(); j.checker != nil {
		exit.Mistakes = j.checker.Finish()
	}
	return exit, err
}

func runProgram(cfg supervisor.Config, devices []status.Device) (Exit, error) {
	switch status, err := supervisor.Run(cfg, environment(devices)); {
	case err != nil:
		return Exit{Status: StatusOwnFailure}, err
	case status.Signaled():
		const bySignal = 128
		return Exit{Status: bySignal + int(status.Signal()), Repeat: func() { supervisor.DieOf(status.Signal()) }}, nil
	default:
		return Exit{Status: status.ExitStatus()}, nil
	}
}

func statusFor(cannotRun error) int {
	if errors.Is(cannotRun, osexec.ErrNotFound) || errors.Is(cannotRun, fs.ErrNotExist) {
		return statusNotFound
	}
	return statusCannotRun
}

// environment returns this process's environment for the program. It adds the devices' names and addresses, and
// removes SYSFS_PATH, which would lead libibverbs to another sysfs.
func environment(devices []status.Device) []string {
	var names, addrs []string
	for _, d := range devices {
		names, addrs = append(names, d.Name), append(addrs, d.Addr.String())
	}
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains([]string{"ROCE_DEVICE", "ROCE_ADDR", "ROCE_DEVICES", "ROCE_ADDRS", "SYSFS_PATH"}, name)
	})
	return append(env, "ROCE_DEVICE="+names[0], "ROCE_ADDR="+addrs[0],
		"ROCE_DEVICES="+strings.Join(names, " "), "ROCE_ADDRS="+strings.Join(addrs, " "))
}
