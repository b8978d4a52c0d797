//go:build linux && (amd64 || arm64)

package exec

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/goroce/roce/cmd/internal/exec/checker"
	"github.com/goroce/roce/cmd/internal/exec/control"
	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/netlink"
	"github.com/goroce/roce/cmd/internal/exec/rdmacm"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/cmd/internal/exec/supervisor"
	"github.com/goroce/roce/cmd/internal/exec/sysfs"
)

// A job is the hosts and devices of one outermost roce exec. It is safe for concurrent use.
type job struct {
	cfg       Config
	log       *zap.Logger
	folder    string // of the hosts' trees
	fabric    *faults.Fabric
	calls     faults.Calls
	checker   *checker.Checker // or nil
	outermost *host

	// leaders has each inner host under the PID of its roce exec, whose descendants are its processes.
	leaders sync.Map

	// mu guards what follows. It is held throughout a request from the job, so that those do not overlap.
	mu      sync.Mutex
	devices [control.MaxDevices]*device
	hosts   int
	past    map[string]status.Device // for each name, the totals of the devices that have had it
	closed  bool
}

func newJob(cfg Config) (*job, error) {
	j := &job{cfg: cfg, log: cmp.Or(cfg.Device.Logger, zap.NewNop()), fabric: faults.NewFabric(cfg.Seed), past: make(map[string]status.Device)}
	if cfg.Check {
		j.checker = checker.New(func(text string) { cfg.Warn("check: " + text) }, cfg.Ignore...)
	}
	// The outermost host's faults are those of the whole job.
	j.impair(faults.Scope{}, &cfg.Host.Settings)
	cfg.Host.Settings = control.Settings{}
	made, err := os.MkdirTemp("", "roce-exec-")
	if err != nil {
		return nil, fmt.Errorf("cannot write the devices' sysfs files; set TMPDIR to a writable folder: %w", err)
	}
	if j.folder, err = filepath.Abs(made); err == nil {
		j.folder, err = filepath.EvalSymlinks(j.folder)
	}
	if err == nil {
		j.outermost, err = j.startHost(&cfg.Host)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(made))
	}
	return j, nil
}

// close ends every host, and returns the totals of all devices that the job has had.
func (j *job) close() []status.Device {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, d := range j.devices {
		if d != nil {
			d.host.end()
		}
	}
	j.closed = true
	_ = os.RemoveAll(j.folder) // the system cleans up what is left
	return slices.SortedFunc(maps.Values(j.past), func(a, b status.Device) int { return cmp.Compare(a.Index, b.Index) })
}

func (j *job) hostOf(lineage iter.Seq[int]) supervisor.Host {
	for range j.leaders.Range { // which spares a job with one host the look at /proc
		for pid := range lineage {
			if h, leads := j.leaders.Load(pid); leads {
				return h.(*host)
			}
		}
		break
	}
	return j.outermost
}

// A host is the devices of one roce exec. It implements [supervisor.Host].
type host struct {
	job     *job
	number  int
	devices []*device
	files   map[string]*supervisor.Device
	cm      *rdmacm.Device
	tree    *sysfs.Tree
}

