package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goroce/roce/cmd/internal/exec/control"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/packet"
)

func newFaultCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fault",
		Short: "Make something go wrong within a job of roce exec",
		Long: `Make something go wrong, or right again, within a job of roce exec. It has taken effect
when the command returns. A DEVICE is a name, such as rxe1, or an IP address. One of two
may be the address of a peer outside the job.`,
		Example: `  roce fault set rxe0 rxe1 --loss 1% --delay 2ms
  roce fault partition rxe2
  roce fault verb ibv_reg_mr ENOMEM --nth 3`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	add := func(kind control.Kind, operands string, least, most int, short string, fill func(*cobra.Command, *control.Fault) error) *cobra.Command {
		sub := &cobra.Command{Use: string(kind) + " " + operands, Short: short, RunE: func(sub *cobra.Command, args []string) error {
			if len(args) < least || len(args) > most {
				return fmt.Errorf("it takes %s", operands)
			}
			f := &control.Fault{Kind: kind, Targets: args}
			if fill != nil {
				if err := fill(sub, f); err != nil {
					return err
				}
			}
			_, err := ask(control.Request{Fault: f})
			return err
		}}
		cmd.AddCommand(sub)
		return sub
	}
	const upToTwo = "[DEVICE [DEVICE]]"
	var flags faultFlags
	flags.register(add(control.Set, upToTwo, 0, 2, "Impair all packets, those of a device, or those between two", func(sub *cobra.Command, f *control.Fault) error {
		if f.Settings = flags.settings(sub); f.Settings == (control.Settings{}) {
			return errors.New("give at least one of --loss, --delay, --reorder, --duplicate and --rate")
		}
		return nil
	}))
	add(control.Clear, upToTwo, 0, 2, "Undo set, wherever it names those; with no device, undo verb too", nil)
	add(control.Partition, "DEVICE [DEVICE]", 1, 2, "Drop all packets between two devices, or between one and all others", nil)
	add(control.Heal, upToTwo, 0, 2, "Undo partition, wherever it names those", nil)
	add(control.Down, "DEVICE", 1, 1, "Take the port down", nil)
	add(control.Up, "DEVICE", 1, 1, "Take the port up again", nil)
	add(control.Remove, "DEVICE", 1, 1, "Remove the device for good, as if it were unplugged", nil)
	add(control.FailQP, "DEVICE [QPN]", 1, 2, "Put a queue pair into error, or all of a device's", func(_ *cobra.Command, f *control.Fault) error {
		if len(f.Targets) == 1 {
			return nil
		}
		const bits = 24
		n, err := strconv.ParseUint(f.Targets[1], 0, bits)
		if err != nil {
			return fmt.Errorf("%q is not a QP number, such as 17 or 0x11", f.Targets[1])
		}
		f.QPN, f.Targets = new(packet.QPN(n)), f.Targets[:1]
		return nil
	})
	var nth int
	add(control.FailVerb, "VERB ERRNO [DEVICE]", 2, 3, "Make one call of a verb fail", func(_ *cobra.Command, f *control.Fault) error {
		f.Verb, f.Errno, f.Nth, f.Targets = f.Targets[0], f.Targets[1], nth, f.Targets[2:]
		return nil
	}).Flags().IntVar(&nth, "nth", 1, "let the call with this `NUMBER` fail, counted from now")
	return cmd
}

// ask has the supervisor of this process's job carry out a request.
func ask(request control.Request) ([]status.Device, error) {
	client, err := control.Dial()
	if err != nil {
		return nil, err
	}
	defer client.Close()
	return client.Ask(request)
}

// faultFlags say what a link does to packets.
type faultFlags struct {
	loss, reorder, duplicate share
	rate                     bitRate
	delay                    time.Duration
}

func (f *faultFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var(&f.loss, "loss", "lose this `SHARE` of the packets in each direction, such as 1% or 0.01")
	flags.Var(&f.reorder, "reorder", "make this `SHARE` of them arrive 1 ms late")
	flags.Var(&f.duplicate, "duplicate", "make this `SHARE` of them arrive twice")
	flags.DurationVar(&f.delay, "delay", 0, "hold each of them for this `TIME`, such as 2ms")
	flags.Var(&f.rate, "rate", "let them pass at this `RATE` at most, such as 100mbit; 0 for any")
}

// settings returns those that were given.
func (f *faultFlags) settings(cmd *cobra.Command) (s control.Settings) {
	given := func(name string, value float64) *float64 {
		if !cmd.Flags().Changed(name) {
			return nil
		}
		return &value
	}
	s.Loss, s.Reorder = given("loss", float64(f.loss)), given("reorder", float64(f.reorder))
	s.Duplicate, s.Rate = given("duplicate", float64(f.duplicate)), given("rate", float64(f.rate))
	if cmd.Flags().Changed("delay") {
		s.Delay = &f.delay
	}
	return s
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

// A bitRate is a flag for bits a second. It wants a unit, since tools disagree on what "mbps" and a bare number mean.
type bitRate float64

func (r *bitRate) String() string { return strconv.FormatFloat(float64(*r), 'g', -1, 64) }
func (*bitRate) Type() string     { return "rate" }

func (r *bitRate) Set(text string) error {
	text = strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "/s")
	number := strings.TrimRight(text, "abcdefghijklmnopqrstuvwxyz")
	unit, known := map[string]float64{"bit": 1, "kbit": 1e3, "mbit": 1e6, "gbit": 1e9}[text[len(number):]]
	x, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil || !(x >= 0) || math.IsInf(x*unit, 0) || !known && text != "0" {
		return errors.New("want a rate such as 500kbit, 100mbit or 1gbit, or 0")
	}
	*r = bitRate(x * unit)
	return nil
}
