package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// This file lets a command take the command lines of a stock tool.

// An ignoredFlag is a flag of a stock tool that is accepted but ignored, because it could not change what is
// measured here.
type ignoredFlag struct {
	long, short string
	hasValue    bool
	why         string
}

// Reasons that several tools' flags share.
const (
	becauseOneDevice = "there is one device, whose address --bind chooses"
	becauseNoVLAN    = "a service level only sets a VLAN's priority, which is the system's to do"
	becauseNoPinning = "no memory is pinned in any case"
	becauseNoCycles  = "times come from the system's clock, which counts no cycles"
	becauseOnePost   = "there is one way to post"
)

// takeStockFlags adds the ignored flags to cmd, and makes the error for any other unknown flag name it as
// unsupported. It also lets a long flag be abbreviated, as getopt does. Call it after registering the
// command's own flags.
func takeStockFlags(cmd *cobra.Command, ignored ...ignoredFlag) {
	flags := cmd.Flags()
	for _, f := range ignored {
		if usage := "ignored: " + f.why; f.hasValue {
			flags.StringP(f.long, f.short, "", usage)
		} else {
			flags.BoolP(f.long, f.short, false, usage)
		}
	}
	cmd.InitDefaultHelpFlag()
	var names []string
	flags.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if meant := meanings(name, names); len(meant) == 1 {
			name = meant[0]
		}
		return pflag.NormalizedName(name)
	})
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return cmd.Root().FlagErrorFunc()(cmd, refuseByName(err, names))
	})
}

// meanings returns the names that a long flag may stand for.
func meanings(given string, names []string) (meant []string) {
	for _, name := range names {
		if name == given {
			return []string{name}
		}
		if strings.HasPrefix(name, given) {
			meant = append(meant, name)
		}
	}
	return meant
}

// cures holds advice for the unsupported flags that are not about particular hardware.
var cures = map[string]string{
	"pin_cores":          "run the command under taskset",
	"numa_node":          "run the command under numactl",
	"flow_label":         "a socket cannot choose its source port for each queue pair",
	"C":                  becauseNoCycles,
	"report-cycles":      becauseNoCycles,
	"mmap":               "buffers are always in the process's own memory",
	"connectionless":     "leave it out at both ends",
	"dont_xchg_versions": "perftest's own check of versions fails with it",
}

func refuseByName(err error, names []string) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	name := unknown.GetSpecifiedName()
	dashes := "--"
	if unknown.GetSpecifiedShortnames() != "" {
		dashes = "-"
	} else if meant := meanings(name, names); len(meant) > 1 {
		return fmt.Errorf("--%s is ambiguous: it may mean --%s", name, strings.Join(meant, " or --"))
	}
	if cure := cures[name]; cure != "" {
		return fmt.Errorf("%s%s is not supported: %s", dashes, name, cure)
	}
	return fmt.Errorf("%s%s is not supported", dashes, name)
}
