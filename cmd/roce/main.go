// Command roce demonstrates, tests, measures and decodes the traffic of RoCEv2, which is RDMA over UDP. It
// needs no privilege.
//
// Its subcommands pingpong, rping and perf can each be the other end of one of Linux's stock RDMA tools:
// ibv_*_pingpong, rping and the perftest suite. Its subcommand exec runs such programs unmodified. Run "roce
// --help" for the full list.
//
// A device is the software counterpart of an RDMA network card (NIC), and rxe is Linux's own software device.
// A GID is one of a device's IP addresses, and a queue pair (QP) is one end of an RDMA connection.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"unicode"

	"github.com/spf13/cobra"
)

// The exit statuses other than 0.
const (
	exitFailure     = 1
	exitInterrupted = 130 // as a shell reports SIGINT
)

func main() {
	ctx := context.Background()
	if len(os.Args) < 2 || os.Args[1] != execName { // exec forwards signals to its program instead
		var stop func()
		signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
		if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
			signals = append(signals, syscall.SIGHUP)
		}
		ctx, stop = signal.NotifyContext(ctx, signals...)
		context.AfterFunc(ctx, stop) // a second Ctrl-C ends the process at once
	}
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// run is the whole program, and returns its exit status.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := newRootCommand()
	root.SetArgs(append([]string{}, args...)) // cobra takes nil to mean os.Args
	root.SetIn(stdin)
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	root.SetOut(vitalWriter{stdout, abort})
	root.SetErr(stderr)
	refuseUnknownTopics(root)
	cmd, err := root.ExecuteContextC(ctx)
	if cause := context.Cause(ctx); errors.Is(cause, errOutput) {
		err = cause
	}
	status := exitFailure
	switch exit, isProgram := errors.AsType[programExit](err); {
	case err == nil:
		return 0
	case isProgram:
		if status, err = exit.Status, exit.err; exit.Repeat != nil {
			defer exit.Repeat()
		}
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		status, err = exitInterrupted, errors.New("interrupted")
	}
	if err != nil {
		fmt.Fprintf(stderr, "%s: %s\n", cmd.CommandPath(), oneLine(err))
	}
	return status
}

var errOutput = errors.New("cannot print")

// A vitalWriter makes the command fail if a write to its output fails, so that no call that prints needs to
// check for errors itself.
type vitalWriter struct {
	io.Writer
	abort context.CancelCauseFunc
}

func (w vitalWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	if err != nil {
		w.abort(fmt.Errorf("%w: %w", errOutput, err))
	}
	return n, err
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "roce",
		Short:         "RDMA over UDP (RoCEv2), with no kernel module and no privilege",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see %s --help)", err, cmd.CommandPath())
	})
	root.AddCommand(
		newDemoCommand(),
		newDevinfoCommand(),
		newExecCommand(),
		newFaultCommand(),
		newStatusCommand(),
		newServeCommand(),
		newGetCommand(),
		newPutCommand(),
		newKeygenCommand(),
		newPingpongCommand(),
		newPerfCommand(),
		newRpingCommand(),
		newDecodeCommand(),
	)
	for _, cmd := range root.Commands() {
		cmd.DisableFlagsInUseLine = strings.Contains(cmd.Use, "[-")
	}
	return root
}

// refuseUnknownTopics makes cobra's own commands fail for an argument that they do not know, where they would
// print help and succeed. It needs the output to be set.
func refuseUnknownTopics(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		case "help":
			cmd.Args = func(_ *cobra.Command, topic []string) error {
				_, _, err := root.Find(topic)
				return err
			}
		}
	}
}

func version() string {
	module := "(unknown)"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		module = info.Main.Version
	}
	return fmt.Sprintf("%s %s %s/%s", module, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

// oneLine folds joined errors, and cobra's suggestions, into one line. It hides control characters, which the
// name of a file can have and a terminal would obey.
func oneLine(err error) string {
	text := strings.NewReplacer("\n\t", " ", "\n\n", "; ", "\n", "; ").Replace(strings.TrimSpace(err.Error()))
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return '?'
		}
		return r
	}, strings.Join(strings.Fields(text), " "))
}
