//go:build linux && (amd64 || arm64)

package exec

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goroce/roce/cmd/internal/exec/child"
	"github.com/goroce/roce/cmd/internal/exec/control"
	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/rdmacm"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/cmd/internal/exec/uverbs"
)

// This file brings about the faults that "roce fault" asks for.

// maxRules is enough for each device, and for each pair of them.
const maxRules = 4096

// bringAbout returns once a fault has taken effect. The caller has the job's lock.
func (j *job) bringAbout(f *control.Fault) error {
	scope, devices, err := j.find(f.Targets)
	if err = errors.Join(err, f.Check()); err != nil {
		return err
	}
	if (f.Kind == control.Set || f.Kind == control.Partition) && j.fabric.Rules() >= maxRules {
		return fmt.Errorf("the job has faults at %d places already", maxRules)
	}
	j.log.Info("a fault is asked for", zap.String("kind", string(f.Kind)), zap.Strings("targets", f.Targets))
	switch f.Kind {
	case control.Set:
		j.impair(scope, &f.Settings)
	case control.Clear:
		if len(f.Targets) == 0 {
			j.calls.Clear("")
		}
		return j.undo(scope, func(r *faults.Rule) { r.Impairment = faults.Impairment{} })
	case control.Partition:
		j.fabric.Change(scope, func(r *faults.Rule) { r.Cut = true })
	case control.Heal:
		return j.undo(scope, func(r *faults.Rule) { r.Cut = false })
	case control.FailVerb:
		return j.failVerb(f, devices)
	default:
		if len(f.Targets) != 1 {
			return errors.New("name one device")
		}
		return devices[0].suffer(f)
	}
	return nil
}

func (j *job) impair(scope faults.Scope, settings *control.Settings) {
	j.fabric.Change(scope, func(r *faults.Rule) {
		if settings.Apply(&r.Impairment); r.Loss+r.Reorder+r.Duplicate > 0 && j.cfg.OnChance != nil {
			j.cfg.OnChance()
		}
	})
}

func (j *job) undo(scope faults.Scope, edit func(*faults.Rule)) error {
	if !j.fabric.Undo(scope, edit) {
		return errors.New("the fault there was given for more than that, and still holds; undo it with fewer arguments")
	}
	return nil
}

// find returns the scope of up to two targets, and those of them that are devices of the job. That is at least one.
func (j *job) find(targets []string) (_ faults.Scope, devices []*device, _ error) {
	var addrs []netip.Addr
	for _, target := range targets {
		addr, err := netip.ParseAddr(target)
		addr = addr.Unmap()
		n := slices.IndexFunc(j.devices[:], func(d *device) bool { return d != nil && (d.Name == target || d.identity.Addr == addr) })
		if n >= 0 {
			addr, devices = j.devices[n].identity.Addr, append(devices, j.devices[n])
		} else if err != nil {
			return faults.Scope{}, nil, j.lacks(target)
		}
		addrs = append(addrs, addr)
	}
	switch {
	case len(addrs) > 2 || len(addrs) == 2 && addrs[0] == addrs[1]:
		return faults.Scope{}, nil, errors.New("name one device, or two different ones")
	case len(addrs) > 0 && len(devices) == 0:
		return faults.Scope{}, nil, j.lacks(targets[0])
	}
	return faults.ScopeOf(addrs...), devices, nil
}

func (j *job) lacks(target string) error {
	var known []string
	for _, d := range j.devices {
		if d != nil {
			known = append(known, fmt.Sprint(d.Name, " at ", d.identity.Addr))
		}
	}
	return fmt.Errorf("the job has no device %q, but %s", target, strings.Join(known, ", "))
}

func (d *device) suffer(f *control.Fault) error {
	if d.State() == status.Removed {
		return fmt.Errorf("%s is removed", d.Name)
	}
	defer d.host.tree.Update()
	switch f.Kind {
	case control.Down, control.Up, control.Remove:
		d.host.job.fabric.Change(d.scope(), func(r *faults.Rule) { r.Down = f.Kind != control.Up })
		if f.Kind == control.Remove {
			d.Remove()
			d.host.cm.Remove(d.port)
		} else {
			d.SetDown(f.Kind == control.Down)
		}
	case control.FailQP:
		if d.FailQueuePairs(f.QPN) == 0 {
			return fmt.Errorf("%s has no such queue pair, or it is in RESET or ERR; roce status lists them", d.Name)
		}
	default:
		return fmt.Errorf("there is no fault %q", f.Kind)
	}
	return nil
}

func (j *job) failVerb(f *control.Fault, devices []*device) error {
	const greatestErrno = 133
	var errno syscall.Errno
	for n := syscall.Errno(1); n <= greatestErrno; n++ {
		if strings.EqualFold(f.Errno, unix.ErrnoName(n)) || f.Errno == fmt.Sprint(uint(n)) {
			errno = n
		}
	}
	if strings.EqualFold(f.Errno, "EOPNOTSUPP") { // which shares its number with ENOTSUP
		errno = unix.EOPNOTSUPP
	}
	device, isOfCM := "", slices.Contains(rdmacm.Verbs(), f.Verb)
	if len(devices) > 0 {
		device = devices[0].Name
	}
	switch {
	case !isOfCM && !slices.Contains(uverbs.Verbs(), f.Verb):
		return fmt.Errorf("%q never reaches the device; these calls do: %s", f.Verb, strings.Join(append(uverbs.Verbs(), rdmacm.Verbs()...), " "))
	case isOfCM && device != "":
		return fmt.Errorf("%s is a call on a host, and not on one device", f.Verb)
	case errno == 0 || f.Errno == "":
		return fmt.Errorf("%q is not an errno, such as ENOMEM or 12", f.Errno)
	case f.Nth < 1:
		return fmt.Errorf("--nth is %d, but the next call is number 1", f.Nth)
	}
	return j.calls.Fail(f.Verb, device, f.Nth, child.Refuse(errno, "roce fault has asked for it"))
}