func (j *job) startHost(cfg *control.Host) (_ *host, err error) {
	count := max(cfg.Devices, len(cfg.Addrs), 1)
	var free []int
	for index, d := range j.devices {
		if d == nil {
			free = append(free, index)
		}
	}
	if count > len(free) {
		return nil, fmt.Errorf("a job can have %d devices; it has %d, and %d more are asked for", len(j.devices), len(j.devices)-len(free), count)
	}
	if err := cfg.Check(); err != nil {
		return nil, err
	}
	h := &host{job: j, number: j.hosts, files: make(map[string]*supervisor.Device)}
	defer func() {
		if err != nil {
			h.closeDevices()
		}
	}()
	var ports []*rdmacm.Port
	for n, bind := range append(slices.Clone(cfg.Addrs), make([]string, count-len(cfg.Addrs))...) {
		d, err := j.openDevice(h, free[n], bind)
		if err != nil {
			return nil, err
		}
		j.devices[free[n]], h.devices, ports = d, append(h.devices, d), append(ports, d.port)
		j.impair(d.scope(), &cfg.Settings)
		h.addFile(supervisor.Device{Path: sysfs.VerbsPath(&d.identity), Major: status.VerbsMajor, Minor: d.identity.VerbsMinor(), Open: d.Open})
	}
	h.cm = rdmacm.New(ports, j.fabric.Has, &j.calls, j.log)
	h.addFile(supervisor.Device{Path: sysfs.CMPath, Major: status.CMMajor, Minor: status.CMMinor, Open: h.cm.Open})
	if h.tree, err = sysfs.New(fmt.Sprint(j.folder, "/", h.number), func() []status.Device { return h.Devices(false) }); err != nil {
		return nil, fmt.Errorf("cannot write the devices' sysfs files: %w", err)
	}
	j.hosts++
	return h, nil
}

func (h *host) addFile(d supervisor.Device) { h.files[d.Path] = &d }

// end closes the host, and returns its devices as they were last. Any process that is left finds them removed.
func (h *host) end() []status.Device {
	last := h.Devices(true)
	for i := range last {
		last[i].Resources = status.Resources{}
		total := last[i]
		total.Counters = maps.Clone(total.Counters)
		total.Counters.Add(h.job.past[total.Name].Counters)
		h.job.past[total.Name] = total
	}
	h.tree.Close()
	h.closeDevices()
	return last
}

func (h *host) closeDevices() {
	for _, d := range h.devices {
		if err := d.Transport.Close(); err != nil {
			h.job.log.Warn("cannot close "+d.Name, zap.Error(err))
		}
		if d.Remove(); h.cm != nil {
			h.cm.Remove(d.port)
		}
		h.job.calls.Clear(d.Name)
		h.job.devices[d.identity.Index] = nil
	}
}

func (h *host) Tree() *sysfs.Tree                     { return h.tree }
func (h *host) Device(path string) *supervisor.Device { return h.files[path] }

func (h *host) Devices(withResources bool) (all []status.Device) {
	for _, d := range h.devices {
		all = append(all, d.describe(withResources))
	}
	return all
}

func (h *host) ServeNetlink(socket io.ReadWriter, port func() uint32) { netlink.Serve(socket, port, h) }

func (h *host) ServeControl(socket io.ReadWriter, pid int) {
	j := h.job
	var led *host
	end := func() (last []status.Device) {
		if led != nil && !j.closed {
			j.leaders.Delete(pid)
			last = led.end()
		}
		led = nil
		return last
	}
	control.Serve(socket, func(r *control.Request) (all []status.Device, err error) {
		j.mu.Lock()
		defer j.mu.Unlock()
		switch _, leads := j.leaders.Load(pid); {
		case j.closed:
			return nil, errors.New("the job has ended")
		case r.Fault != nil:
			return nil, j.bringAbout(r.Fault)
		case r.End:
			return end(), nil
		case r.Start != nil && leads:
			return nil, errors.New("this process has a host already")
		case r.Start != nil && networkOf(pid) != networkOf(os.Getpid()):
			return nil, errors.New("a job's devices are all in the network namespace of its outermost roce exec, and this is another; " +
				"run a job of its own in each namespace")
		case r.Start != nil:
			if led, err = j.startHost(r.Start); err != nil {
				return nil, err
			}
			j.leaders.Store(pid, led)
			return led.Devices(false), nil
		}
		for _, d := range j.devices {
			if d != nil {
				all = append(all, d.describe(true))
			}
		}
		return all, nil
	})
	j.mu.Lock()
	defer j.mu.Unlock()
	end()
}

func networkOf(pid int) string {
	name, _ := os.Readlink(fmt.Sprint("/proc/", pid, "/ns/net")) // it fails if the process has ended
	return name
}
